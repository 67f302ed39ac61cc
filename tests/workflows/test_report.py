import functools
import gc
import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from pycocoevalcap.cider.cider import Cider

from osic_jax import Decoder, evaluate, train
from osic_jax.model.parameters import Blueprint
from osic_jax.runs.folder import RunFolder
from osic_jax.workflows.report import write_report
from osic_jax.workflows.report.insight import correlations
from osic_jax.workflows.report.sweep_page import by_layers

HOSTILE = "a red <script>document.title='ran'</script> <img src=x> circle"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def on_devices():
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    captions = shutil.copytree(tiny["data.path"], folder / "data") / "dataset_shapes.json"
    data = json.loads(captions.read_text())
    for image in data["images"][48:]:
        image["sentences"].append({"raw": HOSTILE})
    captions.write_text(json.dumps(data))
    whole = {"model.dmse.enabled": True, "model.ddr.layers": 1, "train.max_steps": 6, "train.report": True}
    return train("cpu_xe", folder / "run", tiny | whole | {"data.path": folder / "data"})


def badges(page):
    return [int(score) for score in re.findall(r'"badge">CIDEr (\d+)', page)]


def test_training_writes_a_page_with_everything_inside(run):
    page = (run / "report.html").read_text()
    assert all(text in page for text in ("Validation CIDEr", "Learning rate", "After DMSE", "After DDR", "Sight 4"))
    assert len(badges(page)) == 6 and badges(page) == sorted(badges(page), reverse=True)
    assert "<script" not in page and "&lt;script&gt;" in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src="|href="|url\()(.{5})', page))


def test_training_gives_its_memory_back_before_the_page_loads_the_model(tiny, tmp_path, monkeypatch):
    held = []
    monkeypatch.setattr("osic_jax.workflows.report.write_report", lambda *_, **__: held.append(on_devices()))
    gc.collect()
    before = on_devices()
    run = train("cpu_xe", tmp_path / "run", tiny | {"train.max_steps": 1, "train.report": True})
    weights = sum(x.nbytes for x in RunFolder(run).checkpoints.weights().params.values())
    assert held[0] - before < weights / 10


def test_the_page_follows_eval_and_outlives_the_data(run, tmp_path, without_java, capsys):
    copy = shutil.copytree(run, tmp_path / "copy")
    scores = evaluate(copy)
    page = write_report(copy).read_text()
    by_image = json.loads((copy / "eval/test/per_image.json").read_text())["CIDEr"]
    assert np.mean(by_image) == pytest.approx(scores["CIDEr"]) and f"<td>{scores['CIDEr']:.1f}</td>" in page
    assert badges(page) == [round(score) for score in sorted(by_image, reverse=True)[::2]]
    page = write_report(copy, {"data.path": tmp_path / "gone"}).read_text()
    assert "no pictures" in capsys.readouterr().err and "Learning rate" in page and not badges(page)


def test_eval_and_the_page_count_characters_where_there_are_no_spaces(run, tmp_path, without_java, monkeypatch):
    copy, data = shutil.copytree(run, tmp_path / "copy"), shutil.copytree(run.parent / "data", tmp_path / "data")
    stored = json.loads((data / "dataset_shapes.json").read_text())
    for n, image in enumerate(stored["images"]):
        image["sentences"] = [{"raw": f"{chr(0x4E00 + n)}{chr(0x5E00 + n)}色的圆。"}]
    (data / "dataset_shapes.json").write_text(json.dumps(stored))
    references = [image["sentences"][0]["raw"] for image in stored["images"] if image["split"] == "val"]
    captions = [text[: 1 + n % 5] for n, text in enumerate(references)]
    truth, guess = ({i: [" ".join(t.rstrip("。"))] for i, t in enumerate(side)} for side in (references, captions))
    expected = 100 * Cider().compute_score(truth, guess)[1]

    monkeypatch.setattr(sys.modules["osic_jax.workflows.report.run_page"], "insights", lambda *_: [])
    monkeypatch.setattr("osic_jax.workflows.evaluate.caption_records", lambda *_: captions)
    shown = badges(write_report(copy, {"data.path": data}, val_captions=captions).read_text())
    assert (shown[0], shown[-1]) == (round(expected.max()), round(expected.min()))
    stored = json.loads((copy / "config.json").read_text())
    stored["config"]["data"]["path"] = str(data)  # A report shows only the scores on the run's own data.
    (copy / "config.json").write_text(json.dumps(stored))
    scores = evaluate(copy, "val", metrics=["diversity"])
    assert (scores["CIDEr"], scores["mean_length"]) == pytest.approx((expected.mean(), 18 / 7))
    assert "Scored by character" in write_report(copy, val_captions=captions).read_text()


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")
def test_in_a_browser_every_picture_shows_and_nothing_overflows(run, tmp_path):
    (tmp_path / "frames.html").write_text(
        f"""<iframe width=360 src="{(run / "report.html").as_uri()}"></iframe>
        <iframe width=1400 src="{(run / "report.html").as_uri()}"></iframe>
        <script>onload = () => document.title = JSON.stringify([0, 1].map(i => frames[i].document).map(page => [
          page.images.length > 20, [...page.images].filter(image => !image.naturalWidth).length,
          page.documentElement.scrollWidth - page.documentElement.clientWidth, page.title.split(" ")[0]]))</script>"""
    )
    options = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    options += " --disable-component-update --allow-file-access-from-files --dump-dom"
    options += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        BROWSER,
        *options.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "frames.html").as_uri(),
    ]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert json.loads(re.search("<title>(.*)</title>", page)[1]) == [[True, 0, 0, "run"]] * 2


def test_correlations_are_the_cosines_of_centred_tokens():
    x = np.random.default_rng(0).normal(3, 1, (1, 2, 2, 6)).astype(np.float32)
    tokens = x.reshape(4, 6) - x.mean((0, 1, 2))
    expected = [[a @ b / np.linalg.norm(a) / np.linalg.norm(b) for b in tokens] for a in tokens]
    np.testing.assert_allclose(jax.jit(correlations)(x)[0], expected, atol=1e-5)


def test_a_words_attention_map_is_the_weight_that_each_place_has_in_it(random_params):
    """With one head, moving a place's value moves a word's logits in proportion to that place's weight."""
    blueprint = Blueprint(lambda rngs: Decoder(9, 8, 1, 8, 1, rngs=rngs))
    decoder = blueprint.bind(jax.device_put(random_params(blueprint)))
    ((keys, values),) = decoder.read(np.random.default_rng(0).normal(size=(1, 4, 8)).astype(np.float32))
    tokens, positions = np.array([[1, 5, 6]]), np.array([[0, 1, 2]])
    pull = jax.jit(jax.grad(lambda v: decoder([(keys, v)], tokens, positions)[0, 2, 7]))(values)[0, 0, :, 0]
    maps = jax.jit(functools.partial(decoder.attention_maps, [(keys, values)]))(tokens, positions)
    np.testing.assert_allclose(maps[0, 2], pull / pull.sum(), atol=1e-5)


def test_figure_5_has_a_line_a_mode():
    def result(cider, **overrides):
        row = SimpleNamespace(overrides={f"model.ddr.{key}": value for key, value in overrides.items()})
        return SimpleNamespace(row=row, mean=lambda _: cider)

    rows = [
        result(3, mode="spatial", layers=2),
        result(1, mode="spatial", layers=0),
        result(None, mode="channel", layers=1),
    ]
    assert by_layers(rows) == {"spatial": [(0, 1), (2, 3)]}
    assert by_layers([*rows, result(1, layers=0)]) == {}
