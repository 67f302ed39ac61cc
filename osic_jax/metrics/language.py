"""Whether references are English, which METEOR's and SPICE's word lists and parsers assume.

Tags and clinical notes have none of English's small words either, so only signs of another language count.
"""

import re
import unicodedata
from collections.abc import Sequence

_ENGLISH = frozenset({"the", "and", "with", "of", "is", "are", "this", "that", "there", "from", "has", "its"})
# Small words that captions need. Those that English has too, if only in names ("la", "de", "van"), are left out.
_SMALL_WORDS = {
    "German": "ein eine einer einem einen eines und ist sind auf im zwei neben vor unter zu sich das dem",
    "Dutch": "een het op twee naast voor zijn staat zit",
    "Scandinavian": "en ett og och med ved som mand kvinde kvinna",
    "French": "un une dans avec sur deux sont devant près côté homme femme à",
    "Spanish": "una unos unas con por sobre está están junto hombre mujer y que",
    "Italian": "il uno sul sulla nel nella della che accanto uomo è",
    "Portuguese": "uma em com duas dois homem mulher ao na",
    "Slavic": "jest się przez przy je se ve",
    "Romanian": "pe cu pentru",
    "Hungarian": "egy és az két",
    "Turkish": "bir ile iki",
    "Indonesian": "seorang seekor sebuah yang dengan sedang dari",
    "Tagalog": "ang ng isang mga",
    "Swahili": "kwenye katika akiwa kwa",
}
_FOREIGN = frozenset(" ".join(_SMALL_WORDS.values()).split())
# English borrows words with the other letters of Latin-1: café, jalapeño, naïve. Greek serves as its symbols.
_FOREIGN_LETTER = re.compile("[äåæðöøßþ\u0100-\u024f\u1e00-\u1eff]")
_OTHER_SCRIPT = re.compile(r"[^\W\d_\x00-\u02ff\u1e00-\u1eff]")
_LEAST_SIGNS = 3  # Different words, so that a name in every caption decides nothing.
_SAMPLE = 2000


def is_english(references: Sequence[str]) -> bool:
    """Returns True unless most are in another script, or have another language's words and none of English's."""
    sample = references[:: len(references) // _SAMPLE + 1]
    signs: set[str] = set()
    foreign = in_other_script = 0
    for text in sample:
        words = re.findall(r"[^\W\d_]+", unicodedata.normalize("NFC", text.lower()))
        if not _ENGLISH.isdisjoint(words):
            continue
        if 3 * len(_OTHER_SCRIPT.findall(text)) > sum(map(len, words)):
            in_other_script += 1
        elif found := {word for word in words if word in _FOREIGN or _FOREIGN_LETTER.search(word)}:
            signs |= found
            foreign += 1
    return 2 * (in_other_script + foreign * (len(signs) >= _LEAST_SIGNS)) <= len(sample)
