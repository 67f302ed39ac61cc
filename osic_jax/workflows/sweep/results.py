"""A sweep's figures, gathered from whichever of its runs have finished."""

import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from osic_jax.metrics.paired import Difference, Tally, paired_difference
from osic_jax.runs.documents import Trust
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.logs import read_metrics
from osic_jax.runs.scores import Evaluation, current_evaluation
from osic_jax.workflows.sweep.plan import Plan, Row


class Finished(NamedTuple):
    run: RunFolder
    evaluation: Evaluation


@dataclass(frozen=True)
class Result:
    row: Row
    finished: list[Finished]
    differences: dict[str, Difference]  # From the baseline, of CIDEr and of the added scores that have intervals.
    trust: Trust = False

    def mean(self, score: str) -> float | None:
        values: list[Any] = [each.evaluation.scores.get(score) for each in self.finished]
        return float(np.mean(values)) if values and None not in values else None

    @property
    def spread(self) -> float | None:
        """CIDEr's sample standard deviation over seeds."""
        values = [each.evaluation.scores["CIDEr"] for each in self.finished]
        return float(np.std(values, ddof=1)) if len(values) > 1 else None

    @property
    def trained_parameters(self) -> int:
        return self.finished[0].run.recipe(self.trust).count_trained()

    @property
    def minutes(self) -> float:
        """A run's time in training steps. It leaves out validation, and pauses before a resume."""
        seconds = 0.0
        for run, _ in self.finished:
            size = run.config().train.batch_size
            for before, line in itertools.pairwise([{"step": 0}, *read_metrics(run.path)]):
                if line.get("images_per_second"):
                    seconds += (line["step"] - before["step"]) * size / line["images_per_second"]
        return seconds / 60 / len(self.finished)


def _finished(folders: Sequence[Path], split: str | None) -> list[Finished]:
    found = []
    for run in map(RunFolder, folders):
        steps = run.checkpoints.steps()
        if steps and run.checkpoints.info(steps[-1]).get("finished") and (scored := current_evaluation(run, split)):
            found.append(Finished(run, scored))
    return found


def differences(ours: Sequence[Evaluation], theirs: Sequence[Evaluation]) -> dict[str, Difference]:
    """Returns paired differences of the images' means over seeds, or none unless all were scored alike."""
    both = [*ours, *theirs]
    if not (ours and theirs) or len({(frozenset(e.cider), e.scores["tokenizer"]) for e in both}) > 1:
        return {}

    def tally(name: str, seeds: Sequence[Evaluation]) -> Tally:
        by_seed = [seed.cider if name == "CIDEr" else seed.ratios[name] for seed in seeds]
        means = np.mean([[values[image] for image in theirs[0].cider] for values in by_seed], axis=0)
        return Tally.of_mean(means) if name == "CIDEr" else Tally.of_ratio(*means.T)

    names = ["CIDEr", *(name for name in theirs[0].ratios if all(name in each.ratios for each in both))]
    return {name: paired_difference(tally(name, ours), tally(name, theirs)) for name in names}


def gather(workdir: Path, without: Container[str] = (), trust: Trust = False) -> list[Result]:
    """Returns each row's result. `without` names failed runs, whose folders may hold another config's scores."""
    plan = Plan.read(workdir)
    finished = [_finished([workdir / f for f in row.runs if f not in without], plan.split) for row in plan.rows]
    scored = [[each.evaluation for each in runs] for runs in finished]
    return [
        Result(row, runs, {} if row.runs == plan.rows[0].runs else differences(evaluations, scored[0]), trust)
        for row, runs, evaluations in zip(plan.rows, finished, scored, strict=True)
    ]
