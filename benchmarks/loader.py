"""The images a second that one loader worker decodes and augments, on a folder of full-size photographs.

python benchmarks/loader.py FOLDER
"""

import argparse
import statistics
import time

from osic_jax.data.images import find_images
from osic_jax.data.pipeline import Pixels, TrainingBatches
from osic_jax.data.records import ImageFile

BATCH, BATCHES = 8, 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    images = [ImageFile(str(path)) for path in find_images([parser.parse_args().folder])]
    if len(images) < BATCH:
        parser.error(f"the folder must hold at least {BATCH} images")
    for size in (224, 384):
        batches, seconds = TrainingBatches(Pixels(images, size), len(images), BATCH, seed=0, augment=True), []
        for step in range(BATCHES):
            start = time.perf_counter()
            batches(step)
            seconds.append(time.perf_counter() - start)
        print(f"{size} px: {BATCH / statistics.median(seconds):.0f} images/s")


if __name__ == "__main__":
    main()
