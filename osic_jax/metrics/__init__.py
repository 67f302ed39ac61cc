"""Caption scores."""

from collections.abc import Mapping
from typing import Any

SCORES = ("BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR", "ROUGE-L", "CIDEr")


def own_scores(*scored: Mapping[str, Any]) -> list[str]:
    """Returns the names of the scores that `--metrics` added to any of these, each once."""
    return list(dict.fromkeys(name for each in scored for names in each.get("metrics", {}).values() for name in names))


def format_p(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"
