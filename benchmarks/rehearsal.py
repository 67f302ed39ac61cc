"""A dress rehearsal of the README's commands for COCO, on generated data of COCO's size.

    python benchmarks/rehearsal.py FOLDER [--images N] [--backbone NAME]

FOLDER gets the data, which is made once and takes about 6 GB, and a new cache and new runs. Each command runs in a
terminal of its own, so that a wait without a progress bar shows as a silence. It needs Linux or macOS.
"""

import argparse
import contextlib
import json
import os
import pty
import re
import select
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import simplejpeg
import workload
from PIL import Image

from osic_jax.console import progress

MAIN = Path(__file__).parents[1] / "main.py"
HEIGHT, WIDTH = 480, 640
CANVAS = 2400
LONG_WAIT = 10  # Seconds.


def write_data(folder: Path, count: int, held_out: int) -> None:
    """Each picture is the sum of two crops of a field of blobs and grain, so that none is a near copy of another."""
    rng = np.random.default_rng(0)
    blobs = Image.fromarray(rng.integers(118, size=(CANVAS // 30, CANVAS // 30, 3), dtype=np.uint8))
    canvas = np.minimum(blobs.resize((CANVAS, CANVAS)), 117) + rng.integers(
        11, size=(CANVAS, CANVAS, 1), dtype=np.uint8
    )
    corners = rng.integers(CANVAS - WIDTH, size=(count, 2, 2))
    splits = ["val"] * held_out + ["test"] * held_out + ["train", "train", "train", "restval"] * count
    images = []
    for number, captions in enumerate(workload.generate(count)):
        subfolder = "train2014" if splits[number] == "train" else "val2014"
        entry = {"filepath": subfolder, "filename": f"COCO_{subfolder}_{number:012}.jpg", "cocoid": number}
        sentences = [{"raw": " ".join(words), "tokens": words} for words in captions]
        images.append(entry | {"split": splits[number], "sentences": sentences})
        (folder / subfolder).mkdir(parents=True, exist_ok=True)

    def write(entry: dict) -> None:
        first, second = (canvas[top : top + HEIGHT, left : left + WIDTH] for top, left in corners[entry["cocoid"]])
        encoded = simplejpeg.encode_jpeg(first + second, quality=80, colorsubsampling="420")
        (folder / entry["filepath"] / entry["filename"]).write_bytes(encoded)

    with ThreadPoolExecutor(os.cpu_count()) as pool, progress("Generating pictures", count) as advance:
        for _ in pool.map(write, images):
            advance()
    (folder / "dataset_coco.json").write_text(json.dumps({"dataset": "coco", "images": images}))


def timed(title: str, arguments: list[str], folder: Path, stop_at_training: bool = False) -> None:
    """Prints the time and the memory up to training's progress bar, which comes before compiling, and to the end."""
    terminal, its_end = pty.openpty()
    environment = os.environ | {"OSIC_CACHE_DIR": str(folder / "cache"), "TERM": "xterm", "COLUMNS": "200"}
    child = psutil.Popen(
        [sys.executable, MAIN, *arguments], cwd=folder, env=environment, stdout=its_end, stderr=its_end
    )
    os.close(its_end)
    start = last_output = time.monotonic()
    output, peak, cpu, is_training = "", 0, 0.0, False

    def report(what: str) -> None:
        seconds = time.monotonic() - start
        print(f"{title}, {what}: {seconds:.0f} s on {cpu / seconds:.1f} cores, {peak / 1e9:.1f} GB", flush=True)

    while not (is_training and stop_at_training):
        with contextlib.suppress(psutil.Error):
            peak = max(peak, child.memory_info().rss)
            cpu = sum(child.cpu_times()[:4])
        if not select.select([terminal], [], [], 0.2)[0]:
            continue
        try:
            more = os.read(terminal, 1 << 16).decode(errors="replace")
        except OSError:  # Linux's way of saying that the command has ended.
            more = ""
        if (silence := time.monotonic() - last_output) > LONG_WAIT:
            print(f"  {silence:.0f} s of silence after: {(output.strip().splitlines() or ['the start'])[-1][:120]}")
        if not more:
            break
        last_output = time.monotonic()
        output = (output + re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", more))[-4000:]
        if not is_training and re.search(r"Training\W+\d+/\d+", output):
            is_training = True
            report("before the first step")
    if stop_at_training and is_training:
        child.kill()
    os.close(terminal)
    if child.wait() and not (stop_at_training and is_training):
        sys.exit(f"{subprocess.list2cmdline(arguments)} failed:\n{output}")
    if not stop_at_training:
        report("in all")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=123_287)
    parser.add_argument("--held-out", type=int, default=16, help="pictures in val, and in test")
    parser.add_argument("--backbone", default="microsoft/swin-base-patch4-window7-224")
    parser.add_argument("--steps", type=int, default=2)
    args = parser.parse_args()
    data = args.folder.resolve() / f"data-{args.images}-{args.held_out}"
    work = args.folder.resolve() / "rehearsal"
    if not (data / "dataset_coco.json").exists():
        write_data(data, args.images, args.held_out)
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()

    steps = f"--config.train.max_steps={args.steps}"
    xe = ["--config", "coco_xe", f"--config.data.path={data}", f"--config.model.backbone.name={args.backbone}", steps]
    timed("coco_xe, cold", xe, work)
    timed("coco_xe, warm", [*xe, "--workdir", "runs/again"], work, stop_at_training=True)
    timed("coco_scst", ["--config", "coco_scst", steps], work)
    timed("eval", ["eval", "--workdir", "runs/coco_scst"], work)
    timed("export", ["export", "--model", "runs/coco_scst", "--out", "export"], work)


if __name__ == "__main__":
    main()
