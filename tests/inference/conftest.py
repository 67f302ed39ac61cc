import numpy as np
import pytest
from PIL import Image
from tiny import TINY

from osic_jax import Captioner
from osic_jax.config import Config
from osic_jax.pretrained.dinov2.model import Dinov2Config
from osic_jax.runs.export import write_export
from osic_jax.runs.recipe import Recipe
from osic_jax.text.words import Vocabulary


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """Random models by name. "a", "b" and "pooled" share a backbone, and "b" has the shape of "a"."""
    folder = tmp_path_factory.mktemp("exports")

    def write(name, seed, size=8, backbone_seed=0, text="a dog cat runs über grass", **keys):
        values = TINY | {"data.max_words": 5, "model.backbone.name": "random", "model.backbone.frozen": True} | keys
        data = {split: {"images": 1} for split in ("train", "val")}
        recipe = Recipe(Config.of(values), Dinov2Config(8, 1, 1, size, 2, 2), Vocabulary().grown([text], 1), data)
        backbone, head = np.random.default_rng(backbone_seed), np.random.default_rng(seed)
        params = {
            key: (backbone if key.startswith("backbone.") else head).normal(0, 0.5, like.shape)
            for key, like in recipe.blueprint().shapes.items()
        }
        write_export(folder / name, recipe, params, seed, "float32")

    write("a", 1)
    write("b", 2)
    write("pooled", 3, **{"model.dmse.enabled": True, "model.dmse.merge": "pool", "model.backbone.frozen": False})
    write("large", 4, size=12, backbone_seed=9)
    write("german", 5, text="ein hund")
    return {path.name: str(path) for path in folder.iterdir()}


@pytest.fixture(scope="session")
def captioner(exports):
    return Captioner.load(exports["a"])


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for number in range(4):
        Image.fromarray(rng.integers(0, 256, (2, 2, 3), np.uint8)).resize((16, 16)).save(folder / f"{number}.png")
    return sorted(folder.iterdir())
