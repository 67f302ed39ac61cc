"""The scores that papers report, from pycocoevalcap. All are on its scale; papers multiply by 100.

Its Python scorers are called as they are. Its two jars are driven from here, because its wrappers write into
site-packages, shift captions after a stray line break, depend on the locale and can wait for ever.
"""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor import meteor as meteor_wrapper
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer import ptbtokenizer

from osic_jax.metrics.java import JavaError, run_java

# The longest silence in seconds. METEOR loads a large paraphrase table before its first answer.
TOKENIZER_PATIENCE = 60.0
METEOR_PATIENCE = 180.0


def one_line(caption: str) -> str:
    """Composes accents, and turns what the jars read as separators (line breaks and `|||`) into spaces."""
    return " ".join(unicodedata.normalize("NFC", caption).splitlines()).replace("|||", " ")


def ptb_tokenize(captions: Sequence[str]) -> list[str]:
    """Each caption's words joined by spaces, as pycocoevalcap's PTBTokenizer gives them."""
    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    program = ["-cp", str(jar), "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    with run_java(program, TOKENIZER_PATIENCE) as java:
        # No final line break, as in pycocoevalcap: it changes how the last word is read.
        java.send("\n".join(map(one_line, captions)))
        java.end_input()
        lines = java.read_rest().split("\n")
    if len(lines) != len(captions):
        raise JavaError(f"Java's tokenizer gave {len(lines)} lines for {len(captions)} captions")
    dropped = frozenset(ptbtokenizer.PUNCTUATIONS)
    return [" ".join(word for word in line.rstrip().split(" ") if word not in dropped) for line in lines]


def meteor(captions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """This and the scores below take tokenized captions, their words joined by spaces."""
    jar = Path(meteor_wrapper.__file__).with_name(meteor_wrapper.METEOR_JAR)
    program = ["-Xmx2G", "-jar", str(jar), "-", "-", "-stdio", "-l", "en", "-norm"]
    with run_java(program, METEOR_PATIENCE) as java:
        for caption, truths in zip(captions, references, strict=True):
            java.send(" ||| ".join(["SCORE", *map(one_line, truths), one_line(caption)]) + "\n")
        counts = [java.read_line() for _ in captions]
        java.send(" ||| ".join(["EVAL", *counts]) + "\n")
        # One score an image, and then the score of the whole set, which is not their mean.
        answers = [java.read_line() for _ in range(len(captions) + 1)]
    try:
        return float(answers[-1])
    except ValueError:
        raise JavaError(f"Java answered {answers[-1]!r} in place of a score") from None


def bleu(captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """BLEU-1 to BLEU-4."""
    return Bleu(4).compute_score(*_by_image(captions, references), verbose=0)[0]


def rouge_l(captions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    return float(Rouge().compute_score(*_by_image(captions, references))[0])


def cider_by_image(captions: Sequence[str], references: Sequence[Sequence[str]]) -> Float[np.ndarray, "n"]:
    return Cider().compute_score(*_by_image(captions, references))[1]


def _by_image(
    captions: Sequence[str], references: Sequence[Sequence[str]]
) -> tuple[dict[int, list[str]], dict[int, list[str]]]:
    return dict(enumerate(map(list, references))), {i: [caption] for i, caption in enumerate(captions)}
