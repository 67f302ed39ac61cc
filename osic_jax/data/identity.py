"""Whether two pictures are the same: exactly, by a digest of their pixels, or nearly, by a perceptual hash.

Runs and exports store both, so nothing here may change what they are for a file. A digest is proof, and may merge
pictures or refuse data. A hash is only evidence, and does no more than keep a picture out of a split or a score.

The usual hash, the signs of a grey picture's DCT, is blind to colour and to how much two pictures differ. This one
projects the DCT at random and keeps the parity of each quantised value (Boufounos's universal quantisation), so the
number of differing bits measures the distance between the pictures, and is half of them for any that are far apart.
"""

import contextlib
import functools
import hashlib
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image, ImageOps

from osic_jax.data.colours import is_deep_colour, low_bytes, to_rgb
from osic_jax.data.images import clearest_frame, decode_in_turn, open_encoded
from osic_jax.data.records import Record

DIGEST_BYTES = 8  # Of 37 million data sets of a million pictures, one has two that share a digest by chance.
_MOST_PIXELS = 64_000_000  # A larger JPEG is decoded at an eighth of its width.
_ROWS = 256  # Converted at once, so that a picture is not held twice.

_BITS = 160
HASH_BYTES = _BITS // 8 + 1  # The last byte stands for the file's size in pixels and its compression.
_SIDE = 64  # Every picture is squashed to this square, so its aspect ratio plays no part.
_LUMA, _CHROMA = 20, 6  # The frequencies kept along each side.
_LEAST_CONTRAST = 20  # Keeps the noise of a blank picture from being magnified.
_STEP = 0.3  # Of the quantiser. The features have a length of about 1.

# benchmarks/near_copies.py measures these. Files of one size and compression have no reason to differ much.
_NEAR_BITS = 26
_NEAR_BITS_IF_ENCODED_ALIKE = 10
_MOST_COPIES = 12  # More pictures than this that are all alike are forms or frames, and no copies.
_TABLES, _KEY_BITS = 64, 20

Pictures = Mapping[str, str]  # Each picture's hash, by its digest. The hash is empty where it is not known.


class Identity(NamedTuple):
    digest: str  # The same for every file that decodes to these pixels. Metadata plays no part.
    hash: str


def identity_of(data: bytes) -> Identity:
    """Decodes an image file once, for both its digest and its hash."""
    picture = open_encoded(data)
    encoding = repr((picture.size, picture.format, getattr(picture, "quantization", None)))
    pixels = picture.width * picture.height
    if pixels > _MOST_PIXELS:
        picture.draft(None, (1, 1))
    # A dark 16-bit picture may have all its content in the low bytes.
    low = low_bytes(open_encoded(data)) if is_deep_colour(picture) else None

    def decode() -> Identity:
        frame = clearest_frame(picture)  # Animations that fade in all begin alike.
        digest = hashlib.sha256()
        for layer in filter(None, (frame, low)):
            for part in _strips(layer):
                digest.update(part)
        hashed = _perceptual_bits(_thumbnail(frame)) + bytes([zlib.crc32(encoding.encode()) % 256])
        return Identity(digest.digest()[:DIGEST_BYTES].hex(), hashed.hex())

    return decode_in_turn(picture, pixels, decode)


def _strips(picture: Image.Image) -> Iterator[bytes]:
    picture.load()
    width, height = picture.size
    yield f"{width}x{height}:".encode()
    for top in range(0, height, _ROWS):
        strip = picture.crop((0, top, width, min(top + _ROWS, height)))
        if picture.mode.startswith(("I", "F")):  # More than 8 bits, which RGBA would clip.
            yield np.asarray(strip).astype("<f4").tobytes()
        else:
            yield strip.convert("RGBA").tobytes()


def _thumbnail(picture: Image.Image) -> UInt8[np.ndarray, "side side 3"]:
    """Returns the picture in YCbCr and upright, since a program that resizes a photograph also turns it."""
    small = to_rgb(picture)[0].resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=2)
    with contextlib.suppress(Exception):  # Broken metadata is no reason to refuse sound pixels.
        ImageOps.exif_transpose(small, in_place=True)
    return np.asarray(small.convert("YCbCr"))


