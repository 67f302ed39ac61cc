"""The scores that papers report, from pycocoevalcap, multiplied by 100.

Its Python scorers are called as they are. Its two jars are driven from here, because its wrappers write into
site-packages, shift captions after a stray line break, depend on the locale and can wait for ever.
"""

import functools
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from pycocoevalcap.bleu.bleu_scorer import BleuScorer
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor import meteor as meteor_wrapper
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer import ptbtokenizer

from osic_jax.metrics.java import Conversation, JavaError, run_java
from osic_jax.metrics.paired import Tally

# The longest silence in seconds. METEOR loads a large paraphrase table before its first answer.
TOKENIZER_PATIENCE = 60.0
METEOR_PATIENCE = 180.0
# METEOR 1.5's for English (Denkowski and Lavie, 2014). The weights are of exact, stem, synonym and paraphrase matches.
_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75
_MATCH_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])


def one_line(caption: str) -> str:
    """Composes accents, and turns what the jars read as separators (line breaks and `|||`) into spaces."""
    return " ".join(unicodedata.normalize("NFC", caption).splitlines()).replace("|||", " ")


def ptb_tokenize(captions: Sequence[str]) -> list[str]:
    """Returns each caption's words joined by spaces, as pycocoevalcap's PTBTokenizer gives them."""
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


def meteor(systems: Sequence[Sequence[str]], references: Sequence[Sequence[str]]) -> list[Tally]:
    """Returns METEOR for each set of captions. This and the scores below take words that are joined by spaces."""
    jar = Path(meteor_wrapper.__file__).with_name(meteor_wrapper.METEOR_JAR)
    program = ["-Xmx2G", "-jar", str(jar), "-", "-", "-stdio", "-l", "en", "-norm"]
    with run_java(program, METEOR_PATIENCE) as java:
        return [_ask_meteor(java, captions, references) for captions in systems]


def _ask_meteor(java: Conversation, captions: Sequence[str], references: Sequence[Sequence[str]]) -> Tally:
    for caption, truths in zip(captions, references, strict=True):
        java.send(" ||| ".join(["SCORE", *map(one_line, truths), one_line(caption)]) + "\n")
    lines = [java.read_line() for _ in captions]
    java.send(" ||| ".join(["EVAL", *lines]) + "\n")
    # One score an image, and then the score of the whole set, which is not their mean.
    answers = [java.read_line() for _ in range(len(captions) + 1)]
    try:
        score = float(answers[-1])
        counts = np.array([line.split() for line in lines], float)
    except ValueError:
        raise JavaError(f"Java answered {answers[-1]!r} in place of a score") from None
    # A caption that matches a reference from end to end adds no chunk to the set's.
    counts[(counts[:, 21:] == counts[:, :2]).all(1) & (counts[:, 20] == 1), 20] = 0
    return Tally(100 * score, counts, _meteor_formula)


def _meteor_formula(sums: Float[np.ndarray, "*sets 23"]) -> Float[np.ndarray, "*sets"]:
    """The jar's counts come in pairs, for caption and reference: words, function words, each kind of match among
    content words and among function words, and, after the number of chunks, matched words."""
    words = sums[..., :2]
    function = sums[..., 2:4]
    chunks = sums[..., 20]
    matched = sums[..., 21:]
    matches = sums[..., 4:20].reshape(*chunks.shape, 4, 2, 2)
    weighted = np.einsum("...mfs,m,f->...s", matches, _MATCH_WEIGHTS, [_DELTA, 1 - _DELTA])
    with np.errstate(divide="ignore", invalid="ignore"):
        precision, recall = np.moveaxis(weighted / (_DELTA * (words - function) + (1 - _DELTA) * function), -1, 0)
        mean = precision * recall / (_ALPHA * precision + (1 - _ALPHA) * recall)
        return 100 * np.nan_to_num(mean * (1 - _GAMMA * (chunks / matched.mean(-1)) ** _BETA))


def bleu(captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[Tally]:
    """Returns BLEU-1 to BLEU-4."""
    scorer = BleuScorer(n=4)
    for caption, truths in zip(captions, references, strict=True):
        scorer += (caption, truths)
    counts = np.array([_bleu_counts(**image) for image in scorer.ctest], float)
    scores = scorer.compute_score(option="closest")[0]
    return [Tally(100 * score, counts, functools.partial(_bleu_formula, n)) for n, score in enumerate(scores, 1)]


def _bleu_counts(testlen: int, reflen: list[int], correct: list[int], guess: list[int]) -> list[int]:
    return [testlen, min(reflen, key=lambda length: (abs(length - testlen), length)), *correct, *guess]


def _bleu_formula(order: int, sums: Float[np.ndarray, "*sets 10"]) -> Float[np.ndarray, "*sets"]:
    length, closest = sums[..., 0], sums[..., 1]
    correct, guessed = sums[..., 2 : 2 + order], sums[..., 6 : 6 + order]
    # pycocoevalcap's guards against zero, less the trace that they leave without a match: it would test as significant.
    precisions = (correct + 1e-15 * (guessed == 0)) / (guessed + 1e-9)
    brevity = np.exp(np.minimum(0, 1 - (closest + 1e-9) / (length + 1e-15)))
    return 100 * brevity * precisions.prod(-1) ** (1 / order)


def rouge_l(captions: Sequence[str], references: Sequence[Sequence[str]]) -> Tally:
    score, by_image = Rouge().compute_score(*_by_image(captions, references))
    return Tally.of_mean(100 * by_image)._replace(score=100 * float(score))  # The same to the last bit.


def cider(captions: Sequence[str], references: Sequence[Sequence[str]]) -> Tally:
    return Tally.of_mean(100 * Cider().compute_score(*_by_image(captions, references))[1])


def _by_image(
    captions: Sequence[str], references: Sequence[Sequence[str]]
) -> tuple[dict[int, list[str]], dict[int, list[str]]]:
    return dict(enumerate(map(list, references))), {i: [caption] for i, caption in enumerate(captions)}
