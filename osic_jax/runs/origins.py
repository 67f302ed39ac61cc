"""The models and data sets that a model came from, by names that may be published."""

from dataclasses import replace
from pathlib import Path

from osic_jax.config.typed import NAMED_DATA
from osic_jax.pretrained.hub import is_hub_id
from osic_jax.runs.documents import read_config
from osic_jax.runs.export import is_export
from osic_jax.runs.migrations import trained_on
from osic_jax.runs.trained import SHIPPED, TrainedModel
from osic_jax.runs.trained_on import TrainedOn

_SHIPPED_DATA = {
    "flickr8k-dinov2": {"Flickr8k"},
    "flickr8k-siglip": {"Flickr8k"},
    "osic-swin": {"Flickr8k"},
    "osic-siglip": {"a part of COCO", "Flickr8k"},
}
_COMMON_STEMS = ("annotations", "captions", "dataset", "metadata")


def public_name(data_path: str) -> str:
    """Returns one part of the path: the last, or the folder's where the file's name tells nothing."""
    if data_path.startswith(NAMED_DATA):
        return data_path
    path = Path(data_path)
    if path.stem in _COMMON_STEMS and path.suffix and path.parent != Path.home():
        return path.parent.name or path.name
    return path.name


def with_origins(record: TrainedOn, model: TrainedModel) -> TrainedOn:
    """Returns the model's `record`, with the names of its own data and of the model that it started from."""
    for name, folder in SHIPPED.items():
        if folder == model.folder:  # Its name stands for the runs that made it.
            return replace(record, models=frozenset([name]), datasets=frozenset(_SHIPPED_DATA.get(name, ())))
    data = model.trained_with.data
    if is_export(model.folder):
        if record.datasets:
            return record
        data = read_config(model.folder).data  # An older export has the names only there, and opening it drops them.
    models = {model.trained_with.without_paths().train.init_from} - {""}
    datasets = {public_name(path) for path in (data.path, *data.extra_paths)} - {""}
    return replace(record, models=record.models | models, datasets=record.datasets | datasets)


def with_recovered_record(model: TrainedModel) -> TrainedModel:
    """Completes the model's record for an export, which loses the run's split and the way to its data."""
    return replace(model, recipe=replace(model.recipe, trained_on=with_origins(trained_on(model), model)))


def base_models(model: TrainedModel) -> list[str]:
    """Returns the hub ids of all the pretrained models that it rests on."""
    config = model.recipe.config.without_paths()
    names = [config.model.backbone.name] if config.model.backbone.pretrained else []
    names += [config.model.decoder.name, *sorted(model.recipe.trained_on.models)]
    return list(dict.fromkeys(name.partition("@")[0] for name in names if is_hub_id(name)))
