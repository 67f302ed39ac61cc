"""Draws pictures that are no photographs: charts, pages, screenshots and logos, and notices with small print.

    python benchmarks/drawn.py FOLDER [--seed N]

FOLDER/other has ten of each of the first four kinds. FOLDER/small_print has 20 notices, and a captions.csv with a
question about each and its answer.
"""

import argparse
import csv
import io
import random
from pathlib import Path

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

WORDS = "river market winter signal garden copper annual report station orange table window budget north paper island"
FONTS = ("DejaVu Sans", "DejaVu Serif", "DejaVu Sans Mono")
QUESTION = "What is the reference number?"


def font(size: int, family: str = FONTS[0]) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_manager.findfont(family), size)


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS.split(), k=count))


def colour(rng: random.Random, low: int = 0, high: int = 255) -> tuple[int, int, int]:
    return rng.randint(low, high), rng.randint(low, high), rng.randint(low, high)


def chart(rng: random.Random) -> Image.Image:
    axes = Figure((rng.uniform(5, 9), rng.uniform(4, 6))).add_subplot(title=words(rng, 3).title())
    values = np.array([rng.uniform(1, 9) for _ in range(rng.randint(4, 9))])
    shade = np.array(colour(rng, high=220)) / 255
    match rng.choice(["bar", "line", "pie", "scatter", "heat"]):
        case "bar":
            axes.bar(rng.sample(WORDS.split(), len(values)), values, color=shade)
        case "line":
            axes.plot(np.stack([values, values[::-1], values.cumsum() / 3], 1), marker="o")
        case "pie":
            axes.pie(values, labels=rng.sample(WORDS.split(), len(values)))
        case "scatter":
            axes.scatter(*np.random.default_rng(rng.randrange(99)).normal(size=(2, 150)), color=shade)
        case _:
            axes.imshow(np.outer(values, values[::-1]))
    axes.figure.savefig(file := io.BytesIO())
    return Image.open(file).convert("RGB")


def page(rng: random.Random) -> Image.Image:
    paper = Image.new("RGB", (850, 1100), colour(rng, 232))
    draw, family, size = ImageDraw.Draw(paper), rng.choice(FONTS), rng.randint(13, 22)
    draw.text((80, 60), words(rng, 3).title(), "black", font(2 * size, family))
    for top in range(150, rng.randint(700, 1040), size * 3 // 2):
        line = words(rng, 20)[: 1100 // size] if rng.random() > 0.12 else ""
        draw.text((80, top), line, (30, 30, 30), font(size, family))
    return paper.rotate(rng.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor="white")  # As a scanner leaves it.


def screenshot(rng: random.Random, size: tuple[int, int] = (1920, 1080)) -> Image.Image:
    is_dark = rng.random() < 0.4
    screen = Image.new("RGB", size, colour(rng, 20, 45) if is_dark else colour(rng, 240))
    draw, ink, accent = ImageDraw.Draw(screen), "white" if is_dark else "black", colour(rng, 30, 190)
    draw.rectangle((0, 0, size[0], 70), accent)
    draw.text((30, 16), words(rng, 2).title(), "white", font(32))
    draw.rectangle((0, 70, 300, size[1]), colour(rng, 50, 70) if is_dark else colour(rng, 210, 230))
    for top in range(110, rng.randint(400, 900), 56):
        draw.text((30, top), words(rng, 1).title(), ink, font(22))
    for top in range(110, size[1] - 200, rng.randint(190, 330)):
        draw.rounded_rectangle((350, top, size[0] - 60, top + 160), 12, outline="grey", width=2)
        draw.multiline_text((380, top + 24), f"{words(rng, 3).title()}\n{words(rng, 9)}", ink, font(22), spacing=14)
        draw.rounded_rectangle((size[0] - 260, top + 95, size[0] - 90, top + 140), 8, accent)
    return screen


def logo(rng: random.Random) -> Image.Image:
    sheet = Image.new("RGB", (600, 600), rng.choice(["white", "white", "black", colour(rng)]))
    draw, main = ImageDraw.Draw(sheet), colour(rng, 20, 230)
    draw.regular_polygon((300, 240, 170), rng.choice([3, 4, 5, 6, 90]), rng.randrange(90), main)
    name = words(rng, 1).upper()
    draw.text((300, 240), name[0], "white", font(150, rng.choice(FONTS)), "mm")
    draw.text((300, 490), name, main, font(76, rng.choice(FONTS)), "mm")
    return sheet


def notice(rng: random.Random) -> tuple[Image.Image, str]:
    """Returns a screenshot with a dialogue, and the number that is in its small print."""
    screen, number = screenshot(rng), str(rng.randrange(10_000, 100_000))
    draw, left, top = ImageDraw.Draw(screen), rng.randint(400, 1100), rng.randint(150, 700)
    draw.rounded_rectangle((left, top, left + 620, top + 200), 14, "white", "grey", 3)
    draw.text(
        (left + 30, top + 30), rng.choice(["Payment failed", "Order placed", "Upload stopped"]), "black", font(40)
    )
    draw.text((left + 30, top + 120), f"Reference number: {number}", (50, 50, 50), font(rng.randint(14, 20)))
    return screen, number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    other, small_print = args.folder / "other", args.folder / "small_print"
    for folder in (other, small_print):
        folder.mkdir(parents=True, exist_ok=True)
    for kind in (chart, page, screenshot, logo):
        for number in range(10):
            kind(rng).save(other / f"{kind.__name__}{number}.png")
    with (small_print / "captions.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "prompt", "caption"])
        for number in range(20):
            picture, answer = notice(rng)
            picture.save(small_print / f"{number}.png")
            table.writerow([f"{number}.png", QUESTION, f"The reference number is {answer}."])


if __name__ == "__main__":
    main()
