"""Seconds from the start of a process to one photograph's caption, and to the end of training's first step.

    python benchmarks/startup.py PHOTO [--flags="CAPTION'S FLAGS"] [--tree CLONE] [--python PYTHON] [-- TRAINING FLAGS]

Training is `--config demo_xe` unless other arguments are given. One run that is not counted warms the caches.
`--tree` times another commit's checkout, and `--python` another environment.
"""

import argparse
import functools
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path


def measure(command: list[str], tree: Path, until: Path | None = None) -> tuple[float, float, float]:
    """Wall and CPU seconds until the command ends, or has written to `until`, and its peak memory in GB."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(tree)}, stdout=log, stderr=log)
        stopped = False
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            if until and not stopped and until.exists() and until.stat().st_size:
                stopped, wall = True, time.perf_counter() - start
                os.kill(child.pid, signal.SIGKILL)
            time.sleep(0.005)
        child.returncode = os.waitstatus_to_exitcode(ended[1])
        if not stopped and (child.returncode or until):
            log.seek(0)
            sys.exit(f"{' '.join(command)} gave no result:\n{log.read()}")
    usage = ended[2]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return wall if stopped else time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def first_step(command: list[str], tree: Path) -> tuple[float, float, float]:
    """A run logs its first step as soon as that ends."""
    with tempfile.TemporaryDirectory() as folder:
        return measure([*command, "--workdir", f"{folder}/run"], tree, Path(folder, "run", "metrics.jsonl"))


def report(title: str, run: Callable[[], tuple[float, float, float]], repeats: int) -> None:
    run()
    wall, cpu, peak = zip(*(run() for _ in range(repeats)), strict=True)
    spread = f"{min(wall):.2f} to {max(wall):.2f}"
    cost = f"{statistics.median(cpu):.2f} s of CPU, {max(peak):.2f} GB"
    print(f"{title:<12}{statistics.median(wall):6.2f} s ({spread}), {cost}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo")
    parser.add_argument("training", nargs="*", default=["--config", "demo_xe"])
    parser.add_argument("--flags", type=shlex.split, default=[])
    parser.add_argument("--tree", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=("caption", "train"))
    args = parser.parse_intermixed_args()
    osic = [args.python, str((tree := args.tree.resolve()) / "main.py")]
    if args.only != "train":
        report("caption", functools.partial(measure, [*osic, "caption", *args.flags, args.photo], tree), args.repeats)
    if args.only != "caption":
        report("first step", functools.partial(first_step, [*osic, *args.training], tree), args.repeats)


if __name__ == "__main__":
    main()
