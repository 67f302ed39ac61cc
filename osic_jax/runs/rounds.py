"""A run's `rounds/<n>/`: the whole run as it was each time before pictures were added."""

import shutil
from typing import Any

from osic_jax.files import building_folder, fresh_partial_beside
from osic_jax.runs.documents import TRAINED_ON
from osic_jax.runs.folder import RunFolder

_RESULTS = ("eval", "val_captions", "report.html")
_MODEL = ("config.json", "vocab.json", "split.json", TRAINED_ON, "start", "checkpoints")
_FILES = (*_MODEL, "metrics.jsonl", "tensorboard", *_RESULTS)


def earlier_rounds(run: RunFolder) -> list[RunFolder]:
    """Returns the rounds that have checkpoints, the oldest first."""
    numbered = (folder.parent for folder in run.path.glob("rounds/*/checkpoints") if folder.parent.name.isdecimal())
    return [RunFolder(folder) for folder in sorted(numbered, key=lambda folder: int(folder.name))]


def archive_round(run: RunFolder) -> RunFolder:
    """The run loses its checkpoints only once its copy is whole, so a kill or a full disk costs nothing."""
    rounds = earlier_rounds(run)
    if not (rounds and _infos(rounds[-1]) == _infos(run)):  # A kill may have come after the copy.
        number = 1 + max((int(each.name) for each in run.path.glob("rounds/*") if each.name.isdecimal()), default=0)
        rounds.append(RunFolder(run.inside("rounds", str(number))))
        rounds[-1].path.parent.mkdir(exist_ok=True)

        def others(folder: str, names: list[str]) -> list[str]:
            return [name for name in names if name not in _FILES] if folder == str(run.path) else []

        with building_folder(rounds[-1].path, marker="config.json") as partial:
            shutil.copytree(str(run.path), partial, symlinks=True, ignore=others, dirs_exist_ok=True)
    discarded = fresh_partial_beside(run.inside("checkpoints"))
    run.inside("checkpoints").rename(discarded)
    shutil.rmtree(discarded)
    return rounds[-1]


def _infos(run: RunFolder) -> dict[int, Any]:
    return {step: run.checkpoints.info(step) for step in run.checkpoints.steps()}


def remove_results(run: RunFolder) -> None:
    """Before a new round: they are of the last one's weights, and its archive has them."""
    for path in map(run.inside, _RESULTS):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
