"""What the model is fed in training: cached features or pixels, sent to the devices ahead of their step."""

import contextlib
import dataclasses
from collections.abc import Iterator

from osic_jax.data.pipeline import Batch, Inputs, Pixels, Views, one_ahead, stream
from osic_jax.data.records import Dataset
from osic_jax.inference.features import cached_features
from osic_jax.inference.split_decoder import loader_workers
from osic_jax.model.parameters import Params
from osic_jax.training.trainer import Trainer


def inputs_of(trainer: Trainer, dataset: Dataset, params: Params) -> tuple[Inputs, Inputs]:
    """Returns the inputs of the training images and of the validation images."""
    model = trainer.recipe.model
    train = [record.image for record in dataset.splits["train"]]
    val = [record.image for record in dataset.splits["val"]]
    resizing = (model.backbone.image_size, model.backbone.resize_filter)
    if not trainer.backbone_is_frozen:
        return Pixels(train, *resizing), Pixels(val, *resizing)
    views = range(1 + trainer.config.data.views)
    if trainer.config.data.cache_features:
        cached = [cached_features(model, trainer.compute, params, train if v else train + val, v) for v in views]
        if not trainer.layout.on_any_host(None in cached) and cached[0]:
            return Views(cached), dataclasses.replace(cached[0], rows=cached[0].rows[len(train) :])
    return Views([Pixels(train, *resizing, view) for view in views]), Pixels(val, *resizing)


@contextlib.contextmanager
def batches_on_devices(
    trainer: Trainer, inputs: Inputs, frozen: Params, steps: range, may_skip: int
) -> Iterator[Iterator[Batch]]:
    """Each is sent one step ahead. `may_skip` is how many images may turn out to be unreadable."""
    workers = loader_workers(trainer.config.data.workers, inputs)
    with stream(trainer.batches(inputs), steps.start, steps.stop, workers, may_skip) as loaded:
        yield one_ahead(trainer.put(batch, frozen) for batch in loaded)
