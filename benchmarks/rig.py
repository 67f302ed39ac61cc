"""The training loop's own `Trainer` for a bundled config, on generated data and random weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import workload

from osic_jax.config import load_config, resolve
from osic_jax.config.inheritance import inherit
from osic_jax.data.pipeline import Batch, Inputs
from osic_jax.data.records import ImageFile, Record
from osic_jax.devices import DeviceMesh
from osic_jax.heap import release_stranded_memory
from osic_jax.model.inputs import ModelInput
from osic_jax.model.parameters import HEAD
from osic_jax.model.protocols import BackboneConfig
from osic_jax.pretrained.backbones import architecture_named
from osic_jax.runs.checkpoints import Checkpoint
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.vision_language import vision_language_recipe
from osic_jax.text.tokens import END
from osic_jax.training.inputs import RunInputs, training_batches
from osic_jax.training.schedule import Schedule
from osic_jax.training.state import Frozen, TrainState
from osic_jax.training.trainer import Trainer


def recipe_of(name: str, overrides: Mapping[str, Any] | None = None, backbone: BackboneConfig | None = None) -> Recipe:
    config = resolve(load_config(name), overrides or {})
    if config.train.init_from == workload.SMOLVLM:
        pretrained = vision_language_recipe(workload.SMOLVLM)
        return replace(pretrained, config=inherit(config, pretrained.config))
    return Recipe(config, backbone or architecture_named(config.model.backbone.name), workload.VOCABULARY)


@dataclass(frozen=True)
class _Generated(Inputs):
    recipe: Any = None

    def load(self, indices: Sequence[int], seed: int | None = None, epoch: int = 0) -> ModelInput:
        model = self.recipe.model
        inputs = self.recipe.model_input(workload.pixels(len(indices), model.backbone.image_size))
        if model.frozen_backbone:
            shapes = [(*inputs.pixels.shape[1:-3], *shape) for shape in model.feature_shapes]
            return inputs._replace(pixels=None, features=workload.features(len(indices), shapes))
        return inputs


class Rig:
    def __init__(
        self,
        name: str,
        overrides: Mapping[str, Any] | None = None,
        backbone: BackboneConfig | None = None,
        mesh: DeviceMesh | None = None,
        memory: float | None = None,
    ) -> None:
        self.recipe = recipe_of(name, overrides, backbone)
        self.mesh = mesh or DeviceMesh()
        self.config = self.recipe.config
        self.inputs = _Generated(views=(), recipe=self.recipe)
        self.schedule = Schedule.of(self.config, workload.COCO_IMAGES)
        self.references = [list(map(" ".join, image)) for image in workload.generate(2000)]
        if self.recipe.language_model:
            self.references = workload.english(2000)
        self.frozen = Frozen({}, {})
        records = [Record(number, ImageFile(""), tuple(texts)) for number, texts in enumerate(self.references)]
        self.trainer = Trainer(self.recipe, records, self.schedule, self.mesh, memory or self.mesh.memory())
        self.batches = training_batches(self.trainer, RunInputs(self.inputs, self.inputs, {}))

    def params(self, may_end: bool = False, with_backbone: bool = False) -> dict[str, np.ndarray]:
        """Unless captions `may_end`, each runs to `data.max_words`."""
        rng = np.random.default_rng(0)
        shapes = self.trainer.blueprint.shapes
        if self.trainer.backbone_is_frozen and not with_backbone:
            shapes = HEAD.select(shapes)
        params = {
            path: 0.02 * rng.standard_normal(like.shape, np.float32) + np.float32(path.endswith(".scale"))
            for path, like in shapes.items()
        }
        if not self.recipe.language_model:  # Among its 49,280 tokens, random weights hardly ever choose the end.
            params["decoder.word_bias"][END] = 0 if may_end else -1e4
        return params

    def state(self, may_end: bool = False) -> TrainState:
        params = self.params(may_end)
        self.frozen = self.mesh.put_state(Frozen(self.trainer.frozen(params), {}))
        return self.mesh.put_state(self.trainer.first_state(Checkpoint(0, params, {}, {})))

    def batch(self, number: int = 0) -> Batch:
        return self.mesh.put_share(self.batches(number), axis=1)

    def step(self, state: TrainState, batch: Batch) -> TrainState:
        release_stranded_memory()  # As the training loop does.
        return self.trainer.step(state, self.frozen, batch)

    def abstract(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.mesh.whole), tree)

    def traced(self, number: int = 0) -> Any:
        """The step for that batch, with nothing allocated."""
        batch = self.batches(number)
        batch = batch._replace(images=np.int32(batch.images))
        frozen = Frozen(HEAD.select(self.trainer.frozen(self.trainer.blueprint.shapes)), {})
        return self.trainer.step.trace(*self.abstract((self.trainer.abstract_state, frozen, batch)))
