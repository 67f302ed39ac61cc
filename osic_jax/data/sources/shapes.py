"""The demo's data: drawn scenes of one or two coloured shapes, each with four differently worded captions."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from osic_jax.files import cache_dir, write_json
from osic_jax.locks import locked

_VERSION = 1  # Names the folder, so raise it when the scenes or their captions change.
_SIZES = {"train": 2400, "val": 100, "test": 200}
_SIDE = 64
_SMOOTHING = 4

COLOURS = {"red": (225, 45, 45), "green": (45, 190, 70), "blue": (55, 105, 240), "yellow": (240, 215, 50)}
SHAPES = ("circle", "square", "triangle")

# How each layout is said, with {0} for the left or upper thing.
_TEMPLATES = {
    "alone": ("a {0}", "there is a {0}", "a single {0}", "a picture of a {0}", "a {0} on its own"),
    "row": (
        "a {0} to the left of a {1}",
        "a {1} to the right of a {0}",
        "a {0} next to a {1}",
        "there is a {0} beside a {1}",
        "a picture of a {0} and a {1}",
    ),
    "column": (
        "a {0} above a {1}",
        "a {1} below a {0}",
        "there is a {0} over a {1}",
        "a {1} under a {0}",
        "a picture of a {0} and a {1}",
    ),
}
_CENTRES = {"alone": [(0.5, 0.5)], "row": [(0.25, 0.5), (0.75, 0.5)], "column": [(0.5, 0.25), (0.5, 0.75)]}


@dataclass(frozen=True)
class Scene:
    layout: str
    things: tuple[str, ...]  # Such as "red circle", from the left or from the top.


def _draw(scene: Scene, rng: np.random.Generator) -> Image.Image:
    side = _SIDE * _SMOOTHING
    picture = Image.new("RGB", (side, side), (int(rng.integers(15, 50)),) * 3)
    pen = ImageDraw.Draw(picture)
    for thing, centre in zip(scene.things, _CENTRES[scene.layout], strict=True):
        colour, shape = thing.split()
        x, y = side * (np.array(centre) + rng.uniform(-0.04, 0.04, 2))
        radius = side * rng.uniform(0.17, 0.2)
        fill = tuple(int(level + rng.integers(-15, 15)) for level in COLOURS[colour])
        box = (x - radius, y - radius, x + radius, y + radius)
        if shape == "triangle":
            pen.polygon([(x, box[1]), (box[0], box[3]), (box[2], box[3])], fill)
        else:
            (pen.ellipse if shape == "circle" else pen.rectangle)(box, fill)
    return picture.reduce(_SMOOTHING)


def scenes(sizes: dict[str, int] = _SIZES) -> Iterator[tuple[str, Scene]]:
    """Yields each image's split and scene. An image's id is its place in this order."""
    rng = np.random.default_rng(0)
    things = [" ".join(pair) for pair in itertools.product(COLOURS, SHAPES)]
    for split, size in sizes.items():
        for _ in range(size):
            layout = str(rng.choice(list(_CENTRES), p=(0.2, 0.4, 0.4)))
            drawn = rng.choice(things, len(_CENTRES[layout]), replace=False)
            yield split, Scene(layout, tuple(map(str, drawn)))


def write_shapes(folder: Path, sizes: dict[str, int] = _SIZES) -> None:
    """Writes the scenes in Karpathy's layout. The captions file comes last, so it marks a folder that is complete."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    entries = []
    for number, (split, scene) in enumerate(scenes(sizes)):
        rng = np.random.default_rng(number)
        _draw(scene, rng).save(folder / "images" / f"{number}.png")
        sentences = [{"raw": text.format(*scene.things)} for text in rng.permutation(_TEMPLATES[scene.layout])[:4]]
        entries.append({"filename": f"{number}.png", "split": split, "sentences": sentences})
    write_json(folder / "dataset_shapes.json", {"dataset": "shapes", "images": entries})


def shapes_folder() -> Path:
    folder = cache_dir() / f"shapes-v{_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder.with_suffix(".lock"), "Waiting for another process that is drawing the scenes."):
        if not (folder / "dataset_shapes.json").exists():
            write_shapes(folder)
    return folder
