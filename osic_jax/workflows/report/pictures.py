"""Photographs, heat maps and plots, each as a data URL."""

import base64
import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from osic_jax.data.images import load_image
from osic_jax.data.records import ImageSource

_COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea")


def _url(kind: str, data: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}"


def _encode(pixels: np.ndarray, kind: str = "png") -> str:
    data = io.BytesIO()
    Image.fromarray(pixels).save(data, kind, quality=85)
    return _url(kind, data)


def photograph(image: ImageSource) -> str:
    """Squashed to a square, as the model sees it."""
    return _encode(load_image(image, 256), "jpeg")


def shade(weights: Float[np.ndarray, "h h"]) -> str:
    """A layer that is clear where the weights are highest, to lay over a picture."""
    layer = np.zeros((*weights.shape, 4), np.uint8)
    layer[..., 3] = 210 * (1 - np.sqrt(weights / weights.max()))
    return _encode(layer)


def heat_map(correlations: Float[np.ndarray, "T T"]) -> str:
    return _encode(matplotlib.colormaps["RdBu_r"]((correlations + 1) / 2, bytes=True))


def _axes(width: float, height: float) -> Axes:
    axes = Figure((width, height), layout="constrained").add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["bottom", "left"]].set_color("#9ca3af")
    axes.tick_params(color="#9ca3af", labelcolor="#4b5563", labelsize=9)
    axes.grid(color="#e5e7eb", linewidth=0.6)
    return axes


def _svg(axes: Axes) -> str:
    data = io.BytesIO()
    axes.get_figure(root=True).savefig(data, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return _url("svg+xml", data)


def curves(lines: Mapping[str, Sequence[tuple[float, float]]], x_label: str, width: float = 3.6) -> str:
    axes = _axes(width, width * 2 / 3)
    axes.set_prop_cycle(color=_COLOURS)
    for label, points in lines.items():
        axes.plot(*zip(*points, strict=True), label=label, linewidth=1.5, marker="o" if len(points) < 20 else "", ms=4)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set_xlabel(x_label, color="#4b5563", fontsize=9)
    if len(lines) > 1:
        axes.legend(frameon=False, fontsize=9)
    return _svg(axes)


def intervals(rows: Mapping[str, tuple[float, float, float]], x_label: str) -> str:
    """Each row is a value, and its interval's two ends."""
    axes = _axes(5.5, 0.8 + 0.3 * len(rows))
    values, lows, highs = np.array(list(rows.values())).T
    axes.axvline(0, color="#4b5563", linewidth=1)
    axes.hlines(range(len(rows)), lows, highs, _COLOURS[0])
    axes.plot(values, range(len(rows)), "o", color=_COLOURS[0])
    axes.set_yticks(range(len(rows)), [name[:30] for name in rows], parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel(x_label, color="#4b5563", fontsize=9)
    return _svg(axes)
