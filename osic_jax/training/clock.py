"""A clock that stands still while JAX compiles, for an estimate of the time left."""

import threading
import time
from typing import Any, Self

import jax.monitoring


class ClockWithoutCompiling:
    """A run compiles after its first step too: for its first validation, and for each new shape of batch."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._spans: list[tuple[float, float]] = []

    def __call__(self) -> float:
        return time.monotonic() - sum(end - start for start, end in self._spans)

    def _note(self, event: str, start_time: float, end_time: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/") and threading.current_thread() is self._thread:
            # A function that is traced inside another is reported first, and must not count twice.
            self._spans = [*(span for span in self._spans if span[0] < start_time), (start_time, end_time)]

    def __enter__(self) -> Self:
        jax.monitoring.register_event_time_span_listener(self._note)
        return self

    def __exit__(self, *error: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._note)
