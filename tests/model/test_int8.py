"""Pretrained linear layers in 8 bits."""

import shutil

import jax
import numpy as np
import pytest
from flax import nnx

from osic_jax import Captioner, SwinConfig, evaluate, train
from osic_jax.files import cache_dir
from osic_jax.model.kernels.int8 import Int8Linear, quantise
from osic_jax.model.layers import Compute
from osic_jax.model.parameters import Blueprint
from osic_jax.runs.trained import open_model


def through(kernel, x, has_outliers):
    layer = Int8Linear(*kernel.shape, bias=False, has_outliers=has_outliers)
    layer.kernel[...], layer.scales[...] = quantise(kernel)
    return np.asarray(nnx.jit(Int8Linear.__call__)(layer, x))


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def test_weights_are_scaled_by_column_and_inputs_by_row():
    rng = np.random.default_rng(0)
    kernel, x = np.float32(rng.normal(size=(64, 5)) * [1, 10, 1e-3, 1, 0]), np.float32(rng.normal(size=(3, 64)))
    x *= np.float32([[1], [1e4], [0]])
    columns, rows = np.abs(kernel).max(0) / 127 + 1e-32, np.abs(x).max(1, keepdims=True) / 127 + 1e-32
    expected = np.round(x / rows).astype(int) @ np.round(kernel / columns).astype(int) * rows * columns
    np.testing.assert_allclose(through(kernel, x, False), expected, rtol=1e-5)


def test_an_outlier_does_not_round_the_other_inputs_to_nothing():
    rng = np.random.default_rng(0)
    kernel, x = np.float32(rng.normal(size=(256, 8))), np.float32(rng.normal(size=(4, 256)))
    x[:, 0], kernel[0] = 500, 0
    assert error(through(kernel, x, True), x @ kernel) < 0.02 < 0.5 < error(through(kernel, x, False), x @ kernel)


def test_a_swin_follows_float32(random_params):
    config = SwinConfig(8, (2, 2), (1, 2), 2, 16, 2)
    exact, rounded = (Blueprint(lambda rngs, c=c: config.build(c, rngs)) for c in (Compute(), Compute(int8=True)))
    params, pixels = random_params(exact, 0.2), np.random.default_rng(0).normal(size=(2, 16, 16, 3))
    ours, theirs = (jax.jit(lambda p, b=b: b.bind(p)(pixels))(b.quantised(params)) for b in (rounded, exact))
    assert all(0 < error(*pair) < 0.02 for pair in zip(ours, theirs, strict=True))


def test_a_vision_language_model_holds_its_blocks_in_8_bits_and_follows_float32(vlm, tiny):
    opened = open_model(vlm)
    params = opened.recipe.blueprint(Compute(int8=True)).quantised(opened.params)
    matrices = {path for path in params if path.endswith(".kernel")}
    assert {path for path in matrices if params[path].dtype != np.int8} == {
        "backbone.embed.kernel",
        "embedding.out.kernel",
    }
    picture = f"{tiny['data.path']}/images/0.png"
    (ours,), (theirs,) = (Captioner.load(vlm, max_words=2, precision=p).describe(picture) for p in ("int8", None))
    assert ours.captions == theirs.captions and 0 < abs(ours.log_prob - theirs.log_prob) < 0.3


def test_scores_say_so_and_features_of_two_precisions_stay_apart(xe_run, tiny, tmp_path, monkeypatch, without_java):
    monkeypatch.setenv("OSIC_CACHE_DIR", str(tmp_path / "cache"))
    run = shutil.copytree(xe_run, tmp_path / "run")
    exact, rounded = (evaluate(run, "val", overrides={"decode.precision": p}) for p in ("auto", "int8"))
    assert (exact["precision"], rounded["precision"]) == ("float32", "int8") and "int8" in rounded["notes"][-1]
    assert rounded["CIDEr"] == pytest.approx(exact["CIDEr"], rel=0.2) and len(list(run.glob("eval/*"))) == 2

    train("cpu_xe", tmp_path / "other", tiny | {"data.feature_precision": "int8", "train.max_steps": 1})
    few, many = sorted(file.stat().st_size for file in cache_dir().glob("features-*/*/rows.f16"))
    assert many / few == (48 + 7) / 7  # Training added its pictures to the features that are in int8.
