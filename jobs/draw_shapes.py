"""Draws the demo's pictures: one flat, bright shape on white, with a caption beside it."""

import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {"red": "#e6282d", "orange": "#fa9114", "green": "#32b446", "blue": "#2864e6", "purple": "#9b3cd2"}
CORNERS = {"circle": 64, "triangle": 3, "square": 4, "hexagon": 6}


def draw(folder: Path, count: int = 400) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    for number in range(count):
        colour, shape = chance.choice(list(COLOURS)), chance.choice(list(CORNERS))
        circle = (chance.uniform(56, 72), chance.uniform(56, 72), chance.uniform(40, 54))
        image = Image.new("RGB", (128, 128), "white")
        ImageDraw.Draw(image).regular_polygon(circle, CORNERS[shape], chance.uniform(0, 360), fill=COLOURS[colour])
        if not (path := folder / f"{number:03d}.png").exists():
            image.save(path)
            path.with_suffix(".txt").write_text(f"{colour} {shape}")


if __name__ == "__main__":
    draw(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/demo-data"))
