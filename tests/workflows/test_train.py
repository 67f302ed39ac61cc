"""Whole runs, in this process."""

import json
import shutil
import struct
import threading
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from tensorboardX.proto.event_pb2 import Event
from tiny import TINY_SCST, around_steps, lines_of

from osic_jax import Captioner, OsicError, evaluate, train
from osic_jax.data.sources.shapes import write_shapes
from osic_jax.model.parameters import BACKBONE
from osic_jax.pretrained.backbones import load_pretrained
from osic_jax.runs.folder import RunFolder
from osic_jax.training.loop import Loop
from osic_jax.training.objectives.xe import CrossEntropy


@pytest.fixture
def copy(xe_run, tmp_path):
    return shutil.copytree(xe_run, tmp_path / "copy")


def test_a_run_learns_and_keeps_the_last_two_checkpoints_and_the_best(xe_run):
    lines = lines_of(xe_run)
    assert [line["step"] for line in lines] == sorted({1, *range(5, 48, 5), *range(6, 49, 6)})
    assert lines[-1]["loss"] < 0.6 * lines[0]["loss"]
    best = max((line["val_cider"], line["step"]) for line in lines if "val_cider" in line)[1]
    checkpoints = RunFolder(xe_run).checkpoints
    assert checkpoints.steps() == sorted({44, 48, best}) and checkpoints.weights("best").step == best
    assert list(checkpoints.resume().optimiser) == ["head"]


def test_tensorboard_has_the_logged_losses(xe_run):
    (file,) = (xe_run / "tensorboard").iterdir()
    data, losses = file.read_bytes(), {}
    while data:
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        losses.update((event.step, value.simple_value) for value in event.summary.value if value.tag == "loss")
    assert losses == pytest.approx({line["step"]: line["loss"] for line in lines_of(xe_run)})


def test_without_the_cache_training_is_the_same(tiny, xe_run, tmp_path):
    train("cpu_xe", tmp_path, tiny | {"data.cache_features": False, "train.max_steps": 6})
    for streamed, cached in zip(lines_of(tmp_path), lines_of(xe_run)[:3], strict=True):
        assert streamed["loss"] == pytest.approx(cached["loss"], rel=1e-3)


