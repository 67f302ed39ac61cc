"""The code that goes into an export's folder. Beside this package's own files, that is copies of our modules."""

import re
from pathlib import Path

from osic_jax.files import write_text

_HERE = Path(__file__).parent
_PACKAGE = Path(__file__).parents[3]
_LIBRARY = "osic_lib"  # Another name, so that neither hides the other.
# These may import only each other, `console.warn`, and what the folder's requirements.txt names.
_MODULES = (
    "errors", "escapes",
    "data/colours", "data/images", "data/jpeg", "data/records", "data/text", "data/sources/folders",
    "text/captions", "text/orthography", "text/scripts", "text/sentences", "text/subwords", "text/tokens", "text/words",
)  # fmt: skip


def write_code(folder: Path, subwords: bool) -> None:
    sources = {f"{_LIBRARY}/{name}.py": _PACKAGE / f"{name}.py" for name in _MODULES}
    sources |= {"caption.py": _HERE / "caption.py", f"{_LIBRARY}/console.py": _HERE / "console.py"}
    for name, source in sources.items():
        text = source.read_text(encoding="utf-8")
        write_text(folder / name, re.sub(r"(?m)^( *from) osic_jax\b", rf"\1 {_LIBRARY}", text))
    write_text(folder / _LIBRARY / "__init__.py", '"""What caption.py needs for pictures and text."""\n')
    needs = ["numpy>=2.0", "onnxruntime>=1.20", "pillow>=11", "simplejpeg>=1.9"]
    if subwords:
        needs.append("tokenizers>=0.22,<1")
    write_text(folder / "requirements.txt", "".join(f"{need}\n" for need in needs))
