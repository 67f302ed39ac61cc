"""The Pallas kernel, through its interpreter, and how `fused_attention` reaches and refuses it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from osic_jax.model.kernels import fused_attention as fused
from osic_jax.model.kernels import window_attention

HEADS = 2


@pytest.fixture(autouse=True)
def warnings(monkeypatch):
    """Each test starts with nothing tried and nothing said."""
    monkeypatch.setattr(fused.console, "warn", (said := []).append)
    fused.works.cache_clear()
    fused._refuse.cache_clear()
    return said


def draw(rows, tokens, dtype, width=32):
    rng = np.random.default_rng(0)
    qkv, d_out = (rng.normal(size=(*rows, tokens, parts * HEADS * width)).astype(dtype) for parts in (3, 1))
    bias = rng.normal(size=(HEADS, tokens, tokens)).astype(np.float32)
    return qkv, bias, np.float32(-100) * (rng.random((rows[-1], tokens, tokens)) < 0.3), d_out


def by_the_book(qkv, bias, mask, d_out):
    """The output and every gradient, in float64."""
    q, k, v, g = (
        x.astype(float).reshape(*x.shape[:-1], HEADS, -1).swapaxes(-2, -3) for x in (*np.split(qkv, 3, -1), d_out)
    )
    scale = q.shape[-1] ** -0.5
    scores = q @ k.mT * scale + (0 if bias is None else bias) + (0 if mask is None else mask[:, None])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    d_scores = weights * (g @ v.mT - (weights * (g @ v.mT)).sum(-1, keepdims=True))
    results = weights @ v, d_scores @ k * scale, d_scores.mT @ q * scale, weights.mT @ g
    d_bias = [] if bias is None else [d_scores.reshape(-1, *bias.shape).sum(0)]
    return [x.swapaxes(-2, -3).reshape(d_out.shape) for x in results] + d_bias


def both_passes(mask):
    @jax.jit
    def run(qkv, bias, d_out):
        out, pull_back = jax.vjp(lambda qkv, bias: fused.fused_attention(qkv, HEADS, bias, mask), qkv, bias)
        d_qkv, d_bias = pull_back(d_out)
        return jax.tree.leaves((out, jnp.split(d_qkv, 3, -1), d_bias))

    return run


def check(qkv, bias, mask, d_out, tolerance):
    found = both_passes(mask)(qkv, bias, d_out)
    assert found[0].dtype == qkv.dtype
    for ours, exact in zip(found, by_the_book(qkv, bias, mask, d_out), strict=True):
        np.testing.assert_allclose(np.asarray(ours, float), exact, rtol=0, atol=tolerance * np.abs(exact).max())


@pytest.mark.parametrize(
    ("rows", "tokens", "dtype", "has_bias", "has_mask"),
    [
        ((3, 3), 144, jnp.float16, True, True),  # Nine windows make runs of four and five, which start mid-image.
        ((3, 3), 49, jnp.bfloat16, True, True),
        ((1, 1), 49, jnp.float16, True, False),
        ((2,), 9, jnp.float16, False, False),
    ],
)
def test_the_kernel_gives_attention_and_its_gradients(rows, tokens, dtype, has_bias, has_mask, monkeypatch):
    monkeypatch.setattr(fused, "works", lambda *_: True)
    qkv, bias, mask, d_out = draw(rows, tokens, dtype)
    check(qkv, bias if has_bias else None, mask if has_mask else None, d_out, 2 * float(jnp.finfo(dtype).eps))


def test_scores_past_the_range_of_float16_do_not_overflow():
    qkv, bias, mask, _ = draw((1, 1), 49, np.float16)
    qkv[..., : 2 * HEADS * 32] *= 200
    found = window_attention.window_attention(qkv, HEADS, bias, mask)
    np.testing.assert_allclose(found, by_the_book(qkv, bias, mask, np.zeros(found.shape))[0], atol=0.01)


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize("tokens", [49, 144])
def test_a_program_for_a_gpu_holds_one_real_kernel_for_each_pass(tokens, monkeypatch):
    monkeypatch.setattr(fused, "works", lambda *_: True)
    qkv, bias, mask, d_out = draw((2, 4), tokens, jnp.bfloat16)
    card = jax.sharding.AbstractDevice("NVIDIA H100", None, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        program = both_passes(mask).trace(qkv, bias, d_out).lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("stablehlo.custom_call") == 2
    assert not any(f"stablehlo.{op}" in program for op in ("while", "transpose", "dot_general"))


def test_head_counts_share_one_trial(warnings):
    for heads in (1, 3):
        qkv, bias = np.ones((1, 1, 4, heads * 96), jnp.bfloat16), np.zeros((heads, 4, 4), np.float32)
        assert jax.eval_shape(lambda x, b: fused.fused_attention(x, len(b), b), qkv, bias) is not None
    assert (fused.works.cache_info().misses, warnings) == (1, [])


@pytest.mark.parametrize(
    ("faulty", "reason"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *args: fused._with_xla(*args[:3], None).astype(args[0].dtype), "wrong"),
        (lambda x, n, bias, mask: fused._with_xla(x, n, jax.lax.stop_gradient(bias), mask).astype(x.dtype), "wrong"),
    ],
    ids=["raises", "ignores the mask", "drops the bias's gradient"],
)
def test_a_faulty_kernel_is_refused_once(faulty, reason, warnings, monkeypatch):
    monkeypatch.setattr(window_attention, "window_attention", faulty)
    qkv, bias, mask, _ = draw((1, 2), 4, jnp.bfloat16)
    assert [fused.fused_attention(qkv, HEADS, bias, mask) for _ in range(2)] == [None, None]
    assert len(warnings) == 1 and reason in warnings[0]


@pytest.mark.parametrize(
    ("tokens", "width", "dtype", "folded"),
    [(145, 32, np.float16, False), (49, 64, np.float16, False), (49, 32, np.float32, False), (4, 32, np.float16, True)],
)
def test_what_the_kernel_does_not_suit_is_refused_once_without_a_trial(tokens, width, dtype, folded, warnings):
    qkv, bias, mask, _ = draw((1, 2), tokens, dtype, width)
    bias = bias + mask[:, None] if folded else bias
    assert [fused.fused_attention(qkv, HEADS, bias) for _ in range(2)] == [None, None]
    assert len(warnings) == 1 and f"{tokens} tokens with heads of {width}" in warnings[0]
    assert fused.works.cache_info().misses == 0
