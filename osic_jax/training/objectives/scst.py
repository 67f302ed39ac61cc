"""Self-critical training (equation 7), with GRPO's normalised advantages and a KL term as options.

A step encodes its images once, draws captions, has the host reward them, and scores them again under teacher forcing.
Dropout is off throughout, and drawing and scoring share the temperature and the banned tokens: the gradient must
belong to the distribution that the captions came from.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from osic_jax.data.packing import Packed
from osic_jax.decoding.beam import beam_search
from osic_jax.decoding.policy import BANNED, ban
from osic_jax.decoding.sampling import sample
from osic_jax.inference.search import decoding_task
from osic_jax.model.decoder import DecoderLike, packed_mask
from osic_jax.model.osic import OSIC, Encoded
from osic_jax.model.patches import PatchDropout
from osic_jax.model.user_modules import teacher_forced
from osic_jax.text.tokens import SpecialIds
from osic_jax.text.words import Vocabulary
from osic_jax.training.objectives.base import Metrics, MicroBatch, Objective, Outputs, Rollout, TrainingTask
from osic_jax.training.objectives.short_rows import loss_on_shortest_rows, pack_drawn, row_lengths
from osic_jax.training.objectives.xe import cross_entropy
from osic_jax.training.rewards import Rewards

_LEAST_SPREAD = 1e-4


def against_baseline(rewards: Float[Array, "B M"], baseline: str) -> tuple[Float[Array, "B N"], Float[Array, "B N"]]:
    """Returns the samples' rewards and baselines. With `greedy`, the last column is the greedy caption's."""
    if baseline == "greedy":
        return rewards[:, :-1], jnp.broadcast_to(rewards[:, -1:], rewards[:, :-1].shape)
    total = rewards.sum(1, keepdims=True)
    if baseline == "leave_one_out":
        return rewards, (total - rewards) / (rewards.shape[1] - 1)
    return rewards, jnp.broadcast_to(total / rewards.shape[1], rewards.shape)


def normalised(advantages: Float[Array, "B N"], rewards: Float[Array, "B M"]) -> Float[Array, "B N"]:
    """GRPO (Shao et al., 2024). A greedy caption counts in the spread, or equal samples would divide by nothing."""
    return advantages / (rewards.std(1, ddof=1, keepdims=True) + _LEAST_SPREAD)


def policy_loss(
    logits: Float[Array, "B P V"], captions: Packed, temperature: float, special: SpecialIds
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The sum of -advantage * log p over all tokens, whose weights are the advantages; and the entropy a token."""
    _, positions, targets, advantages = map(jnp.asarray, captions)
    logits = ban(logits / temperature, positions, special)
    real = targets != special.pad
    loss = jnp.where(real, advantages * cross_entropy(logits, targets), 0).sum()
    entropy = jax.nn.logsumexp(logits, axis=-1) - (jax.nn.softmax(logits) * logits).sum(-1)
    return loss, jnp.mean(entropy, where=real)


def divergence(
    logits: Float[Array, "B P V"],
    start_logits: Float[Array, "B P V"],
    captions: Packed,
    temperature: float,
    special: SpecialIds,
) -> Float[Array, ""]:
    """Estimates the KL divergence of whole captions from the starting model's, summed over the drawn captions.

    At each position it is exact over the vocabulary. A token also decides which positions follow, so its
    log-probability gets the gradient of their divergence. Without that term the gradient would be biased.
    """
    _, positions, targets, _ = map(jnp.asarray, captions)
    ours, start = (jax.nn.log_softmax(ban(x / temperature, positions, special)) for x in (logits, start_logits))
    real = targets != special.pad
    at_each = jnp.where(real, (jnp.exp(ours) * (ours - start)).sum(-1), 0)
    later = jax.lax.stop_gradient(jnp.einsum("bqp,bq->bp", packed_mask(positions), at_each) - at_each)
    drawn = jnp.where(real, -cross_entropy(ours, targets), 0)
    return (at_each + later * (drawn - jax.lax.stop_gradient(drawn))).sum()


