"""Scenes of up to five shapes among clutter, with their boxes in COCO's JSON."""

import json
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image, ImageDraw

# By category id, which need not be dense.
SHAPES = {1: "disc", 3: "box", 7: "wedge"}

Box = tuple[int, int, int, int]


def colour(random: Random, low: int, high: int) -> tuple[int, ...]:
    return tuple(random.randint(low, high) for _ in range(3))


def covers_much(one: Box, other: Box) -> bool:
    across, down = (
        min(one[axis] + one[axis + 2], other[axis] + other[axis + 2]) - max(one[axis], other[axis])
        for axis in range(2)
    )
    return max(across, 0) * max(down, 0) > 0.25 * min(one[2] * one[3], other[2] * other[3])


def draw_shape(pen: ImageDraw.ImageDraw, shape: str, box: Box, fill: tuple[int, ...]) -> None:
    left, top, right, bottom = box[0], box[1], box[0] + box[2] - 1, box[1] + box[3] - 1
    match shape:
        case "disc":
            pen.ellipse((left, top, right, bottom), fill)
        case "box":
            pen.rectangle((left, top, right, bottom), fill)
        case "wedge":
            pen.polygon([(left, bottom), ((left + right) // 2, top), (right, bottom)], fill)


def draw_scene(random: Random) -> tuple[Image.Image, list[tuple[int, Box]]]:
    width, height = random.randint(128, 192), random.randint(128, 160)
    image = Image.new("RGB", (width, height), colour(random, 0, 110))
    pen = ImageDraw.Draw(image)
    for _ in range(8):
        ends = [(random.randrange(width), random.randrange(height)) for _ in range(2)]
        pen.line(ends, colour(random, 0, 255), random.randint(1, 3))
    objects: list[tuple[int, Box]] = []
    for _ in range(random.randint(0, 5)):
        across = random.randint(20, 64)
        down = round(across * random.uniform(0.7, 1.4))
        box = (random.randint(0, width - across), random.randint(0, height - down), across, down)
        if not any(covers_much(box, other) for _, other in objects):
            category = random.choice(list(SHAPES))
            draw_shape(pen, SHAPES[category], box, colour(random, 90, 255))
            objects.append((category, box))
    return image, objects


def write(out: Path, counts: dict[str, int]) -> None:
    for part, count in counts.items():
        (out / part).mkdir(exist_ok=True)
        random, images = Random(part), []
        annotations: list[dict[str, Any]] = []
        for number in range(1, count + 1):
            (image, objects), name = draw_scene(random), f"{part}/{number:05}.jpg"
            image.save(out / name, quality=90)
            images.append(
                {"id": number, "file_name": name, "width": image.width, "height": image.height}
            )
            for category, box in objects:
                annotation = {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": category,
                }
                annotations.append(
                    {**annotation, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
                )
        categories = [{"id": category, "name": name} for category, name in SHAPES.items()]
        document = {"images": images, "annotations": annotations, "categories": categories}
        (out / f"{part}.json").write_text(json.dumps(document))
