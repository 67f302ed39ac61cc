"""What a model is, apart from its weights: its config, its backbone's architecture, its tokenizer and its data."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from osic_jax.backbones.swin.model import SwinConfig
from osic_jax.config import Config, is_code
from osic_jax.config.succession import with_text_of
from osic_jax.memo import remembered, remembered_shapes
from osic_jax.model.backbone import BackboneConfig
from osic_jax.model.layers import Compute
from osic_jax.model.osic import OSIC, OSICConfig
from osic_jax.model.parameters import BACKBONE, Blueprint, Params
from osic_jax.runs.trained_on import TrainedOn
from osic_jax.text.captions import as_caption
from osic_jax.text.tokens import Tokenizer


class _Unbuilt:
    """Spares drawing a backbone that will be replaced. It takes as many keys, so the head's weights stay the same."""

    def __init__(self, backbone: BackboneConfig) -> None:
        self.sights, self._backbone = backbone.sights, backbone

    def build(self, compute: Compute, rngs: nnx.Rngs) -> nnx.Module:
        blueprint: Blueprint[Any] = Blueprint(lambda rngs: self._backbone.build(compute, rngs))
        rngs.default.count[...] += int(remembered(("keys", self._backbone), lambda: b"%d" % blueprint.keys_taken))
        return nnx.Module()


@dataclass(frozen=True)
class Recipe:
    config: Config
    backbone: BackboneConfig  # Stored, so that a run opens without the hub or the weights' folder.
    tokenizer: Tokenizer
    data: dict[str, Any] = dataclasses.field(default_factory=dict)  # By split: counts and digests.
    trained_on: TrainedOn = dataclasses.field(default=TrainedOn(), compare=False)

    @property
    def predates_records(self) -> bool:
        """Whether its training began in a release that knew a picture by its name."""
        return "merged" not in self.data["train"]

    @property
    def model(self) -> OSICConfig:
        model, backbone = self.config.model, self.backbone
        if isinstance(backbone, SwinConfig):
            backbone = dataclasses.replace(backbone, drop_path=model.backbone.drop_path)
        return OSICConfig(
            backbone=backbone,
            vocabulary_size=len(self.tokenizer),
            width=model.width,
            heads=model.heads,
            hidden=model.hidden,
            dropout=model.dropout,
            dmse=model.dmse.enabled,
            merge=model.dmse.merge,
            ddr_mode=model.ddr.mode,
            ddr_layers=model.ddr.layers,
            decoder_layers=model.decoder.layers,
            channel_scale=model.ddr.channel_scale,
            ddr_options=model.ddr.options,
        )

    @property
    def max_tokens(self) -> int:
        return self.tokenizer.room(self.config.data.max_words)

    def caption(self, tokens: Sequence[int]) -> str:
        """What the user is shown for a row of a search."""
        return as_caption(tokens, self.tokenizer, self.config.data.max_words, self.config.decode.sentences)

    def speaking_as(self, other: "Recipe") -> "Recipe":
        """With the other's tokenizer and way of decoding."""
        return dataclasses.replace(self, config=with_text_of(self.config, other.config), tokenizer=other.tokenizer)

    def overridden(self, overrides: Mapping[str, Any]) -> "Recipe":
        return dataclasses.replace(self, config=self.config.for_use(overrides))

    def try_out(self) -> dict[str, tuple[int, ...]]:
        """The weights' shapes. It traces a picture through the model, so that a faulty component shows at once."""

        def shapes() -> dict[str, Any]:
            blueprint, side = self.blueprint(), self.backbone.image_size
            pixels = jax.ShapeDtypeStruct((2, side, side, 3), "uint8")
            jax.eval_shape(lambda params, pixels: blueprint.bind(params).read(pixels), blueprint.shapes, pixels)
            return blueprint.shapes

        return remembered_shapes(None if self.config.code("model") else self.model, shapes)

    def first_weights(self, pretrained: Mapping[str, Any]) -> Params:
        """Random, apart from the backbone's if it has any."""
        is_ours = not is_code(self.config.model.backbone.name)
        recipe = dataclasses.replace(self, backbone=_Unbuilt(self.model.backbone)) if pretrained and is_ours else self  # type: ignore[arg-type]
        return recipe.blueprint().initialise(self.config.seed) | {BACKBONE + name: x for name, x in pretrained.items()}

    def blueprint(self, compute: Compute = Compute()) -> Blueprint[OSIC]:
        config = self.model
        return Blueprint(lambda rngs: OSIC(config, compute, rngs=rngs))
