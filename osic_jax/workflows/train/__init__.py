"""Trains a run from start to end, or resumes it."""

import contextlib
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from osic_jax.config import load_config, resolve
from osic_jax.console import say, working
from osic_jax.devices import explaining_out_of_memory, join_cluster
from osic_jax.errors import OsicError
from osic_jax.files import refuse_url
from osic_jax.runs.folder import RunFolder
from osic_jax.training.loop import Loop
from osic_jax.workflows.improvement import read_improvement
from osic_jax.workflows.train.added_pictures import takes_added_pictures
from osic_jax.workflows.train.setup import prepare

_MEMORY_ADVICE = (
    "Try --config.train.remat=True, a higher --config.train.micro_batches or a lower --config.decode.batch_size; "
    "none changes the recipe. A lower --config.train.batch_size does."
)


def default_workdir(config: str | os.PathLike[str]) -> Path:
    return Path("runs", Path(config).name.removesuffix(".py"))


def train(
    config: ConfigDict | str | os.PathLike[str],
    workdir: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    trust_code: bool = False,
) -> Path:
    """Trains, or resumes the run that is in `workdir`, and returns that folder.

    `config` is a ConfigDict, a config file or a bundled config's name; with either of the last two,
    `workdir` defaults to `runs/<name>`. `overrides` maps dotted keys to values. `trust_code` lets the model
    that the run starts from import components that `config` doesn't name.

    Loader workers import the calling script, so call this under `if __name__ == "__main__":`.
    """
    if not isinstance(config, ConfigDict):
        workdir = workdir or default_workdir(config)
        config = load_config(config)
    if workdir is None:
        raise OsicError("A config that has no name needs a workdir.")
    refuse_url(workdir, "workdir")
    asked = resolve(config, overrides or {})
    run = RunFolder(workdir)
    join_cluster(asked.cluster.coordinator, asked.cluster.processes, asked.cluster.process_id)
    is_first = jax.process_index() == 0
    with run.lock() if is_first else contextlib.nullcontext(), explaining_out_of_memory(_MEMORY_ADVICE):
        try:
            with working("Preparing the run"):
                loop = Loop(*prepare(asked, run, trust_code or asked.code()), run)
            is_stale = loop.run() or not (run.path / "report.html").exists()
            best_captions = loop.val_captions.get(run.checkpoints.best() or 0)
            del loop  # The report loads the model again, and needs the room.
            if is_stale and asked.train.report and is_first:
                _report(run, best_captions)
            if is_first and (improvement := read_improvement(run)):
                say(improvement.sentence(takes_added_pictures(asked)))
        except OSError as error:
            raise OsicError(
                f"Training in {run} stopped: {error}\n"
                "Its checkpoints are whole. Mend the cause, and run the same command again."
            ) from error
    return run.path


def _report(run: RunFolder, val_captions: list[str] | None) -> None:
    if jax.process_count() > 1:  # It would need every host, for a page that one can write.
        say(f"For a report, run: python main.py report --workdir {shlex.quote(str(run))}")
    else:
        from osic_jax.workflows.report import write_report  # Here, so that the first step doesn't wait for matplotlib.

        with working("Writing the report"):
            say(f"Wrote {write_report(run.path, val_captions=val_captions, trust=True)}")
