"""Self-critical training where JAX has one core, or is told to use a card alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REWARD = """
import jax, numpy as np
from osic_jax.config.sections import SCSTOptions
from osic_jax.data.records import ImageFile, Record
from osic_jax.devices import DeviceMesh, compiled
from osic_jax.text.tokens import SPECIAL_WORDS
from osic_jax.text.words import Vocabulary
from osic_jax.training.rewards import Rewards

records = [Record(0, ImageFile(""), (text,)) for text in ("a dog", "one cat")]
reward = Rewards(SCSTOptions(), records, Vocabulary([*SPECIAL_WORDS, "a", "dog"]), DeviceMesh())
images, tokens = np.arange(PICTURES) % 2, np.random.default_rng(0).integers(2, 6, (PICTURES, 5, 21))
step = compiled(lambda x, y, z: reward(x, y + (z @ z).sum().astype(int), {}).total)  # JAX runs a cheap program inline.
found = step(images, tokens, np.zeros((512, 512)))
np.testing.assert_array_equal(found, reward.outside_step(images, tokens).total)
assert found.any()
"""
# A second CPU client under another name stands in for a card.
CARD = """
import jax.extend.backend, jax._src.xla_bridge as bridge
jax.extend.backend.register_backend_factory("card", bridge.make_cpu_client)
"""


def run(code, platforms="cpu"):
    options = {"env": os.environ | {"JAX_PLATFORMS": platforms}, "cwd": Path(__file__).parents[2]}
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200, **options)


def test_the_reward_runs_when_only_a_card_is_named():
    done = run(f"{CARD}\nPICTURES = 2\n{REWARD}", "card")
    assert done.returncode == 0, done.stderr


def test_the_cpu_does_not_stand_in_for_a_card_that_is_missing():
    done = run("from osic_jax.devices import DeviceMesh; DeviceMesh()", "tpu,rocm")
    assert "OsicError: JAX_PLATFORMS=tpu,rocm names a device that JAX can't use" in done.stderr


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_a_large_batch_is_rewarded_on_one_core():
    done = run(f"import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\nPICTURES = 1024\n{REWARD}")
    assert done.returncode == 0, done.stderr
