"""What `eval` keeps in a run's `eval/<split>/`."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from osic_jax.errors import OsicError
from osic_jax.files import write_json
from osic_jax.metrics import SCORES, own_scores
from osic_jax.metrics.scoring import Scored
from osic_jax.runs.documents import as_text, read_document, write_document
from osic_jax.runs.folder import RunFolder


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    captions: dict[int | str, str]  # By image id.
    cider: dict[int | str, float]
    # By the name of a score that `--metrics` added: each image's share of its numerator and of its denominator.
    ratios: dict[str, dict[int | str, tuple[float, float]]]


def evaluation_folder(run: RunFolder, split: str) -> Path:
    folder = run.inside("eval", split)
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise OsicError(f"Can't write to {folder}. Evaluate a copy of the run.")
    return folder


def write_captions(folder: Path, ids: Sequence[int | str], captions: Sequence[str]) -> None:
    """They never lie beside the scores of other captions."""
    (folder / "scores.json").unlink(missing_ok=True)
    write_json(folder / "captions.json", [{"image_id": i, "caption": c} for i, c in zip(ids, captions, strict=True)])


def write_scores(folder: Path, scored: Scored) -> None:
    """The images' values are in the order of the captions."""
    ratios = {name: tally.counts.tolist() for name, tally in scored.tallies.items() if name not in SCORES}
    write_document(folder / "per_image.json", {"CIDEr": scored.cider_by_image.tolist(), "ratios": ratios})
    write_document(folder / "scores.json", scored.scores)


def _read(folder: Path) -> Evaluation:
    try:
        captions = {r["image_id"]: as_text(r["caption"]) for r in json.loads((folder / "captions.json").read_bytes())}
        per_image = read_document(folder / "per_image.json")
        cider = dict(zip(captions, map(float, per_image["CIDEr"]), strict=True))
        ratios = {
            name: {image: (float(above), float(below)) for image, (above, below) in zip(captions, pairs, strict=True)}
            for name, pairs in per_image["ratios"].items()
        }
        scores = read_document(folder / "scores.json")
        shown = (*SCORES, *own_scores(scores), "step", "beam_size", "length_penalty", "images")
        if not all(isinstance(scores[name], int | float | None) for name in shown) or scores["split"] != folder.name:
            raise ValueError("a field has the wrong type")
    except (OsicError, OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise OsicError(
            f"The captions.json, per_image.json or scores.json in {folder} is damaged ({str(error)[:100]}). "
            "Run `eval` again, or remove that folder."
        ) from error
    return Evaluation(scores, captions, cider, ratios)


def notes_of(scores: Iterable[Mapping[str, Any]]) -> list[str]:
    """What they say of how they were computed, each sentence once."""
    return list(dict.fromkeys(str(note) for each in scores for note in each.get("notes") or ()))


def read_evaluations(run: RunFolder) -> dict[str, Evaluation]:
    """By split, test first."""
    folders = (run.path / "eval" / split for split in ("test", "val"))
    return {folder.name: _read(folder) for folder in folders if (folder / "scores.json").exists()}


def current_evaluation(run: RunFolder, split: str | None) -> Evaluation | None:
    """One of the best checkpoint, made with the run's own data and decoding. With no `split`, any split's."""
    for name, evaluation in read_evaluations(run).items():
        config = run.config()
        scores = evaluation.scores
        expected = (run.checkpoints.best(), config.data.path, config.decode.beam_size, config.decode.length_penalty)
        found = tuple(map(scores.get, ("step", "data", "beam_size", "length_penalty")))
        if split in (None, name) and found == expected:
            return evaluation
    return None
