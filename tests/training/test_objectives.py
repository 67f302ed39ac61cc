"""Both objectives and the update, on a model with two words, whose every caption can be listed."""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from rig import recipe_of

from osic_jax import Dinov2Config, SwinConfig
from osic_jax.config.sections import SCSTOptions
from osic_jax.data.packing import pack
from osic_jax.data.pipeline import Batch
from osic_jax.devices import Layout
from osic_jax.metrics.device_cider import DeviceCider
from osic_jax.model.parameters import split_backbone
from osic_jax.text.subwords import Subwords
from osic_jax.text.tokens import END, PAD, SPECIAL_WORDS, START, UNKNOWN
from osic_jax.text.words import Vocabulary
from osic_jax.training.learner import Learner
from osic_jax.training.objectives.scst import pack_drawn, policy_loss
from osic_jax.training.objectives.xe import cross_entropy, mix_in_own_words
from osic_jax.training.optimiser import AVERAGE, Optimiser, start_state
from osic_jax.training.rewards import against_baseline, make_reward
from osic_jax.training.schedule import Schedule

A, DOG, LENGTH = 4, 5, 3
VOCABULARY = Vocabulary([*SPECIAL_WORDS, "a", "dog"])
CAPTIONS = np.array([(*w, END, PAD)[:LENGTH] for n in (1, 2, 3) for w in itertools.product((A, DOG), repeat=n)])
REFERENCES = [[["a", "dog"], ["dog", "dog", "runs"]], [["the", "cat"]], [["one", "bird"]]]
SMALL = {"model.width": 8, "model.heads": 2, "model.hidden": 8, "model.dropout": 0.0, "model.ddr.layers": 0}
SMALL |= {"model.decoder.layers": 1, "model.dmse.enabled": False, "train.warmup_steps": 0}
TEXTS = [list(map(" ".join, image)) for image in REFERENCES]
SPECIAL = VOCABULARY.special


def recipe_with(overrides):
    fixed = {"data.max_words": LENGTH, "model.backbone.frozen": True, "train.batch_size": 4, "scst.temperature": 0.8}
    recipe = recipe_of("coco_xe", SMALL | fixed | overrides, Dinov2Config(4, 4, 1, 4, 2, 2))
    return replace(recipe, tokenizer=VOCABULARY)


def learner_with(overrides, references=TEXTS):
    recipe = recipe_with(overrides)
    return Learner(
        recipe, references, Schedule.of(recipe.config, 40), Layout(), recipe.config.model.backbone.frozen, 1e9
    )


def optimiser_with(scales_loss=False, **options):
    config = recipe_with({f"train.{name}": value for name, value in options.items()}).config
    optimiser = Optimiser(config.train, Schedule.of(config, 40), scales_loss)
    return jax.jit(lambda state, gradients, loss=1.0: optimiser.update(state, gradients, {"loss": loss}, {}))


def state_of(params, muon=False):
    return start_state(params, {}, ["loss"], muon, {})


def reward_of(tokens):
    return np.asarray(
        jax.jit(DeviceCider.__call__)(make_reward(SCSTOptions(), TEXTS, VOCABULARY), np.array([0]), np.array([tokens]))[
            0
        ]
    )


SIGHT = np.random.default_rng(1).normal(size=(1, 2, 2, 4)).astype(np.float16)


@pytest.fixture(scope="module")
def blueprint():
    return recipe_with({}).blueprint()


@pytest.fixture
def params(blueprint, random_params):
    return split_backbone(random_params(blueprint))[1]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def probabilities(blueprint, params, temperature):
    """Of every caption, from a softmax over the allowed tokens alone."""
    model = blueprint.bind(params)
    inputs = np.pad(CAPTIONS[:, :-1], ((0, 0), (1, 0)), constant_values=START)
    logits = model.decoder(model.read([SIGHT.repeat(len(inputs), 0)]), inputs, np.indices(inputs.shape)[1])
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
        return policy_loss(model.decoder, model.read([SIGHT.repeat(len(pairs), 0)]), packed, 0.8, SPECIAL)[0]

    np.testing.assert_allclose(flat(jax.jit(jax.grad(expected_loss))(params, packed)), share * exact, atol=2e-5)


