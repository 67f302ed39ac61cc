"""A bundled config's model and step at full size, with shapes in place of arrays."""

import jax
import jax.numpy as jnp

from osic_jax.config import flatten, load_config
from osic_jax.data.packing import Packed
from osic_jax.data.vocabulary import Vocabulary
from osic_jax.model.layers import Compute
from osic_jax.runs.recipe import Recipe
from osic_jax.training.optimiser import Optimiser, start_state
from osic_jax.training.schedule import Schedule
from osic_jax.training.xe import CrossEntropy
from osic_jax.weights import architecture_named


def recipe_of(name, overrides=None, words=9_500):
    values = flatten(load_config(name)) | (overrides or {})
    return Recipe(values, architecture_named(values["model.backbone.name"]), Vocabulary([str(i) for i in range(words)]))


def abstract_xe_step(name, dtype):
    recipe = recipe_of(name)
    values, size = recipe.values, recipe.backbone.image_size
    blueprint = recipe.blueprint(Compute(dtype, values["train.remat"]))
    objective = CrossEntropy(blueprint, Optimiser.of(values, Schedule.of(values, 113_287), dtype), 0, 0.1)
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), start_state(blueprint.shapes, ["loss"]))
    rows = (values["train.micro_batches"], values["train.batch_size"] // values["train.micro_batches"])
    captions = Packed(*(jax.ShapeDtypeStruct((*rows, 104), kind) for kind in [jnp.int32] * 3 + [jnp.float32]))
    return objective.step.__wrapped__, (
        state,
        jax.ShapeDtypeStruct((*rows, size, size, 3), jnp.uint8),
        captions,
    )
