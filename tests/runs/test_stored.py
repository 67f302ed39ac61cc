"""What a released format stored must open in every later release. Never write these folders again; add new ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from tiny import lines_of

from osic_jax import Captioner, load_config, train
from osic_jax.config import flatten
from osic_jax.runs.documents import FORMAT_VERSION
from osic_jax.runs.familiar import Familiar
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.scores import read_evaluations
from osic_jax.workflows.improvement import read_improvement
from osic_jax.workflows.sweep.results import gather

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    """A sweep of one run (Swin, DMSE and DDR, on data whose split was drawn), its export, and what they gave."""
    return shutil.copytree(STORED / f"v{request.param}", tmp_path / "stored")


@pytest.mark.parametrize("model", ["sweep/runs/full-seed42", "export"])
def test_it_captions_as_it_did(stored, model):
    expected = json.loads((stored / "expected.json").read_text())
    (found,) = Captioner.load(stored / model).describe(stored / "data/0.png", n_best=2)
    assert found.captions == expected["captions"]
    np.testing.assert_allclose(found.log_probs, expected["log_probs"], atol=1e-3)


def test_a_run_that_names_cudnns_attention_opens_with_xlas(tmp_path):
    run = RunFolder(shutil.copytree(STORED / "v3/sweep/runs/full-seed42", tmp_path / "run"))
    stored = json.loads((run.path / "config.json").read_text())
    stored["config"]["train"]["attention"] = "cudnn"
    (run.path / "config.json").write_text(json.dumps(stored))
    assert run.recipe(False).config.train.attention == "xla"


def test_its_scores_are_read(stored):
    evaluation = read_evaluations(RunFolder(stored / "sweep/runs/full-seed42"))["test"]
    (result,) = gather(stored / "sweep")
    assert result.mean("CIDEr") == pytest.approx(np.mean(list(evaluation.cider.values()))) and result.minutes > 0


def test_it_resumes_as_it_would_have(stored):
    run = stored / "sweep/runs/full-seed42"
    values, before = flatten(json.loads((run / "config.json").read_text())["config"]), lines_of(run)
    train(load_config(), run, values | {"data.path": stored / "data", "train.max_steps": before[-1]["step"] + 2})
    assert lines_of(run)[:-1] == before
    assert lines_of(run)[-1]["loss"] == pytest.approx(
        json.loads((stored / "expected.json").read_text())["next_loss"], 1e-3
    )


def test_a_fine_tuned_run_keeps_its_start_its_sub_words_and_its_average(tmp_path):
    stored = shutil.copytree(STORED / "v2", tmp_path / "stored")
    run, expected = stored / "tuned", json.loads((stored / "expected-tuned.json").read_text())
    for step in ("0", "2"):
        (found,) = Captioner.load(run, checkpoint=step).describe(stored / "data/0.png")
        assert {"caption": found.captions[0], "log_prob": found.log_prob} == pytest.approx(expected[step], abs=1e-3)
    values = flatten(json.loads((run / "config.json").read_text())["config"])
    train(load_config(), run, values | {"data.path": stored / "data", "train.max_steps": 4})
    assert lines_of(run)[-1]["loss"] == pytest.approx(expected["next_loss"], 1e-3)


def test_a_tuned_language_model_keeps_its_rounds_its_start_and_its_base(tmp_path):
    """LoRA with a drift penalty, in its second round. Its export holds only LoRA."""
    stored = shutil.copytree(STORED / "v3", tmp_path / "stored")
    run, expected = stored / "vlm", json.loads((stored / "expected-vlm.json").read_text())
    for name, captioner in [
        ("vlm", Captioner.load(stored / "vlm-export", backbone=stored / "vlm-base")),
        ("vlm", Captioner.load(run, checkpoint="last")),
        ("vlm/rounds/1", Captioner.load(run / "rounds/1", checkpoint="last")),
    ]:
        (found,) = captioner.describe(stored / "data/0.png")
        assert found.log_prob == pytest.approx(expected[name], abs=1e-2)
    assert read_improvement(RunFolder(run)).step == 2
    values = flatten(json.loads((run / "config.json").read_text())["config"])
    train(load_config(), run, values | {"data.path": stored / "data", "train.max_steps": 4})
    assert lines_of(run)[-1]["loss"] == pytest.approx(expected["next_loss"], 1e-4)


def test_a_peft_adapter_keeps_its_prompt_its_tiles_and_its_decoding(monkeypatch):
    monkeypatch.chdir(STORED / "v3")  # Where its base is.
    (found,) = Captioner.load(STORED / "v4/adapter").describe("data/0.png")
    assert found.log_prob == pytest.approx(
        json.loads((STORED / "v4/expected-adapter.json").read_text())["log_prob"], 1e-3
    )


def test_format_4s_familiar_pictures_are_read():
    """One direction, (1, 0) in float16. The sine of the angle to it is 0.6, half way from `far` to the end."""
    familiar = Familiar.from_json([{"usual": 0.3, "far": 0.5, "directions": "ADwAAA=="}], channels=2)
    assert familiar.familiarity(np.array([4.0, 3.0])) == pytest.approx(0.5)
