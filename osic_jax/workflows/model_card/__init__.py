"""An export's `README.md`: a model card in the Hugging Face hub's format. It names no local path."""

import re
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import ModelCard, ModelCardData

from osic_jax.escapes import printable
from osic_jax.metrics import SCORES
from osic_jax.runs.origins import base_models, public_name
from osic_jax.runs.scores import captions_alike, notes_of, read_evaluations, read_other_evaluations
from osic_jax.runs.trained import TrainedModel
from osic_jax.workflows.improvement import read_improvement

_RESEARCH_DATA = re.compile(r"flickr[-_ ]?(8|30)k", re.IGNORECASE)
_COCO = re.compile(r"(?<![a-z])(ms)?coco(?![a-z])", re.IGNORECASE)
_LICENCES = {
    "facebook/dinov2-small": "Apache-2.0",
    "google/siglip-base-patch16-224": "Apache-2.0",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "Apache-2.0",
}


def _code(text: str) -> str:
    """Returns a code span, in which a user's text is neither Markdown, HTML nor a link."""
    text = printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _evaluations(model: TrainedModel) -> list[dict[str, Any]]:
    """Returns the stored scores of these very weights and this decoding, the first for each split of a data set."""
    kept = [*read_evaluations(model.run).values(), *read_other_evaluations(model.run)] if model.run else []
    found: dict[tuple[str, str], dict[str, Any]] = {}
    for scores in (each.scores for each in kept):
        if scores["step"] == model.step and captions_alike(scores["settings"], model.recipe.config):
            found.setdefault((public_name(scores["data"]), scores["split"]), scores)
    return list(found.values())


def _validation(model: TrainedModel) -> dict[str, Any] | None:
    if not model.run or (cider := model.run.checkpoints.info(model.step).get("cider")) is None:
        return None
    improvement = read_improvement(model.run)
    return {
        "cider": cider,
        "beam_size": model.trained_with.decode.beam_size,
        "finding": improvement.finding if improvement and improvement.step == model.step else None,
    }


def model_card(model: TrainedModel, out: Path, export_format: str, dtype: str) -> ModelCard:
    """Writes the card. `model` is as `with_recovered_record` gives it, so that its record names its own origins too."""
    recipe = model.recipe
    bases = base_models(model)
    datasets = sorted(recipe.trained_on.datasets)
    research_only = list(filter(_RESEARCH_DATA.search, datasets))
    evaluations = _evaluations(model)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."), undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    templates.filters |= {"code": _code, "public_name": public_name, "literal": ascii}
    is_adapter = export_format == "peft"
    metadata = ModelCardData(
        library_name="peft" if is_adapter else "osic-jax",
        pipeline_tag="image-to-text",
        tags=["image-captioning", {"osic": "jax", "onnx": "onnx", "peft": "lora"}[export_format]],
        base_model=bases or None,
        # The hub would take several base models for a merge.
        base_model_relation=("adapter" if is_adapter else "finetune") if bases else None,
        license="other" if research_only else None,
    )
    text = templates.get_template("card.md").render(
        name=out.resolve().name,
        export_format=export_format,
        dtype=dtype,
        config=recipe.config.without_paths(),
        step=model.step,
        resizing=recipe.resizing,
        max_tokens=recipe.max_tokens,
        data=recipe.data,
        datasets=datasets,
        starting_models=sorted(recipe.trained_on.models),
        base_models={name: _LICENCES.get(name) for name in bases},
        has_coco=any(map(_COCO.search, datasets)),
        research_only=research_only,
        metrics=SCORES,
        evaluations=evaluations,
        notes=notes_of(evaluations),
        validation=_validation(model),
    )
    return ModelCard(f"---\n{metadata.to_yaml()}\n---\n\n{text}\n")
