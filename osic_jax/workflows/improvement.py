"""Whether a run improved on the model that it started from."""

from dataclasses import dataclass
from functools import cached_property

from osic_jax.errors import OsicError
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.validations import Validation, change_between, outcome_of, read_validation

_TRAITS_SHOWN = 2


@dataclass(frozen=True)
class Improvement:
    start: Validation
    final: Validation
    step: int  # Of `final`: the best checkpoint, or the last if none beat the starting model.
    keeps_start: bool

    @property
    def learnt_form(self) -> list[str]:
        """The traits that only the trained model has, less a word that is named as the opening or ending already."""
        learnt = [trait for trait in self.start.missing_form if trait not in self.final.missing_form]
        return [trait for trait in learnt if not any(other.endswith(f" {trait}") for other in learnt)]

    @cached_property
    def outcome(self) -> str:
        outcome = outcome_of(self.start, self.final)
        return "Closer in form" if outcome != "Better" and self.learnt_form and not self.keeps_start else outcome

    @property
    def finding(self) -> str:
        clauses = []
        if self.outcome == "Closer in form":
            clauses.append(f"only the trained model writes with {' and '.join(self.learnt_form[:_TRAITS_SHOWN])}")
        if drafted := len(self.start.drafted):
            clauses.append(
                f"the references of {drafted:,} validation pictures repeat the starting model, and don't count"
            )
        if len(images := self.start.evidence):
            measure = self.final.measure
            digits = 1 if measure == "CIDEr" else 3
            before, after = (each.by_image[measure][images].mean() for each in (self.start, self.final))
            change, low, high, _ = change_between(self.start, self.final)
            clauses.append(
                f"{measure} on {len(images):,} validation pictures went from {before:.{digits}f} to {after:.{digits}f} "
                f"({change:+.{digits}f}, 95% interval {low:+.{digits}f} to {high:+.{digits}f})"
            )
        return f"{self.outcome}: {'; '.join(clauses)}"

    def sentence(self, can_add_pictures: bool) -> str:
        """Returns the finding, and what to do next."""
        more = "add pictures and run the same command again" if can_add_pictures else "`compare` the two on more data"
        advice = {
            "Better": "use this run with `caption` or `export`",
            "Closer in form": "read the captions side by side in the report before you use this run",
            "Worse": "check your captions, or try a lower --config.train.learning_rate in another --workdir",
            "Too close to tell": f"read the captions side by side in the report, or {more}",
        }[self.outcome]
        kept = "the run keeps the starting model; " if self.keeps_start else ""
        return f"{self.finding}, so {kept}{advice}."


def read_improvement(run: RunFolder) -> Improvement | None:
    """Returns None unless the run has the validation captions of a starting model and of a later checkpoint."""
    checkpoints = run.checkpoints
    best = checkpoints.best()
    validated = [step for step in checkpoints.steps() if step and checkpoints.info(step).get("cider") is not None]
    if not validated:
        return None
    step = best or validated[-1]
    start = read_validation(run, 0)
    final = read_validation(run, step)
    if start is None or final is None:
        return None
    if start.ids != final.ids or start.measure != final.measure:
        raise OsicError(f"The files in {run.path / 'val_captions'} are of different pictures. Remove that folder.")
    return Improvement(start, final, step, keeps_start=best == 0)
