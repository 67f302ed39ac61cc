"""A stretch of training in which the backbone is either frozen or trained: its inputs, its state, its validation."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from osic_jax.console import say, warn
from osic_jax.data.pipeline import Batch, Inputs, Pixels, stream
from osic_jax.data.records import Dataset
from osic_jax.devices import Layout
from osic_jax.inference.features import cached_features
from osic_jax.inference.search import SearchOptions
from osic_jax.inference.split_decoder import SplitDecoder, loader_workers
from osic_jax.metrics.cider import CiderD
from osic_jax.model.osic import OSIC
from osic_jax.model.parameters import Params, split_backbone
from osic_jax.runs.checkpoints import Checkpoint
from osic_jax.runs.recipe import Recipe
from osic_jax.text.scripts import splitter
from osic_jax.training.learner import Learner
from osic_jax.training.new_words import Start
from osic_jax.training.optimiser import TrainState
from osic_jax.training.schedule import Schedule


@dataclass
class Setup:
    recipe: Recipe
    dataset: Dataset
    schedule: Schedule
    layout: Layout
    params: dict[str, Any]
    resumed: Checkpoint | None
    start: Start | None = None


class Phase:
    def __init__(self, setup: Setup, frozen: bool, params: Params, stored: Mapping[str, Any]) -> None:
        """`params` is the whole model; `stored` is the rest of an earlier state, as `Learner.start` takes it."""
        self._setup, recipe, layout, splits = setup, setup.recipe, setup.layout, setup.dataset.splits
        references, memory = [record.captions for record in splits["train"]], layout.memory()
        self.learner = learner = Learner(recipe, references, setup.schedule, layout, frozen, memory)
        plan = learner.plan
        say(
            f"The backbone {'is frozen' if frozen else 'trains'}, with train.remat={plan.remat} and "
            f"train.micro_batches={plan.micro_batches}: about {plan.estimate / 1e9:.1f} of {memory / 1e9:.1f} GB."
        )
        backbone = split_backbone(params)[0] if frozen else {}
        self._train_inputs, self._val_inputs = self._inputs(backbone)
        self.backbone: Params = layout.put_state(backbone)
        self.state: TrainState = layout.put_state(learner.start(params, stored))
        self._decoder = self._decoder_for(recipe, learner.bind)
        self._split = splitter(text for record in splits["val"] for text in record.captions)
        self._cider = CiderD([list(map(self._split, record.captions)) for record in splits["val"]])

    def _decoder_for(self, recipe: Recipe, bind: Callable[[Params], OSIC]) -> SplitDecoder:
        search = dataclasses.replace(SearchOptions.of(recipe), frozen=self.learner.frozen)
        return SplitDecoder(bind, recipe, search, self._setup.layout)

    def _inputs(self, frozen: Params) -> list[Inputs]:
        """For the training and the validation images."""
        setup, model = self._setup, self._setup.recipe.model
        train, val = ([record.image for record in setup.dataset.splits[split]] for split in ("train", "val"))
        if self.learner.frozen and setup.recipe.config.data.cache_features:
            cached = cached_features(model, self.learner.compute, frozen, train + val)
            if not setup.layout.on_any_host(cached is None) and cached:
                rows = (cached.rows[: len(train)], cached.rows[len(train) :])
                return [dataclasses.replace(cached, rows=part) for part in rows]
        return [Pixels(images, model.backbone.image_size, model.backbone.resize_filter) for images in (train, val)]

    @contextlib.contextmanager
    def batches(self, start: int, stop: int) -> Iterator[Iterator[Batch]]:
        """Each is sent to the devices one step ahead."""
        workers = loader_workers(self._setup.recipe.config.data.workers, self._train_inputs)
        with stream(
            self.learner.batches(self._train_inputs), start, stop, workers, self._setup.dataset.may_skip
        ) as loaded:
            sent = (self.learner.put(batch, self.backbone) for batch in loaded)
            yield (batch for batch, _ in itertools.pairwise(itertools.chain(sent, [None])) if batch)

    def to_store(self, start: Start | None = None) -> tuple[Params, dict[str, Any]]:
        params, moments = self.learner.to_store(self.state)
        return self.backbone | params | (self._setup.layout.put_state(start.table) if start else {}), moments

    def validate(self, start: Start | None = None) -> tuple[float, list[str]]:
        """CIDEr x100, by our own tokenizer and scorer so that training needs no Java, and the captions."""
        count = len(self._setup.dataset.splits["val"])
        if start:
            decoder = self._decoder_for(start.recipe, start.recipe.blueprint(self.learner.compute).bind)
            found = decoder(self._setup.layout.put_state(self.to_store(start)[0]), self._val_inputs, count)
        else:
            found = self._decoder(self.backbone | self.learner.weights(self.state), self._val_inputs, count)
        if None in found:
            warn(f"The model gives no finite scores for {found.count(None):,} validation images, which score 0.")
        captions = [caption or "" for caption in found]
        return 100 * float(self._cider.score(range(count), list(map(self._split, captions))).mean()), captions
