"""What ends a run early: validation that has stopped improving, SIGTERM or Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

from osic_jax.config.sections import TrainOptions

Item = TypeVar("Item")


class Patience:
    def __init__(self, options: TrainOptions, stored: Mapping[str, Any]) -> None:
        self._options = options
        self.peak = float(stored.get("peak", -1))  # The best CIDEr of the weights that were trained in this run.
        self.stale = int(stored.get("stale", 0))  # Validations since then.

    @property
    def has_run_out(self) -> bool:
        return 0 < self._options.patience <= self.stale

    def note(self, step: int, cider: float) -> None:
        if not step or not cider:  # A new language scores 0 for a while.
            return
        self.stale = 0 if cider > self.peak else self.stale + 1
        self.peak = max(self.peak, cider)


class Interrupted(SystemExit):
    """Training was told to stop, and has saved. The exit code is the shell's usual one for the signal."""


@dataclass
class StopRequest:
    signal: int = 0


@contextlib.contextmanager
def listening_for_stop() -> Iterator[StopRequest]:
    """Turns the signals into a request that the loop answers between steps."""
    request = StopRequest()

    def note(number: int, frame: FrameType | None) -> None:
        if request.signal and number == signal.SIGINT:  # A second Ctrl-C means now.
            raise KeyboardInterrupt
        request.signal = number

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def until_stopped(items: Iterator[Item], request: StopRequest) -> Iterator[Item]:
    """The signal may also have killed a loader worker that was still starting. That is no error, just the end."""
    try:
        yield from items
    except Exception:
        if not request.signal:
            raise
