"""A program written against a release works in every later one. Never edit a release's file; add new ones."""

import json
from pathlib import Path

import pytest
from surface import surface

import osic_jax

# Where a bundled config differs from a release's. CHANGELOG.md has the upgrade step of each.
SAMPLER = {"scst.sampler", "scst.temperature"}
FINETUNE = {"train.init_from", "train.epochs", "train.patience", "train.average", "train.cells"}
CHANGED = {"coco_scst": SAMPLER, "flickr8k_scst": SAMPLER, "flickr30k_scst": SAMPLER, "finetune": FINETUNE}


@pytest.fixture(scope="module")
def now():
    return surface()


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.json")), ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_commands_keep_their_flags_and_ask_for_no_more(released, now):
    for command, flags in released["commands"].items():
        for flag, was in flags.items():
            found = now["commands"][command][flag]
            assert (found["nargs"], found["default"]) == (was["nargs"], was["default"]), (command, flag)
            assert not found["choices"] or set(was["choices"]) <= set(found["choices"]), (command, flag)
        required = {flag for flag, found in now["commands"][command].items() if found["required"]}
        assert required <= {flag for flag, was in flags.items() if was["required"]}, command


def test_keys_keep_their_defaults_and_types(released, now):
    for name, default in released["keys"].items():
        assert (now["keys"][name], type(now["keys"][name])) == (default, type(default)), name


def test_bundled_configs_and_sweeps_stay(released, now):
    assert set(released["sweeps"]) <= set(now["sweeps"])
    for name, was in released["configs"].items():
        found = now["configs"][name]
        changed = {key for key in released["keys"] if found.get(key) != was.get(key)}
        assert changed <= CHANGED.get(name, set()), name


def test_every_call_that_worked_still_binds_the_same(released, now):
    assert all(hasattr(osic_jax, name) for name in released["names"])
    for name, was in released["signatures"].items():
        found = now["signatures"][name]
        by_position = [each for each in was if each[1] != "KEYWORD_ONLY"]
        assert found[: len(by_position)] == by_position, name
        assert all(each in found for each in was), name
        assert all(each in was or each[2] != "<required>" for each in found), name
