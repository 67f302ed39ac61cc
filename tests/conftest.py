import os
from importlib.metadata import version

import numpy as np
import pytest
from tiny import TINY, write_dinov2

from osic_jax.data.sources.shapes import write_shapes

# XLA's older code generator takes a third off the tests' time. A JAX that doesn't know a flag aborts.
if version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false".strip()


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test touches the user's caches or a GPU, and the processes that tests start share compiled programs."""
    import jax

    folder = tmp_path_factory.mktemp("cache")
    os.environ["OSIC_CACHE_DIR"] = str(folder)
    settings = {
        "jax_platforms": "cpu",
        "jax_compilation_cache_dir": str(folder / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_disable_most_optimizations": True,  # Tiny models spend their time in the compiler.
    }
    for name, value in settings.items():
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)


@pytest.fixture(scope="session")
def random_params():
    """Weights with nothing at 0 or 1, where a mistake could hide."""

    def draw(blueprint, scale=0.4):
        rng = np.random.default_rng(0)
        return {name: rng.normal(0, scale, s.shape).astype(np.float32) for name, s in blueprint.shapes.items()}

    return draw


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Overrides of cpu_xe for a run of seconds: 48 scenes, and a random DINOv2 that reads 32 px."""
    folder = tmp_path_factory.mktemp("tiny")
    write_shapes(folder / "data", {"train": 48, "val": 7, "test": 5})
    write_dinov2(folder / "dinov2")
    return TINY | {"data.path": str(folder / "data"), "model.backbone.name": str(folder / "dinov2")}


@pytest.fixture(scope="session")
def xe_run(tiny, tmp_path_factory):
    """A finished run. Copy it before changing it."""
    from osic_jax import train

    return train("cpu_xe", tmp_path_factory.mktemp("runs") / "xe", tiny)


@pytest.fixture
def without_java(tmp_path, monkeypatch):
    """An empty folder as the whole PATH. A test may put a `java` of its own there."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    return folder


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    from tiny_matchers import write_siglip

    return write_siglip(tmp_path_factory.mktemp("models") / "siglip")


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    from tiny_llama import write_idefics3

    return write_idefics3(tmp_path_factory.mktemp("models") / "vlm")
