"""How often our tokenizer gives the words that pycocoevalcap's does. Needs Java.

python benchmarks/tokenizer_agreement.py DATA [DATA ...]
"""

import argparse
import time

from osic_jax.config import DataOptions
from osic_jax.data.sources.dataset import open_dataset
from osic_jax.data.text import tokenize
from osic_jax.metrics.official import ptb_tokenize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="+", help="a data set's folder or its captions file")
    parser.add_argument("--show", type=int, default=5, help="how many disagreements to print")
    args = parser.parse_args()
    for path in args.data:
        splits = open_dataset(DataOptions(path)).splits.values()
        captions = [caption for records in splits for record in records for caption in record.captions]
        tokenize("Compile the rules, before the clock starts.")
        start = time.process_time()
        ours = [tokenize(caption) for caption in captions]
        seconds = time.process_time() - start
        theirs = [line.split() for line in ptb_tokenize(captions)]
        differing = [row for row in zip(captions, ours, theirs, strict=True) if row[1] != row[2]]
        same = len(captions) - len(differing)
        print(
            f"{path}: {same:,} of {len(captions):,} captions agree ({same / len(captions):.3%}); "
            f"{len(captions) / seconds:,.0f} captions a CPU second"
        )
        for caption, our_words, their_words in differing[: args.show]:
            print(f"  {caption}\n    ours: {' '.join(our_words)}\n    PTB:  {' '.join(their_words)}")


if __name__ == "__main__":
    main()
