"""The real command line with a fault planted in it: `python faulty.py FAULT NUMBER ARGUMENT...`"""

import itertools
import os
import resource
import signal
import sys
import threading
from pathlib import Path

sys.path[:0] = map(str, Path(__file__).parents[1:3])


def before(owner, name, action):
    """Calls `action(n, *args)` before the nth call of `owner.name`."""
    original, calls = getattr(owner, name), itertools.count(1)

    def wrapper(*args, **kwargs):
        action(next(calls), *args)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def plant(fault, number):
    import orbax.checkpoint as ocp
    from tiny import around_steps

    from osic_jax.data.feature_cache import FeatureCache
    from osic_jax.training import loop

    def at_number(action):
        return lambda call, *args: call == number and action()

    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    def pause():
        written()
        print("paused", flush=True)
        sys.stdin.readline()

    def written():
        for thread in threading.enumerate():
            if thread.name == "save_finalize":
                thread.join()

    def fill_disk():
        written()
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    def poison(call, state, frozen, batch):
        if call == 2 or call >= number:
            batch.inputs.features[-1] = batch.inputs.features[-1] * float("nan")

    def report_memory(call, *args):
        if call % number == 0:
            print(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize())

    in_step = {
        "kill-in-step": at_number(kill),
        "pause": at_number(pause),
        "fill-disk": at_number(fill_disk),
        "poison": poison,
        "memory": report_memory,
        "layout": lambda call, state, *_: call == number and print(state.params["decoder.words"].sharding.spec),
    }
    if fault == "kill-in-cache":  # The rows are written, and their entries are not.
        before(FeatureCache, "_append_to_index", at_number(kill))
    elif fault == "pause-before-loop":
        before(loop, "inputs_of", at_number(pause))
    elif fault == "kill-in-save":  # The arrays are written, and the folder is not yet complete.
        before(ocp.CompositeCheckpointHandler, "finalize", at_number(kill))
    else:
        calls = itertools.count(1)

        def faulty(step, *args):
            in_step[fault](next(calls), *args)
            return step(*args)

        around_steps(setattr, faulty)


if __name__ == "__main__":
    from osic_jax.cli import main

    plant(sys.argv[1], int(sys.argv[2]))
    sys.exit(main(sys.argv[3:]))
