"""Text as a person would write it."""

import re

from osic_jax.text.scripts import UNSPACED

_DETACHED = re.compile(r"(?<=\S) [.,](?!\S)")
_CLITIC = "'(?:s|re|ve|ll|d|m)|n't"
_LOOSE = re.compile(rf"(?<=\S) (?=(?:[.,;:!?)]|{_CLITIC})(?!\S))|(?<=\() ")
_SENTENCE_END = re.compile("[.!?…\u0964\u061f][\"')»”*]*(?!\\S)|[。\uff01\uff1f][」』”]*")
# A full stop that ends no sentence: after an initial, an abbreviation, or the number of a list's item.
_NO_END = re.compile(r"(?:(?<![\w'\u2019])(?:[^\W\d]|Mrs?|Ms|Dr|St|Mt|Jr|No|vs|approx)|(?:^|[^\w\s] )\d+)\.$")
MARKDOWN_MARKS = "#*_`+-"  # `without_markdown` removes no other character,
LINE_ENDINGS = (":", ".")  # and adds only these.
_HEADING_OR_BULLET = re.compile(r"\s*(?:(#{1,6})|[-*+])\s+")
_EMPHASIS = re.compile(r"(?<![\w*`])(\*{1,3}|__|`)(?=[^\s*`])([^*`]*?[^\s*`])\1(?![\w*`])")


def without_markdown(text: str) -> str:
    """Returns a language model's answer as one line, without the marks of headings, bullets and emphasis."""
    lines = []
    for line in text.splitlines():
        start = _HEADING_OR_BULLET.match(line)
        line = _EMPHASIS.sub(r"\2", line[start.end() :] if start else line).rstrip()
        if start and line[-1:].isalnum() and "\n" in text.strip():
            line += ":" if start[1] else "."
        lines.append(line)
    return " ".join(lines)


def reattach(text: str) -> str:
    """Undoes the Flickr sets' spacing. Only where a stop or comma is detached too, since French has "Oui !"."""
    return re.sub(r'" ([^"]+) "', r'"\1"', _LOOSE.sub("", text)) if _DETACHED.search(text) else text


def as_sentence(text: str, turkish: bool = False, finished: bool = True) -> str:
    """Returns the text with a capital, and with a full stop if it is `finished`."""
    text = re.sub(rf" (?=(?:{_CLITIC})(?!\S))", "", text).strip().rstrip(",;: ")
    stop = "。" if re.search(f"(?=[\u3000-\U000323af])[{UNSPACED}]$", text) else "."
    ends = not text or re.search("[.!?…。\uff01\uff1f\u0964\u061f][\"')»”]*$|[\u0e01-\u0eff]$", text)  # Thai has none.
    capital = "İ" if turkish and text.startswith("i") else text[:1].upper()
    return capital + text[1:] + (stop if finished and not ends else "")


def whole_sentences(text: str) -> str:
    """Returns a cut text up to its last whole sentence, or up to where it began to loop. Without one, all of it."""
    sentences: list[str] = []
    start = 0
    for end in _SENTENCE_END.finditer(text):
        sentence = text[start : end.end()].strip()
        if _NO_END.search(sentence) or not re.search(r"\w", sentence):
            continue
        if sentence in sentences:
            break
        sentences.append(sentence)
        start = end.end()
    return text[:start] or text
