"""What `eval` keeps in a run's `eval/<split>/`."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from osic_jax.files import write_json
from osic_jax.runs.documents import read_document, write_document
from osic_jax.runs.folder import RunFolder


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    captions: dict[int | str, str]  # By image id.
    cider: dict[int | str, float]


def write_captions(folder: Path, ids: Sequence[int | str], captions: Sequence[str]) -> None:
    """They never lie beside the scores of other captions."""
    (folder / "scores.json").unlink(missing_ok=True)
    write_json(folder / "captions.json", [{"image_id": i, "caption": c} for i, c in zip(ids, captions, strict=True)])


def write_scores(folder: Path, scores: Mapping[str, Any], cider: Sequence[float]) -> None:
    write_document(folder / "per_image.json", {"CIDEr": list(cider)})  # In the order of the captions.
    write_document(folder / "scores.json", scores)


def read_evaluations(run: RunFolder) -> dict[str, Evaluation]:
    """By split, test first."""
    found = {}
    for folder in (run.path / "eval" / split for split in ("test", "val")):
        if (folder / "scores.json").exists():
            captions = {r["image_id"]: r["caption"] for r in json.loads((folder / "captions.json").read_bytes())}
            cider = dict(zip(captions, read_document(folder / "per_image.json")["CIDEr"], strict=True))
            found[folder.name] = Evaluation(read_document(folder / "scores.json"), captions, cider)
    return found


def current_evaluation(run: RunFolder, split: str | None) -> Evaluation | None:
    """One of the best checkpoint, made with the run's own data and decoding. With no `split`, any split's."""
    for name, evaluation in read_evaluations(run).items():
        values, scores = run.recipe().values, evaluation.scores
        expected = {"step": run.checkpoints.best(), "data": values["data.path"]}
        expected |= {key: values[f"decode.{key}"] for key in ("beam_size", "length_penalty")}
        if split in (None, name) and all(scores[key] == value for key, value in expected.items()):
            return evaluation
    return None
