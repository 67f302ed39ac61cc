"""The figure that papers print: a picture, and for each word of its caption where the model looked."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

from osic_jax.data.images import Resizing, load_resized
from osic_jax.errors import OsicError
from osic_jax.escapes import printable

_COLUMNS = 6
_INCHES = 2.2  # Of a panel's longer side.
_THUMBNAIL = Resizing(size=8, tiles=40)  # 320 px long, in the picture's own shape.
_DARKEST = 0.85
_BLUR = 1 / 14  # Of the picture's side. A ViT parks attention on lone patches of background, which this evens out.


def figure_files(folder: Path, pictures: Sequence[str]) -> dict[str, Path]:
    """Makes the folder, and names each picture's figure. No name is that of a picture, nor comes twice."""
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise OsicError(f"Can't write to {folder}. Give --attention another folder.")
    uses: Counter[str] = Counter()
    files = {}
    for picture in dict.fromkeys(pictures):
        stem = os.fsencode(Path(picture).stem)[:200].decode(errors="ignore")
        uses[stem.casefold()] += 1
        number = uses[stem.casefold()]
        files[picture] = folder / f"{stem}.attention{number if number > 1 else ''}.png"
    return files


def draw_attention(picture: str, words: Sequence[tuple[str, Float[np.ndarray, "h h"]]], file: Path) -> None:
    pixels = load_resized(picture, _THUMBNAIL)
    height, width = pixels.shape[:2]
    columns = min(_COLUMNS, 1 + len(words))
    rows = -(-(1 + len(words)) // columns)
    inches = _INCHES / max(height, width)
    figure = Figure((columns * max(width * inches, 1), rows * (height * inches + 0.35)), layout="constrained")
    for place, (word, weights) in enumerate([("", None), *words], 1):
        axes = figure.add_subplot(rows, columns, place)
        axes.imshow(pixels, extent=(0, width, height, 0))
        if weights is not None:
            smooth = gaussian_filter(weights.astype(float), _BLUR * len(weights))
            shade = np.zeros((*weights.shape, 4))
            shade[..., 3] = _DARKEST * (1 - smooth / smooth.max())
            axes.imshow(shade, extent=(0, width, height, 0), interpolation="bicubic")
        axes.set_title(printable(word), parse_math=False)
        axes.set_axis_off()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # One for each glyph that the font lacks.
        figure.savefig(file)
