"""What `check-data --config` tells: the data as a run would split it, and that run. Nothing is written."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from osic_jax.config import DataOptions, load_config, resolve
from osic_jax.console import say
from osic_jax.data.records import SPLITS, Dataset
from osic_jax.data.sources.check import identified
from osic_jax.data.sources.dataset import open_dataset, with_extra_train
from osic_jax.data.sources.survey import Report, examine
from osic_jax.errors import OsicError
from osic_jax.runs.folder import RunFolder
from osic_jax.training.loop import Setup
from osic_jax.workflows.train import default_workdir
from osic_jax.workflows.train.added_pictures import starting_model
from osic_jax.workflows.train.setup import plan


class PlannedRun(NamedTuple):
    workdir: str
    starts_from: str | None  # None for random weights, and for a run that resumes.
    resumes_at: int | None
    train_images: int
    val_images: int
    tokens: int
    trained_parameters: int
    batch_size: int
    epochs: int
    steps: int
    patience: int


def preview(
    name: str, workdir: str | Path | None, overrides: Mapping[str, Any], trust_code: bool = False
) -> tuple[Report, PlannedRun | None]:
    """If training would be refused there is no run, and the report's `error` says why."""
    config = resolve(load_config(name), overrides).with_absolute_paths()
    if not config.data.path and not config.train.continues:  # SCST takes its starting model's data.
        raise OsicError(f"{name} names no data. Add its PATH.")
    run = RunFolder(workdir or default_workdir(name))
    options = config.data
    # First, since `plan` would download COCO, and would trust the cache's word that a picture can be read.
    dataset = with_extra_train(open_dataset(options, thorough=True), options) if options.path else None
    say("Planning the run. Nothing is trained or written.")
    try:
        setup, checkpoint, found = plan(config, run, trust_code or config.code())
    except OsicError as error:
        if dataset is None:
            raise
        return _survey(dataset, options, str(error)), None
    options = setup.recipe.config.data
    return _survey(with_extra_train(found, options), options, None), _describe(setup, checkpoint.step, run)


def _survey(dataset: Dataset, options: DataOptions, refusal: str | None) -> Report:
    """The plan says whether the data can be trained on, in place of the survey's guess for the default keys."""
    report = examine(identified(dataset, options, SPLITS), options)
    return dataclasses.replace(report, trainable=refusal is None, obstacles=[], error=refusal)


def _describe(setup: Setup, step: int, run: RunFolder) -> PlannedRun:
    recipe = setup.recipe
    train = recipe.config.train
    return PlannedRun(
        workdir=str(run),
        starts_from=None if setup.is_resumed else starting_model(recipe.config, run) or None,
        resumes_at=step if setup.is_resumed else None,
        train_images=recipe.data["train"]["images"],
        val_images=recipe.data["val"]["images"],
        tokens=len(recipe.tokenizer),
        trained_parameters=recipe.count_trained(),
        batch_size=train.batch_size,
        epochs=train.epochs,
        steps=setup.schedule.last_step,
        patience=train.patience,
    )