def self_critical(params, sampler, baseline, samples, parts, count):
    """The gradients and metrics for `parts` x `count` copies of the first image."""
    options = {"scst.sampler": sampler, "scst.baseline": baseline, "scst.samples": samples}
    learner = learner_with({"train.objective": "scst", **options})
    objective, state = learner.objective, learner.start(params, {})
    batch = Batch(np.zeros((parts, count), int), [np.broadcast_to(SIGHT, (parts, count, 2, 2, 4))], None)
    total = jax.jit(objective.total)(state, batch, objective.given(state, batch))
    return learner.to_store(state._replace(params=total.gradients))[0], total.metrics


def test_the_whole_step_estimates_that_gradient_however_the_batch_is_divided(blueprint, params):
    params["decoder.word_bias"][UNKNOWN] = 5
    exact, _ = exact_gradient(blueprint, params, 0.8)
    whole, halves = (self_critical(params, "sample", "greedy", 4, parts, 20_000 // parts)[0] for parts in (1, 2))
    assert np.linalg.norm(flat(whole) - exact) < 0.05 * np.linalg.norm(exact)
    np.testing.assert_allclose(flat(halves), flat(whole), rtol=1e-3, atol=1e-4)  # Sums of 80,000.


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


def test_references_too_long_to_pad_are_scored_on_the_host(monkeypatch):
    expected = reward_of(CAPTIONS)
    monkeypatch.setattr("osic_jax.training.rewards._MOST_PADDED_WORDS", 3)
    found = make_reward(SCSTOptions(), TEXTS, VOCABULARY)(np.zeros(len(CAPTIONS), int), CAPTIONS)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_end_token_gets_gradient_and_nothing_after_it_does():
    packed = pack(np.array([[[A, END, PAD, PAD]]]), 4, np.ones((1, 1)))
    gradient = jax.grad(lambda logits: policy_loss(lambda *_: logits, None, packed, 1.0, SPECIAL)[0])(
        jnp.zeros((1, 4, 6))
    )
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
        lambda _, __, at: 99 * jax.nn.one_hot(at + 5, 9),
        None,
        packed,
        0.25,
        jax.random.uniform(jax.random.key(0), (200, 8, 3)),
        SPECIAL,
    )
    replaced = np.asarray(mixed != packed.inputs)
    assert not replaced[packed.positions == 0].any()
    assert replaced[packed.positions > 0].mean() == pytest.approx(0.25, abs=0.04)
    np.testing.assert_array_equal(mixed[replaced], packed.positions[replaced] + 4)


def xe_step(learner, params, inputs, parts=1, step=0):
    """Four images whose captions differ in length."""
    batch = Batch(np.arange(4), inputs, pack(CAPTIONS[[[0, 1], [1, 0], [7, 9], [13, 4]]], 6))
    batch = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), batch)
    return jax.device_get(learner.objective(learner.start(params, {"counters": {"step": step}}), batch))


def test_micro_batches_and_remat_leave_the_update_as_it_is(random_params):
    """With dropout, stochastic depth, scheduled sampling and hidden cells all at work."""
    noisy = {"model.dropout": 0.3, "model.backbone.drop_path": 0.5, "train.sampling_increase": 0.5, "train.cells": 5}
    pixels, states = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8), []
    for parts in (1, 2):
        recipe = recipe_with(noisy | {"model.backbone.frozen": False, "train.remat": parts > 1})
        recipe = replace(recipe, backbone=SwinConfig(4, (2,), (1,), 2, 8, 2))
        learner = Learner(recipe, TEXTS, Schedule.of(recipe.config, 40), Layout(), False, 1e9)
        states.append(xe_step(learner, random_params(learner.blueprint), pixels, parts, step=30))
    assert states[1].totals["loss"] == pytest.approx(states[0].totals["loss"], rel=1e-5)
    np.testing.assert_allclose(flat(states[1].moments), flat(states[0].moments), atol=1e-6)


