"""Cross-entropy training (equation 6), with label smoothing and two-pass scheduled sampling."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from osic_jax.data.packing import Packed, choose_buckets
from osic_jax.data.pipeline import EncodedCaptions, TrainingBatches
from osic_jax.decoding.policy import ban
from osic_jax.decoding.sampling import draw_rows
from osic_jax.devices import Layout
from osic_jax.model.decoder import DecoderLike
from osic_jax.model.layers import Compute, PartKey, split
from osic_jax.model.osic import OSIC
from osic_jax.model.patches import PatchDropout
from osic_jax.model.user_decoder import teacher_forced
from osic_jax.runs.recipe import Recipe
from osic_jax.text.tokens import SpecialIds
from osic_jax.training.extra_loss import Outputs
from osic_jax.training.objectives.base import Metrics, MicroBatch, Objective, image_keys
from osic_jax.training.schedule import Schedule

_CHEAP_PADDING = 128  # Tokens an image. On a card, beside a backbone, so many cost less than another program.


def cross_entropy(
    logits: Float[Array, "B P V"], targets: Int[Array, "B P"], smoothing: float = 0.0
) -> Float[Array, "B P"]:
    # A select, where a gather's gradient would be a scatter into a new [B, P, V] array.
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    wanted = jnp.where(is_target, 1 - smoothing, 0) + smoothing / logits.shape[-1]
    return jax.nn.logsumexp(logits, axis=-1) - (wanted * logits).sum(-1)


def mix_in_own_words(
    logits: Float[Array, "B P V"],
    captions: Packed,
    probability: Float[Array, ""],
    uniform: Float[Array, "B P 3"],
    special: SpecialIds,
) -> Int[Array, "B P"]:
    """Some gold inputs give way to words that are drawn from a first pass's `logits` (Mihaylova and Martins, 2019)."""
    # Banned as at position 0, because the end token is never an input.
    drawn = draw_rows(ban(logits, 0, special), uniform[..., :2])
    is_replaced = (jnp.asarray(captions.positions) > 0) & (uniform[..., 2] < probability)
    return jnp.where(is_replaced, jnp.roll(drawn, 1, axis=1), captions.inputs)


class CrossEntropy(Objective):
    metrics = ("loss",)

    def __init__(
        self,
        recipe: Recipe,
        references: Sequence[Sequence[str]],
        schedule: Schedule,
        layout: Layout,
        compute: Compute,
        backbone_is_frozen: bool,
    ) -> None:
        super().__init__(recipe, references, schedule, layout, compute, backbone_is_frozen)
        max_words = self.config.data.max_words
        encoded = [[recipe.tokenizer.targets(text, max_words) for text in texts] for texts in references]
        self._captions = EncodedCaptions(encoded, self.max_tokens, self.special)
        self._unpacked = (max(map(len, references)), self.max_tokens)
        slack = 0 if backbone_is_frozen or layout.device.platform == "cpu" else _CHEAP_PADDING
        batch_size = self.config.train.batch_size
        self._buckets = choose_buckets(self._captions.row_lengths, batch_size, backbone_is_frozen, slack)

    def batches(self, images: TrainingBatches) -> TrainingBatches:
        return dataclasses.replace(images, captions=self._captions, buckets=self._buckets)

    def row_length(self) -> int:
        return self._buckets[-1]

    def loss(self, model: OSIC, batch: MicroBatch, key: PartKey) -> tuple[Float[Array, ""], Metrics]:
        options = self.config.train
        captions = batch.captions
        (noise_key,) = split(key, 1)
        encoder_key, sampling_key, decoder_key = split(noise_key, 3)

        patch_dropout = PatchDropout(image_keys(key, len(batch.images)), options.cells)
        memory = model.encode(batch.inputs, encoder_key, patch_dropout)
        image = model.decoder.read(memory)
        inputs = self._inputs(model.decoder, image, batch, sampling_key)
        logits = teacher_forced(model.decoder, image, inputs, captions.positions, decoder_key, self._unpacked)

        losses = cross_entropy(logits, captions.targets, options.label_smoothing)
        # Each token counts the same, in whichever micro-batch.
        mean_tokens = jnp.sum(batch.whole.captions.weights) / len(batch.whole.images)  # type: ignore[union-attr]
        loss = (captions.weights * losses).sum() / mean_tokens
        outputs = Outputs(memory, logits, captions.targets, captions.weights, captions.positions)
        return self.with_extra_loss(loss, outputs)

    def _inputs(self, decoder: DecoderLike, image: Any, batch: MicroBatch, key: Any) -> Int[Array, "B P"]:
        """The gold inputs, with some of the model's own words once scheduled sampling has begun."""
        captions = batch.captions
        if not self.schedule.ever_samples:
            return captions.inputs
        probability = self.schedule.sampling_probability(batch.step)

        def sampled(image: Any) -> Int[Array, "B P"]:
            # Drawn for the whole batch, so that dividing it changes no draw.
            uniform = jax.random.uniform(key.key, (len(batch.whole.images), *captions.inputs.shape, 3))[key.part]
            logits = teacher_forced(decoder, image, captions.inputs, captions.positions, None, self._unpacked)
            return mix_in_own_words(logits, captions, probability, uniform, self.special)

        return jax.lax.cond(probability > 0, sampled, lambda _: captions.inputs, jax.lax.stop_gradient(image))
