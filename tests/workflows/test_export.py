import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from tiny import dinov2_tensors, write_dinov2

from osic_jax import Captioner, OsicError, load_config, train
from osic_jax.cli import main
from osic_jax.config import resolve
from osic_jax.files import building_folder, check_destination
from osic_jax.model.parameters import HEAD
from osic_jax.runs.documents import read_recipe
from osic_jax.runs.export import read_weights
from osic_jax.runs.trained import SHIPPED


@pytest.fixture
def pictures(tiny):
    return [f"{tiny['data.path']}/images/{i}.png" for i in range(4)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder in the hub's place: <owner>/<name>/<revision>/<file>."""

    def download(name, file, revision=None):
        path = (tmp_path / "hub" / name / (revision or "main")).resolve(strict=True) / file
        if not path.exists():
            raise huggingface_hub.errors.RemoteEntryNotFoundError(file, response=mock.Mock(headers={}, status_code=404))
        return path

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args, **kwargs: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    (tmp_path / "hub/lab/vit").mkdir(parents=True)
    write_dinov2(tmp_path / "hub/lab/vit/abc")
    (tmp_path / "hub/lab/vit/main").symlink_to("abc")
    return tmp_path / "hub"


def export(run, out, *options):
    assert main(["export", "--workdir", str(run), "--out", str(out), *options]) == 0
    return out


def described(model, pictures, **options):
    return list(Captioner.load(model, **options).describe(pictures, n_best=2))


def test_an_export_captions_exactly_as_its_run_and_names_no_folder(xe_run, tiny, pictures, tmp_path):
    out = export(xe_run, tmp_path / "new/out")
    assert described(out, pictures) == described(xe_run, pictures)
    assert tiny["data.path"] not in (out / "config.json").read_text()
    assert main(["export", "--workdir", str(xe_run), "--out", str(out)]) == 2
    with pytest.raises(OsicError, match="not a run's folder"):
        train("cpu_xe", out, tiny)

    half = export(xe_run, tmp_path / "half", "--float16")
    assert {x.dtype.name for x in safetensors.numpy.load_file(half / "model.safetensors").values()} == {"float16"}
    for ours, theirs in zip(described(half, pictures), described(out, pictures), strict=True):
        np.testing.assert_allclose(ours.log_probs, theirs.log_probs, atol=0.05)


KILLED = """
import os, pathlib, sys
from osic_jax.files import building_folder
renames = iter(range(int(sys.argv[2])))
sys.addaudithook(lambda event, _: event == "os.rename" and next(renames, None) is None and os._exit(9))
with building_folder(pathlib.Path(sys.argv[1]), "marker") as partial:
    for name in ("marker", "old"):
        (partial / name).write_text("old")
    (partial / "code/old").mkdir(parents=True)
"""


@pytest.mark.parametrize(("exists", "renames"), [(False, 0), *((True, count) for count in range(4))])
def test_an_export_that_is_killed_at_any_point_can_be_tried_again(tmp_path, exists, renames):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    assert subprocess.run([sys.executable, "-c", KILLED, out, str(renames)]).returncode == 9
    assert not (out / "marker").exists()
    check_destination(out)
    with building_folder(out, "marker") as partial:
        (partial / "marker").touch()
        (partial / "code").mkdir()
    assert sorted(os.path.relpath(path, out) for path in tmp_path.rglob("*")) == [".", "code", "marker"]
    with pytest.raises(OsicError, match="exists already"):
        check_destination(out)


def test_a_damaged_or_newer_export_is_refused(xe_run, tmp_path):
    out = export(xe_run, tmp_path / "out")
    (out / "model.safetensors").write_bytes((out / "model.safetensors").read_bytes()[:-1] + b"\x7f")
    with pytest.raises(OsicError, match="missing or damaged"):
        Captioner.load(out)
    (out / "export.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(OsicError, match="version 99"):
        Captioner.load(out)


def test_the_hubs_backbone_is_named_and_checked(hub, tiny, pictures, tmp_path):
    run = train("cpu_xe", tmp_path / "run", tiny | {"model.backbone.name": "lab/vit", "train.max_steps": 1})
    expected, out = described(run, pictures), export(run, hub / "lab/captioner/main")
    assert not any(name.startswith("backbone.") for name in safetensors.numpy.load_file(out / "model.safetensors"))
    assert described("lab/captioner", pictures) == expected

    (hub / "lab/vit/main").unlink()
    write_dinov2(hub / "lab/vit/main", dinov2_tensors(seed=1))
    assert described(out, pictures) == expected  # By its revision.
    assert json.loads((export(run, tmp_path / "copied") / "export.json").read_text())["backbone"] is None
    moved = shutil.move(hub / "lab/vit/abc", tmp_path / "by-hand")
    with pytest.raises(OsicError, match="does not hold the weights that this model was trained on"):
        Captioner.load(out)
    shutil.rmtree(hub / "lab/vit")
    with pytest.raises(OsicError, match="--backbone FOLDER"):
        Captioner.load(out)
    assert described(out, pictures, backbone=moved) == expected


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_head_fits_the_model_and_its_size_limit(monkeypatch, name):
    monkeypatch.setattr("osic_jax.runs.export._checked_files", lambda *_: None)
    monkeypatch.setattr("osic_jax.runs.export.convert_pretrained", lambda *_: (None, {}))
    recipe = read_recipe(folder := SHIPPED[name], False)
    _, params = read_weights(folder, recipe)
    head = HEAD.select(recipe.blueprint().shapes)
    assert {key: x.shape for key, x in params.items()} == {key: x.shape for key, x in head.items()}
    assert sum(file.stat().st_size for file in folder.iterdir()) < 15e6


THIRD_STAGE = {"train.epochs": 3, "scst.object_penalty": 0.5, "scst.synonyms": "chair-synonyms.txt"}


@pytest.mark.parametrize(
    ("name", "configs", "flags"),
    [("flickr8k-siglip", "siglip", {}), ("osic-swin", "osic_swin", {}), ("osic-siglip", "osic_siglip", THIRD_STAGE)],
)
def test_the_configs_are_the_shipped_models_recipes(name, configs, flags):
    shipped = read_recipe(SHIPPED[name], False).config
    first = resolve(load_config(f"{configs}_xe"), {"model.dropout": 0.2} if name == "osic-swin" else {})
    last = resolve(load_config(f"{configs}_scst"), flags)
    assert (shipped.model, shipped.decode) == (first.model, first.decode)
    incidental = {"train.init_from": f"runs/{configs}_xe", "train.precision": "auto", "train.report": True}
    assert shipped.updated(incidental).train == last.train
    assert shipped.scst == last.scst
