"""What a sweep's report shows beside its table."""

from collections.abc import Mapping, Sequence
from typing import Any

from osic_jax.config import nest
from osic_jax.console import warn
from osic_jax.errors import OsicError
from osic_jax.runs.documents import Trust
from osic_jax.workflows.report import pictures
from osic_jax.workflows.report.run_page import card, evenly_spaced, stored_data
from osic_jax.workflows.sweep.results import Result

_COMPARED = 8


def by_layers(results: Sequence[Result]) -> dict[str, list[tuple[float, float]]]:
    """Returns the paper's Figure 5: each mode's CIDEr against its layers, unless the rows differ in more."""
    lines: dict[str, list[tuple[float, float]]] = {}
    for result in results:
        own = nest(result.row.overrides)
        ddr = own.get("model", {}).get("ddr", {})
        if own != {"model": {"ddr": ddr}} or set(ddr) != {"mode", "layers"}:
            return {}
        if (cider := result.mean("CIDEr")) is not None:
            lines.setdefault(ddr["mode"], []).append((ddr["layers"], cider))
    return {mode: sorted(points) for mode, points in lines.items()}


def _comparison(baseline: Result, other: Result, overrides: Mapping[str, Any], trust: Trust) -> list[dict[str, Any]]:
    """Evenly spaced from the largest gain to the largest loss, so that nothing is picked by hand."""
    run, first = baseline.finished[0]
    sides = [(baseline.row.name, first), (other.row.name, other.finished[0].evaluation)]
    dataset = stored_data(run, overrides, trust)
    records = [record for record in dataset.splits.get(first.scores["split"], []) if record.id in first.cider]
    records.sort(key=lambda record: first.cider[record.id] - sides[1][1].cider[record.id])
    return [
        card(record, [(name, side.captions[record.id], side.cider[record.id]) for name, side in sides])
        for record in evenly_spaced(records, _COMPARED)
    ]


def sweep_page(results: Sequence[Result], overrides: Mapping[str, Any], trust: Trust) -> dict[str, Any]:
    compared = [result for result in results if result.differences]
    page: dict[str, Any] = {"plots": {}, "cards": []}
    if lines := by_layers(results):
        page["plots"]["CIDEr by DDR's mode and layers"] = pictures.curves(lines, "layers", width=5.5)
    if compared:
        differences = {result.row.name: result.differences["CIDEr"][:3] for result in compared}
        page["plots"]["CIDEr against the baseline"] = pictures.intervals(
            differences, "difference, with its 95% interval"
        )
        other = max(compared, key=lambda result: (result.row.name == "full", result.mean("CIDEr")))
        try:
            page["cards"] = _comparison(results[0], other, overrides, trust)
        except OsicError as error:
            warn(f"The report has no pictures: {error}")
    return page
