"""Pretrained language models to decode with: a Llama alone, or the one inside an Idefics3 such as SmolVLM.

They load from the Hugging Face hub or a folder, without PyTorch.
"""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from osic_jax.backbones.family import config_from
from osic_jax.backbones.hub import HubError, fetch, fetch_if_there, is_hub_id
from osic_jax.backbones.locate import ADAPTER_CONFIG, has_cached_weights, refuse_adapter
from osic_jax.backbones.pretrained import Weights, opened_tensors
from osic_jax.backbones.settings import count, read_settings, require, section
from osic_jax.errors import OsicError
from osic_jax.files import expand_home
from osic_jax.language_models.chat import TEMPLATE_FILES, TOKENIZER_FILES, chat_tokenizer
from osic_jax.language_models.llama import weights as llama
from osic_jax.language_models.llama.model import LlamaConfig
from osic_jax.text.chat import ChatTokenizer

_MOST_TOKENS = 2**20
_OFFERS = {
    "llama": "model.decoder.name takes transformer, a Llama such as HuggingFaceTB/SmolLM2-135M-Instruct, or "
    "module:object. To tune a model that reads pictures already, give it as train.init_from.",
    "idefics3": "Of transformers' models, only the Idefics3 family captions here, such as "
    "HuggingFaceTB/SmolVLM-256M-Instruct.",
}


class LanguageModel(NamedTuple):
    config: LlamaConfig
    tokenizer: ChatTokenizer
    shuffle_factor: int  # Of an Idefics3's pixel shuffle.


def _folder_with(name: str, files: Sequence[str]) -> Path:
    """Returns the folder that has these files: `name` itself, or its snapshot in the hub's cache."""
    if not (folder := expand_home(name)).is_dir():
        if not is_hub_id(name):
            raise OsicError("It is neither a folder nor a hub id.")
        return fetch(name, files)[0].parent
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise OsicError(f"Its folder has no {' and no '.join(missing)}.")
    return folder


def _tokenizer_folder(name: str) -> Path:
    """As `_folder_with`, for the tokenizer, any chat template and any adapter's config."""
    folder = _folder_with(name, TOKENIZER_FILES)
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


def open_language_model(name: str, family: str) -> LanguageModel:
    """Reads all but the weights, so another family is refused before they download. `family` is llama or idefics3."""
    multimodal = family == "idefics3"
    try:
        settings = read_settings(_folder_with(name, ["config.json"]) / "config.json")
        if (kind := settings.get("model_type")) != family:
            raise OsicError(f"It is of type {kind!r:.80}.")
        require(settings, quantization_config=None)
        text = section(settings, "text_config") if multimodal else settings
        config = llama.describe(text)
        if multimodal:
            config = dataclasses.replace(config, multimodal=True, tied=bool(settings.get("tie_word_embeddings")))
        size = text.get("vocab_size", 32_000)
        if type(size) is not int or not 0 < size <= _MOST_TOKENS:
            raise OsicError(f"Its vocab_size must be a whole number up to {_MOST_TOKENS:,}.")
        folder = _tokenizer_folder(name)
        refuse_adapter(folder)
        tokenizer = chat_tokenizer(folder, size, multimodal)
        return LanguageModel(config, tokenizer, count(settings, "scale_factor", 2))
    except HubError as error:
        raise OsicError(f"Could not get the language model {name}, and no folder has that name. {error}") from error
    except OsicError as error:
        raise OsicError(f"The language model {name} can't be loaded. {error}\n{_OFFERS[family]}") from error


def read_language_model(
    name: str, files: Sequence[Path], config: LlamaConfig, shapes: Mapping[str, tuple[int, ...]]
) -> Weights:
    """Returns its weights, and an Idefics3's connector, by their paths in the whole model. They must have `shapes`."""
    with opened_tensors(name, files) as tensors:
        if config.multimodal:
            tensors.discard(r"^model\.vision_model\.")
            tensors.linear("embedding.out", "model.connector.modality_projection.proj", bias=False)
        llama.convert(config, tensors)
    return tensors.finish(shapes)


def language_model_to_json(config: Any) -> dict[str, Any]:
    return {"family": "llama", **dataclasses.asdict(config)}


def language_model_from_json(stored: Mapping[str, Any]) -> LlamaConfig:
    fields = dict(stored)
    if (family := fields.pop("family")) != "llama":
        raise OsicError(f"its language model is of an unknown family, {family!r:.80}.")
    if fields["layers"] > llama.MOST_LAYERS:
        raise OsicError(f"its language model has {fields['layers']:,} layers, and the limit is {llama.MOST_LAYERS:,}.")
    return config_from(LlamaConfig, fields)
