"""Runs `osic` from a clone: `python main.py --help`."""

import sys

from osic_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
