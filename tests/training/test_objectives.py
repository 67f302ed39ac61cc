"""Both objectives, on a model with two words, whose every caption can be listed."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from rig import recipe_of

from osic_jax import OSIC, Dinov2Config, ModelInput, OsicError, SwinConfig
from osic_jax.config.sections import SCSTOptions
from osic_jax.data.packing import pack
from osic_jax.data.pipeline import Batch
from osic_jax.data.records import ImageFile, Record
from osic_jax.devices import DeviceMesh
from osic_jax.model.layers import PartKey
from osic_jax.model.parameters import HEAD
from osic_jax.model.patches import PatchDropout
from osic_jax.runs.checkpoints import Checkpoint
from osic_jax.text.subwords import Subwords
from osic_jax.text.tokens import END, PAD, SPECIAL_WORDS, START, UNKNOWN
from osic_jax.text.words import Vocabulary
from osic_jax.training.objectives.base import MicroBatch
from osic_jax.training.objectives.scst import against_baseline, policy_loss
from osic_jax.training.objectives.short_rows import pack_drawn
from osic_jax.training.objectives.xe import cross_entropy, mix_in_own_words
from osic_jax.training.rewards import Rewards
from osic_jax.training.schedule import Schedule
from osic_jax.training.state import Frozen
from osic_jax.training.trainer import Trainer

A, DOG, LENGTH = 4, 5, 3
VOCABULARY = Vocabulary([*SPECIAL_WORDS, "a", "dog"])
CAPTIONS = np.array([(*w, END, PAD)[:LENGTH] for n in (1, 2, 3) for w in itertools.product((A, DOG), repeat=n)])
REFERENCES = [[["a", "dog"], ["dog", "dog", "runs"]], [["the", "cat"]], [["one", "bird"]]]
SMALL = {"model.width": 8, "model.heads": 2, "model.hidden": 8, "model.dropout": 0.0, "model.ddr.layers": 0}
SMALL |= {"model.decoder.layers": 1, "model.dmse.enabled": False, "train.warmup_steps": 0}
TEXTS = [list(map(" ".join, image)) for image in REFERENCES]
RECORDS = [Record(number, ImageFile(""), tuple(texts)) for number, texts in enumerate(TEXTS)]
SPECIAL = VOCABULARY.special


def recipe_with(overrides):
    fixed = {"data.max_words": LENGTH, "model.backbone.frozen": True, "train.batch_size": 4, "scst.temperature": 0.8}
    recipe = recipe_of("coco_xe", SMALL | fixed | overrides, Dinov2Config(4, 4, 1, 4, 2, 2))
    return replace(recipe, tokenizer=VOCABULARY)


def trainer_of(recipe):
    return Trainer(recipe, RECORDS, Schedule.of(recipe.config, 40), DeviceMesh(), 1e9)


def trainer_with(overrides):
    return trainer_of(recipe_with({"train.clip_norm": 0} | overrides))


def features(*sights):
    return ModelInput(features=list(sights))


def after_a_step(trainer, params, batch, step=0):
    """The gradient, which Adam's first moment holds a tenth of, and the metrics."""
    state = trainer.first_state(Checkpoint(step, params, {}, {"counters": {"step": step}}))
    state = jax.device_get(trainer.step(state, Frozen({}, {}), batch))
    return 10 * flat([group["mu"] for group in trainer.optimiser.moments_of(state.optimiser).values()]), jax.tree.map(
        float, state.totals
    )


def reward_of(tokens, tokenizer=VOCABULARY):
    rewards = Rewards(SCSTOptions(), RECORDS, tokenizer, DeviceMesh())
    return rewards.outside_step(np.array([0]), np.array([tokens])).total[0]


def test_an_object_that_no_reference_names_costs_the_penalty_once(tmp_path):
    (tmp_path / "synonyms.txt").write_text("dog, puppy\ncat, kitten\n")
    records = [Record(0, ImageFile(""), (text,)) for text in ("two puppies run", "a kitten")]
    tokens = np.array([[[A, DOG, END], [DOG, DOG, END], [A, END, PAD]]] * 2)
    plain, penalised = (
        Rewards(options, records, VOCABULARY, DeviceMesh()).outside_step(np.arange(2), tokens).total
        for options in (SCSTOptions(), SCSTOptions(object_penalty=0.5, synonyms=str(tmp_path / "synonyms.txt")))
    )
    np.testing.assert_allclose(plain - penalised, [[0, 0, 0], [0.5, 0.5, 0]], atol=1e-6)
    with pytest.raises(OsicError, match=r"object_penalty needs --config\.scst\.synonyms"):
        recipe_with({"scst.object_penalty": 0.5}).config.check()


