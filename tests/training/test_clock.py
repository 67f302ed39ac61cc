"""The estimate of the time left, by a clock that the tests set."""

import jax
import numpy as np

from osic_jax import console
from osic_jax.training import clock as clock_module
from osic_jax.training.clock import ClockWithoutCompiling


def test_the_first_estimate_leaves_compiling_out(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(clock_module.time, "monotonic", lambda: now[0])

    def compile_for(seconds):
        start = now[0]
        now[0] += seconds
        jax.monitoring.record_event_time_span("/jax/core/compile/jaxpr_trace_duration", start + 1, start + 2)  # Nested.
        jax.monitoring.record_event_time_span("/jax/core/compile/jaxpr_trace_duration", start, now[0])

    with ClockWithoutCompiling() as clock, console.progress("Training", 400, clock=clock) as advance:
        for step in range(1, 41):
            if step <= 2:
                compile_for(20)
            now[0] += 1
            advance()
    assert capsys.readouterr().err.splitlines() == ["Training 2/400", "Training 33/400  0:06:07 left"]


def test_it_hears_of_real_compiling_while_it_is_open(monkeypatch):
    monkeypatch.setattr(clock_module.time, "monotonic", lambda: 0.0)
    with ClockWithoutCompiling() as clock:
        jax.jit(lambda x: x + 1)(np.ones(2))
    left_out = -clock()
    jax.jit(lambda x: x + 2)(np.ones(2))
    assert -clock() == left_out > 0
