"""One side of `speed.py`, in that side's environment. It answers each line of JSON on stdin with one on stdout."""

import importlib
import json
import os
import sys
import time

_REPEATS = {"cpu": 1, "gpu": 10}  # In one trial. A card's step is over before its clocks have risen.


def serve(module: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a library prints is no answer.
    side, work = importlib.import_module(module), None
    for line in sys.stdin:
        name, setting = json.loads(line)
        try:
            if setting is None:
                answer = getattr(side, name)()
            else:
                work = work or getattr(side, name)(setting)
                repeats, start = _REPEATS[setting["device"]], time.perf_counter()
                for _ in range(repeats):
                    work.run()
                answer = time.perf_counter() - start, repeats * work.steps, work.flops and repeats * work.flops
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0][:300]
            print(json.dumps({"error": reason}), file=answers, flush=True)
            raise
        print(json.dumps({"answer": answer}), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
