"""What the model is fed in training: cached features or pixels, sent to the devices ahead of their step."""

import contextlib
import dataclasses
from collections.abc import Iterator

from osic_jax.data.pipeline import Batch, Inputs, Pixels, one_ahead, stream
from osic_jax.data.records import Dataset
from osic_jax.inference.features import cached_features
from osic_jax.inference.split_decoder import loader_workers
from osic_jax.model.parameters import Params
from osic_jax.training.trainer import Trainer


def inputs_of(trainer: Trainer, dataset: Dataset, params: Params) -> tuple[Inputs, Inputs]:
    """For the training and the validation images."""
    model = trainer.recipe.model
    train = [record.image for record in dataset.splits["train"]]
    val = [record.image for record in dataset.splits["val"]]
    if trainer.backbone_is_frozen and trainer.config.data.cache_features:
        cached = cached_features(model, trainer.compute, params, train + val)
        if not trainer.layout.on_any_host(cached is None) and cached:
            return (
                dataclasses.replace(cached, rows=cached.rows[: len(train)]),
                dataclasses.replace(cached, rows=cached.rows[len(train) :]),
            )
    resizing = (model.backbone.image_size, model.backbone.resize_filter)
    return Pixels(train, *resizing), Pixels(val, *resizing)


@contextlib.contextmanager
def batches_on_devices(
    trainer: Trainer, inputs: Inputs, frozen: Params, steps: range, may_skip: int
) -> Iterator[Iterator[Batch]]:
    """Each is sent one step ahead. `may_skip` is how many images may turn out to be unreadable."""
    workers = loader_workers(trainer.config.data.workers, inputs)
    with stream(trainer.batches(inputs), steps.start, steps.stop, workers, may_skip) as loaded:
        yield one_ahead(trainer.put(batch, frozen) for batch in loaded)
