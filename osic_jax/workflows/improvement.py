"""Whether a run improved on the model that it started from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from osic_jax.errors import OsicError
from osic_jax.metrics.paired import Difference, Tally, paired_difference
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.validations import Validation, read_validation

_FEWEST_IMAGES = 6  # Five all move the same way by chance once in 16 times, which is above 5%.


@dataclass(frozen=True)
class Improvement:
    start: Validation
    final: Validation
    step: int  # Of `final`: the best checkpoint, or the last if none beat the starting model.
    keeps_start: bool

    @cached_property
    def difference(self) -> Difference:
        return paired_difference(Tally.of_mean(self.final.cider_by_image), Tally.of_mean(self.start.cider_by_image))

    @property
    def outcome(self) -> Literal["Better", "Worse", "Too close to tell"]:
        if len(self.start.ids) < _FEWEST_IMAGES or self.difference.low <= 0 <= self.difference.high:
            return "Too close to tell"
        return "Better" if self.difference.low > 0 else "Worse"

    @property
    def finding(self) -> str:
        change, low, high, _ = self.difference
        return (
            f"{self.outcome}: CIDEr on {len(self.start.ids):,} validation pictures went from {self.start.cider:.1f} to "
            f"{self.final.cider:.1f} ({change:+.1f}, 95% interval {low:+.1f} to {high:+.1f})"
        )

    def sentence(self, can_add_pictures: bool) -> str:
        """The finding, and what to do next."""
        more = "add pictures and run the same command again" if can_add_pictures else "`compare` the two on more data"
        advice = {
            "Better": "use this run with `caption` or `export`",
            "Worse": "check your captions, or try a lower --config.train.learning_rate in another --workdir",
            "Too close to tell": f"read the captions side by side in the report, or {more}",
        }[self.outcome]
        kept = "the run keeps the starting model; " if self.keeps_start else ""
        return f"{self.finding}, so {kept}{advice}."


def read_improvement(run: RunFolder) -> Improvement | None:
    """None unless the run has the validation captions of a starting model and of a later checkpoint."""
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
    if start.ids != final.ids:
        raise OsicError(f"The files in {run.path / 'val_captions'} are of different pictures. Remove that folder.")
    return Improvement(start, final, step, keeps_start=best == 0)
