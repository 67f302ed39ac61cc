"""What a run feeds its models: cached features or pixels, sent to the devices ahead of their step."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from osic_jax.data.pipeline import Batch, Inputs, TrainingBatches, one_ahead, stream
from osic_jax.data.records import Dataset
from osic_jax.inference.features import FeatureExtractor, cached_inputs, pixel_inputs
from osic_jax.inference.split_decoder import loader_workers
from osic_jax.model.parameters import Params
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
    train_images, val_images = ([record.image for record in dataset.splits[split]] for split in ("train", "val"))
    views = options.views if trainer.backbone_is_frozen else 0
    train = pixel_inputs(recipe, train_images, views, augment=options.augment and not trainer.backbone_is_frozen)
    val = pixel_inputs(recipe, val_images)
    if trainer.backbone_is_frozen and options.cache_features:
        extractor = FeatureExtractor(recipe, trainer.compute, params)
        cached_train = cached_inputs(recipe, extractor, mesh, train_images, views)
        cached_val = cached_train and cached_inputs(recipe, extractor, mesh, val_images)
        if cached_train and cached_val:
            train, val = cached_train, cached_val

    others = {name: pixel_inputs(model.recipe, train_images) for name, model in frozen_models.items()}
    if options.cache_features:
        for name, model in frozen_models.items():
            extractor = FeatureExtractor(model.recipe, trainer.compute, model.params)
            others[name] = cached_inputs(model.recipe, extractor, mesh, train_images) or others[name]
    return RunInputs(train, val, others)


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
