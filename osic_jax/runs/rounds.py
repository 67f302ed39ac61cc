"""A run's `rounds/<n>/`: the whole run as it was each time before pictures were added."""

import shutil

from osic_jax.runs.documents import TRAINED_ON
from osic_jax.runs.folder import RunFolder

_RESULTS = ("eval", "val_captions", "report.html")
_FILES = ("config.json", "vocab.json", "split.json", TRAINED_ON, "start", "metrics.jsonl", "tensorboard", *_RESULTS)


def earlier_rounds(run: RunFolder) -> list[RunFolder]:
    """The oldest first. A folder without checkpoints is a copy that was cut short."""
    numbered = (folder.parent for folder in run.path.glob("rounds/*/checkpoints") if folder.parent.name.isdecimal())
    return [RunFolder(folder) for folder in sorted(numbered, key=lambda folder: int(folder.name))]


def archive_round(run: RunFolder) -> RunFolder:
    """Copies the small files and then moves the checkpoints, so a kill leaves a whole run in one place or the other."""
    number = 1 + max((int(each.name) for each in run.path.glob("rounds/*") if each.name.isdecimal()), default=0)
    archive = run.inside("rounds", str(number))
    checkpoints = run.inside("checkpoints")

    def others(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name not in _FILES] if folder == str(run.path) else []

    shutil.copytree(str(run.path), archive, symlinks=True, ignore=others)
    checkpoints.rename(archive / "checkpoints")
    return RunFolder(archive)


def remove_results(run: RunFolder) -> None:
    """Before a new round: they are of the last one's weights, and its archive has them."""
    for path in map(run.inside, _RESULTS):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
