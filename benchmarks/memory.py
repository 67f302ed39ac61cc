"""Estimates a config's device memory from XLA's analysis of its compiled steps. No step is run.

    python benchmarks/memory.py [CONFIG ...] [--set KEY=VALUE ...] [--limit GB]

It compiles for the device at hand, so a CPU's figure only estimates a GPU's. Exits with 1 above the limit.
"""

import argparse
import sys
import time
from typing import Any

import jax
from rig import Rig

# On a GPU XLA orders a program to save memory. On a CPU it has to be asked to.
OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def size_of(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def estimate(config: str, overrides: dict[str, str]) -> float:
    rig, peaks = Rig(config, overrides), []
    state = rig.abstract_state
    for function, arguments in rig.programs():
        start = time.perf_counter()
        memory = function.lower(*arguments).compile(OPTIONS).memory_analysis()
        # What stays on the device though this program doesn't take it.
        beside = 0 if arguments[0] is state else size_of(state.moments)
        if len(peaks) == 0 and arguments[0] is not state and rig.values["train.micro_batches"] > 1:
            beside += size_of(state.params)  # The gradient of the earlier parts.
        taken = size_of([leaf for leaf in jax.tree.leaves(arguments) if hasattr(leaf, "dtype")])
        made = memory.output_size_in_bytes - memory.alias_size_in_bytes
        peaks.append((beside + taken + made + memory.temp_size_in_bytes) / 1e9)
        print(
            f"{config} {function.__name__.strip('_')} in {rig.compute.dtype}: {peaks[-1]:.1f} GB, of which scratch "
            f"{memory.temp_size_in_bytes / 1e9:.1f}; compiled in {time.perf_counter() - start:.0f} s",
            flush=True,
        )
    return max(peaks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("configs", nargs="*", metavar="CONFIG", default=["coco_xe", "coco_scst"])
    parser.add_argument("--set", nargs="*", metavar="KEY=VALUE", default=[])
    parser.add_argument(
        "--limit", type=float, metavar="GB", default=0.75 * 11 * 2**30 / 1e9, help="JAX's share of 11 GiB"
    )
    args = parser.parse_args()
    overrides = dict(item.split("=", 1) for item in args.set)
    return int(max(estimate(config, overrides) for config in args.configs) > args.limit)


if __name__ == "__main__":
    sys.exit(main())
