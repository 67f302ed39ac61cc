"""The scores that a run keeps: its own in `eval/<split>/`, and others in `eval/<split>-<digest of the settings>/`."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from osic_jax.config import Config
from osic_jax.config.inheritance import with_text_of
from osic_jax.errors import OsicError
from osic_jax.files import write_json
from osic_jax.metrics import SCORES, own_scores
from osic_jax.metrics.scoring import Scored
from osic_jax.runs.documents import as_text, read_config, read_document, write_document
from osic_jax.runs.folder import RunFolder

# The keys of these sections that change no score.
_NO_EFFECT = {"decode.batch_size", "data.workers", "data.cache_features", "data.max_bad_share", "data.extra_train"}
_NO_EFFECT |= {"data.augment", "data.views", "data.tokenizer", "data.min_count", "data.feature_precision"}
# Those that choose the pictures and the references. All others change the captions.
_OF_REFERENCES = (
    *("data.path", "data.images", "data.format", "data.options", "data.encoding", "data.image_column"),
    *("data.caption_column", "data.prompt_column", "data.val_fraction", "data.test_fraction", "data.split_seed"),
)


class Evaluation(NamedTuple):
    scores: dict[str, Any]
    captions: dict[int | str, str]  # By image id.
    cider: dict[int | str, float]
    # By the name of a score that `--metrics` added: each image's share of its numerator and of its denominator.
    ratios: dict[str, dict[int | str, tuple[float, float]]]


def settings_of(config: Config) -> dict[str, Any]:
    """Returns all the keys that the scores of a model with this config depend on, as JSON has them."""
    values = config.values
    names = [name for name in values if name.startswith(("data.", "decode.")) and name not in _NO_EFFECT]
    return json.loads(json.dumps({name: values[name] for name in (*names, "model.decoder.prompt")}))


def captions_alike(settings: Mapping[str, Any], config: Config) -> bool:
    """Returns whether a model with this config writes the captions that it wrote with those `settings`."""
    now = settings_of(config)
    return all(now.get(name) == value for name, value in settings.items() if not name.startswith(_OF_REFERENCES))


def evaluation_folder(run: RunFolder, own: Config, method: Mapping[str, Any], has_own_val: bool) -> Path:
    """Makes the folder for the scores that `method` describes. Only the run's own replace those in `eval/<split>`.

    Those are of its best checkpoint and its `own` config. Its data may have moved, and then `has_own_val`.
    """
    folder = run.inside("eval", method["split"])
    is_own = method["step"] == run.checkpoints.best() and captions_alike(method["settings"], own)
    if is_own and method["settings"] != settings_of(own):
        kept = read_document(folder / "scores.json") if (folder / "scores.json").exists() else method
        is_own = has_own_val and kept["references_digest"] == method["references_digest"]
    if not is_own:
        digest = hashlib.sha256(json.dumps([method["step"], method["settings"]], sort_keys=True).encode()).hexdigest()
        folder = run.inside("eval", f"{method['split']}-{digest[:8]}")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise OsicError(f"Can't write to {folder}. Evaluate a copy of the run.")
    return folder


def write_captions(folder: Path, ids: Sequence[int | str], captions: Sequence[str]) -> None:
    """Writes the captions, and removes the scores of any earlier ones."""
    (folder / "scores.json").unlink(missing_ok=True)
    write_json(folder / "captions.json", [{"image_id": i, "caption": c} for i, c in zip(ids, captions, strict=True)])


def write_scores(folder: Path, scored: Scored) -> None:
    """Writes the scores, and each image's values in the order of the captions."""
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
        is_typed = all(isinstance(scores[name], int | float | None) for name in shown)
        if not is_typed or not isinstance(scores["settings"], dict) or scores["split"] != folder.name.partition("-")[0]:
            raise ValueError("a field has the wrong type")
    except (OsicError, OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise OsicError(
            f"The captions.json, per_image.json or scores.json in {folder} is damaged ({str(error)[:100]}). "
            "Run `eval` again, or remove that folder."
        ) from error
    return Evaluation(scores, captions, cider, ratios)


def notes_of(scores: Iterable[Mapping[str, Any]]) -> list[str]:
    """Returns the notes on how these scores were computed, each once."""
    return list(dict.fromkeys(str(note) for each in scores for note in each.get("notes") or ()))


def read_evaluations(run: RunFolder) -> dict[str, Evaluation]:
    """Returns the run's own evaluations by split, test first."""
    folders = (run.path / "eval" / split for split in ("test", "val", "all"))
    return {folder.name: _read(folder) for folder in folders if (folder / "scores.json").exists()}


def read_other_evaluations(run: RunFolder) -> list[Evaluation]:
    """Returns those of another checkpoint, other settings or other data."""
    return [_read(file.parent) for file in sorted(run.path.glob(f"eval/*-{'[0-9a-f]' * 8}/scores.json"))]


def current_evaluation(run: RunFolder, split: str | None) -> Evaluation | None:
    """Returns one of the best checkpoint, made with the run's own data and decoding. `split` None takes any."""
    for name, evaluation in read_evaluations(run).items():
        config = run.config()
        scores = evaluation.scores
        if scores["step"] == 0 and (run.path / "start").is_dir():  # Step 0 decodes as the starting model did.
            config = with_text_of(config, read_config(run.path / "start"))
        is_own = scores.get("data") == config.data.path and captions_alike(scores["settings"], config)
        if split in (None, name) and is_own and scores["step"] == run.checkpoints.best():
            return evaluation
    return None
