"""A user's own family of backbones, named `module:object`."""

import dataclasses
import hashlib
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from osic_jax.config import BackboneOptions, Component, blaming
from osic_jax.errors import OsicError
from osic_jax.model.layers import Compute, DropoutKey
from osic_jax.model.parameters import Blueprint
from osic_jax.model.protocols import RGB
from osic_jax.model.user_modules import UserModule
from osic_jax.pretrained.family import BackboneFamily, Fields, config_from
from osic_jax.pretrained.locate import locate_pretrained, locate_settings
from osic_jax.pretrained.reading import Weights, read_config, read_weights
from osic_jax.pretrained.settings import FILTERS, colours

_WEIGHTS_OPTION = "--config.model.backbone.options.weights=FOLDER"


class UserBackbone(UserModule):
    def __init__(self, title: str, module: Any, sights: tuple[tuple[int, int], ...]) -> None:
        super().__init__(title, module)
        self.sights = sights

    def __call__(self, pixels: Float[Array, "B S S 3"], key: DropoutKey = None) -> list[Float[Array, "B h h c"]]:
        expected = [(pixels.shape[0], side, side, width) for side, width in self.sights]
        return list(self.checked(self.call(key, pixels), pixels, expected))


@dataclass(frozen=True)
class UserBackboneConfig:
    """The user's config, checked. Its repr keys the feature cache, so it holds nothing that varies by process."""

    component: Component
    fields: str  # As JSON.
    source: str  # A digest of the file that defines the config: features don't outlive an edit of it.
    image_size: int
    resize_filter: str
    mean: RGB
    std: RGB
    sights: tuple[tuple[int, int], ...]
    theirs: Any = field(repr=False, compare=False)

    @classmethod
    def of(cls, component: Component, config: Any, resize_filter: str) -> Self:
        """A field `resize_filter` of their own comes first."""
        try:
            fields = json.dumps({f.name: getattr(config, f.name) for f in dataclasses.fields(config) if f.init})
        except TypeError as error:
            raise OsicError(f"{component} has a field that a run can't store: {error}.") from error
        try:
            mean, std = (colours(name, getattr(config, name)) for name in ("mean", "std"))
        except OsicError as error:
            raise OsicError(f"{component} can't be used. {error}") from error
        size = config.image_size
        sights = tuple((side, channels) for side, channels in config.sights)
        counts = [size, *(count for sight in sights for count in sight)]
        if not (sights and all(type(n) is int and n > 0 for n in counts)) or any(s % sights[-1][0] for s, _ in sights):
            raise OsicError(
                f"{component} has image_size={size!r} and sights={list(sights)}. All must be positive whole numbers, "
                "and every sight's side a multiple of the last one's. Another model.backbone.image_size may do."
            )
        file = Path(getattr(sys.modules.get(type(config).__module__), "__file__", None) or "")
        source = hashlib.sha256(file.read_bytes()).hexdigest()[:16] if file.is_file() else ""
        resize_filter = getattr(config, "resize_filter", resize_filter)
        if resize_filter not in FILTERS:
            raise OsicError(f"{component} has resize_filter={resize_filter!r:.80}. Use one of {', '.join(FILTERS)}.")
        return cls(component, fields, source, size, resize_filter, mean, std, sights, config)  # type: ignore[arg-type]

    def build(self, compute: Compute, rngs: nnx.Rngs) -> UserBackbone:
        with blaming(str(self.component)):
            return UserBackbone(str(self.component), self.theirs.build(compute, rngs), self.sights)

    def rehearse(self) -> None:
        """Traces a call outside training and one inside, so that a fault shows before any slow work."""
        blueprint = Blueprint(lambda rngs: self.build(Compute(), rngs))
        pixels = jax.ShapeDtypeStruct((2, self.image_size, self.image_size, 3), jnp.float32)
        for key in (None, jax.random.key(0)):
            jax.eval_shape(lambda params, x, key: blueprint.bind(params)(x, key), blueprint.shapes, pixels, key)


def _family(component: Component) -> BackboneFamily:
    found = component.load()
    family = found if isinstance(found, BackboneFamily) else BackboneFamily(found)
    is_config = isinstance(family.config, type) and dataclasses.is_dataclass(family.config)
    if not is_config or not {"image_size", "mean", "std"} <= {each.name for each in dataclasses.fields(family.config)}:
        raise OsicError(
            f"{component} must be a dataclass with the fields image_size, mean and std, a property `sights` and a "
            "method `build(compute, rngs)`, or an osic_jax.BackboneFamily of one."
        )
    return family


def starting_user_backbone(options: BackboneOptions) -> tuple[UserBackboneConfig, Weights]:
    """The option `weights` says where they are. Every other option sets a field of the config."""
    component = Component("backbone", options.name, options.options)
    fields = dict(options.options)
    family = _family(component)
    name = str(fields.pop("weights", family.weights))
    resize_filter = "bicubic"
    with blaming(str(component)):
        if not options.pretrained:
            if (preset := family.preset(name)) is None:
                raise OsicError(f"{component} has no architecture {name!r}. Set model.backbone.options.weights to one.")
            config = family.at_size(family.config(**{**preset, **fields}), options.image_size)
        elif name:
            offer = f"It was to be read by {options.name}."
            files = locate_settings(name, _WEIGHTS_OPTION)
            _, config, resize_filter = read_config(name, files, [family], offer, options.image_size, fields)
        else:
            raise OsicError(
                f"{component} has no weights. Add --config.model.backbone.pretrained=False to start from random "
                f"ones, or name a folder or a hub id with {_WEIGHTS_OPTION}."
            )
        UserBackboneConfig.of(component, config, resize_filter).rehearse()
        weights: Weights = {}
        if options.pretrained:
            config, weights = read_weights(name, locate_pretrained(name, None, _WEIGHTS_OPTION).weights, family, config)
        # As a stored run will open it.
        stored = stored_user_backbone(
            json.loads(UserBackboneConfig.of(component, config, resize_filter).fields), options, resize_filter
        )
    return stored, {f"module.{key}": value for key, value in weights.items()}


def stored_user_backbone(fields: Fields, options: BackboneOptions, resize_filter: str) -> UserBackboneConfig:
    component = Component("backbone", options.name, options.options)
    with blaming(str(component)):
        return UserBackboneConfig.of(component, config_from(_family(component).config, fields), resize_filter)
