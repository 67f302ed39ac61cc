"""A user's own embedding, decoder, extra loss and logger, and training only some of the weights."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from rig import recipe_of
from tiny import TINY_SCST, flags, lines_of

from osic_jax import Captioner, Dinov2Config, OsicError, train
from osic_jax.cli import main
from osic_jax.data.packing import pack
from osic_jax.decoding.beam import beam_search
from osic_jax.inference.search import decoding_task
from osic_jax.model.osic import token_axes
from osic_jax.model.user_modules import teacher_forced
from osic_jax.runs.folder import RunFolder
from osic_jax.text.tokens import END, PAD, SPECIAL_WORDS, START, SpecialIds
from osic_jax.text.words import Vocabulary

EXAMPLES = {
    "model.embedding.name": "examples.embedding:Resampler",
    "model.embedding.options.tokens": 3,
    "model.decoder.name": "examples.decoder:AttentionLSTM",
}
Z_LOSS = {"train.extra_loss": "examples.extra_loss:z_loss", "train.extra_loss_options.weight": 0.01}
LAB = """
import json
import jax.numpy as jnp
from flax import nnx

class Sums(nnx.Module):
    '''A causal decoder with nothing but the call.'''
    def __init__(self, vocabulary_size, width, *, rngs):
        self.embed = nnx.Embed(vocabulary_size, width, rngs=rngs)
        self.out = nnx.Linear(width, vocabulary_size, rngs=rngs)
    def __call__(self, memory, tokens, key):
        return self.out(jnp.sin(3 * self.embed(tokens).cumsum(1) + memory.mean(1, keepdims=True)))

class Peeking(Sums):
    def __call__(self, memory, tokens, key):
        return self.out(self.embed(tokens).mean(1, keepdims=True) + self.embed(tokens))

class LastOnly(Sums):
    def __call__(self, memory, tokens, key): return super().__call__(memory, tokens, key)[:, -1]

class Grid(nnx.Module):
    def __init__(self, sights, width, *, rngs): pass
    def __call__(self, grids, key): return grids[-1]

def per_token(): return lambda outputs: outputs.weights
def to_file(config, workdir, fail_at=0):
    def log(line):
        assert line["step"] != fail_at, "the server is down"
        with open(workdir / f"seed{config.seed}.jsonl", "a") as file:
            print(json.dumps(line), file=file)
    return log
