"""What a run feeds its models: cached features or pixels, sent to the devices ahead of their step."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from osic_jax.data.pipeline import Batch, Inputs, TrainingBatches, one_ahead, stream
from osic_jax.data.records import Dataset
from osic_jax.inference.features import FeatureExtractor, pixel_inputs
from osic_jax.inference.search import int8_compute
from osic_jax.inference.split_decoder import loader_workers
from osic_jax.model.parameters import Params
from osic_jax.runs.familiar import FEWEST_PICTURES, MOST_PICTURES, Familiar, summarise
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.trained import TrainedModel
from osic_jax.training.trainer import Trainer


class RunInputs(NamedTuple):
    train: Inputs
    val: Inputs
    frozen_models: dict[str, Inputs]  # Of the training images.


def inputs_of(
    trainer: Trainer, dataset: Dataset, params: Params, frozen_models: Mapping[str, TrainedModel]
) -> RunInputs:
    recipe, mesh = trainer.recipe, trainer.mesh
    options = recipe.config.data
    views = options.views if trainer.backbone_is_frozen else 0
    augment = options.augment and not trainer.backbone_is_frozen
    train = pixel_inputs(recipe, dataset.splits["train"], views, augment)
    val = pixel_inputs(recipe, dataset.splits["val"])
    if trainer.backbone_is_frozen and options.cache_features:
        compute = trainer.compute if options.feature_precision == "auto" else int8_compute(mesh.device)
        extractor = FeatureExtractor(recipe, compute, params)
        cached_train = extractor.cached(train, mesh)
        cached_val = cached_train and extractor.cached(val, mesh)
        if cached_train and cached_val:
            train, val = cached_train, cached_val

    others = {name: pixel_inputs(model.recipe, dataset.splits["train"]) for name, model in frozen_models.items()}
    if options.cache_features:
        for name, model in frozen_models.items():
            extractor = FeatureExtractor(model.recipe, trainer.compute, model.params)
            others[name] = extractor.cached(others[name], mesh) or others[name]
    return RunInputs(train, val, others)


def familiar_after(recipe: Recipe, train: Inputs, images: int) -> Familiar | None:
    """Returns what a new run's model will be familiar with, or None where that can't be told.

    It can't be if the features change, or for a model that knows pictures of which it has no record.
    """
    has_record = recipe.familiar or not (recipe.config.train.init_from or recipe.reads_tiles)
    if not (recipe.config.model.backbone.frozen and has_record):
        return None
    if not train.is_cached or images < FEWEST_PICTURES:
        return recipe.familiar
    features = train.views[0]
    sample = [index for index in range(0, images, -(-images // MOST_PICTURES)) if features.rows[index] >= 0]
    summaries = np.concatenate([summarise(features.load([index])[-1]) for index in sample])
    return (recipe.familiar or Familiar()).including(summaries)


def training_batches(trainer: Trainer, inputs: RunInputs) -> TrainingBatches:
    config = trainer.recipe.config
    return TrainingBatches(
        inputs.train,
        len(trainer.task.records),
        config.train.batch_size,
        config.seed,
        trainer.objective.references,
        inputs.frozen_models,
        trainer.plan.micro_batches,
        trainer.mesh.host,
        trainer.mesh.hosts,
    )


@contextlib.contextmanager
def batches_on_devices(trainer: Trainer, inputs: RunInputs, steps: range, may_skip: int) -> Iterator[Iterator[Batch]]:
    """Each is sent one step ahead. `may_skip` is how many images may turn out to be unreadable."""
    workers = loader_workers(trainer.recipe.config.data.workers, [inputs.train, *inputs.frozen_models.values()])
    with stream(training_batches(trainer, inputs), steps.start, steps.stop, workers, may_skip) as loaded:
        yield one_ahead(trainer.mesh.put_share(batch, axis=1) for batch in loaded)
