"""Where a real run's wall time goes. It takes the training command's arguments, and trains.

    python benchmarks/loop.py --config cpu_xe --config.data.path=FOLDER --workdir DIR

Each step is waited for, so that loading can't hide behind it: the steps' share is a lower bound.
"""

import sys
import time
from collections import Counter
from typing import Any

START = time.perf_counter()
seconds: Counter[str] = Counter()
compiled: list[tuple[str, float]] = []
first_step: list[float] = []


def timed(owner: Any, method: str, label: str) -> None:
    import jax

    original = getattr(owner, method)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        start, known = time.perf_counter(), len(compiled)
        result = jax.block_until_ready(original(*args, **kwargs))
        if label == "steps" and not first_step:
            first_step.append(time.perf_counter())
        elif first_step:
            seconds["calls that compiled" if compiled[known:] else label] += time.perf_counter() - start
        return result

    setattr(owner, method, wrapper)


def measure() -> int:
    from osic_jax.cli import main, process

    process.prepare_for_jax()
    process.free_each_step_before_the_next()
    import jax.monitoring

    from osic_jax.runs.checkpoints import Checkpoints
    from osic_jax.training.loop import Loop

    def note(event: str, duration: float, **details: Any) -> None:
        if event.endswith("backend_compile_duration"):
            compiled.append((details.get("fun_name", ""), duration))

    jax.monitoring.register_event_duration_secs_listener(note)
    load_trainer = Loop.load_trainer

    def load_timed_trainer(loop: Loop) -> None:
        load_trainer(loop)
        timed(loop.trainer, "step", "steps")

    Loop.load_trainer = load_timed_trainer
    timed(Loop, "validate", "validation")
    timed(Checkpoints, "save", "checkpoints")
    status = main([*sys.argv[1:], "--config.train.report=False"])
    if first_step:
        total = time.perf_counter() - first_step[0]
        seconds["loading, logging and the rest"] = total - seconds.total()
        print(f"The first step ended after {first_step[0] - START:.1f} s. The {total:.0f} s after it went to:")
        for label, spent in seconds.most_common():
            print(f"  {spent / total:6.1%}  {label}")
        large = Counter(name for name, duration in compiled if duration > 1)
        print(f"{len(compiled)} programs were compiled or loaded. Those that took over a second: {dict(large)}")
    return status


if __name__ == "__main__":
    sys.exit(measure())