SIGHT = np.random.default_rng(1).normal(size=(1, 2, 2, 4)).astype(np.float16)


@pytest.fixture(scope="module")
def blueprint():
    return recipe_with({}).blueprint()


@pytest.fixture
def params(blueprint, random_params):
    return HEAD.select(random_params(blueprint))


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def probabilities(blueprint, params, temperature):
    """Of every caption, from a softmax over the allowed tokens alone."""
    model = blueprint.bind(params)
    inputs = np.pad(CAPTIONS[:, :-1], ((0, 0), (1, 0)), constant_values=START)
    logits = model.decoder(
        model.read(features(SIGHT.repeat(len(inputs), 0))).context, inputs, np.indices(inputs.shape)[1]
    )
    weights = jnp.exp(logits / temperature) * np.array([[0, 0, position > 0, 0, 1, 1] for position in range(LENGTH)])
    each = jnp.take_along_axis(weights / weights.sum(-1, keepdims=True), CAPTIONS[..., None], -1)[..., 0]
    return jnp.where(CAPTIONS == PAD, 1, each).prod(-1)


def exact_gradient(blueprint, params, temperature):
    """Of minus the expected reward."""
    rewards = reward_of(CAPTIONS)
    gradient = jax.jit(jax.grad(lambda p: -probabilities(blueprint, p, temperature) @ rewards))(params)
    return flat(gradient), rewards


@pytest.mark.parametrize("unknown_bias", [-30, 5], ids=["unknown word is negligible", "unknown word is likeliest"])
@pytest.mark.parametrize(("baseline", "share"), [("leave_one_out", 1), ("greedy", 1), ("mean", 0.5)])
def test_the_expected_gradient_is_the_exact_one(blueprint, params, baseline, share, unknown_bias):
    """The mean of n samples includes the sample itself, which shrinks the gradient by (n - 1) / n."""
    params["decoder.word_bias"][UNKNOWN] = unknown_bias
    exact, rewards = exact_gradient(blueprint, params, 0.8)
    chances = np.asarray(jax.jit(lambda p: probabilities(blueprint, p, 0.8))(params))
    assert chances.sum() == pytest.approx(1, abs=1e-5) and np.abs(exact).max() > 0.05
    pairs = np.array(list(itertools.product(range(len(CAPTIONS)), repeat=2)))
    columns = np.pad(pairs, ((0, 0), (0, 1)), constant_values=3) if baseline == "greedy" else pairs
    advantages = np.subtract(*against_baseline(rewards[columns], baseline))
    packed = pack(CAPTIONS[pairs], 6, advantages * chances[pairs].prod(1, keepdims=True) / 2)

    def expected_loss(params, packed):
        model = blueprint.bind(params)
        logits = model.decoder(
            model.read(features(SIGHT.repeat(len(pairs), 0))).context, packed.inputs, packed.positions
        )
        return policy_loss(logits, packed, 0.8, SPECIAL)[0]

    np.testing.assert_allclose(flat(jax.jit(jax.grad(expected_loss))(params, packed)), share * exact, atol=2e-5)


def self_critical(params, sampler, baseline, samples, parts, count):
    """The gradients and metrics for `parts` x `count` copies of the first image."""
    options = {"scst.sampler": sampler, "scst.baseline": baseline, "scst.samples": samples}
    batch = Batch(np.zeros((parts, count), int), features(np.broadcast_to(SIGHT, (parts, count, 2, 2, 4))), None, {})
    return after_a_step(trainer_with({"train.objective": "scst", **options}), params, batch)


