import copy

import pytest
from ml_collections import ConfigDict

from osic_jax import OsicError, load_config
from osic_jax.config import Config, parse, resolve
from osic_jax.config.inheritance import changes, inherit

SOURCE = Config.of({"data.path": "/data", "data.max_words": 12, "decode.beam_size": 3, "model.width": 64})


@pytest.mark.parametrize(
    "passed_on", [lambda config: config, copy.deepcopy, lambda config: config.copy_and_resolve_references()]
)
def test_scst_keeps_a_value_from_its_file_even_if_that_is_the_default(passed_on):
    config = load_config("coco_scst")
    config.decode.beam_size = 2
    found = inherit(resolve(passed_on(config), {}), SOURCE)
    assert (found.decode.beam_size, found.data.max_words, found.data.path, found.model.width) == (2, 12, "/data", 64)


def test_a_plain_config_means_the_keys_that_it_has_unless_it_has_them_all():
    few = ConfigDict({"train": {"objective": "scst"}, "decode": {"beam_size": 2}})
    assert inherit(resolve(few, {}), SOURCE).decode.beam_size == 2
    assert inherit(resolve(ConfigDict(load_config("coco_scst").to_dict()), {}), SOURCE).data.path == "/data"


def test_memory_keys_are_left_to_the_run_unless_they_are_given():
    config = load_config("coco_xe")
    assert resolve(config, {}).asked_memory == (None, None)
    config.train.remat = False
    assert resolve(config, {"train.micro_batches": 1}).asked_memory == (False, 1)


def test_options_come_from_a_file_or_the_command_line_and_survive_storing():
    config = load_config()
    config.model.ddr.mode = "lab:Gated"
    config.model.ddr.options.label = "7"
    texts = {"bias": "0.5", "sizes": "[3, 5]", "on": "true", "name": "relu", "none": "None"}
    found = resolve(config, parse({f"model.ddr.options.{k}": v for k, v in texts.items()}, from_text=True))
    expected = {"bias": 0.5, "label": "7", "name": "relu", "none": None, "on": True, "sizes": (3, 5)}
    assert dict(found.model.ddr.options) == expected
    assert Config.of(found.values) == found and not changes(Config.of(found.values), found)
    with pytest.raises(OsicError, match="must be a number, text"):
        parse({"model.ddr.options.act": print})


@pytest.mark.parametrize(("path", "images"), [("sheets/test.csv", "photos"), ("sheets", "photos"), ("new/a.csv", "")])
def test_captions_in_another_folder_are_not_matched_with_the_runs_pictures(tmp_path, path, images):
    (tmp_path / "sheets").mkdir()
    run = Config.of({"data.path": str(tmp_path / "sheets/train.csv"), "data.images": "photos"})
    overrides = {"data.path": str(tmp_path / path)}
    assert run.for_use(overrides).data.images == images
    assert inherit(resolve(load_config("finetune_scst"), overrides), run).data.images == images
    assert run.for_use(overrides | {"data.images": "given"}).data.images == "given"
