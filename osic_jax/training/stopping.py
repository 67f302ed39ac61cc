"""Ends a run at SIGTERM or Ctrl-C, between two steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import TypeVar

Item = TypeVar("Item")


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
