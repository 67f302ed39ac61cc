"""A user's own family. The code under test is the one that docs/backbones.md prints, and examples/backbone.py."""

import dataclasses
import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from tiny import write_dinov2

from osic_jax import Captioner, OsicError, train
from osic_jax.cli import main
from osic_jax.config import BackboneOptions
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import Blueprint, Role
from osic_jax.pretrained.backbones import backbone_from_json, backbone_to_json, load_pretrained, starting_backbone
from osic_jax.runs.folder import RunFolder

CODE = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/backbones.md").read_text(), re.S)[1]


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Writes lab.py, perhaps with one change, and gives the options that name it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new="", name="lab:Small", **options):
        assert old in CODE
        (tmp_path / "lab.py").write_text(CODE.replace(old, new) + "\nAlias = Small\n")
        sys.modules.pop("lab", None)
        return BackboneOptions(name, tuple(sorted(options.items())), pretrained="weights" in options)

    yield write
    sys.modules.pop("lab", None)


def blueprint_of(config):
    return Blueprint(lambda rngs: config.build(Compute(), rngs))


def test_a_run_unfreezes_it_and_opens_only_with_consent(lab, tiny):
    lab()
    backbone = {"name": "lab:Small", "pretrained": False, "frozen": False, "image_size": 32, "options.width": 5}
    overrides = tiny | {f"model.backbone.{key}": value for key, value in backbone.items()} | {"train.frozen_epochs": 1}
    kernels = []
    for steps in (6, 8):  # One epoch on cached features, then a resume that trains the backbone.
        train("cpu_xe", "run", overrides | {"train.max_steps": steps})
        kernels.append(RunFolder("run").checkpoints.weights("last").params["backbone.module.convs.0.kernel"])
    assert kernels[0].shape == (3, 3, 3, 5)
    assert not np.array_equal(*kernels)
    assert main(["export", "--model", "run", "--out", "export", "--trust-code"]) == 0
    sys.modules.pop("lab")
    with pytest.raises(OsicError, match="lab:Small"):
        Captioner.load("export")
    assert "lab" not in sys.modules
    picture = f"{tiny['data.path']}/images/0.png"
    exported, trained = (Captioner.load(model, trust_code=True).describe([picture]) for model in ("export", "run"))
    assert list(exported) == list(trained)


def test_a_stored_one_keeps_its_fields_and_names_no_code(lab):
    config = starting_backbone(options := lab(mean=(0.1, 0.2, 0.3)))[0]
    text = json.dumps(backbone_to_json(config))
    assert "lab" not in text
    assert backbone_from_json(json.loads(text), options) == config
    assert backbone_from_json(json.loads(text), lab("width: int = 32", "width: int = 7")).sights == config.sights
    with pytest.raises(OsicError, match="unknown family"):
        backbone_from_json(json.loads(text), BackboneOptions())
    with pytest.raises(OsicError, match="unknown family"):
        backbone_from_json({"family": "lab:Small"}, options)


def test_its_repr_tells_apart_what_computes_differently(lab):
    changes = [{}, {"name": "lab:Alias"}, {"width": 3}, {"old": "gelu", "new": "relu"}]
    reprs = [repr(starting_backbone(lab(**change))[0]) for change in changes]
    assert len(set(reprs)) == len(changes)
    # A class without a repr of its own prints its address.
    first, second = (starting_backbone(lab("frozen=True", "frozen=True, repr=False"))[0] for _ in range(2))
    assert repr(first) == repr(second)
    assert str(Path.cwd()) not in repr(first)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "lab:Missing"}, "can't be imported"),
        ({"name": "lab:Net"}, "must be a dataclass"),
        ({"old": "    std: tuple", "new": "    spread: tuple"}, "fields image_size, mean and std"),
        ({"depth": 3}, "unexpected keyword argument 'depth'"),
        ({"std": 0}, "three positive numbers"),
        ({"image_size": 56}, "a multiple of the last"),
        ({"old": "    mean:", "new": "    act: object = print\n    mean:"}, "a field that a run can't store"),
        ({"old": "return Net(self.width, rngs)", "new": "return 3"}, "must give an nnx.Module"),
        ({"old": "return Net(self.width, rngs)", "new": "return 1 / 0"}, r"lab.py, line \d+: ZeroDivisionError"),
        ({"old": "conv(pixels)", "new": "conv(pixels if key is None else 1 / 0)"}, r"line \d+: ZeroDivisionError"),
        ({"old": "(1, 2, 3, 4)", "new": "(2, 3, 4, 5)"}, r"gave \[\(2, 32, 32, 32\).*must give \[\(2, 16, 16, 32\)"),
    ],
)
def test_a_fault_is_named_at_the_start(lab, change, message):
    with pytest.raises(OsicError, match=f"The backbone lab:.*{message}"):
        starting_backbone(lab(**change))


def test_weights_under_its_own_names_load_with_their_statistics(lab, tmp_path, random_params):
    with pytest.raises(OsicError, match=r"has no weights.*pretrained=False"):
        starting_backbone(dataclasses.replace(lab(), pretrained=True))
    params = random_params(blueprint_of(starting_backbone(lab())[0]))
    safetensors.numpy.save_file({k.removeprefix("module."): v for k, v in params.items()}, "model.safetensors")
    stated = {"input_size": [3, 32, 32], "std": [1, 2, 3], "interpolation": "bilinear"}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": stated}))
    config, weights = starting_backbone(options := lab(weights=str(tmp_path)))
    assert (config.image_size, config.std, config.resize_filter) == (32, (1, 2, 3), "bilinear")
    stored = backbone_to_json(config)
    assert backbone_from_json(stored, options) == config
    del stored["resize_filter"]  # As in format 2.
    assert backbone_from_json(stored, options).resize_filter == "bicubic"
    np.testing.assert_equal(weights, params)
    with pytest.raises(OsicError, match=r"convs.0.bias has shape \(32,\), not \(4,\)"):
        starting_backbone(lab(weights=str(tmp_path), width=4))


def test_a_built_in_family_is_a_component_too(tmp_path):
    options = BackboneOptions("osic_jax.pretrained.dinov2:DINOV2", (("weights", write_dinov2(tmp_path)),))
    expected = {f"module.{name}": value for name, value in load_pretrained(str(tmp_path))[1].items()}
    np.testing.assert_equal(starting_backbone(options)[1], expected)


def test_the_example_runs_and_its_statistics_are_not_trained(random_params):
    """tests/parity holds it to timm, with the real weights."""
    options = (("depths", (1, 1, 1, 1)), ("width", 2))
    config = starting_backbone(BackboneOptions("examples.backbone:resnet", options, False, 32))[0]
    blueprint = blueprint_of(config)
    params = {name: np.abs(value) for name, value in random_params(blueprint).items()}
    sights = jax.jit(lambda params: blueprint.bind(params)(np.ones((1, 32, 32, 3))))(params)
    assert [sight.shape[2:] for sight in sights] == [(8, 2), (4, 4), (2, 8), (1, 16)]
    assert all(np.isfinite(sight).all() for sight in sights)
    assert {name.rpartition(".")[2] for name in blueprint.paths(Role.STATISTIC)} == {"mean", "var"}
