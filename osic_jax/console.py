"""Progress and messages. All of it goes to stderr, so that stdout holds results alone."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from osic_jax.escapes import printable

_SECONDS_BETWEEN_LINES = 30
_SECONDS_TO_ESTIMATE = 10


@functools.cache
def _console() -> Console:
    # Messages quote users' captions and paths, which must not be read as markup.
    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str) -> None:
    _console().print(printable(message, keep="\n"))


def warn(message: str) -> None:
    _console().print(printable(f"warning: {message}", keep="\n"), style="yellow")


def working(title: str) -> contextlib.AbstractContextManager[object]:
    """Shows a spinner on a terminal, for work that has nothing to count."""
    return _console().status(Text(title)) if _console().is_terminal else contextlib.nullcontext()


@contextlib.contextmanager
def progress(
    title: str, total: int | None, done: int = 0, hidden: bool = False, clock: Callable[[], float] = time.monotonic
) -> Iterator[Callable[..., None]]:
    """Yields `advance(count=1, note=None)`. Draws a bar on a terminal, and writes rare lines to a log.

    The time left is estimated by `clock`.
    """
    console = _console()
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=300,
        redirect_stdout=False,
        get_time=clock,
    )
    task_id = bar.add_task(title, total=total, completed=done, note="")
    last_line = time.monotonic()
    began = clock()

    def advance(count: int = 1, note: str | None = None) -> None:
        nonlocal last_line
        bar.advance(task_id, count)
        if note is not None:
            bar.update(task_id, note=note)
        if not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            task = bar.tasks[0]
            # A step or two, just after compiling, say little of the rest.
            seconds = task.time_remaining if clock() - began > _SECONDS_TO_ESTIMATE else None
            left = "" if seconds is None else f"{timedelta(seconds=seconds)} left"
            say("  ".join(filter(None, [f"{title} {task.completed:.0f}/{total or '?'}", task.fields["note"], left])))

    with bar if console.is_terminal and not hidden else contextlib.nullcontext():
        yield advance
