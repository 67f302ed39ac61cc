"""A picture as tiles, for a vision-language model: a grid of squares, row by row, and then the whole picture as one."""

import functools
import io
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Int, UInt8
from PIL import Image

from osic_jax.console import working
from osic_jax.data.images import Resizing, load_resized, tile_grid
from osic_jax.data.records import ImageSource

Grid = tuple[int, int]  # Rows and columns.
WHOLE: Grid = (0, 0)  # The whole picture alone.

_CUTTING = threading.Lock()  # So that the threads that want one picture's tiles wait for the first of them.


def count_tiles(grid: Grid) -> int:
    return grid[0] * grid[1] + 1


def cut(pixels: UInt8[np.ndarray, "height width 3"], resizing: Resizing) -> tuple[UInt8[np.ndarray, "n S S 3"], Grid]:
    """Cuts up what `load_resized` gave."""
    if resizing.tiles == 1:
        return pixels[None], WHOLE
    size = resizing.size
    rows, columns = pixels.shape[0] // size, pixels.shape[1] // size
    squares = pixels.reshape(rows, size, columns, size, 3).swapaxes(1, 2).reshape(-1, size, size, 3)
    whole = np.asarray(Image.fromarray(pixels).resize((size, size), resizing.resampling))
    return np.concatenate([squares, whole[None]]), (rows, columns)


def tile_mask(counts: Sequence[int] | Int[np.ndarray, "B"], room: int) -> Bool[np.ndarray, "B room"]:
    return np.arange(room) < np.asarray(counts)[:, None]


def by_picture(tiles: np.ndarray, mask: Bool[np.ndarray, "B room"]) -> np.ndarray:
    """Gives each picture a row of its own tiles, filled up with zeros."""
    if mask.all():
        return tiles.reshape(*mask.shape, *tiles.shape[1:])
    rows = np.zeros((*mask.shape, *tiles.shape[1:]), tiles.dtype)
    rows[mask] = tiles
    return rows


@dataclass(frozen=True)
class _Version:
    """A picture's file as it is now. A user's own source need not be hashable."""

    name: str
    stamp: str
    picture: ImageSource = field(compare=False)


@functools.lru_cache(maxsize=4)
def _tiles_of(version: _Version, resizing: Resizing) -> UInt8[np.ndarray, "n S S 3"]:
    return cut(load_resized(version.picture, resizing), resizing)[0]


@dataclass(frozen=True)
class Tile:
    """One tile as an `ImageSource`, so that the loader and the feature cache treat it as any picture."""

    picture: ImageSource
    resizing: Resizing
    number: int

    @property
    def name(self) -> str:
        return self.picture.name

    def read(self) -> bytes:
        with _CUTTING:
            tiles = _tiles_of(_Version(self.name, self.picture.stamp(), self.picture), self.resizing)
        Image.fromarray(tiles[self.number]).save(file := io.BytesIO(), "PPM")
        return file.getvalue()

    def stamp(self) -> str:
        return f"{self.picture.stamp()} {tuple(self.resizing)} {self.number}"


def list_tiles(pictures: Sequence[ImageSource], resizing: Resizing) -> tuple[list[ImageSource], list[Grid]]:
    """Returns the tiles of all the pictures in one list, and each picture's grid."""
    if resizing.tiles == 1:
        return list(pictures), [WHOLE] * len(pictures)

    def grid_of(picture: ImageSource) -> Grid:
        try:
            return tile_grid(picture.read(), resizing)
        except Exception:  # Loading its one tile will say why.
            return WHOLE

    with ThreadPoolExecutor() as pool, working("Measuring the pictures"):
        grids = list(pool.map(grid_of, pictures))
    numbered = ((picture, n) for picture, grid in zip(pictures, grids, strict=True) for n in range(count_tiles(grid)))
    return [Tile(picture, resizing, number) for picture, number in numbered], grids
