"""A language model's config, tokenizer and weights, whether it stands alone or is part of a vision-language model."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from osic_jax.errors import OsicError
from osic_jax.files import expand_home
from osic_jax.model.protocols import LanguageModelConfig
from osic_jax.pretrained.chat import TEMPLATE_FILES, TOKENIZER_FILES, chat_tokenizer
from osic_jax.pretrained.family import LanguageModelFamily, LoraSites, config_from
from osic_jax.pretrained.hub import HubError, fetch_if_there
from osic_jax.pretrained.locate import ADAPTER_CONFIG, folder_with, has_cached_weights, refuse_adapter
from osic_jax.pretrained.reading import LowRank, Weights, opened_tensors
from osic_jax.pretrained.registry import LANGUAGE_MODELS, TEXT_ONLY, VISION_LANGUAGE
from osic_jax.pretrained.settings import Settings, read_settings, require
from osic_jax.text.chat import ChatTokenizer


class LanguageModel(NamedTuple):
    config: LanguageModelConfig
    tokenizer: ChatTokenizer
    settings: Settings  # Its config.json.


def _tokenizer_folder(name: str) -> Path:
    """Returns the folder that has the tokenizer, any chat template and any adapter's config."""
    folder = folder_with(name, TOKENIZER_FILES)
    if expand_home(name).is_dir():
        return folder
    if not has_cached_weights(name):
        for file in (*TEMPLATE_FILES, ADAPTER_CONFIG):
            fetch_if_there(name, file)
    elif not any((folder / file).is_file() for file in TEMPLATE_FILES):
        with contextlib.suppress(HubError):  # `hf download` keeps no note of the files that a repository lacks.
            for file in TEMPLATE_FILES:
                fetch_if_there(name, file)
    return folder


def _open(name: str, types: Mapping[str, Any], offer: str) -> LanguageModel:
    """Reads all but the weights, so a model that is not of these `types` is refused before they download."""
    try:
        settings = read_settings(folder_with(name, ["config.json"]) / "config.json")
        if (kind := settings.get("model_type")) not in list(types):
            raise OsicError(f"It is of type {kind!r:.80}.")
        require(settings, quantization_config=None)
        family = LANGUAGE_MODELS[str(kind)]
        config, size = family.describe(settings)
        folder = _tokenizer_folder(name)
        if kind in TEXT_ONLY:
            refuse_adapter(folder)
        return LanguageModel(config, chat_tokenizer(folder, size, family.picture_marks), settings)
    except HubError as error:
        raise OsicError(f"Could not get the language model {name}, and no folder has that name. {error}") from error
    except OsicError as error:
        raise OsicError(f"The language model {name} can't be loaded. {error}\n{offer}") from error


def open_language_model(name: str) -> LanguageModel:
    offer = (
        f"model.decoder.name takes transformer, module:object, or a model of type {' or '.join(TEXT_ONLY)}, such as "
        "HuggingFaceTB/SmolLM2-135M-Instruct. To tune a model that reads pictures already, give it as train.init_from."
    )
    return _open(name, TEXT_ONLY, offer)


def open_vision_language_model(name: str) -> LanguageModel:
    offer = (
        f"Of transformers' models, only those of type {' or '.join(VISION_LANGUAGE)} caption here, such as "
        "HuggingFaceTB/SmolVLM-256M-Instruct."
    )
    return _open(name, VISION_LANGUAGE, offer)


def _family_of(config: LanguageModelConfig) -> tuple[str, LanguageModelFamily]:
    return next((name, family) for name, family in LANGUAGE_MODELS.items() if type(config) is family.config)


def read_language_model(
    name: str,
    files: Sequence[Path],
    config: LanguageModelConfig,
    shapes: Mapping[str, tuple[int, ...]],
    to_merge: LowRank | None = None,
) -> Weights:
    """Returns the weights that its files hold, by their paths in the whole model. They must have `shapes`."""
    with opened_tensors(name, files, to_merge) as tensors:
        _family_of(config)[1].convert(config, tensors)
    return tensors.finish(shapes)


def lora_sites(config: LanguageModelConfig) -> LoraSites:
    """Returns where our LoRA is in transformers' model. It is empty unless that is a vision-language model."""
    family = VISION_LANGUAGE.get(_family_of(config)[0])
    return family.lora_sites(config) if family else {}


def language_model_to_json(config: Any) -> dict[str, Any]:
    return {"family": _family_of(config)[0], **dataclasses.asdict(config)}


def language_model_from_json(stored: Mapping[str, Any]) -> LanguageModelConfig:
    fields = dict(stored)
    if (family := fields.pop("family")) not in LANGUAGE_MODELS:
        raise OsicError(f"its language model is of an unknown family, {family!r:.80}.")
    return config_from(LANGUAGE_MODELS[family].config, fields)
