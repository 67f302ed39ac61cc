"""Self-critical training (equation 7).

A step encodes its images once, draws captions, has the host reward them, and scores them again under teacher forcing.
Dropout is off throughout, and drawing and scoring share the temperature and the banned tokens: the gradient must
belong to the distribution that the captions came from.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from osic_jax.data.packing import Packed
from osic_jax.decoding.beam import beam_search
from osic_jax.decoding.policy import BANNED, ban
from osic_jax.decoding.sampling import sample
from osic_jax.devices import Layout
from osic_jax.inference.search import decoding_task
from osic_jax.model.decoder import DecoderLike
from osic_jax.model.layers import Compute, PartKey
from osic_jax.model.osic import OSIC
from osic_jax.model.patches import PatchDropout
from osic_jax.model.user_decoder import teacher_forced
from osic_jax.runs.recipe import Recipe
from osic_jax.text.tokens import SpecialIds
from osic_jax.training.extra_loss import Outputs
from osic_jax.training.objectives.base import Metrics, MicroBatch, Objective, image_keys
from osic_jax.training.objectives.short_rows import loss_on_shortest_rows, pack_drawn, row_lengths
from osic_jax.training.objectives.xe import cross_entropy
from osic_jax.training.rewards import HostReward
from osic_jax.training.schedule import Schedule


def against_baseline(rewards: Float[Array, "B M"], baseline: str) -> tuple[Float[Array, "B N"], Float[Array, "B N"]]:
    """The samples' rewards and their baselines. With `greedy`, the last column is the greedy caption's."""
    if baseline == "greedy":
        return rewards[:, :-1], jnp.broadcast_to(rewards[:, -1:], rewards[:, :-1].shape)
    total = rewards.sum(1, keepdims=True)
    if baseline == "leave_one_out":
        return rewards, (total - rewards) / (rewards.shape[1] - 1)
    return rewards, jnp.broadcast_to(total / rewards.shape[1], rewards.shape)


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


class SelfCritical(Objective):
    metrics = ("reward", "loss", "baseline", "entropy", "caption_length", "bad_endings")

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
        self._options = self.config.scst
        self.reward = HostReward(self._options, references, recipe.tokenizer, layout)
        # Shorter rows pay only where the decoder is most of a CPU's work, and their gradient gets no loss scale.
        is_worth_it = backbone_is_frozen and layout.device.platform == "cpu" and compute.dtype != "float16"
        self._row_lengths = row_lengths(recipe, references) if is_worth_it else [self.row_length()]

    def row_length(self) -> int:
        return self._options.samples * self.max_tokens

    @property
    def failure(self) -> Exception | None:
        return self.reward.failure

    def loss(self, model: OSIC, batch: MicroBatch, key: PartKey) -> tuple[Float[Array, ""], Metrics]:
        options = self._options
        keys = image_keys(key, len(batch.images))
        memory = model.encode(batch.inputs, patch_dropout=PatchDropout(keys, self.config.train.cells))
        image = model.decoder.read(memory)

        drawn = self._draw(*jax.lax.stop_gradient((model.decoder, image)), keys)
        earned = self.reward(batch.images, drawn)
        rewards, baselines = against_baseline(earned.reward, options.baseline)
        samples = pack_drawn(drawn[:, : options.samples], rewards - baselines, self.special)

        def policy(decoder: DecoderLike, image: Any, memory: Array, rows: Any) -> tuple[Array, Metrics]:
            unpacked = (options.samples, self.max_tokens)
            logits = teacher_forced(decoder, image, rows.inputs, rows.positions, None, unpacked)
            total, entropy = policy_loss(logits, rows, options.temperature, self.special)
            outputs = Outputs(memory, logits, rows.targets, 1.0 * (rows.targets != self.special.pad), rows.positions)
            loss, metrics = self.with_extra_loss(total / rewards.size, outputs)
            return loss, metrics | {"entropy": entropy}

        operands = (model.decoder, image, memory)
        loss, metrics = loss_on_shortest_rows(policy, operands, samples, self._row_lengths, self.special)
        return loss, metrics | {
            "reward": rewards.mean(),
            "baseline": baselines.mean(),
            "caption_length": earned.words[:, : options.samples].mean(),
            "bad_endings": 100 * earned.ends_badly[:, : options.samples].mean(),
        }

    def _draw(self, decoder: DecoderLike, image: Any, keys: Key[Array, "B"]) -> Int[Array, "B M L"]:
        """The samples, and after them the greedy caption if that is the baseline."""
        options = self._options
        task = decoding_task(decoder, image, self.special, self.max_tokens, options.samples, options.temperature)
        if options.sampler == "beam":
            found = beam_search(task)
            # A tiny vocabulary may not fill the beam.
            tokens = jnp.where(found.log_probs[..., None] > BANNED / 2, found.tokens, found.tokens[:, :1])
        else:
            tokens = sample(task, keys).tokens
        if options.baseline == "greedy":
            greedy = beam_search(decoding_task(decoder, image, self.special, self.max_tokens, rows=1)).tokens
            tokens = jnp.concatenate([tokens, greedy], axis=1)
        return tokens
