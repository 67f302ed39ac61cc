"""Cross-entropy training (equation 6), with label smoothing and two-pass scheduled sampling."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from osic_jax.data.packing import Packed
from osic_jax.data.pipeline import EncodedCaptions
from osic_jax.decoding.policy import ban
from osic_jax.decoding.sampling import draw_rows
from osic_jax.model.decoder import DecoderLike
from osic_jax.model.layers import DropoutKey, split
from osic_jax.model.osic import OSIC, Encoded
from osic_jax.model.patches import PatchDropout
from osic_jax.model.user_modules import teacher_forced
from osic_jax.text.tokens import SpecialIds
from osic_jax.training.objectives.base import Metrics, MicroBatch, Objective, Outputs, TrainingTask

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


def _noise_keys(batch: MicroBatch) -> tuple[DropoutKey, Any, DropoutKey]:
    """Returns the keys of the encoder's dropout, of scheduled sampling, and of the decoder's dropout."""
    (key,) = split(batch.key, 1)
    encoder_key, sampling_key, decoder_key = split(key, 3)
    return encoder_key, sampling_key, decoder_key


class CrossEntropy(Objective):
    metrics: tuple[str, ...] = ("loss",)

    def __init__(self, task: TrainingTask) -> None:
        super().__init__(task)
        recipe = task.recipe
        frozen = self.config.model.backbone.frozen
        slack = 0 if frozen or task.mesh.device.platform == "cpu" else _CHEAP_PADDING
        self.references = EncodedCaptions(task.records, recipe.tokenizer, self.config.data.max_words)
        self.references.use_buckets(self.config.train.batch_size, frozen, slack)
        self.unpacked = self.references.unpacked
        self.row_length = self.references.buckets[-1]
        if self.config.train.init_from:
            self.judged_by = "form"

    def read(self, model: OSIC, batch: MicroBatch) -> Encoded:
        patch_dropout = PatchDropout(batch.image_keys(), self.config.train.cells)
        return model.read(batch.inputs, _noise_keys(batch)[0], patch_dropout)

    def loss(self, model: OSIC, encoded: Encoded, batch: MicroBatch, rollout: Any) -> tuple[Float[Array, ""], Metrics]:
        outputs = self.predict(model, encoded, batch)
        return self.with_extra_loss(self.reference_loss(outputs, batch), outputs)

    def predict(self, model: OSIC, encoded: Encoded, batch: MicroBatch) -> Outputs:
        """Runs the decoder over the references, under teacher forcing."""
        captions = batch.captions
        _, sampling_key, decoder_key = _noise_keys(batch)
        inputs = self._inputs(model.decoder, encoded.context, batch, sampling_key)
        logits = model.logits(encoded, inputs, captions.positions, decoder_key, unpacked=self.unpacked)
        return Outputs(encoded.memory, logits, inputs, captions.targets, captions.weights, captions.positions)

    def reference_loss(self, outputs: Outputs, batch: MicroBatch) -> Float[Array, ""]:
        """Equation 6, for a token on average."""
        losses = cross_entropy(outputs.logits, outputs.targets, self.config.train.label_smoothing)
        return (outputs.weights * losses).sum() / batch.mean_tokens

    def _inputs(self, decoder: DecoderLike, context: Any, batch: MicroBatch, key: Any) -> Int[Array, "B P"]:
        """Returns the gold inputs, with some of the model's own words once scheduled sampling has begun."""
        captions = batch.captions
        schedule = self.task.schedule
        if not schedule.ever_samples:
            return captions.inputs
        probability = schedule.sampling_probability(batch.step)

        def sampled(context: Any) -> Int[Array, "B P"]:
            # Drawn for the whole batch, so that dividing it changes no draw.
            uniform = jax.random.uniform(key.key, (batch.parts, *captions.inputs.shape, 3))[key.part]
            logits = teacher_forced(decoder, context, captions.inputs, captions.positions, None, self.unpacked)
            return mix_in_own_words(logits, captions, probability, uniform, self.special)

        return jax.lax.cond(probability > 0, sampled, lambda _: captions.inputs, jax.lax.stop_gradient(context))
