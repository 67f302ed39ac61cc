"""Start and end markers that a training script has left in the text. Scorers take them for words."""

import re
from collections import Counter
from collections.abc import Sequence

from osic_jax.console import warn

_MARKER = re.compile(
    r"\b(?:startseq|endseq)\b|[<\[]\|?/?(?:s|start|end|sos|bos|eos|cls|sep|pad|endoftext)\|?[>\]]|^[sb]os\b|\beos$",
    re.IGNORECASE,
)


def warn_of_markers(texts: Sequence[str], called: str) -> None:
    """Warns of a model's special tokens in the texts. They are scored as they stand, as in pycocoevalcap."""
    found = [dict.fromkeys(_MARKER.findall(text)) for text in texts]
    if 2 * sum(map(bool, found)) > len(texts):
        common = Counter(marker for markers in found for marker in markers).most_common(4)
        warn(
            f"Most {called} hold the markers {', '.join(marker for marker, _ in common)}. They are scored as words, "
            "so the scores can't be compared with published ones. Remove them from both sides."
        )
