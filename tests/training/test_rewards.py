"""Several rewards, GRPO and the KL term. Gradients are checked on the model whose every caption can be listed."""

import itertools
import shutil

import jax
import numpy as np
import pytest
from test_objectives import (  # noqa: F401
    CAPTIONS,
    SIGHT,
    SPECIAL,
    VOCABULARY,
    blueprint,
    features,
    flat,
    params,
    probabilities,
    reward_of,
    trainer_with,
)
from tiny import TINY_SCST, lines_of

from osic_jax import OsicError, train
from osic_jax.config import Config
from osic_jax.data.packing import pack
from osic_jax.data.pipeline import Batch
from osic_jax.data.records import ImageFile, Record
from osic_jax.devices import DeviceMesh, compiled
from osic_jax.metrics.match import open_matcher
from osic_jax.runs.checkpoints import Checkpoint
from osic_jax.runs.trained import open_model
from osic_jax.training.objectives.scst import divergence
from osic_jax.training.rewards import Rewards
from osic_jax.training.state import STARTING_WEIGHTS, Frozen

# ruff: noqa: F811


def name_length(references, pictures):
    return lambda images, captions: [len(pictures[image].name) for image in images]


def dogs(references, each=1):
    return lambda images, captions: [each * caption.count("dog") for caption in captions]


def step_gradient(params, overrides, start=None, count=6000):
    trainer = trainer_with({"train.objective": "scst", **overrides})
    batch = Batch(np.zeros((1, count), int), features(np.broadcast_to(SIGHT, (1, count, 2, 2, 4))), None, {})
    state = trainer.first_state(Checkpoint(0, params, {STARTING_WEIGHTS: start or params}, {}))
    state = jax.device_get(trainer.step(state, Frozen({}, {}), batch))
    return 10 * flat([group["mu"] for group in trainer.optimiser.moments_of(state.optimiser).values()]), state.totals


@pytest.fixture
def start(params):
    rng = np.random.default_rng(1)
    return {path: np.float32(x + rng.normal(0, 0.25, x.shape)) for path, x in params.items()}


def exact_kl(blueprint, params, start):
    ours, theirs = (probabilities(blueprint, each, 0.8) for each in (params, start))
    return ours @ (jax.numpy.log(ours) - jax.numpy.log(theirs))


def test_the_expected_divergence_and_its_gradient_are_the_exact_ones(blueprint, params, start):
    rows = pack(np.stack([CAPTIONS, CAPTIONS], 1), 6)  # Twice in a row, which must not count each other's divergence.

    def expected(params):
        logits = []
        for model in map(blueprint.bind, (params, start)):
            context = model.read(features(SIGHT.repeat(len(CAPTIONS), 0))).context
            logits.append(model.decoder(context, rows.inputs, rows.positions)[:, None])
        by_row = jax.tree.map(lambda x: x[:, None], rows)
        each = jax.vmap(lambda *row: divergence(*row, 0.8, SPECIAL))(*logits, by_row) / 2
        return jax.lax.stop_gradient(probabilities(blueprint, params, 0.8)) @ each

    value, gradient = jax.jit(jax.value_and_grad(expected))(params)
    exact_value, exact = jax.jit(jax.value_and_grad(lambda params: exact_kl(blueprint, params, start)))(params)
    assert float(value) == pytest.approx(float(exact_value), rel=1e-4) and exact_value > 0.1
    np.testing.assert_allclose(flat(gradient), flat(exact), atol=2e-5)


def test_a_step_with_two_rewards_and_a_kl_term_estimates_their_exact_gradient(blueprint, params, start):
    cider, counted = reward_of(CAPTIONS), 3 * (CAPTIONS == 5).sum(1)

    def objective(params):
        return 2 * exact_kl(blueprint, params, start) - probabilities(blueprint, params, 0.8) @ (cider - 0.2 * counted)

    exact = flat(jax.jit(jax.grad(objective))(params))
    overrides = {"scst.reward": "cider, test_rewards:dogs", "scst.reward_weights": "1,-0.2", "scst.options.each": 3}
    found, logged = step_gradient(params, overrides | {"scst.kl": 2, "scst.baseline": "leave_one_out"}, start)
    assert np.linalg.norm(found - exact) < 0.05 * np.linalg.norm(exact)
    chances = np.asarray(probabilities(blueprint, params, 0.8))
    assert logged["reward/cider"] == pytest.approx(chances @ cider, rel=0.03)
    assert logged["reward/test_rewards:dogs"] == pytest.approx(chances @ counted, rel=0.03)
    assert logged["reward"] == pytest.approx(logged["reward/cider"] - 0.2 * logged["reward/test_rewards:dogs"], 1e-4)
    assert logged["kl"] == pytest.approx(float(exact_kl(blueprint, params, start)), rel=0.03)