class SelfCritical(Objective):
    metrics: tuple[str, ...] = ("reward", "loss", "baseline", "entropy", "caption_length", "bad_endings")

    def __init__(self, task: TrainingTask) -> None:
        super().__init__(task)
        recipe = task.recipe
        self._options = options = self.config.scst
        references = [record.captions for record in task.records]
        self.rewards = Rewards(options, task.records, recipe.tokenizer, task.mesh, task.compute)
        self.weights = self.rewards.weights
        self.needs_start = options.kl > 0
        self.metrics = (*self.metrics, *(f"reward/{name}" for name in options.rewards), *(["kl"] if options.kl else []))
        self.unpacked = (options.samples, recipe.max_tokens)
        self.row_length = options.samples * recipe.max_tokens
        # Shorter rows pay only where the decoder is most of a CPU's work, and their gradient gets no loss scale.
        frozen = self.config.model.backbone.frozen
        is_worth_it = frozen and task.mesh.device.platform == "cpu" and task.compute.dtype != "float16"
        self._row_lengths = row_lengths(recipe, references) if is_worth_it else [self.row_length]
        if list(options.rewards) != ["cider"] or options.object_penalty:
            self.judged_by = "reward"
        elif not isinstance(recipe.tokenizer, Vocabulary):  # CIDEr would let it unlearn capitals or a trigger word.
            self.judged_by = "form"

    @property
    def failure(self) -> Exception | None:  # type: ignore[override]
        return self.rewards.failure

    def read(self, model: OSIC, batch: MicroBatch) -> Encoded:
        return model.read(batch.inputs, patch_dropout=PatchDropout(batch.image_keys(), self.config.train.cells))

    def rollout(self, decoder: DecoderLike, encoded: Encoded, batch: MicroBatch) -> Rollout:
        samples = self._options.samples
        drawn, log_probs = self._draw(decoder, encoded.context, batch.image_keys())
        earned = self.rewards(batch.images, drawn, batch.weights)
        rewards, baselines = against_baseline(earned.total, self._options.baseline)
        advantages = normalised(rewards - baselines, earned.total) if self._options.normalise else rewards - baselines
        metrics = {f"reward/{name}": each[:, :samples].mean() for name, each in earned.each.items()}
        metrics |= {
            "reward": rewards.mean(),
            "baseline": baselines.mean(),
            "caption_length": earned.words[:, :samples].mean(),
            "bad_endings": 100 * earned.ends_badly[:, :samples].mean(),
        }
        return Rollout(drawn[:, :samples], log_probs, advantages, metrics)

    def loss(
        self, model: OSIC, encoded: Encoded, batch: MicroBatch, rollout: Rollout
    ) -> tuple[Float[Array, ""], Metrics]:
        options = self._options
        start = None if batch.start is None else (batch.start.decoder, self.read(batch.start, batch).context)

        def policy(decoder: DecoderLike, encoded: Encoded, rows: Any) -> tuple[Array, Metrics]:
            logits = teacher_forced(decoder, encoded.context, rows.inputs, rows.positions, None, self.unpacked)
            total, entropy = policy_loss(logits, rows, options.temperature, self.special)
            loss, metrics = total / rollout.advantages.size, {"entropy": entropy}
            if start:
                start_logits = teacher_forced(*start, rows.inputs, rows.positions, None, self.unpacked)
                kl = divergence(logits, start_logits, rows, options.temperature, self.special) / rollout.advantages.size
                loss, metrics = loss + options.kl * kl, metrics | {"kl": kl}
            real = 1.0 * (rows.targets != self.special.pad)
            outputs = Outputs(encoded.memory, logits, rows.inputs, rows.targets, real, rows.positions)
            loss, totals = self.with_extra_loss(loss, outputs)
            return loss, metrics | totals

        rows = pack_drawn(rollout.tokens, rollout.advantages, self.special)
        operands = (model.decoder, Encoded(encoded.memory, encoded.context))
        loss, metrics = loss_on_shortest_rows(policy, operands, rows, self._row_lengths, self.special)
        return loss, metrics | rollout.metrics

    def _draw(
        self, decoder: DecoderLike, context: Any, keys: Key[Array, "B"]
    ) -> tuple[Int[Array, "B M L"], Float[Array, "B N"]]:
        """Returns the samples, followed by the greedy caption if that is the baseline, and their log-probabilities."""
        options = self._options
        max_tokens = self.task.recipe.max_tokens
        task = decoding_task(decoder, context, self.special, max_tokens, options.samples, options.temperature)
        if options.sampler == "beam":
            tokens, log_probs, _ = beam_search(task)
            is_filled = log_probs > BANNED / 2  # A tiny vocabulary may not fill the beam.
            tokens = jnp.where(is_filled[..., None], tokens, tokens[:, :1])
            log_probs = jnp.where(is_filled, log_probs, log_probs[:, :1])
        else:
            tokens, log_probs, _ = sample(task, keys)
        if options.baseline == "greedy":
            greedy = beam_search(decoding_task(decoder, context, self.special, max_tokens, rows=1)).tokens
            tokens = jnp.concatenate([tokens, greedy], axis=1)
        return tokens, log_probs