"""


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch):
    (tmp_path / "slots_lab.py").write_text(LAB)
    (tmp_path / "examples").symlink_to(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("slots_lab", None)


def test_a_run_with_the_examples_sweeps_resumes_reports_exports_and_does_scst(tiny, capsys, without_java):
    Path("sweep.json").write_text(json.dumps({"own": EXAMPLES | Z_LOSS | {"train.cells": 2}}))
    command = ["sweep", "sweep.json", "--config", "cpu_xe", "--workdir", "s", *flags(tiny)]
    assert main([*command, "--config.train.max_steps=6"]) == main([*command, "--config.train.max_steps=24"]) == 0
    assert "Resuming from step 6" in capsys.readouterr().err
    run, picture = Path("s/runs/own-seed42"), f"{tiny['data.path']}/images/0.png"
    first, *_, last = lines_of(run)
    assert last["loss"] < 0.8 * first["loss"] and 0 < first["extra_loss"] < first["loss"]

    assert main(["export", "--model", str(run), "--out", "e"]) == 2
    assert "examples.decoder:AttentionLSTM, examples.embedding:Resampler" in capsys.readouterr().err
    assert main(["export", "--model", str(run), "--out", "e", "--trust-code"]) == 0
    assert main(["report", "--workdir", str(run), "--trust-code"]) == 0
    assert Captioner.load("e", trust_code=True)(picture) == Captioner.load(run, trust_code=True)(picture)

    scst = TINY_SCST | Z_LOSS | {"train.init_from": run, "train.max_steps": 1}
    line = lines_of(train("cpu_scst", "scst", scst, trust_code=True))[-1]
    assert line["reward"] > 0 and line["extra_loss"] > 0 and line["gradient_norm"] > 0


@pytest.mark.parametrize("name", ["slots_lab:Sums", "examples.decoder:AttentionLSTM"])
def test_packed_training_and_beam_search_give_the_modules_own_logits(name, random_params):
    recipe = recipe_of("cpu_xe", {"model.decoder.name": name, "model.width": 8}, Dinov2Config(4, 4, 1, 4, 2, 2))
    recipe = replace(recipe, tokenizer=Vocabulary([*SPECIAL_WORDS, *"abcde"]))
    blueprint = recipe.blueprint()
    params = random_params(blueprint)
    memory = np.random.default_rng(0).normal(size=(2, 3, 8)).astype(np.float32)
    assert sorted(token_axes(recipe.model).values()) == [0, 0, 1]

    @jax.jit
    def own_logits(captions):
        inputs = jax.numpy.pad(captions[..., :-1], ((0, 0), (0, 0), (1, 0)), constant_values=START)
        module = blueprint.bind(params).decoder.module
        return jax.vmap(lambda tokens: module(memory, tokens, None), 1, 1)(inputs)

    def search():
        return beam_search(decoding_task(blueprint.bind(params).decoder, memory, SpecialIds(), 4, 3))

    tokens, log_probs, _ = jax.device_get(jax.jit(search)())
    weights = np.exp(own_logits(tokens))
    weights[..., list(SpecialIds().banned)] = weights[:, :, 0, END] = 0
    chosen = np.take_along_axis(weights / weights.sum(-1, keepdims=True), tokens[..., None], -1)[..., 0]
    np.testing.assert_allclose(log_probs, np.log(np.where(tokens == PAD, 1, chosen)).sum(-1), atol=1e-4)

    captions = np.array([[[4, 5, END, PAD], [6, 7, 8, 4], [5, END, PAD, PAD]], [[7, END, PAD, PAD], *[[PAD] * 4] * 2]])
    rows = pack(captions, 11)
    decoder = blueprint.bind(params).decoder
    found = jax.jit(lambda: teacher_forced(decoder, memory, rows.inputs, rows.positions, None, (3, 4)))()
    np.testing.assert_allclose(found[rows.targets != PAD], own_logits(captions)[captions != PAD], atol=1e-5)


def test_pixel_shuffle_maps_each_square_of_patches_to_one_token(random_params):
    options = {"model.embedding.name": "pixel_shuffle", "model.width": 8, "model.backbone.grid": 0}
    blueprint = recipe_of("cpu_xe", options, Dinov2Config(4, 4, 1, 8, 2, 4)).blueprint()
    params = random_params(blueprint)
    sight = np.random.default_rng(0).normal(size=(1, 4, 4, 4))
    squares = [sight[0, row : row + 2, column : column + 2].ravel() for row in (0, 2) for column in (0, 2)]
    expected = np.array(squares) @ params["embedding.out.kernel"]
    np.testing.assert_allclose(blueprint.bind(params).embedding([sight])[0], expected, atol=1e-5)


def test_only_what_is_trainable_moves_and_the_rest_is_stored_once(tiny):
    overrides = tiny | {"train.trainable": "decoder.layers.0.mlp.*, backbone.norm.*", "model.backbone.frozen": False}
    first = RunFolder(train("cpu_xe", "run", overrides | {"train.max_steps": 1})).checkpoints.resume()
    run = RunFolder(train("cpu_xe", "run", overrides | {"train.max_steps": 3}))
    last = run.checkpoints.resume()
    moved = {path for path, value in last.params.items() if not np.array_equal(value, first.params[path])}
    assert moved == {path for path in last.params if path.startswith(("decoder.layers.0.mlp.", "backbone.norm."))}
    assert moved == {path for group in last.optimiser.values() for path in group["mu"]}

    (frozen,) = Path("run/checkpoints").glob("frozen-*")
    assert "decoder.words" not in Path("run/checkpoints/3/params/_METADATA").read_text()
    frozen.write_bytes(frozen.read_bytes()[:-1] + b"x")
    with pytest.raises(OsicError, match=f"{frozen.name} is missing or damaged"):
        Captioner.load("run")


def test_a_logger_gets_every_line_and_its_failure_ends_no_run(tiny, xe_run, capsys):
    logging = {"train.logger": "slots_lab:to_file", "train.logger_options.fail_at": 5, "train.max_steps": 6}
    run = train("cpu_xe", "run", tiny | logging)
    ours = [line for line in (run / "metrics.jsonl").read_text().splitlines() if json.loads(line)["step"] != 5]
    assert (run / "seed42.jsonl").read_text().splitlines() == ours and lines_of(run) == lines_of(xe_run)[:3]
    assert "The logger slots_lab:to_file, in" in capsys.readouterr().err
    assert main(["export", "--model", "run", "--out", "e"]) == 0 and "to_file" not in Path("e/config.json").read_text()


def test_the_example_logger_writes_an_offline_run(tiny, xe_run, tmp_path, monkeypatch):
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = train("cpu_xe", "run", tiny | {"train.logger": "examples.logger:WeightsAndBiases", "train.max_steps": 1})
    sys.modules["wandb"].teardown()
    (stored,) = run.glob("wandb/offline-run-*/*.wandb")
    assert repr(lines_of(run)[0]["loss"]).encode() in stored.read_bytes()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.decoder.name": "slots_lab:LastOnly"}, r"decoder slots_lab:LastOnly gave \(2, 4\) .* \(2, 10, 4\)"),
        ({"model.decoder.name": "slots_lab:Peeking"}, "decoder slots_lab:Peeking is not causal"),
        ({"model.embedding.name": "slots_lab:Grid"}, r"embedding slots_lab:Grid gave \(2, 8, 8, 8\) .* \(2, 64, 16\)"),
        ({"model.embedding.name": "pixel_shuffle", "model.embedding.options.factor": 3}, "must divide"),
        ({"train.extra_loss": "slots_lab:per_token"}, "extra loss slots_lab:per_token gave shape .* a scalar"),
        ({"train.logger": "slots_lab:per_token"}, "logger slots_lab:per_token: TypeError"),
        ({"train.trainable": "decoder"}, "decoder matches no parameter. They include backbone"),
        ({"train.trainable": "backbone.*"}, "matches only the backbone, which is frozen"),
    ],
)
def test_a_fault_is_named_before_features_are_extracted(tiny, overrides, message, monkeypatch):
    monkeypatch.delattr("osic_jax.training.loop.inputs_of")
    with pytest.raises(OsicError, match=message):
        train("cpu_xe", "run", tiny | overrides)