def test_the_whole_step_estimates_that_gradient_however_the_batch_is_divided(blueprint, params):
    params["decoder.word_bias"][UNKNOWN] = 5
    exact, _ = exact_gradient(blueprint, params, 0.8)
    whole, halves = (self_critical(params, "sample", "greedy", 4, parts, 10_000 // parts)[0] for parts in (1, 2))
    assert np.linalg.norm(whole - exact) < 0.05 * np.linalg.norm(exact)
    np.testing.assert_allclose(halves, whole, rtol=1e-3, atol=1e-4)  # Sums of 40,000.


def test_the_beam_sampler_rewards_the_likeliest_captions(blueprint, params):
    """Only six prefixes compete before the last word, so a beam of eight is exact."""
    _, rewards = exact_gradient(blueprint, params, 0.8)
    likeliest = np.argsort(-jax.jit(lambda p: probabilities(blueprint, p, 0.8))(params))[:8]
    _, metrics = self_critical(params, "beam", "mean", 8, 1, 2)
    assert metrics["reward"] == pytest.approx(rewards[likeliest].mean(), abs=1e-5)
    assert metrics["caption_length"] == pytest.approx((CAPTIONS[likeliest] > UNKNOWN).sum() / 8)
    assert metrics["bad_endings"] == pytest.approx(12.5 * sum(c[c > UNKNOWN][-1] == A for c in CAPTIONS[likeliest]))


def test_packing_on_the_device_is_the_hosts():
    rng = np.random.default_rng(0)
    tokens, weights = CAPTIONS[rng.integers(len(CAPTIONS), size=(9, 4))], rng.normal(size=(9, 4))
    found, expected = pack_drawn(jnp.asarray(tokens), weights, SPECIAL), pack(tokens, 12, weights)
    for ours, theirs in zip(found._replace(inputs=found.inputs * (found.targets != PAD)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs)


def test_cutting_the_rows_short_changes_neither_the_loss_nor_the_gradient(params, monkeypatch):
    params["decoder.word_bias"][END] = 4  # So that the rows fit the shorter length.
    found = []
    for lengths in ([12], [6, 11, 12]):
        monkeypatch.setattr("osic_jax.training.objectives.scst.row_lengths", lambda *_, lengths=lengths: lengths)
        found.append(self_critical(params, "sample", "mean", 4, 1, 4))
    (whole, whole_metrics), (cut, cut_metrics) = found
    assert whole_metrics["caption_length"] < 1.2 and np.abs(whole).max() > 1e-3
    np.testing.assert_allclose(cut, whole, atol=1e-6)
    assert cut_metrics == pytest.approx(whole_metrics, abs=1e-6)


def test_a_step_encodes_its_images_once_and_calls_the_host_once(monkeypatch):
    trainer, calls, encode = trainer_with({"train.objective": "scst"}), [], OSIC.read
    monkeypatch.setattr(OSIC, "read", lambda *args, **kwargs: calls.append(1) or encode(*args, **kwargs))
    traced = trainer.step.trace(
        trainer.abstract_state, Frozen({}, {}), Batch(np.zeros((1, 1), int), features(SIGHT[None]), None, {})
    )
    assert len(calls) == str(traced.jaxpr).count("pure_callback[") == 1


def test_the_end_token_gets_gradient_and_nothing_after_it_does():
    packed = pack(np.array([[[A, END, PAD, PAD]]]), 4, np.ones((1, 1)))
    gradient = jax.grad(lambda logits: policy_loss(logits, packed, 1.0, SPECIAL)[0])(jnp.zeros((1, 4, 6)))
    np.testing.assert_allclose(
        gradient[0, :2], [[0, 0, 0, 0, -1 / 2, 1 / 2], [0, 0, -2 / 3, 0, 1 / 3, 1 / 3]], atol=1e-6
    )
    assert not gradient[0, 2:].any()


def test_the_reward_counts_the_end_token():
    ended, cut = (reward_of([row]) for row in ([A, DOG, END], [A, DOG]))
    assert ended > cut > 0


def test_label_smoothing_is_optaxs():
    logits, targets = np.random.default_rng(0).normal(size=(2, 3, 7)), np.array([[1, 6, 0], [2, 2, 5]])
    expected = optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(targets, 7), 0.1))
    np.testing.assert_allclose(cross_entropy(jnp.asarray(logits), targets, 0.1), expected, rtol=1e-5)


def test_scheduled_sampling_feeds_back_the_word_drawn_one_place_earlier():
    packed = pack(np.full((200, 2, 4), 4), 8)
    mixed = mix_in_own_words(
        99 * jax.nn.one_hot(packed.positions + 5, 9),
        packed,
        0.25,
        jax.random.uniform(jax.random.key(0), (200, 8, 3)),
        SPECIAL,
    )
    replaced = np.asarray(mixed != packed.inputs)
    assert not replaced[packed.positions == 0].any()
    assert replaced[packed.positions > 0].mean() == pytest.approx(0.25, abs=0.04)
    np.testing.assert_array_equal(mixed[replaced], packed.positions[replaced] + 4)


def xe_step(trainer, params, inputs, parts=1, step=0):
    """Four images whose captions differ in length."""
    batch = Batch(np.arange(4), inputs, pack(CAPTIONS[[[0, 1], [1, 0], [7, 9], [13, 4]]], 6), {})
    return after_a_step(trainer, params, jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), batch), step)


