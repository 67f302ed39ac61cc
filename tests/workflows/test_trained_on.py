"""No model is scored on a picture that it, or one that it came from, was trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from osic_jax import OsicError, evaluate, train
from osic_jax.cli import main
from osic_jax.data.identity import HASH_BYTES, identity_of
from osic_jax.runs.documents import read_recipe, write_trained_on
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.scores import current_evaluation
from osic_jax.runs.trained import SHIPPED
from osic_jax.runs.trained_on import TrainedOn
from osic_jax.workflows import evaluate as evaluation
from osic_jax.workflows.compare import compare

pytestmark = pytest.mark.usefixtures("without_java")

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def captioned(monkeypatch):
    """The numbers of the scenes that were last captioned. What a model says of them doesn't matter here."""
    numbers = set()

    def caption_records(model, records, others=()):
        numbers.clear()
        numbers.update(int(Path(record.image.name).stem.lstrip("x")) for record in records)
        return ["a scene"] * len(records)

    monkeypatch.setattr(evaluation, "caption_records", caption_records)
    return numbers


def renamed(tiny, folder, splits):
    """The scenes under new names. `xe_run` was trained on the first 48."""
    (folder / "sub").mkdir(parents=True)
    for number in splits:
        shutil.copy(f"{tiny['data.path']}/images/{number}.png", folder / f"sub/x{number}.png")
    rows = "".join(f"sub/x{number}.png,a red circle,{split}\n" for number, split in splits.items())
    (folder / "captions.csv").write_text(f"image,caption,split\n{rows}")
    return folder


def pictures(tiny, numbers):
    return dict(identity_of(Path(f"{tiny['data.path']}/images/{n}.png").read_bytes()) for n in numbers)


def also_trained_on(run, folder, more):
    write_trained_on(shutil.copytree(run, folder), read_recipe(run, False).trained_on | TrainedOn(more, True))
    return folder


def test_the_record_of_a_coco_run_is_small_and_its_damage_is_found(xe_run, tmp_path):
    rng = np.random.default_rng(0)
    record = TrainedOn({rng.bytes(8).hex(): rng.bytes(HASH_BYTES).hex() if n else "" for n in range(123_287)}, True)
    write_trained_on(run := shutil.copytree(xe_run, tmp_path / "run"), record)
    file = run / "trained_on.json"
    assert file.stat().st_size < 5e6 and read_recipe(run, False).trained_on == record
    file.write_text(file.read_text().replace('"digests": "A', '"digests": "B'))
    with pytest.raises(OsicError, match=r"trained_on\.json was edited or damaged"):
        read_recipe(run, False)


def test_an_average_and_an_ensemble_were_trained_on_the_pictures_of_all(tiny, xe_run, tmp_path, captioned):
    other = also_trained_on(xe_run, tmp_path / "other", pictures(tiny, [48, 49]))
    assert main(["export", "--average", f"--model={xe_run}", f"--model={other}", f"--out={tmp_path / 'mean'}"]) == 0
    assert read_recipe(tmp_path / "mean", False).trained_on == TrainedOn(pictures(tiny, range(50)), True)
    data = renamed(tiny, tmp_path / "data", dict.fromkeys(range(46, 54), ""))
    overrides = {"data.path": data, "data.val_fraction": 0.9, "data.test_fraction": 0}
    for model in (tmp_path / "mean", [xe_run, other]):
        scores = evaluate(model, overrides=overrides)
        assert captioned <= {50, 51, 52, 53} and scores["left_out_images"] == 7 - len(captioned)
        assert f"Left out {7 - len(captioned)} of the 7 pictures" in " ".join(scores["notes"])


def test_a_named_split_is_not_changed_and_nothing_is_not_scored(tiny, xe_run, tmp_path):
    named = renamed(tiny, tmp_path / "named", dict.fromkeys(range(8), "train") | {9: "val", 50: "val", 51: "val"})
    with pytest.raises(OsicError, match=r"trained on 1 of the 3 val pictures.*x9\.png"):
        evaluate(xe_run, overrides={"data.path": named})
    with pytest.raises(OsicError, match="trained on 1 of the 3 val pictures"):
        train("finetune", tmp_path / "run", {"data.path": named, "train.init_from": xe_run})
    seen = renamed(tiny, tmp_path / "seen", dict.fromkeys(range(20), ""))
    with pytest.raises(OsicError, match=r"All 2 test pictures .* were trained on"):
        evaluate(xe_run, "test", overrides={"data.path": seen})
    with pytest.raises(OsicError, match=r"All 20 pictures .* were trained on"):
        evaluate(xe_run, overrides={"data.path": seen})
    with pytest.raises(OsicError, match="trained on 20 of the 20 pictures"):
        train("finetune", tmp_path / "run", {"data.path": seen, "train.init_from": xe_run})


def test_fine_tuning_validates_on_unseen_pictures_and_inherits_the_record(tiny, xe_run, tmp_path, monkeypatch):
    monkeypatch.setattr("osic_jax.workflows.train.Loop.run", lambda self: False)
    data = renamed(tiny, tmp_path / "data", dict.fromkeys(range(20, 60), ""))
    run = train("finetune", tmp_path / "run", {"data.path": data, "train.init_from": xe_run, "train.report": False})
    val = {int(name[5:-4]) for name in json.loads((run / "split.json").read_text())["splits"]["val"]}
    assert len(val) == 6 and min(val) >= 48
    assert read_recipe(run, False).trained_on == TrainedOn(pictures(tiny, set(range(60)) - val), True)


