"""The training loop's own `Trainer` for a bundled config, on generated data and random weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import workload

from osic_jax.backbones import architecture_named
from osic_jax.config import load_config, resolve
from osic_jax.config.inheritance import inherit
from osic_jax.data.pipeline import Batch
from osic_jax.devices import Layout
from osic_jax.model.backbone import BackboneConfig
from osic_jax.model.paths import HEAD
from osic_jax.runs.checkpoints import Checkpoint
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.vision_language import vision_language_recipe
from osic_jax.text.tokens import END
from osic_jax.training.schedule import Schedule
from osic_jax.training.state import TrainState
from osic_jax.training.trainer import Trainer


def recipe_of(name: str, overrides: Mapping[str, Any] | None = None, backbone: BackboneConfig | None = None) -> Recipe:
    config = resolve(load_config(name), overrides or {})
    if config.train.init_from == workload.SMOLVLM:
        pretrained = vision_language_recipe(workload.SMOLVLM)
        return replace(pretrained, config=inherit(config, pretrained.config))
    return Recipe(config, backbone or architecture_named(config.model.backbone.name), workload.VOCABULARY)


@dataclass(frozen=True)
class _Generated:
    recipe: Recipe

    def load(self, indices: Sequence[int], seeds: object = None) -> Any:
        model = self.recipe.model
        if self.recipe.config.model.backbone.frozen:
            return workload.features(len(indices), model.feature_shapes)
        return workload.pixels(len(indices), model.backbone.image_size)


class Rig:
    def __init__(
        self,
        name: str,
        overrides: Mapping[str, Any] | None = None,
        backbone: BackboneConfig | None = None,
        layout: Layout | None = None,
        memory: float | None = None,
    ) -> None:
        self.recipe = recipe_of(name, overrides, backbone)
        self.layout = layout or Layout()
        self.config = self.recipe.config
        self.inputs = _Generated(self.recipe)
        self.schedule = Schedule.of(self.config, workload.COCO_IMAGES)
        self.references = [list(map(" ".join, image)) for image in workload.generate(2000)]
        if self.recipe.language_model:
            self.references = workload.english(2000)
        self.frozen: dict[str, Any] = {}
        self.trainer = Trainer(self.recipe, self.references, self.schedule, self.layout, memory or self.layout.memory())
        self.batches = self.trainer.batches(self.inputs)

    def params(self, may_end: bool = False) -> dict[str, np.ndarray]:
        """Unless captions `may_end`, each runs to `data.max_words`."""
        rng = np.random.default_rng(0)
        shapes = self.trainer.blueprint.shapes
        params = {
            path: 0.02 * rng.standard_normal(like.shape, np.float32) + np.float32(path.endswith(".scale"))
            for path, like in (HEAD.select(shapes) if self.trainer.backbone_is_frozen else shapes).items()
        }
        if not self.recipe.language_model:  # Among its 49,280 tokens, random weights hardly ever choose the end.
            params["decoder.word_bias"][END] = 0 if may_end else -1e4
        return params

    def state(self, may_end: bool = False) -> TrainState:
        params = self.params(may_end)
        self.frozen = self.layout.put_state(self.trainer.frozen(params))
        return self.layout.put_state(self.trainer.first_state(Checkpoint(0, params, {}, {})))

    def batch(self, number: int = 0) -> Batch:
        return self.trainer.put(self.batches(number), {})

    def step(self, state: TrainState, batch: Batch) -> TrainState:
        return self.trainer.step(state, self.frozen, batch)

    def abstract(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.layout.whole), tree)

    def traced(self, number: int = 0) -> Any:
        """The step for that batch, with nothing allocated."""
        batch = self.batches(number)
        batch = batch._replace(images=np.int32(batch.images))
        frozen = HEAD.select(self.trainer.frozen(self.trainer.blueprint.shapes))
        return self.trainer.step.trace(*self.abstract((self.trainer.abstract_state, frozen, batch)))
