"""The models and data sets that a model came from, by names that may be published."""

import os
from dataclasses import replace

from osic_jax.backbones.hub import is_hub_id
from osic_jax.runs.documents import read_config
from osic_jax.runs.trained import SHIPPED, TrainedModel
from osic_jax.runs.trained_on import TrainedOn


def public_name(data_path: str) -> str:
    if data_path.startswith(("tfds:", "demo:")):
        return data_path
    return os.path.basename(os.path.abspath(data_path))


def data_names(model: TrainedModel) -> list[str]:
    """Of its last stage."""
    data = model.trained_with.data
    if not data.path and (model.folder / "export.json").is_file():  # Opening an export drops its data's name.
        data = read_config(model.folder).data
    return [public_name(path) for path in (data.path, *data.extra_paths) if path]


def with_origins(record: TrainedOn, model: TrainedModel) -> TrainedOn:
    """The model's `record`, with the names of its own data and of the model that it started from."""
    shipped = {name for name, folder in SHIPPED.items() if folder == model.folder}
    # A shipped model's name stands for the runs that made it.
    models = shipped or {model.trained_with.without_paths().train.init_from} - {""}
    return replace(record, models=record.models | models, datasets=record.datasets | set(data_names(model)))


def base_models(model: TrainedModel) -> list[str]:
    """The hub ids of all the pretrained models that it rests on."""
    config = model.recipe.config.without_paths()
    names = [config.model.backbone.name] if config.model.backbone.pretrained else []
    names += [config.model.decoder.name, *sorted(with_origins(model.recipe.trained_on, model).models)]
    return list(dict.fromkeys(name.partition("@")[0] for name in names if is_hub_id(name)))
