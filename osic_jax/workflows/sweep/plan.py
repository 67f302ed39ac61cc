"""From a sweep's file to its runs. Every row's config is checked before any of them starts."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from osic_jax.config import Config, Values, flatten, parse, resolve
from osic_jax.config.loading import bundled_folder, call_in_file
from osic_jax.config.sections import DDROptions
from osic_jax.data.sources.readers.textfile import read_text
from osic_jax.errors import OsicError
from osic_jax.files import expand_home
from osic_jax.runs.documents import as_text, parsing, read_document, write_document

_EXAMPLE = '{"baseline": {}, "deep": {"model.ddr.layers": 3}}'


@dataclass(frozen=True)
class Row:
    name: str
    overrides: Values
    paper: float | None  # A published CIDEr to show beside ours.
    runs: list[str]  # One folder a seed, inside the sweep's.


@dataclass(frozen=True)
class Plan:
    rows: list[Row]  # The first is the baseline.
    split: str | None

    def write(self, workdir: Path) -> None:
        write_document(workdir / "sweep.json", asdict(self))

    @classmethod
    def read(cls, workdir: Path) -> "Plan":
        stored = read_document(workdir / "sweep.json")
        with parsing(workdir / "sweep.json"):
            rows = [
                Row(
                    as_text(row["name"]),
                    parse(row["overrides"]),
                    _as_figure(row["paper"]),
                    [as_text(run) for run in row["runs"]],
                )
                for row in stored["rows"]
            ]
            return cls(rows, stored["split"])


def is_sweep(folder: Path) -> bool:
    return (folder / "sweep.json").is_file()


def _find(name: str) -> Path:
    bundled = {path.stem: path for path in sorted((bundled_folder() / "sweeps").glob("*.py"))}
    path = expand_home(name)
    if path.is_file():
        return path
    if str(path.parent) in (".", "configs/sweeps") and path.name.removesuffix(".py") in bundled:
        return bundled[path.name.removesuffix(".py")]
    raise OsicError(f"There is no sweep {name}. Give a .json or .py file, or one of: {', '.join(bundled)}.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"{repeated[0]!r} is there twice")
    return dict(pairs)


def _as_overrides(row: Any) -> Values:
    """Reads overrides from a mapping, flat or nested, or a list of KEY=VALUE as on the command line."""
    if isinstance(row, Mapping | ConfigDict):
        return flatten(row)
    if isinstance(row, list | tuple) and all(isinstance(item, str) and "=" in item for item in row):
        pairs = dict(item.removeprefix("--config.").split("=", 1) for item in row)
        return pairs | parse({key: text for key, text in pairs.items() if key != "paper"}, from_text=True)
    raise OsicError(f"It must hold config overrides, as in {_EXAMPLE}.")


def _as_figure(paper: Any) -> float | None:
    try:
        return None if paper is None else float(paper)
    except (ValueError, TypeError, OverflowError):
        raise OsicError(f"paper must be a published CIDEr such as 124.2, not {paper!r}.") from None


def load_sweep(name: str) -> dict[str, tuple[Values, float | None]]:
    """Returns each row's checked overrides and its published figure, the baseline's first."""
    path = _find(name)
    is_program = path.suffix == ".py"
    try:
        if is_program:
            sweep = call_in_file(path, "get_sweep")
        else:
            sweep = json.loads(read_text(path), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise OsicError(f"{path} is not a sweep in JSON: {error}.") from error
    if not isinstance(sweep, Mapping) or not sweep:
        must = "define get_sweep() to give" if is_program else "give"
        raise OsicError(f"{path} must {must} named rows, as in {_EXAMPLE}.")
    rows = {}
    for title, row in sweep.items():
        try:
            overrides = _as_overrides(row)
            paper = _as_figure(overrides.pop("paper", None))
            rows[str(title)] = (parse(overrides), paper)
        except (OsicError, ValueError, TypeError, RecursionError) as error:
            raise OsicError(f"{path}, row {title!r}: {error}") from error
    # Programs that write JSON may sort its keys.
    return dict(sorted(rows.items(), key=lambda row: row[0].lower() != "baseline"))


def _identity(config: Config) -> tuple[Config, frozenset[str]]:
    """Returns what tells two runs apart. A refiner without layers has no mode, and SCST's given keys count."""
    ddr = config.model.ddr if config.model.ddr.layers else DDROptions(layers=0)
    explicit = config.explicit if config.train.continues else frozenset()
    return replace(config, model=replace(config.model, ddr=ddr)), explicit


def plan_sweep(
    sweep: str, config: ConfigDict, overrides: Values, seeds: Sequence[int], split: str | None
) -> tuple[Plan, dict[str, Values]]:
    """Returns the plan, and each run's overrides by folder. A row's own come on top of the common ones."""
    rows = []
    by_folder: dict[str, Values] = {}
    folders: dict[Any, str] = {}
    for name, (own, paper) in load_sweep(sweep).items():
        if seeds and "seed" in own:
            raise OsicError(f"Row {name!r} sets its own seed, so leave --seeds out.")
        common = {"train.report": False} | parse(overrides) | own
        runs = []
        for seed in dict.fromkeys(seeds) or [resolve(config, common).seed]:
            seeded = common | parse({"seed": seed})
            # A self-critical row may inherit what it lacks, so its run checks it.
            try:
                if not (resolved := resolve(config, seeded)).train.continues:
                    resolved.check()
                for component in resolved.components():
                    component.load()
            except OsicError as error:
                raise OsicError(f"Row {name!r}: {error}") from error
            if (identity := _identity(resolved)) not in folders:
                slug = re.sub(r"[^\w+-]+", "_", name.lower())[:60]
                while f"runs/{slug}-seed{seed}" in by_folder:
                    slug += "_"
                folders[identity] = f"runs/{slug}-seed{seed}"
                by_folder[folders[identity]] = seeded
            runs.append(folders[identity])
        rows.append(Row(name, own, paper, runs))
    return Plan(rows, split), by_folder
