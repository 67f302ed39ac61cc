"""The step's update, on a loss whose gradient is the batch, against the equations in NumPy."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx

from osic_jax.config import Config
from osic_jax.data.pipeline import Batch
from osic_jax.model.parameters import Role
from osic_jax.training.optimiser import Optimiser
from osic_jax.training.schedule import Schedule
from osic_jax.training.state import Counters, Frozen, TrainState, totals_of
from osic_jax.training.step import train_step

RATE = 4e-4
ROLES = {"kernel": Role.MATRIX, "words": Role.TABLE, "lora_a": Role.ADAPTER}


class Linear:
    metrics = ("loss",)
    needs_start = False

    def read(self, *_):
        return None

    rollout = read

    def loss(self, model, encoded, batch, rollout):
        gradients, offset = batch.inputs
        loss = offset + sum((model.params[path] * gradient).sum() for path, gradient in gradients.items())
        return loss, {"loss": loss}


class Steps:
    def __init__(self, params, scales_loss=False, **options):
        config = Config.of({f"train.{name}": value for name, value in options.items()})
        self.optimiser = Optimiser(
            config.train, params, {path: ROLES.get(path.rpartition(".")[2], Role.VECTOR) for path in params}
        )
        params = self.optimiser.pack(params)
        moments, average = self.optimiser.state_from(params, {}), params if config.train.average else {}
        start = params if config.train.drift_penalty else {}
        self.state = TrainState(params, {}, moments, average, start, Counters.of({}), totals_of(["loss"], {}))
        step = functools.partial(
            train_step,
            blueprint=SimpleNamespace(bind=lambda params: nnx.Dict(params=nnx.data(params), decoder=None)),
            frozen_blueprints={},
            objective=Linear(),
            optimiser=self.optimiser,
            config=config,
            schedule=Schedule.of(config, 40),
            scales_loss=scales_loss,
            drift_penalty=config.train.drift_penalty,
        )
        self._step = jax.jit(step)

    def __call__(self, gradients, offset=0.0):
        inputs = jax.tree.map(lambda x: np.float32(x)[None], (gradients, offset))
        self.state = jax.device_get(
            self._step(self.state, Frozen({}, {}), Batch(np.zeros((1, 1), int), inputs, None, {}))
        )
        return self.state._replace(params=self.optimiser.unpack(self.state.params))


def drawn(shapes, count):
    rng = np.random.default_rng(0)
    return [{path: rng.normal(size=shape).astype(np.float32) for path, shape in shapes.items()} for _ in range(count)]


def test_the_update_is_clipped_adamw_with_the_backbones_own_rate():
    start, *gradients = drawn(dict.fromkeys(("backbone.a.kernel", "b.kernel", "b.lora_a", "b.bias"), 3), 4)
    steps = Steps(start, weight_decay=0.5)
    *_, state = map(steps, gradients)
    for path in start:
        rate, decay = RATE / 40 if "backbone" in path else RATE, 0 if path == "b.bias" else 0.5
        value, mean, square = np.float64(start[path]), 0, 0
        for count, gradient in enumerate(gradients, start=1):
            clipped = gradient[path] / max(1, np.linalg.norm(list(gradient.values())))
            mean, square = 0.9 * mean + 0.1 * clipped, 0.999 * square + 0.001 * clipped**2
            value -= rate * (mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8) + decay * value)
        np.testing.assert_allclose(state.params[path], value, rtol=0, atol=3e-7)


def test_the_drift_penalty_holds_each_weight_where_its_pull_equals_the_gradient():
    start = {"a.kernel": np.float32([1, -2, 3])}
    gradient = {"a.kernel": np.float32([0.4, -0.1, 1e-4])}
    steps = Steps(start, drift_penalty=2.0, learning_rate=0.01, clip_norm=0, epochs=100, decay_after=(40,))
    *_, state = (steps(gradient) for _ in range(400))
    np.testing.assert_allclose(state.params["a.kernel"], start["a.kernel"] - gradient["a.kernel"] / 2, atol=2e-3)


def test_muon_moves_the_heads_matrices_along_their_orthogonalised_momentum():
    shapes = {"wide.kernel": (3, 8), "tall.lora_a": (9, 2), "backbone.a.kernel": (3, 3), "decoder.words": (5, 3)}
    start, *gradients = drawn(shapes, 3)
    muon, adam = Steps(start, clip_norm=0, optimiser="muon"), Steps(start, clip_norm=0)
    before, after = map(muon, gradients)
    _, with_adam = map(adam, gradients)
    for path in ("backbone.a.kernel", "decoder.words"):
        np.testing.assert_allclose(after.params[path], with_adam.params[path], rtol=1e-6)
    for path in ("wide.kernel", "tall.lora_a"):
        first, second = (gradient[path] for gradient in gradients)
        momentum = 0.05 * (0.95 * first + second)
        left, values, right = np.linalg.svd(0.95 * momentum / (1 - 0.95**3) + 0.05 * second / (1 - 0.95**2), False)
        values /= np.linalg.norm(values)
        for _ in range(5):  # Newton-Schulz acts on the singular values alone.
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        expected = 0.2 * max(shapes[path]) ** 0.5 * (left * values) @ right
        np.testing.assert_allclose((before.params[path] - after.params[path]) / RATE, expected, atol=2e-3)


@pytest.mark.parametrize(("loss", "gradient"), [(np.nan, 1.0), (0.0, 1e35)], ids=["loss", "scaled gradient"])
def test_a_non_finite_step_is_skipped_counted_and_lowers_the_loss_scale(loss, gradient):
    steps = Steps({"w": np.float32([1])}, scales_loss=True)
    before = steps.state
    steps({"w": np.float32([gradient])}, loss)
    after = steps.state
    jax.tree.map(np.testing.assert_array_equal, after._replace(counters=0), before._replace(counters=0))
    assert (after.counters.step, after.counters.skipped, after.counters.loss_scale) == (1, 1, 2**14)
    recovered = steps({"w": np.float32([0.5])})
    assert recovered.totals["gradient_norm"] == 0.5 and recovered.params["w"] < 1
    assert (recovered.counters.skipped, recovered.counters.skipped_in_a_row) == (1, 0)


@pytest.mark.parametrize(("source", "decays"), [("", (1 / 10, 2 / 11, 3 / 12, 0.3, 0.3)), ("a/model", (0.3, 0.3))])
def test_the_average_follows_its_equation_and_changes_no_update(source, decays):
    start, *gradients = drawn({"w": 3}, 1 + len(decays))
    averaging, plain = Steps(start, average=0.3, learning_rate=0.1, init_from=source), Steps(start, learning_rate=0.1)
    expected = start["w"]
    for decay, gradient in zip(decays, gradients, strict=True):
        state = averaging(gradient)
        expected = decay * expected + (1 - decay) * plain(gradient).params["w"]
    np.testing.assert_allclose(state.params["w"], plain.state.weights(plain.optimiser)["w"], rtol=1e-6)
    np.testing.assert_allclose(state.weights(averaging.optimiser)["w"], expected, rtol=1e-6)
