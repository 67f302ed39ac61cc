"""Checks that a GPU learns, and times it. `make gpu-check` runs it; it needs no network or data.

speed   coco_xe and coco_scst take steps at full size, on generated pictures and random weights.
loop    The real loop runs coco_xe's step behind its loader, on generated JPEG files.
learns  Both stages of the demo reach their usual scores, in the card's default precision.
paths   Each precision and attention kernel gives the loss and the gradients of float32 on the CPU.
pallas  coco_xe's step again, with our attention kernel in place of XLA's.

Each result is printed and saved as it comes. Without a GPU the same code runs at a tiny size. Exits with 1 if a
check fails.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import workload
from PIL import Image
from rig import Rig, recipe_of

from osic_jax import ModelInput, SwinConfig, train
from osic_jax.data.records import Dataset, ImageFile, Record
from osic_jax.devices import choose_precision, compiled, describe_devices
from osic_jax.heap import reuse_freed_memory
from osic_jax.model.kernels.fused_attention import works
from osic_jax.model.layers import Compute
from osic_jax.runs.checkpoints import Checkpoint
from osic_jax.runs.folder import RunFolder
from osic_jax.runs.logs import read_metrics
from osic_jax.training.loop import Loop, Setup
from osic_jax.training.objectives.xe import cross_entropy

reuse_freed_memory()  # As the command line does.

ON_GPU = jax.default_backend() == "gpu"
SMALL = {"model.width": 32, "model.hidden": 32, "model.decoder.layers": 1}
# Swin-L's windows and head width, with fewer heads and blocks.
CHECKED = SwinConfig(32, (2, 2, 2, 2), (1, 2, 4, 8), 12, 384) if ON_GPU else SwinConfig(32, (2,), (1,), 2, 16)
PATHS = [("float32", False), ("float16", False), ("bfloat16", False), ("float16", True)]  # True is with Pallas.
# Of the relative error. float32 fails if its products are TF32.
TOLERANCES = {"float32": 1e-4, "float16": 0.05, "bfloat16": 0.15}
STEPS = 20 if ON_GPU else 2
LOOP_STEPS = 100 if ON_GPU else 2  # In each of two lines of the log. The first includes the start of the workers.
DEMO_FLOORS = {"demo_xe": 440, "demo_scst": 480}  # Validation CIDEr, about a tenth below what a CPU reaches.
SHORT_DEMO = {"demo_xe": 25, "demo_scst": 2}  # Steps, where there is no GPU.
PARTS = ("speed", "loop", "learns", "paths", "pallas")


def loss_and_gradients(compute: Compute, device: Any) -> dict[str, np.ndarray]:
    blueprint = recipe_of("coco_xe", SMALL, CHECKED).blueprint(compute)
    rng = np.random.default_rng(0)
    params = {
        name: rng.normal(name.endswith(".scale"), 0.1, array.shape).astype(np.float32)
        for name, array in blueprint.shapes.items()
    }
    tokens = rng.integers(4, 100, (2, 13))

    def loss(params: Any, pixels: Any) -> Any:
        model, key = blueprint.bind(params), jax.random.key(0)
        encoded = model.read(ModelInput(pixels=pixels), key)
        logits = model.logits(encoded, tokens[:, :-1], np.indices((2, 12))[1], key, unpacked=(1, 12))
        return cross_entropy(logits, tokens[:, 1:]).sum()

    arguments = jax.device_put((params, workload.pixels(2, CHECKED.image_size)), device)
    value, gradients = jax.device_get(compiled(jax.value_and_grad(loss))(*arguments))
    # The position biases are apart because their gradient comes out of the attention kernel alone.
    groups = {"gradients": "", "bias gradients": "position_bias"}
    return {"loss": value} | {
        group: np.concatenate([g.ravel() for name, g in gradients.items() if name.endswith(suffix)])
        for group, suffix in groups.items()
    }


def check_path(dtype: str, pallas: bool, expected: Future[dict[str, np.ndarray]]) -> dict[str, Any]:
    if ON_GPU and dtype == "bfloat16" and float(getattr(jax.devices()[0], "compute_capability", 8)) < 8:
        return {"ok": True, "note": "not on this card"}
    if pallas and not works((CHECKED.window**2, 2, CHECKED.width), np.dtype(dtype), True):
        return {"ok": True, "note": "refused on this device, where training would use XLA's attention"}
    found = loss_and_gradients(Compute(dtype, True, pallas), jax.devices()[0])
    errors = {name: float(np.linalg.norm(found[name] - x) / np.linalg.norm(x)) for name, x in expected.result().items()}
    return {"ok": all(error < TOLERANCES[dtype] for error in errors.values()), "relative_errors": errors}


def rig_of(config: str, overrides: dict[str, Any]) -> Rig:
    return Rig(config, overrides) if ON_GPU else Rig(config, SMALL | overrides, CHECKED)


def time_recipe(config: str, overrides: dict[str, str]) -> dict[str, Any]:
    """Self-critical captions run to their full 20 words, so that stage's time is an upper bound."""
    rig = rig_of(config, overrides)
    state, batch = rig.state(may_end=config == "coco_xe"), rig.batch()
    times = [time.perf_counter()]
    for steps in (1, 1, STEPS):
        for _ in range(steps):
            state = rig.step(state, batch)
        jax.block_until_ready(state)
        times.append(time.perf_counter())
    first, _, rest = np.diff(times).tolist()
    learnt = int(state.counters.step - state.counters.skipped)
    memory = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or workload.resident_peak()
    return {
        "ok": learnt > 0,
        "precision": rig.trainer.compute.dtype,
        "remat": rig.trainer.plan.remat,
        "micro_batches": rig.trainer.plan.micro_batches,
        "finite_steps": f"{learnt} of {STEPS + 2}",
        "first_step_s": round(first),
        "step_ms": round(1e3 * rest / STEPS, 1),
        "peak_gb_so_far": round(memory / 1e9, 1),
    } | ({"hours_on_coco": round(rig.schedule.last_step * rest / STEPS / 3600, 1)} if ON_GPU else {})


