"""What a family of pretrained models provides. A user may write one of backbones."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from osic_jax.errors import OsicError
from osic_jax.pretrained.settings import Settings
from osic_jax.pretrained.tensors import Tensors

Fields = Mapping[str, Any]  # Arguments of a family's config.
# By the path of one of our LoRA terms, and by layer: transformers' linear maps that it spans, with their outputs.
LoraSites = dict[str, list[dict[str, int]]]


def _as_they_are(config: Any, tensors: Tensors) -> None:
    tensors.converted |= {name: tensors.take(name) for name in list(tensors.left)}


@dataclass(frozen=True)
class BackboneFamily:
    """How to get an architecture from a name or from files, and its weights from theirs."""

    # A frozen dataclass that is a `BackboneConfig`, so it has `build`. A run stores its fields as JSON.
    config: type
    # The architecture that a name spells out, for random weights. None if the name isn't the family's.
    preset: Callable[[str], Fields | None] = lambda name: {}
    # Whether a config.json is the family's.
    recognises: Callable[[Settings], bool] = lambda settings: True
    # The architecture in that config.json. It raises OsicError for a variant that it can't build.
    describe: Callable[[Settings], Fields] = lambda settings: {}
    # Moves every tensor to its parameter's name and layout. It may return a config that the tensors correct.
    convert: Callable[[Any, Tensors], Any] = _as_they_are
    # The config for another input size. It raises OsicError for one that can't work.
    resize: Callable[[Any, int], Any] = lambda config, size: dataclasses.replace(config, image_size=size)
    # The hub id or folder to load where the user names none.
    weights: str = ""
    # As `resize`, for the size that the weights' own files state, if more sizes can work there.
    resize_as_stated: Callable[[Any, int], Any] | None = None

    def at_size(self, config: Any, image_size: int) -> Any:
        return config if image_size in (0, config.image_size) else self.resize(config, image_size)


@dataclass(frozen=True, kw_only=True)
class DualEncoderFamily(BackboneFamily):
    """A backbone whose files also hold a text tower, so that it can tell how well a caption fits a picture."""

    # The text tower's config in a config.json.
    describe_text: Callable[[Settings], Any]
    # Makes what pools the backbone's tokens, from the two towers' configs, a `Compute` and `Rngs`.
    pooling: Callable[..., Any]
    # Moves the tensors of the pooling, of the text tower and of the logit. It gets the text tower's config.
    convert_rest: Callable[[Any, Tensors], None]
    # Whether CLIPScore is defined by it. It then sees a picture's central square, as that score's authors had it.
    gives_clipscore: bool = False


@dataclass(frozen=True)
class LanguageModelFamily:
    # A frozen dataclass that is a `LanguageModelConfig`. A run stores its fields as JSON.
    config: type
    # The config in a config.json, and the number of rows in its table of tokens.
    describe: Callable[[Settings], tuple[Any, int]]
    # Moves every tensor to its path in the whole model.
    convert: Callable[[Any, Tensors], None]
    # What its processor writes before a picture's tokens and after them. None if it has never seen a picture.
    picture_marks: tuple[str, str] | None = None


@dataclass(frozen=True)
class VisionLanguageFamily:
    """A tower and a language model that were trained together, and come in the same files."""

    tower: BackboneFamily
    language_model: LanguageModelFamily
    # The config keys that put the parts into our slots, from a config.json and the tower's config.
    slots: Callable[[Settings, Any], Mapping[str, Any]]
    # Where our LoRA terms are in transformers' model, from the language model's config.
    lora_sites: Callable[[Any], LoraSites]


def check_image_size(image_size: int, step: int, largest: int) -> None:
    if image_size % step or not 0 < image_size <= largest:
        below = min(image_size // step, largest // step) * step
        near = " or ".join(str(size) for size in (below, below + step) if 0 < size <= largest)
        raise OsicError(
            f"model.backbone.image_size={image_size} can't work with this backbone. It takes multiples of {step} "
            f"up to {largest // step * step}, such as {near}, or 0 for its own size."
        )


def config_from(kind: type, stored: Fields) -> Any:
    """JSON has lists where a frozen config has tuples."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return kind(**{name: frozen(value) for name, value in stored.items()})
