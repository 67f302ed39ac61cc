import json

import pytest
from data_builders import ids, picture, write

from osic_jax.cli import main
from osic_jax.config import Config, DataOptions
from osic_jax.config.inheritance import inherit
from osic_jax.data.sources.dataset import open_dataset, with_extra_train
from osic_jax.errors import OsicError


def table(root, splits, column="caption"):
    """The same file names in every data set, and other pictures."""
    rows = "".join(f"{n}.jpg,a cat {n},{split}\n" for n, split in enumerate(splits))
    pictures = {f"{n}.jpg": picture((root.name, n)) for n in range(len(splits))}
    return str(write(root, {"captions.csv": f"image,{column},split\n{rows}", **pictures}))


def test_only_training_splits_join_and_ids_stay_unique(tmp_path):
    first = table(tmp_path / "first", ["train", "train", "val", "test"], "words")
    with_splits = table(tmp_path / "second", ["train", "val", "test"])
    without = table(tmp_path / "third", [""] * 20)
    options = DataOptions(first, extra_train=f"{with_splits}, {without}", caption_column="words")
    found = ids(with_extra_train(open_dataset(options), options))
    assert (found["val"], found["test"]) == (["2.jpg"], ["3.jpg"])
    assert len(found["train"]) == len(set(found["train"])) == 2 + 1 + 20


def test_check_data_counts_them_and_names_the_key_of_a_bad_path(tmp_path, capsys):
    first, second = table(tmp_path / "a", ["train", "val"]), table(tmp_path / "b", [""] * 3)
    assert main(["check-data", first, "--json", f"--config.data.extra_train={second}"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["splits"]["train"]["images"] == 4 and f"3 training images from {second}" in str(report["notes"])
    assert main(["check-data", first, "--config.data.extra_train=nowhere"]) == 2
    assert "nowhere, of data.extra_train" in capsys.readouterr().err


def test_its_paths_are_stored_absolute_inherited_by_scst_and_not_exported(tmp_path, monkeypatch):
    (tmp_path / "a,b/more").mkdir(parents=True)
    (tmp_path / "more").mkdir()
    monkeypatch.chdir(tmp_path)
    given = Config.of({"data.path": "demo:shapes", "data.extra_train": "more,demo:shapes"})
    config = given.with_absolute_paths()
    assert config.data.extra_paths == [str(tmp_path / "more"), "demo:shapes"]
    assert inherit(Config.of({"train.objective": "scst"}), config).data.extra_train == config.data.extra_train
    assert config.without_paths().data.extra_train == "more,demo:shapes"
    assert config.without_paths().without_data().data.extra_train == ""
    monkeypatch.chdir(tmp_path / "a,b")
    with pytest.raises(OsicError, match="commas"):
        given.with_absolute_paths()
