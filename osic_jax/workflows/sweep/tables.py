"""A sweep's table, as CSV, Markdown and LaTeX. Row names are the user's text, and stay text in each."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from osic_jax.files import write_text
from osic_jax.metrics import SCORES, format_p, own_scores
from osic_jax.runs.scores import notes_of
from osic_jax.workflows.latex import tabular
from osic_jax.workflows.sweep.results import Result


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    note: str
    records: list[dict[str, Any]]  # The same figures, unrounded.


_PARTS = ("difference", "difference_low", "difference_high", "difference_p")


def _record(result: Result, own: Sequence[str], paired: Sequence[str]) -> dict[str, Any]:
    """Returns the table's columns. `own` are the scores that `--metrics` added, and `paired` those with intervals."""
    missing = (None, None, None, None)
    difference, low, high, p = result.differences.get("CIDEr", missing)
    return {
        "row": " ".join(result.row.name.split()),
        "runs": len(result.finished),
        "planned_runs": len(result.row.runs),
        **{score: result.mean(score) for score in (*SCORES, *own)},
        "CIDEr_sd": result.spread,
        "CIDEr_difference": difference,
        "difference_low": low,
        "difference_high": high,
        "trained_parameters": result.trained_parameters if result.finished else None,
        "minutes": result.minutes if result.finished else None,
        "paper_CIDEr": result.row.paper,
        "difference_p": p,
        **{
            f"{score}_{part}": value
            for score in paired
            for part, value in zip(_PARTS, result.differences.get(score, missing), strict=True)
        },
    }


def _cells(record: dict[str, Any], own: Sequence[str]) -> dict[str, str]:
    def shown(key: str, form: str = "{:.1f}", scale: float = 1) -> str:
        return "" if record[key] is None else form.format(record[key] * scale)

    def added(score: str) -> str:
        difference, low, high, _ = (record.get(f"{score}_{part}") for part in _PARTS)
        against = "" if difference is None else f", {difference:+.3g} ({low:+.3g}, {high:+.3g})"
        return shown(score, "{:.4g}") + against

    against = shown("CIDEr_difference", "{:+.1f}")
    if against:
        against += " ({difference_low:+.1f}, {difference_high:+.1f})".format(**record)
    return {
        "Row": record["row"],
        "Runs": ("{runs}" if record["runs"] == record["planned_runs"] else "{runs} of {planned_runs}").format(**record),
        **{score: shown(score) for score in ("BLEU-1", "BLEU-4", "METEOR", "ROUGE-L")},
        "CIDEr": shown("CIDEr") + shown("CIDEr_sd", " ± {:.1f}"),
        "Against baseline": against,
        "p": format_p(record["difference_p"]),
        **{score: added(score) for score in own},
        "Parameters": shown("trained_parameters", "{:.2f}M", 1e-6),
        "Minutes": shown("minutes"),
        "Paper's CIDEr": shown("paper_CIDEr"),
    }


def tabulate(results: Sequence[Result]) -> Table:
    scored = [each.evaluation.scores for result in results for each in result.finished]
    own = own_scores(*scored)
    paired = [score for score in own if any(score in result.differences for result in results)]
    records = [_record(result, own, paired) for result in results]
    cells = [_cells(record, own) for record in records]
    header = [name for name in cells[0] if any(row[name] for row in cells)]
    splits = sorted({scores["split"] for scores in scored})
    note = (
        f"Scores on the {' and '.join(splits) or 'chosen'} split: the mean over seeds, ± their standard deviation. "
        "Against baseline: the difference in CIDEr from the first row, with its paired-bootstrap 95% interval "
        "and p-value over images, which leave out the spread between seeds. Parameters are those trained."
    )
    if paired:
        note += f" The difference from the first row, with its interval, also follows {' and '.join(paired)}."
    if "Paper's CIDEr" in header:
        note += " The paper's figures are from its own data and model, and were not measured here."
    note = " ".join([note, *notes_of(scored)])
    return Table(header, [[row[name] for name in header] for row in cells], note, records)


def as_csv(table: Table) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(table.records[0]), lineterminator="\n")
    writer.writeheader()
    for record in table.records:  # A spreadsheet would run a name that starts like a formula.
        writer.writerow(record | {"row": re.sub(r"^(?=[=+@-])", "'", record["row"])})
    return text.getvalue()


def as_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)

    lines = [table.header, ["---"] + ["---:"] * (len(table.header) - 1), *table.rows]
    return "".join(f"| {' | '.join(map(escape, line))} |\n" for line in lines) + f"\n{escape(table.note)}\n"


def write_tables(workdir: Path, table: Table) -> None:
    write_text(workdir / "table.csv", as_csv(table))
    write_text(workdir / "table.md", as_markdown(table))
    write_text(workdir / "table.tex", tabular(table.header, table.rows, table.note))
