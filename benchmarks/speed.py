"""Our speed against PyTorch's, eager or under torch.compile, whichever is faster. `make bench` runs it.

    python benchmarks/speed.py [--peer-python PATH] [--eager] [--out FILE.json] [CASE ...]

Each side of a case has a process of its own, and their trials alternate, so that a slow spell hits all.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import reward
import workload
from rich.console import Console
from rich.table import Table

from osic_jax.files import write_json
from osic_jax.metrics.cider import CiderD

# Trials of each side. `features` and `vlm_caption` are timed for one image, and the others for one step.
TRIALS = {"matmul": 9, "xe_cached": 7, "xe_end_to_end": 9, "scst": 11, "beam": 11, "features": 21}
TRIALS |= {"vlm_caption": 3, "vlm_lora": 5}
ON_A_CARD = {"paper_8": 9, "paper_24": 9}  # The paper's model at full size. A CPU runs them, tiny, only when asked.
TRIALS |= ON_A_CARD
CASES = [*list(TRIALS)[1:], "reward"]
WORKER = Path(__file__).with_name("speed_worker.py")
SETTLING_SECONDS = 0.25  # The other sides' idle threads spin for a while.


class Failed(Exception):
    """A side raised an error, or its process died."""


class Side(subprocess.Popen):
    def __init__(self, python: str, module: str) -> None:
        super().__init__([python, WORKER, module], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.module = module

    def ask(self, name: str, setting: dict[str, Any] | None = None) -> Any:
        """Calls a function of the side's module. With a setting, `name` is a case, and one trial of it is timed."""
        with contextlib.suppress(BrokenPipeError):
            self.stdin.write(json.dumps([name, setting]).encode() + b"\n")
        line = self.stdout.readline()
        reply = json.loads(line) if line else {"error": f"its process ended with status {self.wait()}"}
        if "error" in reply:
            raise Failed(f"{self.module}.{name} failed: {reply['error']}")
        return reply["answer"]


def compare(case: str, about: dict[str, Any], peer_python: str, compiled: bool) -> dict[str, Any]:
    """Fills `about` with each side's description."""
    result: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        sides = {"ours": stack.enter_context(Side(sys.executable, "speed_ours"))}
        for name in ["eager", "compiled"] if compiled else ["eager"]:
            sides[name] = stack.enter_context(Side(peer_python, "speed_peer"))
        about |= {"ours": sides["ours"].ask("describe"), "peer": sides["eager"].ask("describe")}
        if about["ours"]["device"] != about["peer"]["device"]:
            raise Failed(f"JAX found a {about['ours']['device']} and PyTorch a {about['peer']['device']}.")
        trials: dict[str, list[Any]] = {name: [] for name in sides}
        for _ in range(2 + TRIALS[case]):
            for name in list(trials):
                time.sleep(SETTLING_SECONDS)
                try:
                    trials[name].append(sides[name].ask(case, about["ours"] | {"compiled": name == "compiled"}))
                except Failed as error:
                    if name != "compiled":
                        raise
                    result["compile_error"] = str(error)
                    del trials[name]
        for name, ((first, steps, _), (second, _, _), *rest) in trials.items():
            low, result[name], high = statistics.quantiles([total / steps for total, _, _ in rest], n=4)
            result[f"{name}_quartiles"] = [low, high]
            result[f"{name}_warm_up"] = max(0, first + second - 2 * steps * result[name])
            result[f"{name}_peak_bytes"] = sides[name].ask("peak_memory")
        if case == "scst":
            result["reward_share"] = sides["ours"].ask("reward_seconds") / result["ours"]
    faster = min(trials.keys() - {"ours"}, key=result.__getitem__)
    result |= {f"peer{part}": result[faster + part] for part in ("", "_quartiles", "_warm_up", "_peak_bytes")}
    _, steps, flops = trials["ours"][0]
    return result | {"peer_mode": faster, "speedup": result["peer"] / result["ours"], "flops": flops / steps}


def rewards() -> dict[str, Any]:
    references = workload.generate()
    scorer = CiderD(references, end_token=True)
    sizes = {f"reward_{size}": reward.time_batches(scorer, references, size) for size in (40, 320)}
    return {"reward": min(sizes.values(), key=lambda times: times["speedup"]), **sizes}


def show(results: dict[str, Any]) -> None:
    def seconds(result: dict[str, Any], side: str) -> str:
        spread = " ({:.3g}-{:.3g})".format(*result[f"{side}_quartiles"]) if f"{side}_quartiles" in result else ""
        return f"{result[side]:.3g}{spread}" if side in result else "failed" if "compile_error" in result else ""

    def pair(result: dict[str, Any], keys: list[str], unit: float, digits: int) -> str:
        return " / ".join(f"{result[key] / unit:.{digits}f}" if key in result else "-" for key in keys)

    table = Table("case", "ours, s", "peer, s", "compiled peer, s", "speed-up over the faster")
    for title in ("compiling, s, ours / peer", "GB, ours / faster peer", "of peak FLOP/s"):
        table.add_column(title, max_width=14)
    for case, result in results.items():
        sides = ("ours", "eager" if "eager" in result else "peer", "compiled")
        cells = [case, *(seconds(result, side) for side in sides), f"{result['speedup']:.2f}"]
        if "flops" in result:
            cells.append(pair(result, ["ours_warm_up", "compiled_warm_up"], 1, 0))
            cells += [pair(result, ["ours_peak_bytes", "peer_peak_bytes"], 1e9, 1), f"{result['share_of_peak']:.0%}"]
        table.add_row(*cells)
    Console(width=160).print(table)
    if "scst" in results:
        print(f"The reward on the host takes {results['scst']['reward_share']:.1%} of our self-critical step.")


def measure(cases: list[str], peer_python: str, compiled: bool, out: Path | None) -> dict[str, Any]:
    about: dict[str, Any] = {}
    product = compare("matmul", about, peer_python, compiled=False)
    peak = product["flops"] / min(product["ours"], product["peer"])
    print(f"{about['ours']['name']}, against {about['peer']['name']}, in {about['ours']['dtype']}.")
    print(f"The faster side's large matrix product reaches {peak / 1e9:,.0f} GFLOP/s.", flush=True)
    results: dict[str, Any] = {}
    usual = [case for case in CASES if about["ours"]["device"] == "gpu" or case not in ON_A_CARD]
    for case in cases or usual:
        print(f"Timing {case}.", file=sys.stderr)
        if case == "reward":
            results |= rewards()
        else:
            result = results[case] = compare(case, about, peer_python, compiled)
            result |= {"peak_flops_per_second": peak, "share_of_peak": result["flops"] / result["ours"] / peak}
            if "compile_error" in result:
                print(f"  Only the eager peer counts. Under torch.compile, {result['compile_error']}", file=sys.stderr)
            print(f"  {result['ours']:.3g} s against {result['peer']:.3g} s, {result['peer_mode']}.", file=sys.stderr)
        if out:
            write_json(out, results)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--peer-python", default=sys.executable, metavar="PATH", help="the Python that has PyTorch")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--out", type=Path, help="also write the figures here, after each case")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    if args.out and (args.out.is_dir() or not os.access(args.out.absolute().parent, os.W_OK)):
        parser.error(f"can't write {args.out}")
    if not shutil.which(args.peer_python):
        parser.error(f"there is no program {args.peer_python}")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides share the card.
    try:
        show(measure(args.cases, args.peer_python, not args.eager, args.out))
    except Failed as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