def test_stochastic_depth_does_not_change_the_cached_features(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("OSIC_CACHE_DIR", str(tmp_path))
    swin = tiny | {"model.backbone.name": "swin_demo", "model.backbone.pretrained": False, "train.max_steps": 1}
    for rate in (0.0, 0.3):
        train("cpu_xe", tmp_path / str(rate), swin | {"model.backbone.drop_path": rate})
    assert len(list(tmp_path.rglob("rows.f16"))) == 1


def test_a_backbone_is_unfrozen_and_trains_from_then_on(tiny, tmp_path):
    overrides = tiny | {"model.backbone.frozen": False, "train.frozen_epochs": 1, "train.remat": True}
    pretrained = load_pretrained(tiny["model.backbone.name"])[1]
    for steps, trains in ((6, False), (8, True)):
        saved = RunFolder(train("cpu_xe", tmp_path, overrides | {"train.max_steps": steps})).checkpoints.resume()
        backbone = BACKBONE.select(saved.params)
        moved = [not np.array_equal(backbone[f"backbone.{name}"], value) for name, value in pretrained.items()]
        assert moved == [trains] * len(moved) and ("backbone" in saved.optimiser) == trains
    assert [saved.optimiser[group]["count"] for group in ("head", "backbone")] == [8, 2]


def test_a_resume_names_changed_keys_and_refuses_more_epochs_that_lift_the_rate(tiny, copy):
    with pytest.raises(OsicError, match=r"seed: 42 in the run, 1 now\n.*train\.epochs: 8 in the run, 7 now"):
        train("cpu_xe", copy, tiny | {"seed": 1, "train.epochs": 7})
    before = lines_of(copy)
    assert lines_of(train("cpu_xe", copy, tiny)) == before
    with pytest.raises(OsicError, match=r"(?s)train\.epochs=9 would lift the learning rate.*init_from"):
        train("cpu_xe", copy, tiny | {"train.epochs": 9})
    assert lines_of(copy) == before and RunFolder(copy).config().train.epochs == 8


def test_a_step_schedule_takes_more_epochs(tiny, copy):
    stored = copy / "config.json"
    stored.write_text(stored.read_text().replace('"cosine"', '"step"'))
    before = lines_of(copy)
    train("cpu_xe", copy, tiny | {"train.schedule": "step", "train.epochs": 9})
    assert lines_of(copy)[: len(before)] == before and lines_of(copy)[-1]["step"] == 54


def test_a_url_and_a_disk_that_is_too_small_are_refused_at_the_start(tiny, tmp_path, monkeypatch):
    with pytest.raises(OsicError, match="workdir is a URL"):
        train("cpu_xe", "gs://bucket/run", tiny)
    disk = shutil.disk_usage(tmp_path)._replace(free=10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: disk)
    with pytest.raises(OsicError, match="no room for this run"):
        train("cpu_xe", tmp_path / "run", tiny)
    assert not (tmp_path / "run").exists()


def test_a_resume_accepts_moved_data_and_names_changed_data(tiny, copy, tmp_path):
    data = shutil.copytree(tiny["data.path"], tmp_path / "data")
    moved = tiny | {"data.path": data}
    train("cpu_xe", copy, moved)
    (data / "images/0.png").write_bytes((data / "images/0.png").read_bytes() + b"\0")
    with pytest.raises(OsicError, match="train split has other image files"):
        train("cpu_xe", copy, moved)
    captions = data / "dataset_shapes.json"
    captions.write_text(captions.read_text().replace("red", "pink"))
    with pytest.raises(OsicError, match="train split has other captions"):
        train("cpu_xe", copy, moved)
    write_shapes(data, {"train": 40, "val": 7})
    with pytest.raises(OsicError, match="had 48 images and 192 captions, and now has 40 and 160"):
        train("cpu_xe", copy, moved)


def test_a_changed_vocabulary_and_a_newer_format_are_refused(tiny, copy):
    (copy / "vocab.json").write_text((copy / "vocab.json").read_text().replace("red", "pink"))
    with pytest.raises(OsicError, match="vocabulary"):
        train("cpu_xe", copy, tiny)
    (copy / "config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(OsicError, match=r"version 99.*Upgrade"):
        Captioner.load(copy)


def test_someone_elses_folder_is_left_alone(tiny, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(OsicError, match="not written by osic-jax"):
        train("cpu_xe", tmp_path, tiny)
    assert (tmp_path / "config.json").read_text() == "{}"


def test_running_out_of_memory_names_the_keys_to_change(tiny, tmp_path, monkeypatch):
    around_steps(monkeypatch.setattr, lambda *_: jnp.ones((2**30, 2**20)).block_until_ready())
    with pytest.raises(OsicError, match=r"ran out of memory(.|\n)*train\.remat.*train\.micro_batches"):
        train("cpu_xe", tmp_path, tiny)


def test_between_logs_the_host_fetches_nothing_and_nothing_compiles_again(tiny, tmp_path, monkeypatch):
    """JAX's guard sees every unasked transfer to a device, and from a card. A CPU's arrays are fetched unseen, so
    between steps the loop is also handed a state that can't be read."""
    traces, loss, real = [], CrossEntropy.loss, {}

    def allowed(method):
        def call(loop, *args):
            with jax.transfer_guard("allow"):
                loop.state = real.pop("state", loop.state)
                return method(loop, *args)

        return call

    def guarded(loop, stop, train_until=Loop.train_until):
        with jax.transfer_guard("disallow"):
            train_until(loop, stop)

    def sealing(step, state, frozen, batch):
        real["state"] = step(real.get("state", state), frozen, batch)
        return jax.tree.map(lambda x: SimpleNamespace(block_until_ready=x.block_until_ready), real["state"])

    around_steps(monkeypatch.setattr, sealing)
    monkeypatch.setattr(Loop, "record", allowed(Loop.record))
    monkeypatch.setattr(Loop, "train_until", guarded)
    monkeypatch.setattr(CrossEntropy, "loss", lambda *args: traces.append(1) or loss(*args))
    train("cpu_xe", tmp_path, tiny | {"train.log_every": 99, "train.checkpoint_every": 99, "train.epochs": 3})
    assert 1 <= len(traces) <= 3 and [line["step"] for line in lines_of(tmp_path)] == [1, 6, 12, 18]


def test_training_is_the_same_with_the_optimisations_that_users_have(tiny, xe_run, tmp_path):
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        train("cpu_xe", tmp_path, tiny | {"train.max_steps": 6})
    finally:
        jax.config.update("jax_disable_most_optimizations", True)
    for optimised, plain in zip(lines_of(tmp_path), lines_of(xe_run)[:3], strict=True):
        assert optimised["loss"] == pytest.approx(plain["loss"], rel=1e-3)


def test_steps_go_on_while_a_checkpoint_is_written(tiny, xe_run, tmp_path, monkeypatch):
    """The first write waits for a later step, which has by then overwritten the state that it saves."""
    went_on, write = threading.Event(), ocp.CompositeCheckpointHandler.finalize

    def noting(step, state, frozen, batch):
        if state.counters.step == 5:
            went_on.set()
        return step(state, frozen, batch)

    around_steps(monkeypatch.setattr, noting)
    monkeypatch.setattr(ocp.CompositeCheckpointHandler, "finalize", lambda *args: went_on.wait(60) and write(*args))
    late = RunFolder(train("cpu_xe", tmp_path / "late", tiny | {"train.max_steps": 6})).checkpoints.weights(4)
    ended = RunFolder(train("cpu_xe", tmp_path / "ended", tiny | {"train.max_steps": 4})).checkpoints.weights(4)
    jax.tree.map(np.testing.assert_array_equal, late.params, ended.params)


@pytest.mark.parametrize(("steps", "first_bad"), [(1, 0), (3, 0), (5, 2)])
def test_a_short_run_that_ends_non_finite_is_an_error(tiny, steps, first_bad, tmp_path, monkeypatch):
    def poisoned(step, state, frozen, batch):
        bad = batch._replace(inputs=jax.tree.map(lambda x: x * np.nan, batch.inputs))
        return step(state, frozen, bad if state.counters.step >= first_bad else batch)

    around_steps(monkeypatch.setattr, poisoned)
    with pytest.raises(OsicError, match=f"not finite for {steps - first_bad} steps"):
        train("cpu_xe", tmp_path, tiny | {"train.max_steps": steps})
    assert steps not in RunFolder(tmp_path).checkpoints.steps()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.width": 16_384, "model.hidden": 262_144, "model.decoder.layers": 20}, "billion parameters"),
        ({"train.warmup_epochs": 1e9}, "train.warmup_epochs.* more than 1,000,000,000 steps"),
    ],
)
def test_what_is_too_large_is_refused_before_it_is_made(tiny, overrides, message, tmp_path):
    with pytest.raises(OsicError, match=message):
        train("cpu_xe", tmp_path, tiny | overrides)


def test_scst_takes_all_from_the_xe_run_but_its_rate(xe_run, tmp_path):
    overrides = TINY_SCST | {"train.init_from": xe_run, "train.learning_rate": 3e-5, "train.warmup_epochs": 0}
    run, source = (
        RunFolder(train("cpu_scst", tmp_path, overrides | {"train.max_steps": 1})),
        RunFolder(xe_run),
    )
    for name, value in source.config().values.items():
        assert run.config().values[name] == value or not name.startswith(("data.", "model."))
    start, first = lines_of(tmp_path)
    assert start["val_cider"] == source.checkpoints.info(source.checkpoints.best())["cider"]
    assert {"loss", "reward", "baseline", "entropy", "caption_length", "bad_endings"} < set(first)
    # Adam's first step moves a weight by the learning rate, whatever its gradient.
    before, after = (
        checkpoint.params for checkpoint in (source.checkpoints.weights(), run.checkpoints.weights("last"))
    )
    assert max(np.abs(after[name] - before[name]).max() for name in before) == pytest.approx(3e-5, rel=0.02)


def test_scst_warns_of_a_run_that_max_steps_cut_short(tiny, xe_run, tmp_path, capsys):
    for source, warns in ((train("cpu_xe", tmp_path / "cut", tiny | {"train.max_steps": 2}), True), (xe_run, False)):
        with pytest.raises(OsicError, match="exceeds"):
            train("cpu_scst", tmp_path / "scst", {"train.init_from": source, "train.batch_size": 99})
        assert ("short, at step 2 of 48" in capsys.readouterr().err) == warns


def test_the_xe_weights_stay_best_if_scst_does_harm(xe_run, tmp_path):
    train("cpu_scst", tmp_path, TINY_SCST | {"train.init_from": xe_run, "train.learning_rate": 5.0})
    kept, start = (RunFolder(run).checkpoints.weights("best") for run in (tmp_path, xe_run))
    assert kept.step == 0
    np.testing.assert_array_equal(kept.params["decoder.words"], start.params["decoder.words"])


def test_scst_refuses_a_missing_xe_run_and_another_shape(xe_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OsicError, match=r"Run python main\.py --config coco_xe first"):
        train("coco_scst.py")
    assert not (tmp_path / "runs/coco_scst").exists()
    with pytest.raises(OsicError, match=r"model\.width=32 .* have 16"):
        train("cpu_scst", overrides={"train.init_from": xe_run, "model.width": 32})


def test_eval_covers_each_image_once_and_agrees_with_validation_and_caption(tiny, copy, without_java):
    scores = evaluate(copy, "val", overrides={"decode.batch_size": 3})
    assert json.loads((copy / "eval/val/scores.json").read_text()) == scores
    assert scores["CIDEr"] == pytest.approx(max(line.get("val_cider", 0) for line in lines_of(copy)))
    assert [scores[key] for key in ("split", "images", "checkpoint", "METEOR")] == ["val", 7, "best", None]
    results = json.loads((copy / "eval/val/captions.json").read_text())
    assert sorted(result["image_id"] for result in results) == [f"{i}.png" for i in range(48, 55)]
    paths = [f"{tiny['data.path']}/images/{result['image_id']}" for result in results]
    captioner = Captioner.load(copy)
    assert captioner(paths) == [captioner(path) for path in paths] == [result["caption"] for result in results]


def test_data_without_splits_keeps_the_split_that_was_drawn(tiny, tmp_path, without_java):
    data = shutil.copytree(f"{tiny['data.path']}/images", tmp_path / "data")
    rows = [f"{i}.png,a picture of scene {i % 3}\n" for i in range(60)]
    (data / "captions.csv").write_text("image,caption\n" + "".join(rows))
    run = train("cpu_xe", tmp_path / "run", tiny | {"data.path": data, "train.max_steps": 1})
    split = json.loads((run / "split.json").read_text())["splits"]
    assert [len(split[name]) for name in ("train", "val", "test")] == [48, 6, 6]
    evaluate(run, overrides={"data.path": shutil.move(data, tmp_path / "moved"), "data.split_seed": 7})
    assert [result["image_id"] for result in json.loads((run / "eval/test/captions.json").read_text())] == split["test"]
