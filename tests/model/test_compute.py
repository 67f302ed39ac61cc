"""Ways of computing that must not change the result, and how one is chosen."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from osic_jax import Swin, SwinConfig
from osic_jax.config import Config
from osic_jax.devices import compiled
from osic_jax.inference.search import inference_compute
from osic_jax.model.kernels import half_precision
from osic_jax.model.kernels.products import batched_product, bfloat16_product
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import Blueprint
from osic_jax.training.trainer import choose_compute


@pytest.fixture(scope="module")
def both_passes(random_params):
    """Of one stage with shifted windows and stochastic depth."""
    pixels = np.random.default_rng(0).normal(size=(3, 16, 16, 3)).astype(np.float32)

    def run(compute):
        blueprint = Blueprint(lambda rngs: Swin(SwinConfig(8, (4,), (2,), 2, 16, drop_path=0.6), compute, rngs=rngs))
        loss = jax.value_and_grad(lambda p: jax.numpy.sin(blueprint.bind(p)(pixels, jax.random.key(1))[0]).mean())
        traced = jax.jit(loss).trace(params := random_params(blueprint))
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(traced.lower().compile()(params))]), traced.jaxpr

    return run


@pytest.fixture(scope="module")
def plain(both_passes):
    return both_passes(Compute())


def test_a_rematerialised_stage_equals_the_plain_one(both_passes, plain):
    found, program = both_passes(Compute(remat=True))
    assert "prevent_cse" in str(program) and str(program).count("prevent_cse") > str(plain[1]).count("prevent_cse")
    np.testing.assert_allclose(found, plain[0], atol=1e-5)


def test_the_product_is_chosen_by_the_platform_that_is_compiled_for():
    gradient = jax.jit(jax.grad(lambda a, b: batched_product(a, b).sum(), 1)).trace(
        np.ones((2, 3, 4)), np.ones((2, 4, 5))
    )
    barriers = ["optimization_barrier" in gradient.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda")]
    assert barriers == [True, False]


@pytest.mark.filterwarnings("ignore")
def test_plain_attention_runs_where_the_kernel_does_not_suit(both_passes, plain):
    np.testing.assert_array_equal(both_passes(Compute(pallas=True))[0], plain[0])


def test_every_float32_product_of_a_program_for_a_card_is_exact():
    """By default a card rounds float32 factors to TF32, which has the 10 bits of float16."""
    blueprint = Blueprint(lambda rngs: Swin(SwinConfig(8, (2,), (2,), 2, 16), rngs=rngs))
    gradient = compiled(jax.grad(lambda params, pixels: blueprint.bind(params)(pixels)[0].sum()))
    traced = gradient.trace(blueprint.shapes, np.ones((1, 16, 16, 3), np.float32))
    products = [line for line in traced.lower(lowering_platforms=("cuda",)).as_text().splitlines() if "dot_gen" in line]
    assert len(products) > 10 and all("precision = [HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.parametrize(
    ("capability", "cards", "asked", "expected"),
    [
        ("6.1", 1, ("auto", "auto"), ("float32", None)),
        ("7.5", 1, ("auto", "auto"), ("float16", None)),
        ("9.0", 1, ("auto", "auto"), ("float16", None)),
        ("12.0", 1, ("bfloat16", "xla"), ("bfloat16", None)),
        ("9.0", 1, ("float32", "pallas"), ("float32", None)),
        ("9.0", 1, ("auto", "pallas"), ("float16", "pallas")),
        ("9.0", 2, ("auto", "pallas"), ("float16", None)),
    ],
)
def test_training_suits_the_card(capability, cards, asked, expected):
    card = SimpleNamespace(platform="gpu", compute_capability=capability)
    compute = choose_compute(*asked, SimpleNamespace(device=card, devices=cards))
    assert (compute.dtype, "pallas" if compute.pallas else None) == expected


@pytest.mark.parametrize(
    ("platform", "overrides", "expected"),
    [
        ("gpu", {}, "float16"),
        ("gpu", {"train.precision": "bfloat16"}, "bfloat16"),
        ("gpu", {"decode.precision": "float32"}, "float32"),
        ("cpu", {"train.precision": "bfloat16"}, "float32"),
    ],
)
def test_captioning_on_a_card_is_in_trainings_precision(platform, overrides, expected):
    device = SimpleNamespace(platform=platform, compute_capability="9.0")
    assert inference_compute(Config.of(overrides), device).dtype == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_16_bit_norm_and_softmax_have_the_values_and_gradients_of_jaxs(dtype):
    rng = np.random.default_rng(0)
    x, cotangent = rng.normal(3, 2, (2, 2, 3, 5, 16)).astype(jax.numpy.dtype(dtype))
    scale, shift, bias = (rng.normal(size=shape).astype(np.float32) for shape in (16, 16, (3, 5, 16)))
    mask = -100.0 * (rng.random((2, 1, 5, 16)) < 0.3)
    cases = [
        (
            lambda *a: half_precision.layer_norm(*a, 1e-5, dtype),
            lambda x, s, b: jax.nn.standardize(x) * s + b,
            (scale, shift),
        ),
        (lambda *a: half_precision.softmax(*a, mask), lambda x, b: jax.nn.softmax(x + b + mask), (bias,)),
    ]
    for ours, theirs, rest in cases:
        (y, back), (exact, exact_back) = jax.vjp(ours, x, *rest), jax.vjp(theirs, np.float32(x), *rest)
        for found, expected in zip((y, *back(cotangent)), (exact, *exact_back(np.float32(cotangent))), strict=True):
            assert np.linalg.norm(np.float32(found) - expected) < 2 * float(
                jax.numpy.finfo(dtype).eps
            ) * np.linalg.norm(expected)


def test_on_a_cpu_bfloat16_rounds_the_factors_of_a_product_and_nothing_else():
    assert Compute.on(SimpleNamespace(platform="cpu"), "bfloat16") == Compute("float32", bfloat16_products=True)
    rng = np.random.default_rng(0)
    left, right, cotangent = (rng.normal(size=shape).astype(np.float32) for shape in ((5, 64), (64, 3), (5, 3)))
    product, pull_back = jax.vjp(bfloat16_product, left, right)
    found = (product, *pull_back(cotangent))
    left, right, cotangent = (np.float64(x.astype(jax.numpy.bfloat16)) for x in (left, right, cotangent))
    for ours, expected in zip(found, (left @ right, cotangent @ right.T, left.T @ cotangent), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)
