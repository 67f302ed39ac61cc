"""Scores a trained model on a split."""

from collections.abc import Mapping, Sequence
from typing import Any

from osic_jax.console import say, working
from osic_jax.data.fingerprint import describe_split
from osic_jax.data.pipeline import Inputs
from osic_jax.data.records import Dataset, Record, by_prompt, captions_of
from osic_jax.data.sources.check import usable
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.devices import DeviceMesh, describe_devices, explaining_out_of_memory
from osic_jax.errors import OsicError
from osic_jax.inference.ensemble import Ensemble
from osic_jax.inference.features import FeatureExtractor, pixel_inputs
from osic_jax.inference.search import Bind, SearchOptions, inference_compute
from osic_jax.inference.split_decoder import SplitDecoder
from osic_jax.metrics.extra import ExtraMetrics, describe_captions
from osic_jax.metrics.scoring import Scored, score_systems
from osic_jax.model.layers import Compute
from osic_jax.runs.migrations import FORMAT_VERSION
from osic_jax.runs.recipe import Recipe
from osic_jax.runs.scores import evaluation_folder, settings_of, write_captions, write_scores
from osic_jax.runs.trained import ModelName, TrainedModel, open_models
from osic_jax.workflows.coverage import whole_split
from osic_jax.workflows.unseen import default_split, unseen_by


def _inputs(
    recipes: Sequence[Recipe],
    params: Mapping[str, Any],
    compute: Compute,
    mesh: DeviceMesh,
    records: Sequence[Record],
) -> Inputs:
    """Returns the input of models that share a backbone: cached features if all take the same, or else pixels."""
    first = recipes[0]
    may_cache = all(
        recipe.config.model.backbone.frozen
        and recipe.config.data.cache_features
        and recipe.model.feature_shapes == first.model.feature_shapes
        for recipe in recipes
    )
    pixels = pixel_inputs(first, records)
    return (FeatureExtractor(first, compute, params).cached(pixels, mesh) if may_cache else None) or pixels


def caption_records(model: TrainedModel, records: Sequence[Record], others: Sequence[TrainedModel] = ()) -> list[str]:
    """Captions the records' images. With `others`, the captions are those of the ensemble."""
    recipe = model.recipe
    mesh = DeviceMesh()
    images = [record.image for record in records]
    compute = inference_compute(recipe.config, mesh.device)
    say(f"Captioning {len(images):,} images on {describe_devices()}, in {compute.precision}.")
    bind: Bind
    params: Any
    inputs: Inputs | list[Inputs]
    with explaining_out_of_memory("Lower --config.decode.batch_size."):
        if others:
            ensemble = Ensemble([(member.recipe, member.params) for member in (model, *others)])
            bind, params = ensemble.binder(compute), ensemble.quantised(compute)
            groups = zip(ensemble.recipes, params, strict=True)
            inputs = [_inputs(recipes, own[0], compute, mesh, records) for recipes, own in groups]
        else:
            blueprint = recipe.blueprint(compute)
            bind, params = blueprint.bind, blueprint.quantised(model.params)
            inputs = _inputs([recipe], params, compute, mesh, records)
        decoder = SplitDecoder(bind, recipe, SearchOptions.of(recipe), mesh)
        found = decoder(mesh.put_state(params), inputs, range(len(images)))
    if None in found:
        cause = "Its training diverged." if compute.dtype == "float32" else "Try --config.decode.precision=float32."
        raise OsicError(f"The model gives no finite scores for {images[found.index(None)].name}. {cause}")
    return list(map(str, found))


def as_asked(records: Sequence[Record], models: Sequence[TrainedModel]) -> list[Record]:
    """Groups the references by picture and prompt, if a model takes one.

    A prompt that the user gives picks the references that answer it. If none does, it is asked of every picture.
    """
    configs = [model.recipe.config for model in models if model.recipe.language_model]
    if not configs:
        return list(records)
    if "model.decoder.prompt" not in configs[0].explicit:
        return by_prompt(records)
    return [each for each in by_prompt(records) if each.prompt == configs[0].model.decoder.prompt] or list(records)


