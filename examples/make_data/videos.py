"""Short videos of shapes that act, laid out as UCF101-24 is. No single frame shows an action."""

from dataclasses import dataclass
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw

from .scenes import SHAPES, Box, colour, covers_much, draw_shape

WIDTH, HEIGHT = 64, 48
# By name: how often it occurs, and its speed across, down and in size. Most actions are rare, as in
# real footage.
ACTIONS = {
    "approach": (4, (0, 0, 1)),
    "climb": (6, (0, -1, 0)),
    "fall": (6, (0, 1, 0)),
    "retreat": (4, (0, 0, -1)),
    "stand": (35, (0, 0, 0)),
    "walk": (45, (1, 0, 0)),
}
# The first frame that ends a whole clip of the example's.
FIRST_KEY_FRAME = 7


@dataclass
class Actor:
    action: str
    shape: str
    fill: tuple[int, ...]
    boxes: list[Box]


def draw_track(random: Random, action: str, length: int) -> list[Box]:
    across, down, growth = (it * random.uniform(0.9, 1.4) for it in ACTIONS[action][1])
    across *= random.choice([-1, 1])
    x, y, size = random.uniform(0, WIDTH), random.uniform(0, HEIGHT), random.uniform(13, 18)
    boxes = []
    for frame in range(length):
        time = frame - length / 2
        side = size + growth * time
        left, top = x + across * time - side / 2, y + down * time - side / 2
        boxes.append((round(left), round(top), round(side), round(side)))
    return boxes


def fits(track: list[Box], others: list[Actor]) -> bool:
    is_inside = all(0 <= x <= WIDTH - side and 0 <= y <= HEIGHT - side for x, y, side, _ in track)
    pairs = (pair for other in others for pair in zip(track, other.boxes, strict=True))
    return is_inside and not any(covers_much(*pair) for pair in pairs)


def draw_actors(random: Random, length: int) -> list[Actor]:
    actors: list[Actor] = []
    weights = [weight for weight, _ in ACTIONS.values()]
    for action in random.choices(list(ACTIONS), weights, k=random.randint(1, 3)):
        tracks = (draw_track(random, action, length) for _ in range(200))
        if track := next((it for it in tracks if fits(it, actors)), None):
            shape = random.choice(list(SHAPES.values()))
            actors.append(Actor(action, shape, colour(random, 120, 255), track))
    return actors


def write_video(out: Path, name: str, length: int, random: Random) -> list[str]:
    """Gives its files of labels. Its folder is that of its first actor's action."""
    scenery = Image.new("RGB", (WIDTH, HEIGHT), colour(random, 0, 90))
    for _ in range(4):
        ends = [(random.randrange(WIDTH), random.randrange(HEIGHT)) for _ in range(2)]
        ImageDraw.Draw(scenery).line(ends, colour(random, 0, 160))
    actors, listed = draw_actors(random, length), []
    video = f"{actors[0].action}/{name}"
    for folder in ["rgb-images", "labels"]:
        (out / folder / video).mkdir(parents=True, exist_ok=True)
    for number in range(1, length + 1):
        image, lines = scenery.copy(), ""
        for actor in actors:
            left, top, width, height = box = actor.boxes[number - 1]
            draw_shape(ImageDraw.Draw(image), actor.shape, box, actor.fill)
            label = list(ACTIONS).index(actor.action) + 1
            lines += f"{label} {left} {top} {left + width} {top + height}\n"
        image.save(out / f"rgb-images/{video}/{number:05}.jpg", quality=90)
        if number >= FIRST_KEY_FRAME:
            listed.append(f"labels/{video}/{number:05}.txt")
            (out / listed[-1]).write_text(lines)
    return listed


def write(out: Path, trained: int, held_out: int) -> None:
    """A video to train on has one key frame, and one that is held out has six, for its tubes."""
    for part, count, key_frames in [("train", trained, 1), ("test", held_out, 6)]:
        random, length, listed = Random(part), FIRST_KEY_FRAME - 1 + key_frames, []
        for number in range(1, count + 1):
            listed += write_video(out, f"v_{part}_{number:05}", length, random)
        (out / f"{part}list.txt").write_text("".join(f"{line}\n" for line in sorted(listed)))
