"""Our speed against PyTorch's, on a CPU or one GPU. `make bench` runs it.

    python benchmarks/speed.py [--out FILE.json] [CASE ...]

Each side of a case has a process of its own, and the two take turns, so that a slow spell hits both.
"""

import argparse
import functools
import importlib
import json
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import reward
import workload
from rich.console import Console
from rich.table import Table

from osic_jax.metrics.cider import CiderD

# Turns that each side takes. `features` is timed for one image, and the others for one step.
TURNS = {"matmul": 9, "xe_cached": 7, "xe_end_to_end": 9, "scst": 11, "beam": 11, "features": 21}
SIDES = ("ours", "peer")
_SETTLING_SECONDS = 0.25  # The other side's idle threads spin for a while.
_REPEATS = {"cpu": 1, "gpu": 10}  # In one turn. A card's step is over before its clocks have risen.


def _ask(side: str, function: str) -> Any:
    return getattr(importlib.import_module(f"speed_{side}"), function)()


@functools.cache
def _work(side: str, case: str, setting: str) -> workload.Work:
    return getattr(importlib.import_module(f"speed_{side}"), case)(json.loads(setting))


def _time(side: str, case: str, setting: str) -> tuple[float, int, float | None]:
    work = _work(side, case, setting)
    repeats = _REPEATS[json.loads(setting)["device"]]
    time.sleep(_SETTLING_SECONDS)
    start = time.perf_counter()
    for _ in range(repeats):
        work.run()
    return time.perf_counter() - start, repeats * work.steps, work.flops and repeats * work.flops


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def compare(case: str, about: dict[str, Any]) -> dict[str, Any]:
    """Fills `about` with each side's description."""
    with _process() as ours, _process() as peer:
        sides = dict(zip(SIDES, (ours, peer), strict=True))
        starting = {side: process.submit(_ask, side, "describe") for side, process in sides.items()}
        about |= {side: description.result() for side, description in starting.items()}
        if about["ours"]["device"] != about["peer"]["device"]:
            sys.exit(f"JAX found a {about['ours']['device']} and PyTorch a {about['peer']['device']}.")
        turns = [
            {side: pool.submit(_time, side, case, json.dumps(about["ours"])).result() for side, pool in sides.items()}
            for _ in range(2 + TURNS[case])
        ]
        result: dict[str, Any] = {}
        for side, process in sides.items():
            (first, steps, _), _, *rest = (turn[side] for turn in turns)
            seconds = [total / steps for total, _, _ in rest]
            low, result[side], high = statistics.quantiles(seconds, n=4)
            result[f"{side}_quartiles"] = [low, high]
            result[f"{side}_warm_up"] = max(0, first - steps * result[side])
            result[f"{side}_peak_bytes"] = process.submit(_ask, side, "peak_memory").result()
    _, steps, flops = turns[0]["ours"]
    return result | {"speedup": result["peer"] / result["ours"], "flops": flops / steps}


def rewards() -> dict[str, Any]:
    references = workload.generate()
    scorer = CiderD(references, end_token=True)
    sizes = {f"reward_{size}": reward.time_batches(scorer, references, size) for size in (40, 320)}
    return {"reward": min(sizes.values(), key=lambda times: times["speedup"]), **sizes}


def show(results: dict[str, Any]) -> None:
    def seconds(result: dict[str, Any], side: str) -> str:
        spread = " ({:.3g}-{:.3g})".format(*result[f"{side}_quartiles"]) if f"{side}_quartiles" in result else ""
        return f"{result[side]:.3g}{spread}"

    table = Table("case", "ours, s", "peer, s", "speed-up", "compiling, s", "GB, ours / peer", "of peak FLOP/s")
    for case, result in results.items():
        cells = [case, seconds(result, "ours"), seconds(result, "peer"), f"{result['speedup']:.2f}"]
        if "flops" in result:
            memory = " / ".join(f"{result[f'{side}_peak_bytes'] / 1e9:.1f}" for side in SIDES)
            cells += [f"{result['ours_warm_up']:.0f}", memory, f"{result['share_of_peak']:.0%}"]
        table.add_row(*cells)
    Console(width=130).print(table)


def main() -> None:
    cases = [*list(TURNS)[1:], "reward"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=cases, help=", ".join(cases))
    parser.add_argument("--out", type=Path, help="also write the figures here")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(cases):
        parser.error(f"there is no case {unknown.pop()}")
    if args.out and not os.access(args.out.absolute().parent, os.W_OK):
        parser.error(f"can't write {args.out}")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The two sides share the card.

    about: dict[str, Any] = {}
    product = compare("matmul", about)
    peak = product["flops"] / min(product[side] for side in SIDES)
    print(f"{about['ours']['name']}, against {about['peer']['name']}, in {about['ours']['dtype']}.")
    print(f"The faster side's large matrix product reaches {peak / 1e9:,.0f} GFLOP/s.")
    results: dict[str, Any] = {}
    for case in args.cases:
        print(f"Timing {case}.", file=sys.stderr)
        if case == "reward":
            results |= rewards()
            continue
        result = results[case] = compare(case, about)
        result |= {"peak_flops_per_second": peak, "share_of_peak": result["flops"] / result["ours"] / peak}
        print(f"  {result['ours']:.3g} s against {result['peer']:.3g} s.", file=sys.stderr)
    show(results)
    if args.out:
        args.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
