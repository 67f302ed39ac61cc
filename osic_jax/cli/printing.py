"""Prints scores, and tables whose cells hold users' text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from osic_jax.escapes import printable
from osic_jax.metrics import SCORES, own_scores

_DETAILS = {
    "bad_endings": ("bad endings", "{:.1f}%"),
    "mean_length": ("mean length", "{:.1f}"),
    "distinct_words": ("distinct words", "{:,.0f}"),
    "novel_captions": ("novel captions", "{:.1f}%"),
    "split": ("split", "{}"),
    "images": ("images", "{:,}"),
    "missing_images": ("missing images", "{:,}"),
    "beam_size": ("beam size", "{}"),
    "checkpoint": ("checkpoint", "{}"),
    "step": ("step", "{}"),
    "tokenizer": ("tokenizer", "{}"),
}


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], note: str) -> None:
    """No cell is wrapped or cut, however narrow the terminal."""
    from rich.console import Console
    from rich.table import Table

    table = Table(*map(printable, header), box=None)
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = max(console.width, console.measure(table, options=console.options.update_width(9999)).maximum)
    console.print(table, printable(note))


def format_score(name: str, value: float | None, sign: str = "") -> str:
    if value is None:
        return "n/a"
    form = ".1f" if name in (*SCORES, "SPICE", "CHAIRs", "CHAIRi", "R@1", "CLIPScore", "RefCLIPScore") else ".4g"
    return format(value, sign + form)


def print_scores(scores: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(dict(scores), allow_nan=False))
        return
    rows = {name: format_score(name, scores[name]) for name in SCORES}
    added = own_scores(scores)
    rows |= {name: format_score(name, scores[name]) for name in added if name not in _DETAILS}
    for name in rows:
        if interval := scores.get(f"{name}-95%"):
            rows[name] += "  (95% interval {} to {})".format(*(format_score(name, end) for end in interval))
    rows = {printable(name): text for name, text in rows.items()}
    for key, (label, form) in _DETAILS.items():
        if key in added or (scores.get(key) is not None and (key != "missing_images" or scores[key])):
            rows[label] = "n/a" if scores[key] is None else form.format(scores[key])
    width = max(map(len, rows))
    print("\n".join(f"{label:<{width}}  {value}" for label, value in rows.items()), *scores["notes"], sep="\n")
