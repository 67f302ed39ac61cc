"""Compiles the paper's programs and SmolVLM's LoRA step for an H100 that need not be there, and counts their work.

`make gpu-plan` runs it. These are counts, not times. Scheduled sampling's first pass is counted, and decoding
runs for 12 words.
"""

import argparse
import collections
import contextlib
import json
import os
import re
import time
from pathlib import Path
from typing import Any

import hlo
import jax
from jax.experimental import topologies
from rig import Rig
from workload import DECODED_WORDS

from osic_jax.devices import DeviceMesh
from osic_jax.inference.search import SearchOptions, inference_compute, make_search
from osic_jax.model.kernels import fused_attention

CONFIGS = {"xe": "coco_xe", "scst": "coco_scst", "beam": "coco_xe", "lora": "finetune_vlm"}
JAX_SHARE = 0.75  # Of a card's memory, which JAX takes unless it is told otherwise.
H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 memory_bandwidth: 3352320000000 device_memory_size: 84942979072
}"""


def cpu_seconds() -> float:
    return time.process_time() + sum(os.times()[2:4])  # ptxas may be a child process.


def in_place_of_the_reward(_: Any, result: Any, images: jax.Array, pieces: list[jax.Array]) -> Any:
    """JAX can't lower a call to the host without a card. Like the reward, this needs every token."""
    sums = jax.numpy.concatenate(pieces).reshape(*result["words"].shape, -1).sum(-1, dtype="float32")
    return dict.fromkeys(result, jax.lax.optimization_barrier(sums))


def trace(case: str, overrides: dict[str, str], mesh: DeviceMesh, memory: float) -> tuple[Any, dict[str, Any]]:
    rig = Rig(CONFIGS[case], overrides, mesh=mesh, memory=memory)
    if case != "beam":
        plan = rig.trainer.plan
        picked = {
            "remat": plan.remat,
            "micro_batches": plan.micro_batches,
            "estimate_gb": round(plan.estimate / 1e9, 1),
        }
        return rig.traced(), {"precision": rig.trainer.compute.dtype, **picked}
    compute = inference_compute(rig.config, mesh.device)
    blueprint, inputs = rig.recipe.blueprint(compute), rig.inputs.load(range(rig.config.decode.batch_size))
    search = make_search(blueprint.bind, SearchOptions.of(rig.recipe), mesh.whole)
    return search.trace(*rig.abstract((blueprint.shapes, inputs))), {"precision": compute.dtype}


def print_profile(kernels: list[hlo.Kernel]) -> None:
    """By the last operation that each kernel came from, and its result's shape."""
    launches: collections.Counter[str] = collections.Counter()
    moved: collections.Counter[str] = collections.Counter()
    for kernel in kernels:
        origin = re.search(r'op_name="[^"]*?([^"/]*)"', kernel.text)
        shape = re.sub(r"\{[\d,]*\}|/\*.*?\*/", "", re.search(r"= (.*?) [\w-]+\(", kernel.text)[1])[:70]
        label = f"{re.sub(r'[.0-9]+$', '', kernel.name)} {origin[1] if origin else ''} {shape}"
        launches[label] += kernel.times
        moved[label] += kernel.times * kernel.moved
    for label, count in moved.most_common():
        print(f"{launches[label]:6} {count / 1e9:7.2f} GB  {label}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="|".join(CONFIGS), default=list(CONFIGS))
    parser.add_argument("--out", type=Path, help="a JSON file, written again after each case")
    parser.add_argument("--card-gb", type=float, default=80, help="the memory to plan for, in GiB")
    parser.add_argument("--set", nargs="*", metavar="KEY=VALUE", default=[], help="config overrides")
    parser.add_argument("--profile", action="store_true", help="list the kernels")
    args = parser.parse_args()
    jax.devices()  # Loads the CUDA plug-in.
    mesh = DeviceMesh(devices=topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x1").devices)
    fused_attention.works = lambda *_: True  # There is no card to try a kernel on.
    jax.pure_callback = in_place_of_the_reward
    results: dict[str, Any] = {"jax": jax.__version__, "card_gb": args.card_gb}
    for case in args.cases:
        jax.clear_caches()
        start, overrides = cpu_seconds(), dict(item.split("=", 1) for item in args.set)
        # Pallas asks which card it is lowering for.
        card = jax.sharding.AbstractMesh(
            (), (), abstract_device=jax.sharding.AbstractDevice("NVIDIA H100", None, "cuda")
        )
        with jax.sharding.use_abstract_mesh(card) if "pallas" in overrides.values() else contextlib.nullcontext():
            traced, picked = trace(case, overrides, mesh, JAX_SHARE * args.card_gb * 2**30)
            program = traced.lower().compile()
        seconds, memory = cpu_seconds() - start, program.memory_analysis()
        kernels = hlo.kernels(program.as_text(), DECODED_WORDS)
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        results[case] = {
            "launches": sum(kernel.times for kernel in kernels),
            "moved_gb": round(sum(kernel.times * kernel.moved for kernel in kernels) / 1e9, 1),
            "peak_gb": round((held + memory.temp_size_in_bytes) / 1e9, 1),
            "tflop": round(hlo.flops(traced.jaxpr, DECODED_WORDS) / 1e12, 2),
            "compile_cpu_s": round(seconds),  # Planning and tracing included.
            **picked,
        }
        if args.profile:
            print_profile(kernels)
        print(case, json.dumps(results[case]), flush=True)
        if args.out:
            args.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
