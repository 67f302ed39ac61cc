"""SPICE (Anderson et al., 2016), by pycocoevalcap's jar. Its wrapper would download CoreNLP unasked."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

from pycocoevalcap.spice import spice as wrapper

from osic_jax.errors import OsicError
from osic_jax.files import cache_dir
from osic_jax.metrics.java import JavaError, find_java, run_java
from osic_jax.metrics.official import ptb_tokenize

_JAR = Path(wrapper.__file__).with_name(wrapper.SPICE_JAR)
_CORENLP = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")
# It is silent until it has parsed every caption.
_PATIENCE, _PATIENCE_A_CAPTION = 300.0, 2.0


def corenlp_jars() -> list[Path]:
    """Raises unless SPICE can start. pycocoevalcap's own download goes to the second folder."""
    ours = cache_dir() / "corenlp"
    for folder in (ours, _JAR.with_name("lib")):
        if all((folder / name).is_file() for name in _CORENLP):
            try:
                find_java()
            except JavaError as error:
                raise OsicError(f"{error}, and SPICE needs it. Install Java, or set JAVA_HOME.") from None
            return [folder / name for name in _CORENLP]
    raise OsicError(
        "SPICE needs Stanford CoreNLP 3.6.0, which is not here. This command downloads it:\n"
        f"  {sys.executable} -m pycocoevalcap.spice.get_stanford_models\n"
        f"Or put {' and '.join(_CORENLP)} into {ours}."
    )


def spice(captions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Returns SPICE of raw captions, x100, to the one decimal that the jar prints.

    It writes its file of unrounded scores through a JavaScript engine, which Java has not had since version 15.
    """
    truths = ptb_tokenize(list(chain.from_iterable(references)))
    remaining = iter(truths)
    images = [
        {"image_id": i, "test": caption, "refs": list(islice(remaining, len(texts)))}
        for i, (caption, texts) in enumerate(zip(ptb_tokenize(captions), references, strict=True))
    ]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "captions.json")
        file.write_text(json.dumps(images))
        jars = os.pathsep.join(map(str, [_JAR, *corenlp_jars()]))
        program = ["-Xmx8G", "-cp", jars, "edu.anu.spice.SpiceScorer", str(file)]
        with run_java(program, _PATIENCE + _PATIENCE_A_CAPTION * len(truths)) as java:
            answer = java.read_rest()
    if not (found := re.search(r"f-score:\s+(\d\.\d+)", answer)):
        raise JavaError(f"Java answered {answer[-100:]!r} in place of a score")
    return round(100 * float(found[1]), 1)
