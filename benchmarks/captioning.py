"""Seconds for `Captioner` to caption one photograph, and each of a batch, once it has compiled.

python benchmarks/captioning.py PHOTO ... [--model MODEL] [--precision P] [--prompt TEXT]
"""

import argparse
import statistics
import timeit

from osic_jax.cli.process import prepare_for_jax


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", nargs="+")
    parser.add_argument("--repeats", type=int, default=3)
    for name in ("--model", "--precision", "--prompt"):
        parser.add_argument(name, default=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    photos, repeats = options.pop("photos"), options.pop("repeats")
    prepare_for_jax()
    from osic_jax import Captioner

    captioner = Captioner.load(**options)
    for batch in dict.fromkeys([(photos[0],), tuple(photos)]):
        _, *times = timeit.repeat(lambda batch=batch: captioner(batch), number=1, repeat=1 + repeats)
        print(f"{statistics.median(times) / len(batch):.3f} s a picture, in a batch of {len(batch)}", flush=True)


if __name__ == "__main__":
    main()
