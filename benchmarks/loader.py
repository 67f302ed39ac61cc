"""The images a CPU-second that one loader worker decodes and augments, from a folder and from shards.

    python benchmarks/loader.py FOLDER

FOLDER holds full-size JPEG photographs. They are repeated to 1,000, and written in each form to a temporary folder.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from shards import distinct, write_parquet, write_webdataset

from osic_jax.config import DataOptions
from osic_jax.data.images import find_images
from osic_jax.data.pipeline import Inputs, Pixels, TrainingBatches
from osic_jax.data.records import ImageSource
from osic_jax.data.sources.dataset import open_dataset

IMAGES, BATCH, BATCHES = 1000, 8, 30


def write_files(folder: Path, samples: list[tuple[str, bytes, str]]) -> None:
    folder.mkdir()
    for name, data, text in samples:
        (folder / name).write_bytes(data)
        (folder / name).with_suffix(".txt").write_text(text)


WRITERS = {
    "folder": write_files,
    "webdataset": write_webdataset,
    "parquet": write_parquet,
}


def compare(sources: dict[str, list[ImageSource]], size: int) -> None:
    """Each batch from each source in turn, so that other jobs on the machine slow them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in sources}
    for step in range(BATCHES):
        for name, images in sources.items():
            start = time.process_time()
            TrainingBatches(Inputs([Pixels(images, size, augment=True)]), len(images), BATCH, seed=0)(step)
            seconds[name].append(time.process_time() - start)
    rates = {name: BATCH / statistics.mean(times[1:]) for name, times in seconds.items()}
    for name, rate in rates.items():
        print(f"{size} px  {name:<24} {rate:4.0f} images/s  {rate / rates['folder']:4.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    photos = [file.read_bytes() for file in find_images([parser.parse_args().folder])][:IMAGES]
    samples = [(f"{n}.jpg", distinct(photos[n % len(photos)], n), f"Picture {n}") for n in range(IMAGES)]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OSIC_CACHE_DIR"] = scratch
        sources = {}
        for name, write in WRITERS.items():
            write(Path(scratch, name), samples)
            options = DataOptions(str(Path(scratch, name)), val_fraction=0, test_fraction=0)
            records = sorted(open_dataset(options).splits["train"], key=lambda record: str(record.id))
            sources[name] = [record.image for record in records]
        for size in (224, 384):
            compare(sources, size)


if __name__ == "__main__":
    main()