def test_micro_batches_and_remat_leave_the_update_as_it_is(random_params):
    """With dropout, stochastic depth, scheduled sampling and patch dropout all at work."""
    noisy = {"model.dropout": 0.3, "model.backbone.drop_path": 0.5, "train.sampling_increase": 0.5, "train.cells": 5}
    pixels, found = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8), []
    for parts in (1, 2):
        recipe = recipe_with(noisy | {"model.backbone.frozen": False, "train.remat": parts > 1})
        trainer = trainer_of(replace(recipe, backbone=SwinConfig(4, (2,), (1,), 2, 8, 2)))
        found.append(xe_step(trainer, random_params(trainer.blueprint), ModelInput(pixels), parts, step=30))
    (whole, whole_metrics), (halves, halves_metrics) = found
    assert halves_metrics["loss"] == pytest.approx(whole_metrics["loss"], rel=1e-5)
    np.testing.assert_allclose(halves, whole, atol=1e-5)


def patches_at(step, images, keep):
    key = PartKey(jax.random.fold_in(jax.random.key(42), step), 0)
    return PatchDropout(MicroBatch(np.arange(images), None, None, {}, step, key, 1, 0).image_keys(), keep)


def test_patches_are_drawn_evenly_without_repeats_and_anew_at_each_step():
    first, second = (np.sort(patches_at(step, 2000, 2).draw(4)) for step in (0, 1))
    pairs, counts = np.unique(first, axis=0, return_counts=True)
    assert pairs.tolist() == list(map(list, itertools.combinations(range(4), 2)))
    np.testing.assert_allclose(counts / 2000, 1 / 6, atol=0.03)
    assert (first == second).all(1).mean() == pytest.approx(1 / 6, abs=0.03)
    assert patches_at(0, 1, 0).draw(4) is None and patches_at(0, 1, 4).draw(4) is None


def test_the_patches_that_are_kept_are_those_of_the_whole_memory(blueprint, params):
    model, dropout = blueprint.bind(params), patches_at(0, 1, 2)
    expected = model.read(features(SIGHT)).memory[:, dropout.draw(4)[0]]
    np.testing.assert_allclose(model.read(features(SIGHT), patch_dropout=dropout).memory, expected, atol=1e-6)


@pytest.mark.parametrize("scale", ["tokens", "width"])
def test_dmse_and_ddr_treat_a_fair_sample_of_the_patches_as_they_treat_all(random_params, scale):
    """The grid's second row repeats its first, so the first row alone is a fair sample."""
    options = {"model.dmse.enabled": True, "model.ddr.layers": 1, "model.ddr.channel_scale": scale}
    blueprint = recipe_with(options).blueprint()
    model = blueprint.bind(random_params(blueprint))
    sights = list(np.random.default_rng(0).normal(size=(4, 1, 1, 2, 4)).repeat(2, axis=2))
    first_row = SimpleNamespace(draw=lambda tokens: np.array([[0, 1]]))
    sample, whole = (model.read(features(*sights), patch_dropout=each).memory for each in (first_row, None))
    np.testing.assert_allclose(sample, whole[:, :2], atol=1e-3)


@pytest.mark.parametrize("objective", ["xe", "scst"])
def test_a_patch_that_is_dropped_has_no_part_in_the_step(params, objective):
    trainer = trainer_with({"train.cells": 3, "train.objective": objective})
    captions = jax.tree.map(lambda x: x[None], pack(CAPTIONS[None, [0, 9]], 6))
    kept = np.asarray(patches_at(0, 1, 3).draw(4))[0]

    def gradient(changed):
        sight = SIGHT.copy()
        sight.reshape(4, 4)[changed] += 1
        return after_a_step(trainer, params, Batch(np.zeros((1, 1), int), features(sight[None]), captions, {}))[0]

    np.testing.assert_array_equal(gradient(np.setdiff1d(range(4), kept)), gradient([]))
    assert not np.array_equal(gradient(kept[0]), gradient([]))


def test_the_step_samples_only_once_the_schedule_says_so(params):
    trainer = trainer_with({"train.sampling_increase": 1})
    sights = features(SIGHT * np.float16([1, 2, 3, 4])[:, None, None, None])
    first, before, after = (float(xe_step(trainer, params, sights, step=step)[1]["loss"]) for step in (0, 29, 30))
    assert first == before != after


def test_sub_words_earn_what_the_same_words_would():
    subwords = Subwords.of_bytes().grown(["A dog, a dog."], 2, 9)
    rows = [[*subwords.encode("A dog."), END], [*subwords.encode("Dog"), END], subwords.encode("a DOG, a")]
    tokens = np.array([row + [PAD] * (12 - len(row)) for row in rows])
    earned = reward_of(tokens, subwords)
    np.testing.assert_allclose(earned, reward_of([[A, DOG, END], [DOG, END, PAD], [A, DOG, A]]), rtol=1e-5)
