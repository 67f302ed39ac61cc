"""Text as a person would write it."""

import re

from osic_jax.text.scripts import UNSPACED

_DETACHED = re.compile(r"(?<=\S) [.,](?!\S)")
_CLITIC = "'(?:s|re|ve|ll|d|m)|n't"
_LOOSE = re.compile(rf"(?<=\S) (?=(?:[.,;:!?)]|{_CLITIC})(?!\S))|(?<=\() ")


def reattach(text: str) -> str:
    """Undoes the Flickr sets' spacing. Only where a stop or comma is detached too, since French has "Oui !"."""
    return re.sub(r'" ([^"]+) "', r'"\1"', _LOOSE.sub("", text)) if _DETACHED.search(text) else text


def as_sentence(text: str, turkish: bool = False) -> str:
    """With a capital and a full stop."""
    text = re.sub(rf" (?=(?:{_CLITIC})(?!\S))", "", text).strip().rstrip(",;: ")
    stop = "。" if re.search(f"(?=[\u3000-\U000323af])[{UNSPACED}]$", text) else "."
    ends = not text or re.search("[.!?…。\uff01\uff1f\u0964\u061f][\"')»”]*$|[\u0e01-\u0eff]$", text)  # Thai has none.
    capital = "İ" if turkish and text.startswith("i") else text[:1].upper()
    return capital + text[1:] + ("" if ends else stop)