def test_cells_are_drawn_evenly_without_repeats_and_anew_at_each_step(params):
    batch = Batch(np.zeros((1, 2000), int), None, None)

    def drawn(cells, step):
        learner = learner_with({"train.cells": cells})
        return learner.objective.cells(learner.start(params, {"counters": {"step": step}}), batch, 0)

    first, second = np.sort(drawn(2, 0)), np.sort(drawn(2, 1))
    pairs, counts = np.unique(first, axis=0, return_counts=True)
    assert pairs.tolist() == list(map(list, itertools.combinations(range(4), 2)))
    np.testing.assert_allclose(counts / 2000, 1 / 6, atol=0.03)
    assert (first == second).all(1).mean() == pytest.approx(1 / 6, abs=0.03)
    assert drawn(0, 0) is None and drawn(4, 0) is None


def test_the_patches_that_are_kept_are_those_of_the_whole_memory(blueprint, params):
    model = blueprint.bind(params)
    kept = model.encode([SIGHT], patches=np.array([[3, 1]]))
    np.testing.assert_allclose(kept, model.encode([SIGHT])[:, [3, 1]], atol=1e-6)


@pytest.mark.parametrize("scale", ["tokens", "width"])
def test_dmse_and_ddr_treat_a_fair_sample_of_the_patches_as_they_treat_all(random_params, scale):
    """The grid's second row repeats its first, so the first row alone is a fair sample."""
    options = {"model.dmse.enabled": True, "model.ddr.layers": 1, "model.ddr.channel_scale": scale}
    blueprint = recipe_with(options).blueprint()
    model = blueprint.bind(random_params(blueprint))
    sights = list(np.random.default_rng(0).normal(size=(4, 1, 1, 2, 4)).repeat(2, axis=2))
    np.testing.assert_allclose(model.encode(sights, patches=np.array([[0, 1]])), model.encode(sights)[:, :2], atol=1e-3)


@pytest.mark.parametrize("objective", ["xe", "scst"])
def test_a_cell_that_is_hidden_has_no_part_in_the_step(params, objective):
    learner = learner_with({"train.cells": 3, "train.objective": objective})
    state, captions = learner.start(params, {}), pack(CAPTIONS[None, [0, 9]], 6)
    batch = Batch(np.zeros((1, 1), int), None, jax.tree.map(lambda x: x[None], captions))
    shown, total = np.asarray(learner.objective.cells(state, batch, 0))[0], jax.jit(learner.objective.total)

    def gradients(changed):
        sight = SIGHT.copy()
        sight.reshape(4, 4)[changed] += 1
        return flat(total(state, batch._replace(inputs=[sight[None]]), learner.objective.given(state, batch)).gradients)

    np.testing.assert_array_equal(gradients(np.setdiff1d(range(4), shown)), gradients([]))
    assert not np.array_equal(gradients(shown[0]), gradients([]))


def test_the_step_samples_only_once_the_schedule_says_so(params):
    learner, sights = (
        learner_with({"train.sampling_increase": 1}),
        [SIGHT * np.float16([1, 2, 3, 4])[:, None, None, None]],
    )
    first, before, after = (float(xe_step(learner, params, sights, step=step).totals["loss"]) for step in (0, 29, 30))
    assert first == before != after


def test_the_update_is_clipped_adamw_with_the_backbones_own_rate():
    rng = np.random.default_rng(0)
    names = ("backbone.a.kernel", "b.kernel", "b.bias")
    expected, *gradients = ({name: rng.normal(size=3).astype(np.float32) for name in names} for _ in range(4))
    state = state_of(expected)
    rates = {"head": optax.adamw(4e-4, weight_decay=0.5), "slow": optax.adamw(1e-5, weight_decay=0.5)}
    groups = optax.partition(
        rates | {"plain": optax.adam(4e-4)}, dict(zip(names, ("slow", "head", "plain"), strict=True))
    )
    oracle = optax.chain(optax.clip_by_global_norm(1), groups)
    moments = oracle.init(expected)
    for gradient in gradients:
        state = optimiser_with(weight_decay=0.5)(state, gradient)
        updates, moments = oracle.update(gradient, moments, expected)
        expected = optax.apply_updates(expected, updates)
    np.testing.assert_allclose(ravel_pytree(state.params)[0], ravel_pytree(expected)[0], rtol=0, atol=3e-7)