def _perceptual_bits(thumbnail: UInt8[np.ndarray, "side side 3"]) -> bytes:
    from scipy.fft import dctn  # Here, since captioning reads a model's record and needs no SciPy.

    weights, directions, offsets = _projection()
    spectrum = dctn(thumbnail - np.float32(128), axes=(0, 1), norm="ortho")[:_LUMA, :_LUMA] * weights / _SIDE
    features = np.concatenate([spectrum[..., 0], spectrum[:_CHROMA, :_CHROMA, 1:]], axis=None)
    features /= np.linalg.norm(features) + _LEAST_CONTRAST
    levels = np.floor(np.einsum("bf,f->b", directions, features) / _STEP + offsets)
    return np.packbits(levels % 2 == 1).tobytes()


@functools.cache
def _projection() -> tuple[Float[np.ndarray, "luma luma 1"], Float[np.ndarray, "bits f"], Float[np.ndarray, "bits"]]:
    """Returns the frequencies' weights, the random directions and the quantiser's offsets."""
    weights = np.sqrt(np.hypot(*np.mgrid[:_LUMA, :_LUMA]))  # Look-alikes differ in their details.
    weights[0, 0] = 0.25  # The mean colour.
    random = np.random.RandomState(0)  # Unlike a Generator's, its numbers are the same in every NumPy.
    return weights[..., None], random.normal(size=(_BITS, _LUMA**2 + 2 * _CHROMA**2)), random.uniform(0, 2, _BITS)


def pictures_of(records: Iterable[Record]) -> dict[str, str]:
    """Returns the pictures of those records that have been decoded."""
    return {record.digest: record.check.hash for record in records if record.check and record.digest}


def near_copies(pictures: Pictures) -> dict[str, int]:
    """Returns a group's number for each picture that has near copies, by its digest."""
    digests = sorted(digest for digest, hashed in pictures.items() if hashed)
    if len(digests) < 2:
        return {}
    hashes = np.frombuffer(bytes.fromhex("".join(pictures[digest] for digest in digests)), np.uint8)
    groups = _group_by_distance(hashes.reshape(-1, HASH_BYTES)).tolist()
    sizes = Counter(groups)
    return {digest: group for digest, group in zip(digests, groups, strict=True) if 1 < sizes[group] <= _MOST_COPIES}


def with_near_copies(digests: Iterable[str], groups: Mapping[str, int]) -> set[str]:
    """Returns the digests, and those of their near copies. `groups` is as `near_copies` gives it."""
    found = set(digests)
    wanted = {group for digest, group in groups.items() if digest in found}
    return found | {digest for digest, group in groups.items() if group in wanted}


def _group_by_distance(hashes: UInt8[np.ndarray, "n bytes"]) -> Int[np.ndarray, "n"]:
    """Returns each hash's group. Each table sorts the hashes by a few of their bits, and compares neighbours."""
    words = np.ascontiguousarray(hashes[:, :-1]).view(np.uint32)
    encodings = hashes[:, -1]
    bits = np.unpackbits(hashes[:, :-1], axis=1).T.copy()
    random = np.random.RandomState(0)
    groups = np.arange(len(hashes))
    for _ in range(_TABLES):
        keys = np.zeros(len(hashes), np.uint32)
        for bit in random.permutation(_BITS)[:_KEY_BITS]:
            keys = 2 * keys + bits[bit]
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        pairs = []
        # A bounded window keeps the work linear, however many pictures share a key.
        for gap in range(1, _MOST_COPIES + 1):
            (places,) = np.nonzero(keys[gap:] == keys[:-gap])
            first, second = order[places], order[places + gap]
            distances = np.bitwise_count(words[first] ^ words[second]).sum(axis=1)
            limits = np.where(encodings[first] == encodings[second], _NEAR_BITS_IF_ENCODED_ALIKE, _NEAR_BITS)
            pairs.append(np.column_stack([first, second])[distances <= limits])
        if len(near := np.concatenate(pairs)):
            groups = connected_groups(len(hashes), groups[near])[groups]
    return groups


def connected_groups(count: int, pairs: Int[np.ndarray, "pairs 2"]) -> Int[np.ndarray, "count"]:
    """Returns a group's number for each of `count` items, such that both items of each pair are in one group."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(count, count))
    return connected_components(graph, directed=False)[1]
