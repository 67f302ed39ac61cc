import jax
import jax.numpy as jnp
import numpy as np
import pytest

from osic_jax import Decoder
from osic_jax.data.packing import choose_buckets, pack
from osic_jax.decoding.beam import beam_search
from osic_jax.decoding.policy import ban
from osic_jax.decoding.sampling import sample
from osic_jax.inference.search import decoding_task
from osic_jax.model.layers import dropout
from osic_jax.model.parameters import Blueprint
from osic_jax.text.tokens import END, PAD, START, SpecialIds

LENGTH, ROWS = 6, 4


@pytest.fixture(scope="module")
def decoder(random_params):
    blueprint = Blueprint(lambda rngs: Decoder(9, 16, 2, 24, 2, dropout=0.5, rngs=rngs))
    return blueprint.bind(jax.device_put(random_params(blueprint)))


@pytest.fixture(scope="module")
def memory():
    return np.random.default_rng(1).normal(size=(3, 5, 16)).astype(np.float32)


def teacher_forced(decoder, memory, tokens):
    """Each caption in a row of its own, with the memory repeated: no packing, no cache and no sharing."""
    targets = tokens.reshape(-1, LENGTH)
    inputs = jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=START)
    positions = jnp.broadcast_to(jnp.arange(LENGTH), inputs.shape)
    return decoder(decoder.read(memory.repeat(tokens.shape[1], 0)), inputs, positions).reshape(*tokens.shape, -1)


@pytest.mark.parametrize("method", ["beam", "sample"])
def test_cached_decoding_equals_teacher_forcing(decoder, memory, method):
    @jax.jit
    def both(memory):
        problem = decoding_task(decoder, decoder.read(memory), SpecialIds(), LENGTH, ROWS)
        found = beam_search(problem) if method == "beam" else sample(problem, jax.random.split(jax.random.key(0), 3))
        log_probs = jax.nn.log_softmax(
            ban(teacher_forced(decoder, memory, found.tokens), jnp.arange(LENGTH), SpecialIds())
        )
        picked = jnp.take_along_axis(log_probs, found.tokens[..., None], -1)[..., 0]
        return found, picked.sum(-1, where=found.tokens != PAD)

    found, expected = both(memory)
    assert (found.tokens != PAD).sum(-1).max() > 3
    np.testing.assert_allclose(found.log_probs, expected, atol=1e-4)


def test_packed_captions_do_not_see_each_other(decoder, memory):
    rng = np.random.default_rng(2)
    lengths = rng.integers(0, LENGTH + 1, (3, ROWS, 1))
    tokens = np.where(np.arange(LENGTH) < lengths, rng.integers(4, 9, (3, ROWS, LENGTH)), PAD)
    packed = pack(tokens, 24)
    ours = jax.jit(lambda memory: decoder(decoder.read(memory), packed.inputs, packed.positions))(memory)
    expected = jax.jit(lambda memory: teacher_forced(decoder, memory, tokens))(memory)
    np.testing.assert_allclose(np.asarray(ours)[packed.weights > 0], np.asarray(expected)[tokens != PAD], atol=1e-4)


def test_packing_by_example():
    packed = pack(np.array([[[5, 6, END], [7, END, PAD]]]), 6, np.array([[0.5, -1]]))
    assert [row[0].tolist() for row in packed] == [
        [START, 5, 6, START, 7, PAD],
        [0, 1, 2, 0, 1, 0],
        [5, 6, END, 7, END, PAD],
        [0.5, 0.5, 0.5, -1, -1, 0],
    ]


def test_one_image_with_many_captions_does_not_lengthen_every_batch():
    assert choose_buckets(np.array([60] * 5000 + [999]), 8, frozen=True) == [64, 1000]


def test_dropout_keeps_the_mean_and_its_masks_are_unrelated():
    masks = [np.asarray(dropout(jnp.ones((400, 256)), 0.25, jax.random.key(seed))) for seed in range(2)]
    assert set(np.unique(masks[0])) == {0, np.float32(4 / 3)}
    assert masks[0].mean() == pytest.approx(1, abs=0.01)
    for other in (masks[1], np.roll(masks[0], 1, 0), np.roll(masks[0], 1, 1), np.roll(masks[1], 1, 1)):
        assert abs(np.corrcoef(masks[0].ravel(), other.ravel())[0, 1]) < 0.015
