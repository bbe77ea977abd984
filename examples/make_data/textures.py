"""Scenes of two textured shapes on a textured ground, with a mask of each pixel's texture.

Each is light on dark, in colours that are drawn at random and so say nothing of its class.
"""

from pathlib import Path
from random import Random

from PIL import Image, ImageDraw

from .scenes import SHAPES, colour, draw_shape

TEXTURES = ["rows", "columns", "grid", "dots", "slants", "grain"]
SIZE = 64


def draw_texture(random: Random, texture: str) -> Image.Image:
    pattern = Image.new("L", (SIZE, SIZE))
    pen, period = ImageDraw.Draw(pattern), random.randint(5, 7)
    places = range(-random.randrange(period), 2 * SIZE, period)
    for at in places:
        if texture in ("rows", "grid"):
            pen.line((0, at, SIZE, at), 255, 2)
        if texture in ("columns", "grid"):
            pen.line((at, 0, at, SIZE), 255, 2)
        if texture == "slants":
            pen.line((at, 0, 0, at), 255, 2)
        for down in places if texture == "dots" else ():
            pen.ellipse((at, down, at + 2, down + 2), 255)
    if texture == "grain":
        pattern.frombytes(random.randbytes(SIZE * SIZE))
    shades = colour(random, 140, 255), colour(random, 0, 115)
    ink, paper = (Image.new("RGB", pattern.size, shade) for shade in shades)
    return Image.composite(ink, paper, pattern)


def draw_scene(random: Random) -> tuple[Image.Image, Image.Image]:
    ground, *others = random.sample(range(len(TEXTURES)), 3)
    image, mask = draw_texture(random, TEXTURES[ground]), Image.new("L", (SIZE, SIZE), ground)
    for texture in others:
        outline, across = Image.new("L", mask.size), random.randint(20, 40)
        box = (random.randint(0, SIZE - across), random.randint(0, SIZE - across), across, across)
        draw_shape(ImageDraw.Draw(outline), random.choice(list(SHAPES.values())), box, (255,))
        image.paste(draw_texture(random, TEXTURES[texture]), mask=outline)
        mask.paste(texture, mask=outline)
    return image, mask


def write(out: Path, counts: dict[str, int]) -> None:
    for part, count in counts.items():
        random = Random(part)
        kinds = ["images"] if part == "unlabelled" else ["images", "masks"]
        for kind in kinds:
            (out / part / kind).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            for kind, picture in zip(kinds, draw_scene(random), strict=False):
                picture.save(out / part / kind / f"{number:05}.png")