def test_grpos_step_has_the_gradient_that_every_group_of_three_gives(blueprint, params):
    rewards, chances = reward_of(CAPTIONS), np.asarray(probabilities(blueprint, params, 0.8))
    weights = np.zeros(len(CAPTIONS))
    for group in map(list, itertools.product(range(len(CAPTIONS)), repeat=3)):
        advantages = (rewards[group] - rewards[group].mean()) / (rewards[group].std(ddof=1) + 1e-4)
        np.add.at(weights, group, chances[group].prod() * advantages / 3)
    exact = flat(jax.jit(jax.grad(lambda p: -jax.numpy.log(probabilities(blueprint, p, 0.8)) @ weights))(params))
    found, logged = step_gradient(params, {"scst.normalise": True, "scst.samples": 3})
    assert np.linalg.norm(found - exact) < 0.05 * np.linalg.norm(exact)
    assert logged["reward"] == pytest.approx(chances @ rewards, rel=0.03)  # As earned, and not normalised.


def test_the_match_in_a_step_is_the_metrics_and_a_component_sees_its_pictures(siglip, tiny):
    records = [Record(n, ImageFile(f"{tiny['data.path']}/images/{n}.png"), ("a dog",)) for n in (3, 14)]
    values = {"scst.reward": "match,test_rewards:name_length", "scst.match_model": siglip}
    rewards = Rewards(Config.of(values).scst, records, VOCABULARY, DeviceMesh())
    images, tokens = np.array([1, 0]), CAPTIONS[[[0, 3, 9], [4, 5, 13]]]
    earned = compiled(rewards.__call__)(images, tokens, rewards.weights)
    texts = list(map(VOCABULARY.decode, tokens.reshape(6, -1)))
    pictures = [records[image].image for image in images.repeat(3)]
    matches = open_matcher(siglip).score(texts, [[]] * 6, pictures)["Match"].counts[:, 0]
    np.testing.assert_allclose(earned.each["match"].ravel(), matches, atol=1e-4)
    np.testing.assert_allclose(earned.total.ravel(), matches + [len(each.name) for each in pictures], atol=1e-4)
    np.testing.assert_allclose(rewards.outside_step(images, tokens).total, earned.total, atol=1e-4)
    assert np.ptp(matches) > 0.1


@pytest.mark.parametrize(
    ("values", "says"),
    [
        ({"scst.reward": "cider,cider"}, "several different ones"),
        ({"scst.reward": "cider,match", "scst.reward_weights": "1"}, "one weight for each"),
        ({"scst.reward_weights": "nan"}, "finite numbers"),
        ({"scst.reward": "test_rewards:dogs,test_rewards:name_length", "scst.options.eahc": 1}, "eahc has no effect"),
    ],
)
def test_what_makes_no_sense_is_refused(values, says):
    with pytest.raises(OsicError, match=says):
        (config := Config.of({"data.path": "x", **values})).check()
        Rewards(config.scst, [], VOCABULARY, DeviceMesh())


def test_new_lora_diverges_from_the_model_without_it_and_resumes_exactly(vlm, siglip, tiny, tmp_path):
    overrides = TINY_SCST | {"data.path": tiny["data.path"], "train.init_from": vlm}
    overrides |= {"model.decoder.lora_rank": 2, "train.learning_rate": 0.05, "train.log_every": 1, "train.max_steps": 4}
    overrides |= {"scst.reward": "cider,match", "scst.match_model": siglip, "scst.kl": 0.1, "scst.normalise": True}
    overrides |= {"train.checkpoint_every": 2, "data.max_words": 2}
    whole = train("finetune_scst", tmp_path / "whole", overrides)
    resumed = shutil.copytree(whole, tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints/4")
    train("finetune_scst", resumed, overrides)
    steps = lines_of(whole)[1:]
    assert steps[0]["kl"] == pytest.approx(0, abs=1e-6) and steps[-1]["kl"] > 1e-3 and steps[-1]["reward/match"]
    assert lines_of(resumed)[-1] == steps[-1] and "val_reward" in steps[-1]
    jax.tree.map(np.testing.assert_array_equal, *(open_model(run, "last").params for run in (whole, resumed)))