def test_runs_whose_val_splits_overlap_are_compared_on_what_neither_saw(tmp_path, captioned):
    stored = shutil.copytree(STORED / "v2", tmp_path / "stored")
    other = shutil.copytree(stored / "tuned", tmp_path / "other")
    split = json.loads((other / "split.json").read_text())
    assert split["splits"]["val"] == ["4.png", "11.png", "19.png"]
    split["splits"]["val"][0], split["splits"]["train"][0] = "0.png", "4.png"
    (other / "split.json").write_text(json.dumps(split))
    rows = compare([str(stored / "tuned"), str(other)], {"data.path": stored / "data"})["rows"]
    assert captioned == {11, 19} and [row["scores"]["left_out_images"] for row in rows] == [1, 1]


@pytest.mark.parametrize("format", ["v1", "v2"])
def test_an_older_export_is_known_by_its_fingerprint(tmp_path, captioned, format):
    stored = shutil.copytree(STORED / format, tmp_path / "stored")
    splits = json.loads((stored / "sweep/runs/full-seed42/split.json").read_text())["splits"]
    overrides = {"data.path": stored / "data", "data.split_seed": 5, "data.val_fraction": 0.8}
    scores = evaluate(stored / "export", "val", overrides=overrides)
    assert scores["left_out_images"] and not {f"{number}.png" for number in captioned} & set(splits["train"])
    assert "export has no record" in " ".join(scores["notes"])


def test_an_older_run_is_scored_on_its_own_val_after_its_pictures_move(tmp_path, captioned):
    stored = shutil.copytree(STORED / "v2", tmp_path / "stored")
    data = shutil.copytree(stored / "data", tmp_path / "moved/sub").parent
    header, *rows = (data / "sub/captions.csv").read_text().splitlines()
    (data / "sub/captions.csv").unlink()
    (data / "captions.csv").write_text("\n".join([header, *(f"sub/{row}" for row in rows)]))
    scores = evaluate(stored / "tuned", overrides={"data.path": data})
    assert captioned == {4, 11, 19} and scores["left_out_images"] == 0


def enlarged(folder):
    for file in folder.glob("sub/*"):
        Image.open(file).resize((200, 150)).save(file)
    return folder


def test_resized_copies_are_left_out_and_all_the_rest_is_scored(tiny, xe_run, tmp_path, captioned):
    run = shutil.copytree(xe_run, tmp_path / "run")
    new = renamed(tiny, tmp_path / "new", dict.fromkeys(range(48, 60), ""))
    assert (evaluate(run, overrides={"data.path": new})["split"], captioned) == ("all", set(range(48, 60)))
    mixed = enlarged(renamed(tiny, tmp_path / "mixed", dict.fromkeys(range(30, 60), "")))
    assert evaluate(run, overrides={"data.path": mixed})["left_out_images"] == 18 and captioned == set(range(48, 60))
    assert compare([str(run)] * 2, {"data.path": mixed})["rows"][0]["scores"]["images"] == 12
    assert evaluate(run, "all")["left_out_images"] == 48 and captioned == set(range(48, 60))


def test_a_named_split_with_resized_copies_is_scored_whole_with_a_note(tiny, xe_run, tmp_path, captioned):
    named = enlarged(renamed(tiny, tmp_path / "named", {0: "train", 9: "val", 50: "val", 51: "val"}))
    scores = evaluate(shutil.copytree(xe_run, tmp_path / "run"), overrides={"data.path": named})
    assert captioned == {9, 50, 51} and "near copies of 1 of the 3 val pictures" in " ".join(scores["notes"])


def test_an_export_is_scored_on_the_test_split_that_its_run_drew(tmp_path, captioned):
    stored = shutil.copytree(STORED / "v3", tmp_path / "stored")
    test = json.loads((stored / "sweep/runs/full-seed42/split.json").read_text())["splits"]["test"]
    assert evaluate(stored / "export", overrides={"data.path": stored / "data"})["split"] == "test"
    assert {f"{number}.png" for number in captioned} == set(test)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_model_has_a_hash_of_every_picture(name):
    record = read_recipe(SHIPPED[name], False).trained_on
    assert record.complete and len(record.pictures) > 6000 and all(record.pictures.values())


def test_no_override_replaces_a_runs_own_scores(tiny, xe_run, tmp_path, captioned):
    run = shutil.copytree(xe_run, tmp_path / "run", ignore=shutil.ignore_patterns("eval"))
    own = evaluate(run)
    assert (own["max_words"], own["precision"], own["prompt"]) == (10, "float32", "")
    edited = shutil.copytree(tiny["data.path"], tmp_path / "edited")
    (captions,) = edited.glob("*.json")
    stored = json.loads(captions.read_text())
    captions.write_text(json.dumps(stored | {"images": stored["images"][:-1]}))  # Val stays, and test loses a picture.
    others = [{"data.max_words": 4}, {"decode.beam_size": 1}, {"decode.precision": "bfloat16"}, {"data.path": edited}]
    for overrides in others:
        evaluate(run, overrides=overrides)
    other_step = next(step for step in RunFolder(run).checkpoints.steps() if step != own["step"])
    evaluate(run, checkpoint=other_step)
    assert current_evaluation(RunFolder(run), "test").scores == own and len(list(run.glob("eval/test-*"))) == 5
