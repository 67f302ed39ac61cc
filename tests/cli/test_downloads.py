"""Only training may start COCO's download."""

import json
from unittest import mock

import pytest

from osic_jax.cli import main
from osic_jax.data.sources.readers import tfds
from osic_jax.errors import OsicError

COCO = "tfds:coco_captions:absent"


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.json", "b.json"):
        (tmp_path / name).write_text(json.dumps({"1": "a dog"}))
    prepare = mock.Mock(side_effect=OsicError("The download would start here."))
    monkeypatch.setattr(tfds, "_prepare", prepare)
    return prepare


@pytest.mark.parametrize(
    "command",
    [
        f"check-data {COCO}",
        f"score a.json --references {COCO}",
        f"compare a.json b.json --references {COCO}",
        f"eval --model flickr8k-dinov2 --config.data.path={COCO}",
    ],
)
def test_other_commands_refuse_and_say_what_to_do(prepare, command, capsys):
    assert main(command.split()) == 2
    assert f"train with --config.data.path={COCO} first" in capsys.readouterr().err
    prepare.assert_not_called()


def test_training_downloads(prepare):
    assert main(f"--config demo_xe --workdir run --config.data.path={COCO}".split()) == 2
    prepare.assert_called_once()
