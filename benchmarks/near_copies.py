"""How well the perceptual hash tells resized and recompressed copies from pictures that only look alike.

python benchmarks/near_copies.py [FOLDER_OF_PHOTOGRAPHS ...]
"""

import io
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from osic_jax.data.identity import HASH_BYTES, identity_of, near_copies
from osic_jax.data.images import find_images
from osic_jax.data.sources.shapes import write_shapes

COLOURS = ("red", "green", "blue", "orange", "purple", "brown", "black", "grey", "teal", "navy")


def page(number: int) -> Image.Image:
    """Draws a letter. All have the same head, margins and lines, and differ in their words."""
    rng = np.random.default_rng(number)
    picture = Image.new("RGB", (420, 594), "white")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((40, 30, 380, 60), fill="navy")
    font = ImageFont.load_default(11)
    for top in range(90, 540, 18):
        words = ["".join(map(chr, rng.integers(97, 123, rng.integers(2, 9)))) for _ in range(10)]
        draw.text((40, top), " ".join(words), "black", font)
    return picture


def product(number: int) -> Image.Image:
    """Draws a bottle in the middle of a white ground. Ten in a row have one shape, and differ in colour alone."""
    shape, colour = divmod(number, len(COLOURS))
    width, height = 40 + 8 * (shape % 5), 90 + 10 * (shape // 5)
    picture = Image.new("RGB", (400, 400), "white")
    draw = ImageDraw.Draw(picture)
    draw.rounded_rectangle((200 - width, 220 - height, 200 + width, 220 + height), 20, COLOURS[colour])
    draw.rectangle((185, 190 - height, 215, 220 - height), "silver")
    draw.rectangle((210 - width, 200, 190 + width, 250), "ivory")
    return picture


def x_ray(number: int) -> Image.Image:
    """Draws a chest, whose lungs, heart and ribs vary by a few percent of its width."""
    rng = np.random.default_rng(number)
    picture = Image.new("L", (400, 400), 15)
    draw = ImageDraw.Draw(picture)
    for box, level in (
        ((40, 20, 360, 460), 170),
        ((80, 70, 185, 320), 60),
        ((215, 70, 320, 320), 60),
        ((170, 200, 270, 320), 190),
    ):
        draw.ellipse(tuple(box + rng.integers(-8, 9, 4)), level)
    for top in range(80, 300, 28) + rng.integers(-4, 5, 8):
        draw.arc((70, top, 330, top + 90), 190, 350, 140, 6)
    grain = rng.normal(0, 4, (400, 400))
    return Image.fromarray((picture.filter(ImageFilter.GaussianBlur(4)) + grain).clip(0, 255).astype(np.uint8))


def encoded(picture: Image.Image, format: str = "PNG", **options: int) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, format, **options)
    return buffer.getvalue()


def scaled(picture: Image.Image, factor: float, resampling: str = "BICUBIC") -> Image.Image:
    return picture.resize((round(picture.width * factor), round(picture.height * factor)), Image.Resampling[resampling])


COPIES = {
    "half, q75": lambda picture: encoded(scaled(picture, 0.5), "JPEG"),
    "224x224, q90": lambda picture: encoded(picture.resize((224, 224)), "JPEG", quality=90),
    "x1.5, WebP": lambda picture: encoded(scaled(picture, 1.5, "BILINEAR"), "WEBP", method=0),
    "q30": lambda picture: encoded(picture, "JPEG", quality=30),
    "quarter, q60": lambda picture: encoded(scaled(picture, 0.25, "LANCZOS"), "JPEG", quality=60),
    "x0.6, nearest": lambda picture: encoded(scaled(picture, 0.6, "NEAREST"), "JPEG"),
}


def measure(name: str, files: list[bytes], copied: int = 100) -> None:
    """Prints how many of the different `files` are taken for copies, and how many true copies are found."""
    originals = list(map(identity_of, files))
    mixed = dict(originals)
    cells = [f"{len(near_copies(mixed))} of {len(mixed):,}"]
    for copy_of in COPIES.values():
        copies = [identity_of(copy_of(Image.open(io.BytesIO(file)).convert("RGB"))) for file in files[:copied]]
        groups = near_copies(mixed | dict(copies))
        pairs = zip(originals, copies, strict=False)
        found = sum(groups.get(original.digest, -1) == groups.get(copy.digest) for original, copy in pairs)
        cells.append(f"{found / len(copies):.0%}")
        mistaken = len(near_copies(dict(originals[copied // 2 :]) | dict(copies[: copied // 2])))
        cells[-1] += f" ({mistaken})" if mistaken else ""
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    print("In brackets: different pictures taken for copies, when some of them are in that form.")
    print(f"| Pictures | Taken for copies | {' | '.join(COPIES)} |")
    for folder in sys.argv[1:]:
        measure(Path(folder).name, [file.read_bytes() for file in list(find_images([folder]))[:1000]])
    with tempfile.TemporaryDirectory() as folder:
        write_shapes(Path(folder), {"train": 2000})
        measure("The demo's scenes", [file.read_bytes() for file in find_images([folder])])
    for name, draw in {"Pages": page, "Products on white": product, "X-rays": x_ray}.items():
        measure(name, [encoded(draw(number), "JPEG", quality=95) for number in range(100)])
    rng = np.random.default_rng(0)
    for count in (123_287, 1_000_000):
        pictures = {str(number): rng.bytes(HASH_BYTES).hex() for number in range(count)}
        start = time.process_time()
        near_copies(pictures)
        print(f"Searching {count:,} random hashes takes {time.process_time() - start:.1f} CPU-seconds.")


if __name__ == "__main__":
    main()