def time_loop(overrides: dict[str, str], folder: Path) -> dict[str, Any]:
    """The pictures have COCO's usual size. Its step is the program that `time_recipe` has compiled."""
    rig = rig_of("coco_xe", overrides | {"train.max_steps": 2 * LOOP_STEPS, "train.log_every": LOOP_STEPS})
    files = [folder / f"{number}.jpg" for number in range(16)]
    for file, pixels in zip(files, workload.pixels(len(files), 160), strict=True):
        Image.fromarray(pixels).resize((640, 480)).save(file, quality=90)
    records = [
        Record(number, ImageFile(str(files[number % len(files)])), tuple(texts))
        for number, texts in enumerate(rig.references)
    ]
    dataset = Dataset("generated", {"train": records, "val": records[:8]})
    start = Checkpoint(0, rig.params(may_end=True), {}, {})
    Loop(Setup(rig.recipe, dataset, rig.schedule, rig.mesh, is_resumed=False), start, RunFolder(folder / "run")).run()
    last = read_metrics(folder / "run")[-1]
    return {
        "ok": last["loss"] is not None,
        "step_ms": round(1e3 * rig.config.train.batch_size / last["images_per_second"], 1),
        "images_per_second": round(last["images_per_second"], 1),
    }


def check_learning(folder: Path, whole: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Unless the demo runs `whole`, only its loss has to fall."""
    for name, floor in DEMO_FLOORS.items():
        overrides = {"train.report": False, "train.max_steps": 0 if whole else SHORT_DEMO[name]}
        overrides |= {"train.init_from": folder / "demo_xe"} if name == "demo_scst" else {}
        first, *_, last = lines = read_metrics(train(name, folder / name, overrides))
        cider = max(line.get("val_cider", 0) for line in lines if line["step"])
        learns = last["gradient_norm"] > 0 if name == "demo_scst" else last["loss"] < 0.9 * first["loss"]
        result = {"ok": cider >= floor if whole else learns, "precision": choose_precision("auto", jax.devices()[0])}
        yield name, result | {"steps": last["step"], "skipped": last["skipped_steps"], "val_cider": round(cider, 1)}


def time_pallas(overrides: dict[str, str]) -> dict[str, Any]:
    if not ON_GPU or not works((CHECKED.window**2, 2, CHECKED.width), np.dtype("float16"), True):
        return {"ok": True, "note": "not timed: the kernel needs an Ampere card or a newer one"}
    return time_recipe("coco_xe", overrides | {"train.attention": "pallas"})


def results(args: argparse.Namespace, folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    overrides = dict(item.split("=", 1) for item in args.set)
    if "speed" in args.parts:
        for config in ("coco_xe", "coco_scst"):
            yield config, time_recipe(config, overrides)
    if "loop" in args.parts:
        yield "coco_xe in the loop", time_loop(overrides, folder)
    if "learns" in args.parts:
        yield from check_learning(folder, whole=ON_GPU or args.whole_demo)
    if "paths" in args.parts:
        with ThreadPoolExecutor(5 if ON_GPU else 1) as pool:  # Their time is the compiler's, so they go side by side.
            expected = pool.submit(loss_and_gradients, Compute(), jax.devices("cpu")[0])
            names = (f"{dtype} with {'pallas' if pallas else 'plain'} attention" for dtype, pallas in PATHS)
            yield from zip(names, pool.map(lambda path: check_path(*path, expected), PATHS), strict=True)
    if "pallas" in args.parts:
        yield "coco_xe with pallas attention", time_pallas(overrides)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=PARTS, help="default: all of them")
    parser.add_argument("--whole-demo", action="store_true", help="run the demo to its end on a CPU too")
    parser.add_argument("--out", type=Path, help="a JSON file, written again after each result")
    parser.add_argument("--set", nargs="*", metavar="KEY=VALUE", default=[], help="overrides for the timed steps")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    # A tiny model's time goes to the compiler.
    jax.config.update("jax_disable_most_optimizations", not (ON_GPU or args.whole_demo))
    device = f"jax {jax.__version__} on {describe_devices()}" + ("" if ON_GPU else ": no GPU, so the model is tiny")
    print(device, flush=True)
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        if not jax.config.jax_compilation_cache_dir:
            jax.config.update("jax_compilation_cache_dir", f"{folder}/compiled")
        for name, result in results(args, Path(folder)):
            found[name] = result
            print(f"{name}: {'ok' if result['ok'] else 'FAILED'} {json.dumps(result)}", flush=True)
            if args.out:
                args.out.write_text(json.dumps({"device": device, **found}, indent=1) + "\n")
    return int(not all(result["ok"] for result in found.values()))


if __name__ == "__main__":
    sys.exit(main())
