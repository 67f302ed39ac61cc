"""A user's own refiner, reward and metric, through every command."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from tiny import TINY_SCST, flags, lines_of

from osic_jax import Captioner, OsicError, evaluate, train
from osic_jax.cli import main
from osic_jax.runs.folder import RunFolder

REFINER, REWARD, METRIC = (
    "examples.refiner:GatedConvolution",
    "examples.reward:without_repeats",
    "examples.metric:colours",
)
LAB = """
import jax.numpy as jnp
from flax import nnx

class Normed(nnx.Module):
    def __init__(self, width, *, rngs):
        self.norm, self.drop = nnx.BatchNorm(width, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.calls, self.fixed = nnx.Variable(jnp.int32(0)), jnp.full(width, 3.0)
    def __call__(self, x, key):
        self.calls[...] += key is not None
        return self.drop(self.norm(x)) * self.fixed

class Halving(nnx.Module):
    def __init__(self, width, *, rngs): pass
    def __call__(self, x, key): return x[:, ::2]

class Raising(Halving):
    def __call__(self, x, key): return x + {}["oops"]

def one_number(references): return lambda images, captions: 1.0
def not_finite(references): return lambda images, captions: [float("nan")] * len(captions)
def tiring(references):
    calls = iter(range(3))
    return lambda images, captions: jnp.full(len(captions), next(calls)) + 1.0
def a_list(captions, references, images): return [1.0]
def cider_again(captions, references, images): return {"CIDEr": 1.0}
"""


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch):
    (tmp_path / "lab.py").write_text(LAB)
    (tmp_path / "examples").symlink_to(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("lab", None)


def test_a_run_with_a_refiner_sweeps_resumes_reports_and_exports(tiny, capsys, without_java):
    row = [f"model.ddr.mode={REFINER}", "model.ddr.layers=1", "model.ddr.options.size=1"]
    Path("sweep.json").write_text(json.dumps({"gated": row}))
    command = ["sweep", "sweep.json", "--config", "cpu_xe", "--workdir", "s", "--metrics", METRIC, *flags(tiny)]
    assert main([*command, "--config.train.max_steps=6"]) == main([*command, "--config.train.max_steps=12"]) == 0
    assert "Resuming from step 6" in capsys.readouterr().err and "colours confirmed" in Path("s/table.csv").read_text()
    run, picture = "s/runs/gated-seed42", f"{tiny['data.path']}/images/0.png"
    assert RunFolder(run).checkpoints.weights().params["refiners.0.module.mix.kernel"].shape == (1, 1, 16, 16)

    scst = ["--config", "cpu_scst", *flags(TINY_SCST), "--config.train.max_steps=1", "--config.train.init_from=e"]
    for arguments in (
        ["report", "--workdir", run],
        ["report", "--workdir", "s"],
        ["export", "--model", run, "--out", "e"],
        ["caption", "--model", "e", picture],
        ["eval", "--model", "e", f"--config.data.path={tiny['data.path']}"],
        [*scst, f"--config.data.path={tiny['data.path']}"],
    ):
        sys.modules.pop("examples.refiner", None)
        assert main(arguments) == 2 and "examples.refiner" not in sys.modules, arguments
        assert f"would import and run this code: {REFINER}" in capsys.readouterr().err
        assert main([*arguments, "--trust-code"]) == 0, capsys.readouterr().err
    assert "colours confirmed" in Path(run, "report.html").read_text()
    assert Captioner.load("e", trust_code=True)(picture) == Captioner.load(run, trust_code=True)(picture)


def test_eval_and_score_give_a_metric_the_same(tiny, xe_run, capsys, without_java):
    scores = evaluate(shutil.copytree(xe_run, "run"), metrics=[METRIC])
    assert main(["score", "run/eval/test/captions.json", "--references", tiny["data.path"], "--metrics", METRIC]) == 0
    assert scores["colours"] > 0 and f"  {scores['colours confirmed']:.4g}\n" in capsys.readouterr().out


def test_state_that_is_no_parameter_follows_the_module_and_not_the_optimiser(tiny):
    overrides = tiny | {"model.ddr.mode": "lab:Normed", "model.ddr.layers": 1, "train.micro_batches": 2}
    train("cpu_xe", "run", overrides | {"train.max_steps": 2})
    saved = RunFolder(train("cpu_xe", "run", overrides | {"train.max_steps": 3})).checkpoints.resume()
    own = {name.removeprefix("refiners.0.module."): x for name, x in saved.params.items() if "refiners" in name}
    assert own["calls"] == 6 and (own["fixed"] == 3).all() and np.abs(own["norm.mean"]).max() > 0.1
    trained = [name for name in saved.optimiser["head"]["mu"] if "refiners" in name]
    assert trained == ["refiners.0.module.norm.bias", "refiners.0.module.norm.scale"]


def test_a_reward_that_is_cider_trains_as_the_built_in_one_does(xe_run):
    Path("same.py").write_text(
        "from osic_jax import CiderD\n"
        "def make(references, scale):\n"
        "    cider = CiderD([[text.split() for text in texts] for texts in references], end_token=True)\n"
        "    def reward(images, captions):\n"
        "        words = [caption.split() for caption in captions]\n"
        "        lengths = [len(each) for each in words]\n"
        "        ids = [[*cider.word_ids(each), *[0] * (10 - len(each))] for each in words]\n"
        "        return scale * cider.score_ids(images, ids, lengths, [n < 10 for n in lengths])\n"
        "    return reward\n"
    )
    common = TINY_SCST | {"train.init_from": xe_run, "train.max_steps": 5}
    own = lines_of(train("cpu_scst", "own", common | {"scst.reward": "same:make", "scst.options.scale": 1}))
    assert own[-1].pop("val_reward") > 0
    own[-1]["reward/cider"] = own[-1].pop("reward/same:make")
    assert own[-1] == pytest.approx(lines_of(train("cpu_scst", "built_in", common))[-1], rel=1e-3, abs=1e-5)
    assert Captioner.load("own")  # Captioning imports no reward, so it needs no trust.
    with pytest.raises(OsicError, match=r"scst\.options\.scale: 1 in the run, 2 now"):
        train("cpu_scst", "own", common | {"scst.reward": "same:make", "scst.options.scale": 2})


def test_a_reward_that_raises_in_a_step_is_named_and_nothing_later_is_saved(xe_run):
    with pytest.raises(OsicError, match=r"reward lab:tiring, in .*lab\.py, line \d+: StopIteration"):
        train("cpu_scst", "run", TINY_SCST | {"train.init_from": xe_run, "scst.reward": "lab:tiring"})
    assert RunFolder("run").checkpoints.steps() == [0] and lines_of(Path("run"))[-1]["reward"] == 2


def test_the_example_reward_and_metric():
    from examples.metric import colours
    from examples.reward import without_repeats

    references = [["a red dog runs"], ["the blue cat"]]
    captions = ["a red dog a red dog", "the green cat"]
    penalised, plain = (without_repeats(references, fine)([0, 1], captions) for fine in (0.5, 0))
    assert np.subtract(plain, penalised) == pytest.approx([1, 0]) and min(plain) > 0
    assert colours(captions, references, [None] * 2) == {"colours": 1, "colours confirmed": 50}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.ddr.mode": "nowhere:Thing"}, "refiner nowhere:Thing can't be imported.*No module named 'nowhere'"),
        ({"model.ddr.mode": "lab:Absent"}, "refiner lab:Absent can't be imported.*Absent"),
        ({"model.ddr.mode": "lab:Halving"}, r"refiner lab:Halving gave \(2, 32, 16\) .* must give \(2, 64, 16\)"),
        ({"model.ddr.mode": "lab:Raising"}, r"refiner lab:Raising, in .*lab\.py, line 18: KeyError: 'oops'"),
        ({"model.ddr.mode": "lab:Normed", "model.ddr.options.depth": 2}, "refiner lab:Normed.*argument 'depth'"),
        ({"model.ddr.options.depth": 2}, "model.ddr.mode=cascade takes no options"),
        ({"scst.reward": "lab:one_number"}, r"reward lab:one_number gave shape \(\) for 3 captions"),
        ({"scst.reward": "lab:not_finite"}, "reward lab:not_finite gave no finite number"),
    ],
)
def test_a_faulty_component_is_named_before_features_are_extracted(tiny, xe_run, overrides, message, monkeypatch):
    monkeypatch.delattr("osic_jax.training.loop.inputs_of")
    with pytest.raises(OsicError, match=message):
        if "scst.reward" in overrides:
            train("cpu_scst", "run", TINY_SCST | overrides | {"train.init_from": xe_run})
        else:
            train("cpu_xe", "run", tiny | overrides | {"model.ddr.layers": 1})


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("lab:a_list", "must give {name: float}"),
        ("lab:cider_again", "gives CIDEr, which is taken"),
        ("x", "no metric x"),
    ],
)
def test_a_faulty_metric_is_named_before_captioning(xe_run, metric, message):
    with pytest.raises(OsicError, match=message):
        evaluate(shutil.copytree(xe_run, "run"), metrics=[metric])
    assert not Path("run/eval").exists()