def test_muon_moves_the_heads_matrices_along_their_orthogonalised_momentum():
    rng = np.random.default_rng(0)
    shapes = {"wide.kernel": (3, 8), "tall.kernel": (9, 2), "backbone.a.kernel": (3, 3), "decoder.words": (5, 3)}
    start, *gradients = ({k: rng.normal(size=s).astype(np.float32) for k, s in shapes.items()} for _ in range(3))
    update = optimiser_with(clip_norm=0)
    muon, adam = state_of(start, muon=True), state_of(start)
    for gradient in gradients:
        before, muon, adam = muon, update(muon, gradient), update(adam, gradient)
    for name in ("backbone.a.kernel", "decoder.words"):
        np.testing.assert_allclose(muon.params[name], adam.params[name], rtol=1e-6)
    for name in ("wide.kernel", "tall.kernel"):
        first, second = (gradient[name] for gradient in gradients)
        momentum = 0.05 * (0.95 * first + second)
        left, values, right = np.linalg.svd(0.95 * momentum / (1 - 0.95**3) + 0.05 * second / (1 - 0.95**2), False)
        values /= np.linalg.norm(values)
        for _ in range(5):  # Newton-Schulz acts on the singular values alone.
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        expected = 0.2 * max(shapes[name]) ** 0.5 * (left * values) @ right
        np.testing.assert_allclose((before.params[name] - muon.params[name]) / 4e-4, expected, atol=2e-3)
    skipped = update(muon, gradient, np.nan)
    np.testing.assert_array_equal(flat(skipped[:2]), flat(muon[:2]))


@pytest.mark.parametrize(("loss", "gradient"), [(np.nan, 1.0), (1.0, np.inf)])
def test_a_non_finite_step_is_skipped_counted_and_lowers_the_loss_scale(loss, gradient):
    update = optimiser_with(scales_loss=True)
    before = state_of({"w": np.float32([1])})
    after = update(before, {"w": np.float32([gradient])}, loss)
    np.testing.assert_array_equal(flat(after._replace(counters={})), flat(before._replace(counters={})))
    assert [after.counters[name] for name in ("step", "skipped", "loss_scale")] == [1, 1, 2**14]
    recovered = update(after, {"w": np.float32([2**13])})
    assert recovered.totals["gradient_norm"] == 0.5 and recovered.params["w"] < 1
    assert [recovered.counters[name] for name in ("skipped", "skipped_in_a_row")] == [1, 0]


@pytest.mark.parametrize(("source", "decays"), [("", (1 / 10, 2 / 11, 3 / 12, 0.3, 0.3)), ("a/model", (0.3, 0.3))])
def test_the_average_follows_its_equation_and_changes_no_update(source, decays):
    rng, plain = np.random.default_rng(0), state_of({"w": np.ones(3, np.float32)})
    state, expected = plain._replace(moments=plain.moments | {AVERAGE: {"params": plain.params}}), np.ones(3)
    with_average, without = (
        optimiser_with(average=0.3, learning_rate=0.1, init_from=source),
        optimiser_with(learning_rate=0.1),
    )
    for decay in decays:
        gradients = {"w": rng.normal(size=3).astype(np.float32)}
        state, plain = with_average(state, gradients), without(plain, gradients)
        expected = decay * expected + (1 - decay) * plain.params["w"]
    np.testing.assert_allclose(state.params["w"], plain.params["w"], rtol=1e-6)
    np.testing.assert_allclose(state.moments[AVERAGE]["params"]["w"], expected, rtol=1e-6)


def test_sub_words_earn_what_the_same_words_would():
    subwords = Subwords.of_bytes().grown(["A dog, a dog."], 2, 9)
    rows = [[*subwords.encode("A dog."), END], [*subwords.encode("Dog"), END], subwords.encode("a DOG, a")]
    tokens = np.array([row + [PAD] * (12 - len(row)) for row in rows])
    earned = make_reward(SCSTOptions(), TEXTS, subwords)(np.zeros(3, int), tokens)
    np.testing.assert_allclose(earned, reward_of([[A, DOG, END], [DOG, END, PAD], [A, DOG, A]]), rtol=1e-5)
