"""What a run's report shows."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from osic_jax.console import warn
from osic_jax.data.records import Dataset, Record, captions_of
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.errors import OsicError
from osic_jax.metrics import own_scores
from osic_jax.metrics.cider import CiderD
from osic_jax.runs.documents import Trust, require_trust_in_reader
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.logs import read_metrics
from osic_jax.runs.scores import current_evaluation, notes_of, read_evaluations
from osic_jax.runs.trained import open_model
from osic_jax.text.scripts import scoring_tokenizer
from osic_jax.workflows.evaluate import caption_records
from osic_jax.workflows.improvement import Improvement, read_improvement
from osic_jax.workflows.report import pictures
from osic_jax.workflows.report.insight import insights
from osic_jax.workflows.unseen import unseen_by

_CURVES = {"Loss": "loss", "Learning rate": "learning_rate", "Reward": "reward", "Validation CIDEr": "val_cider"}
_CURVES |= {"Validation loss": "val_loss", "Validation reward": "val_reward", "KL divergence": "kl"}
_MOST_POINTS = 1000
_PER_GROUP = 4
_SIDE_BY_SIDE = 12

Item = TypeVar("Item")


def card(record: Record, captions: Sequence[tuple[str, str, float]]) -> dict[str, Any]:
    """Each caption comes with a label and its CIDEr."""
    picture = pictures.photograph(record.image)
    return {"id": record.id, "picture": picture, "captions": captions, "references": record.captions}


def evenly_spaced(items: Sequence[Item], most: int) -> list[Item]:
    """Picks items from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[place] for place in places]


def _curves(lines: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    plots = {}
    rewards = {key: key for line in lines for key in line if key.startswith("reward/")}
    for title, key in (_CURVES | (rewards if len(rewards) > 1 else {})).items():
        if points := [(line["step"], line[key]) for line in lines if line.get(key) is not None]:
            plots[title] = pictures.curves({title: points[:: -(-len(points) // _MOST_POINTS)]}, "step")
    return plots


def stored_data(run: RunFolder, overrides: Mapping[str, Any], trust: Trust) -> Dataset:
    config = run.config().for_use(overrides)
    require_trust_in_reader(config, overrides, trust, run.path)
    dataset = open_dataset(config.data, run.history())
    return dataset.by_prompt() if config.model.decoder.is_pretrained else dataset


def _side_by_side(improvement: Improvement, dataset: Dataset) -> list[dict[str, Any]]:
    """Evenly spaced from the largest gain to the largest loss, so that the choice flatters neither model."""
    start, final = improvement.start, improvement.final
    records = {record.id: record for record in dataset.splits.get("val", [])}
    losses = start.by_image["CIDEr"] - final.by_image["CIDEr"]
    order = [i for i in np.argsort(losses, kind="stable") if start.ids[i] in records]
    return [
        card(records[start.ids[i]], [("", each.captions[i], each.by_image["CIDEr"][i]) for each in (start, final)])
        for i in evenly_spaced(order, _SIDE_BY_SIDE)
    ]


def _examples(
    run: RunFolder, dataset: Dataset, overrides: Mapping[str, Any], captions: Sequence[str] | None, trust: Trust
) -> dict[str, Any]:
    """From `eval` if it has scored the best checkpoint, and otherwise from the validation images."""
    evaluation = current_evaluation(run, None)
    split = evaluation.scores["split"] if evaluation else "val"
    records = dataset.splits.get(split, [])
    records = [record for record in records if not evaluation or record.id in evaluation.captions]
    if not records:
        raise OsicError(f"Its data no longer has the {split} images.")
    model = open_model(run.path, overrides=overrides, trust=trust)
    if evaluation:
        captions = [evaluation.captions[record.id] for record in records]
        cider = np.array([evaluation.cider[record.id] for record in records])
    else:
        if not captions:
            records = unseen_by([model], records, dataset, model.recipe.config.data, split).records
            captions = caption_records(model, records)
        units = scoring_tokenizer(captions_of(records), captions)
        scorer = CiderD([list(map(units, record.captions)) for record in records])
        cider = 100 * scorer.score(range(len(records)), list(map(units, captions)))

    order = np.argsort(-cider, kind="stable").tolist()
    count = max(1, min(_PER_GROUP, len(records) // 3))
    middle = (len(order) - count) // 2
    groups = {"Best": order[:count], "Typical": order[middle : middle + count], "Worst": order[-count:]}
    shown = list(dict.fromkeys(group[0] for group in groups.values()))
    return {
        "split": split,
        "gallery": {
            name: [card(records[i], [("", captions[i], cider[i])]) for i in each] for name, each in groups.items()
        },
        "insights": insights(
            model.recipe, model.params, [records[i].image for i in shown], [captions[i] for i in shown]
        ),
    }


def run_page(
    run: RunFolder, overrides: Mapping[str, Any], val_captions: Sequence[str] | None, trust: Trust
) -> dict[str, Any]:
    recipe = run.recipe(trust)
    lines = read_metrics(run.path)
    best = run.checkpoints.best()
    recipe.overridden(overrides)  # A mistake here is the user's to mend, unlike data that is gone.
    scores = [evaluation.scores for evaluation in read_evaluations(run).values()]
    improvement = read_improvement(run)
    page = {
        "improvement": improvement,
        "side_by_side": [],
        "objective": recipe.config.train.objective,
        "changed": recipe.config.changed,
        "data": recipe.data,
        "steps": lines[-1]["step"] if lines else 0,
        "best": None if best is None else {"step": best, "cider": run.checkpoints.info(best)["cider"]},
        "scores": scores,
        "own_scores": own_scores(*scores),
        "notes": notes_of(scores),
        "curves": _curves(lines),
    }
    try:
        dataset = stored_data(run, overrides, trust)
        if improvement:
            page["side_by_side"] = _side_by_side(improvement, dataset)
        return page | {"examples": _examples(run, dataset, overrides, val_captions, trust)}
    except OsicError as error:
        warn(f"The report has no pictures: {error}")
        return page | {"examples": None, "missing": str(error)}
