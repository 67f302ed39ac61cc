"""An objective of a user's own: `examples/distillation.py`."""

import jax
import numpy as np
import pytest
from tiny import lines_of, write_dinov2

from osic_jax import Captioner, OsicError, evaluate, train
from osic_jax.cli import main
from osic_jax.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("without_java")


@pytest.fixture
def taught(tiny, xe_run):
    objective = {"train.objective": "examples.distillation:Distillation", "train.objective_options.teacher": xe_run}
    return tiny | objective | {"train.epochs": 2}


def test_a_student_nears_its_teacher_and_its_run_is_like_any_other(taught, tmp_path):
    """The student is narrower, and its backbone reads smaller pictures."""
    student = taught | {"model.width": 8, "model.backbone.name": write_dinov2(tmp_path / "dinov2")}
    student |= {"model.backbone.image_size": 28, "train.objective_options.weight": 1.0}
    whole = train("cpu_xe", tmp_path / "whole", student)
    first, *_, last = lines_of(whole)
    assert last["kl"] < 0.6 * first["kl"] and last["loss"] == pytest.approx(4 * last["kl"], rel=1e-4)

    for steps in (6, 0):
        parts = train("cpu_xe", tmp_path / "parts", student | {"train.max_steps": steps})
    ours, theirs = (RunFolder(run).checkpoints.resume()[1:3] for run in (parts, whole))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)

    assert evaluate(whole)["images"] == 5
    assert main(["export", "--model", str(whole), "--out", str(tmp_path / "export")]) == 0
    assert Captioner.load(tmp_path / "export")(f"{taught['data.path']}/images/0.png")
    assert str(taught["train.objective_options.teacher"]) not in (tmp_path / "export/config.json").read_text()


@pytest.mark.parametrize("cached", [True, False])
def test_a_model_has_nothing_to_learn_from_itself(taught, xe_run, cached, tmp_path):
    same = {"train.init_from": xe_run, "model.dropout": 0.0, "train.max_steps": 1, "data.cache_features": cached}
    assert lines_of(train("cpu_xe", tmp_path, taught | same))[-1]["kl"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.tokenizer": "subwords"}, "has another tokenizer than the student"),
        ({"train.objective_options.teacher": None}, r"needs --config\.train\.objective_options\.teacher=MODEL"),
        ({"train.objective_options.heat": 1}, "The objective examples.distillation:Distillation.*heat"),
        ({"train.objective_options.weight": "much"}, r"distillation\.py, line \d+: TypeError"),
        ({"train.objective": "examples.reward:without_repeats"}, "must be a subclass of osic_jax.Objective"),
        ({"train.objective": "xe"}, "takes no options"),
    ],
)
def test_a_mistake_is_named_before_any_features_are_extracted(taught, overrides, message, tmp_path, monkeypatch):
    monkeypatch.delattr("osic_jax.training.loop.inputs_of")
    with pytest.raises(OsicError, match=message):
        train("cpu_xe", tmp_path, taught | overrides)
