"""What a model is, apart from its weights: its config, its pretrained parts' shapes, its tokenizer and its data."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import UInt8

from osic_jax.config import Config, is_code
from osic_jax.config.inheritance import with_text_of
from osic_jax.data.images import Resizing
from osic_jax.data.records import Dataset
from osic_jax.data.tiles import WHOLE, Grid, count_tiles
from osic_jax.errors import OsicError
from osic_jax.model.inputs import ModelInput, Prompts
from osic_jax.model.layers import Compute
from osic_jax.model.osic import OSIC, OSICConfig
from osic_jax.model.parameters import BACKBONE, Blueprint, Params, PathFilter, Role, as_backbone
from osic_jax.model.protocols import BackboneConfig, LanguageModelConfig
from osic_jax.pretrained.language_models import read_language_model
from osic_jax.pretrained.reading import LowRank
from osic_jax.runs.familiar import Familiar
from osic_jax.runs.trained_on import TrainedOn
from osic_jax.text.captions import as_caption
from osic_jax.text.chat import ChatTokenizer
from osic_jax.text.tokens import Tokenizer


class _Unbuilt:
    """Stands in for a backbone whose weights will be replaced. It uses as many random keys as the real one."""

    def __init__(self, backbone: BackboneConfig) -> None:
        self.sights = backbone.sights
        self._backbone = backbone

    def build(self, compute: Compute, rngs: nnx.Rngs) -> nnx.Module:
        blueprint: Blueprint[Any] = Blueprint(lambda rngs: self._backbone.build(compute, rngs))
        rngs.default.count[...] += blueprint.keys_taken
        return nnx.Module()


@dataclass(frozen=True)
class Recipe:
    config: Config
    backbone: BackboneConfig  # Stored, so that a run opens without the hub or the weights' folder.
    tokenizer: Tokenizer
    data: dict[str, Any] = dataclasses.field(default_factory=dict)  # By split: counts and digests.
    trained_on: TrainedOn = dataclasses.field(default=TrainedOn(), compare=False)
    language_model: LanguageModelConfig | None = None  # Stored for the same reason as the backbone.
    familiar: Familiar | None = dataclasses.field(default=None, compare=False)  # Only with a frozen backbone.

    @property
    def model(self) -> OSICConfig:
        model = self.config.model
        backbone: Any = self.backbone
        if hasattr(backbone, "drop_path"):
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
            embedding=model.embedding.name,
            embedding_options=model.embedding.options,
            decoder=model.decoder.name,
            decoder_options=model.decoder.options,
            language_model=self.language_model,
            lora_rank=model.decoder.lora_rank,
            frozen_backbone=model.backbone.frozen,
        )

    @property
    def reads_tiles(self) -> bool:
        """Whether its input has an axis of tiles, even with one tile a picture."""
        return self.language_model is not None and self.language_model.tile_marks(*WHOLE) is not None

    @property
    def shows_attention(self) -> bool:
        """Whether its decoder's attention can be drawn on the picture."""
        model = self.config.model
        return model.decoder.name == "transformer" and not is_code(model.embedding.name)

    @property
    def resizing(self) -> Resizing:
        return Resizing(self.backbone.image_size, self.backbone.resize_filter, self.config.data.tiles)

    def check_input(self) -> None:
        """Refuses a prompt or a number of tiles that this model can't take."""
        tiles = self.config.data.tiles
        if tiles > 1 and not self.reads_tiles:
            raise OsicError(
                "Tiles are for a vision-language model, such as HuggingFaceTB/SmolVLM-256M-Instruct. "
                "This model sees each picture whole, so leave out --tiles or data.tiles."
            )
        self.prompts([""], [self._largest_grid])

    @property
    def _largest_grid(self) -> Grid:
        tiles = self.config.data.tiles
        return WHOLE if tiles == 1 else (tiles, tiles)

    def examples_of(self, dataset: Dataset) -> Dataset:
        """Returns a record for each picture and prompt, or for each picture if the model takes no prompt."""
        return dataset.by_prompt() if self.language_model else dataset

    @property
    def training_examples(self) -> int:
        train = self.data["train"]
        return train.get("examples", train["images"]) if self.language_model else train["images"]

    def prompts(self, texts: Sequence[str], grids: Sequence[Grid]) -> Prompts | None:
        """Returns each picture's prompt as ids, if the model takes any. An empty text is the model's own prompt."""
        if not (self.language_model and isinstance(self.tokenizer, ChatTokenizer)):
            return None
        asked = list(zip(texts, grids, strict=True))
        rows = {each: row for row, each in enumerate(dict.fromkeys(asked))}
        own = self.config.model.decoder.prompt
        tokens = [
            self.tokenizer.prompt(text or own, self.language_model.tile_marks(*grid) or "") for text, grid in rows
        ]
        length = max(map(len, tokens))
        ids = np.array([each + (0,) * (length - len(each)) for each in tokens], np.int32)
        return Prompts(ids, np.array(list(map(len, tokens))), np.array([rows[each] for each in asked]))

    def model_input(self, pixels: UInt8[np.ndarray, "B S S 3"], prompt: str = "") -> ModelInput:
        """Returns the input for pictures that are seen whole."""
        prompts = self.prompts([prompt] * len(pixels), [WHOLE] * len(pixels))
        ids, mask = prompts.of(range(len(pixels))) if prompts else (None, None)
        if self.reads_tiles:
            return ModelInput(pixels[:, None], None, np.ones((len(pixels), 1), bool), ids, mask)
        return ModelInput(pixels, None, None, ids, mask)

    def abstract_input(self, images: int, prompt: str = "") -> ModelInput:
        """Returns the shapes and types of an input of pixels, with as many tiles as a picture can have."""

        def like(dtype: type, *shape: int) -> Any:
            return jax.ShapeDtypeStruct((images, *shape), dtype)

        side = self.backbone.image_size
        tiles = [count_tiles(self._largest_grid)] if self.reads_tiles else []
        inputs = ModelInput(like(np.uint8, *tiles, side, side, 3), tile_mask=like(bool, *tiles) if tiles else None)
        if prompts := self.prompts([prompt], [self._largest_grid]):
            length = prompts.ids.shape[1]
            inputs = inputs._replace(prompt_ids=like(np.int32, length), prompt_mask=like(bool, length))
        return inputs

    def language_model_weights(
        self, name: str, files: Sequence[Path], to_merge: LowRank | None = None
    ) -> dict[str, Any]:
        assert self.language_model
        wanted = self.language_model.pretrained.select(self.blueprint().shapes)
        shapes = {path: like.shape for path, like in wanted.items()}
        return read_language_model(name, files, self.language_model, shapes, to_merge)

    @property
    def max_tokens(self) -> int:
        return self.tokenizer.room(self.config.data.max_words)

    def caption(self, tokens: Sequence[int]) -> str:
        """Returns a search's row as the text that is scored."""
        return as_caption(tokens, self.tokenizer, self.config.data.max_words, self.config.decode.sentences)

    def with_text_of(self, other: "Recipe") -> "Recipe":
        """Returns this recipe with the other's tokenizer and decoding settings."""
        return dataclasses.replace(self, config=with_text_of(self.config, other.config), tokenizer=other.tokenizer)

    def with_frozen_backbone(self) -> "Recipe":
        return dataclasses.replace(self, config=self.config.updated({"model.backbone.frozen": True}))

    def overridden(self, overrides: Mapping[str, Any]) -> "Recipe":
        recipe = dataclasses.replace(self, config=self.config.for_use(overrides))
        recipe.check_input()
        return recipe

    def try_out(self) -> dict[str, tuple[int, ...]]:
        """Traces a picture through the model, so a faulty component shows at once. Returns the weights' shapes."""
        blueprint = self.blueprint()

        def caption(params: Params, inputs: ModelInput) -> Any:
            model = blueprint.bind(params)
            encoded = model.read(inputs)
            tokens = jnp.zeros((2, self.max_tokens), jnp.int32)
            logits = model.logits(encoded, tokens, tokens, unpacked=(1, self.max_tokens))
            cache = model.decoder.empty_cache(encoded.context, 1, self.max_tokens)
            return logits, model.decoder.step(encoded.context, cache, tokens[:, :1], tokens[0, 0], tokens[:, None])

        jax.eval_shape(caption, blueprint.shapes, self.abstract_input(2))
        return {path: like.shape for path, like in blueprint.shapes.items()}

    def trainable(self, blueprint: Blueprint[OSIC], backbone_waits: bool = False) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the parameters that train. `backbone_waits` is true during `train.frozen_epochs`."""
        patterns = self.config.train.trainable_patterns
        parameters = {path: x for path, x in blueprint.shapes.items() if blueprint.roles[path] is not Role.STATISTIC}
        never = BACKBONE.include if self.config.model.backbone.frozen else ()
        for pattern in patterns:
            if not PathFilter((pattern,)).select(parameters):
                examples = {path.partition(".")[0]: path for path in parameters}.values()
                raise OsicError(
                    f"train.trainable's {pattern} matches no parameter. They include {', '.join(examples)}."
                )
            if not PathFilter((pattern,), never).select(parameters):
                raise OsicError(
                    f"train.trainable's {pattern} matches only the backbone, which is frozen. "
                    "Add --config.model.backbone.frozen=False."
                )
        if self.language_model and not patterns:
            # Without LoRA, a pretrained connector is all that there is to train.
            frozen = (
                self.language_model.pretrained if self.config.model.decoder.lora_rank else self.language_model.frozen
            )
            parameters = {path: like for path, like in parameters.items() if path not in frozen}
        trained = PathFilter(patterns or ("*",), BACKBONE.include if backbone_waits else never).select(parameters)
        if not trained:
            raise OsicError("train.trainable names only the backbone, so nothing would train in train.frozen_epochs.")
        return trained

    def count_trained(self) -> int:
        return sum(like.size for like in self.trainable(self.blueprint()).values())

    def first_weights(self, pretrained: Mapping[str, Any]) -> Params:
        """Returns random weights, with the backbone's `pretrained` ones if it has any."""
        is_ours = not is_code(self.config.model.backbone.name)
        recipe = dataclasses.replace(self, backbone=_Unbuilt(self.model.backbone)) if pretrained and is_ours else self  # type: ignore[arg-type]
        return recipe.blueprint().initialise(self.config.seed) | as_backbone(pretrained)

    def blueprint(self, compute: Compute = Compute()) -> Blueprint[OSIC]:
        config = self.model
        return Blueprint(lambda rngs: OSIC(config, compute, rngs=rngs))
