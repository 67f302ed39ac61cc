"""Filters over the paths of parameters, such as `decoder.layers.0.mlp.up.kernel`. What trains is one of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeVar

Value = TypeVar("Value")


@dataclass(frozen=True)
class PathFilter:
    """The paths that match a glob pattern of `include` and none of `exclude`. A `*` matches dots too."""

    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()

    def __contains__(self, path: str) -> bool:
        is_included = any(fnmatchcase(path, pattern) for pattern in self.include)
        return is_included and not any(fnmatchcase(path, pattern) for pattern in self.exclude)

    def select(self, params: Mapping[str, Value]) -> dict[str, Value]:
        return {path: value for path, value in params.items() if path in self}


BACKBONE = PathFilter(("backbone.*",))
HEAD = PathFilter(exclude=BACKBONE.include)
MATRICES = PathFilter(("*.kernel", "*.words"))  # Linear layers and the table of tokens, without biases and gains.
HEAD_KERNELS = PathFilter(("*.kernel",), exclude=BACKBONE.include)
LORA = PathFilter(("*.lora.*",))
# Where the decoder is a language model: what its files hold, and what a vision-language model's hold besides.
LANGUAGE_MODEL = PathFilter(("decoder.*",), exclude=("decoder.connector.*", *LORA.include))
WITH_CONNECTOR = PathFilter((*LANGUAGE_MODEL.include, "embedding.out.*"), LANGUAGE_MODEL.exclude)


def as_backbone(weights: Mapping[str, Value]) -> dict[str, Value]:
    """A backbone's own weights, under their paths in the whole model."""
    return {f"backbone.{path}": value for path, value in weights.items()}