def precision_notes(models: Sequence[TrainedModel]) -> list[str]:
    is_int8 = any(model.recipe.config.decode.precision == "int8" for model in models)
    return ["The captions were made in int8."] if is_int8 else []


def _training_captions(model: TrainedModel, dataset: Dataset) -> list[str] | None:
    """Returns the train split's captions, or None unless that seems to be all that the model was trained on."""
    train = dataset.splits.get("train", [])
    was = model.recipe.data.get("train", {})
    size = was.get("images", 0) + was.get("merged", 0) + len(was.get("skipped", ()))
    is_same = model.recipe.config.data.path == model.trained_with.data.path or len(train) == size
    if not is_same or model.trained_with.data.extra_train:
        return None
    return captions_of(train)


def evaluate(
    workdir: ModelName | Sequence[ModelName],
    split: str | None = None,
    checkpoint: str | int = "best",
    overrides: Mapping[str, Any] | None = None,
    *,
    metrics: Sequence[str] | ExtraMetrics = (),
    trust_code: bool = False,
) -> dict[str, Any]:
    """Captions and scores `split`, less the pictures that were trained on.

    `split` is "val", "test" or "all". The default is "test", or else "val", and "all" for new data without splits.
    `workdir` is a run, an export, a shipped name or a hub id. `checkpoint` is "best", "last" or a step. `overrides`
    may set data.* and decode.* keys, and `metrics` adds "diversity", "spice", "match" or a `module:function`.
    For CHAIR, which needs files, and for another judge of the match, it is an `ExtraMetrics`.
    A run keeps the scores that are returned, with the captions, in its `eval/<split>/`, or beside that if they are
    of another checkpoint or other settings. A list is an ensemble, which is scored on the first one's data and keeps
    nothing.
    """
    metrics = metrics if isinstance(metrics, ExtraMetrics) else ExtraMetrics(metrics)
    with working("Reading the model and the data"):
        model, *others = open_models(workdir, checkpoint, overrides, trust=trust_code, for_data=True)
        config = model.recipe.config
        dataset = open_dataset(config.data, model.history())
    split = split or default_split([model, *others], dataset, config.data, overrides or {})
    choices = [*(name for name in dataset.splits if name != "train"), "all"]
    if split not in choices:
        mend = " or ".join(f"--split {name}" for name in choices)
        raise OsicError(f"{config.data.path} has no {split} split to evaluate on. Use {mend}.")
    dataset = usable(dataset, config.data, () if split == "all" else (split,))
    records = whole_split(dataset, split, config.data.path).records
    unseen = unseen_by([model, *others], records, dataset, config.data, split)
    records = as_asked(unseen.records, [model])
    metrics.try_on(records)
    method = {
        "data": config.data.path,
        "split": split,
        "references_digest": describe_split(records)["captions_digest"],
        "beam_size": config.decode.beam_size,
        "length_penalty": config.decode.length_penalty,
        "max_words": config.data.max_words,
        "precision": inference_compute(config, DeviceMesh().device).precision,
        "prompt": config.model.decoder.prompt,
        "settings": settings_of(config),
        "checkpoint": str(checkpoint),
        "step": model.step,
    }
    folder = None
    if model.run and not others:
        has_own_val = describe_split(dataset.splits.get("val", [])) == model.recipe.data["val"]
        folder = evaluation_folder(model.run, model.trained_with, method, has_own_val)
        if folder.name != split:
            say(f"These are not the run's own settings, so the scores are kept apart, in {folder}.")

    captions = caption_records(model, records, others)
    if folder:
        write_captions(folder, [record.id for record in records], captions)  # Safe before scoring starts.

    (scored,) = score_systems([captions], [record.captions for record in records])
    scores = {
        **scored.scores,
        **describe_captions(captions, captions_of(records), _training_captions(model, dataset)),
        **unseen.summary(scored.scores["notes"] + precision_notes([model])),
        **method,
        "format_version": FORMAT_VERSION,
    }
    if others:
        scores["members"] = [{"model": str(member.folder), "step": member.step} for member in (model, *others)]
    scored = metrics.added_to(Scored(scores, scored.tallies), captions, records)
    if folder:
        write_scores(folder, scored)
    return scored.scores
