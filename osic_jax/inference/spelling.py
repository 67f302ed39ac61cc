"""A tokenizer as the tables from which a compiled search can tell words."""

import functools
import json
import re
import unicodedata

import numpy as np
import tokenizers
from jaxtyping import UInt8, UInt32

from osic_jax.decoding.word_rules import Kind
from osic_jax.text.scripts import UNSPACED
from osic_jax.text.subwords import Subwords
from osic_jax.text.tokens import Tokenizer

_CODE_POINTS = 0x32400  # No later one is a letter.
_STOPS = '.,;:!?"…。、\uff0c\uff1b\uff1a\uff01\uff1f\u0964\u060c\u061f'
# A byte-level vocabulary writes a byte that has no glyph as a character from U+0100 on.
_GLYPHS = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(b): b for b in _GLYPHS} | {chr(256 + i): b for i, b in enumerate(sorted({*range(256)} - {*_GLYPHS}))}


def token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """What each token adds to a caption, in UTF-8, with the space that parts it from its neighbour."""
    if isinstance(tokenizer, Subwords):
        stored = json.dumps(tokenizer.to_json()["subwords"])
        spelt = [b""] * tokenizer.first_id + _piece_bytes(stored, len(tokenizer) - tokenizer.first_id)
    else:
        spelt = [f" {word}".encode(errors="replace") for word, _ in tokenizer.spell(range(len(tokenizer)))]
    spelt[tokenizer.special.end] = b""
    return spelt


def _piece_bytes(stored: str, count: int) -> list[bytes]:
    inner = tokenizers.Tokenizer.from_str(stored)
    pieces = [inner.id_to_token(i) or "" for i in range(count)]
    # Tokenizers mark a word's edge in many ways, so each piece is decoded between two others, which join if any do.
    plain = [i for i, piece in enumerate(pieces) if piece.isascii() and piece.isalnum()] or range(count)
    other = min(plain, key=lambda i: len(inner.decode([i, i])) - 2 * len(inner.decode([i])))
    edge = inner.decode([other])
    gap = inner.decode([other, other]).removeprefix(edge)
    spelt = []
    for i, piece in enumerate(pieces):
        text = inner.decode([other, i, other]).removeprefix(edge).removesuffix(gap)
        if "\ufffd" not in text or "\ufffd" in piece:
            spelt.append(text.encode())
        elif re.fullmatch("<0x[0-9A-F]{2}>", piece):
            spelt.append(bytes.fromhex(piece[3:5]))
        else:
            spelt.append(bytes(_BYTES[character] for character in piece))
    return spelt


def _kind(character: str) -> Kind:
    category = unicodedata.category(character)
    if category[0] in "LMN":
        return Kind.LETTER
    if character.isspace():
        return Kind.SPACE
    return Kind.STOP if character in _STOPS or category in ("Pe", "Pf") else Kind.SIGN


@functools.cache
def character_tables(by_character: bool) -> tuple[UInt8[np.ndarray, "C"], UInt32[np.ndarray, "C"]]:
    """Each code point's `Kind`, and its code point without case."""
    characters = "".join(map(chr, range(_CODE_POINTS)))
    kinds = np.fromiter(map(_kind, characters), np.uint8)
    for run in re.finditer(f"[{UNSPACED}]+", characters) if by_character else ():
        kinds[run.start() : run.end()] = Kind.ALONE
    folded = (ord(c.casefold() if len(c.casefold()) == 1 else c.lower()[0]) for c in characters)
    return kinds, np.fromiter(folded, np.uint32)
