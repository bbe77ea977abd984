"""Lines of text of varying width, with a list of their labels and a dictionary."""

import string
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw, ImageFilter, ImageFont

HEIGHT = 32
LATIN = string.digits + string.ascii_uppercase.replace("I", "").replace("O", "")

# Pillow's own font has no Chinese, so these are drawn stroke by stroke. A stroke is a run of points
# on a grid of ten by ten, each written as the digits of its x and its y.
STROKES = {
    "一": "0494",
    "二": "2272 0898",
    "三": "1181 2575 0999",
    "十": "0494 5059",
    "口": "1119 118189 1888",
    "日": "2029 207079 2474 2878",
    "田": "1119 119199 1595 5158 1898",
    "中": "1216 129296 1696 5059",
    "山": "5058 131898 9399",
    "川": "202619 5157 8089",
    "王": "1181 2575 5159 0999",
    "土": "1484 5059 0999",
    "工": "1181 5158 0898",
    "上": "4049 4383 0999",
    "下": "0090 4049 4385",
    "人": "504509 4499",
    "大": "0393 504509 5499",
    "木": "0292 5059 5208 5298",
    "月": "303719 30808979 3383 3686",
    "小": "505939 2307 7397",
}
CHARACTERS = LATIN + "".join(STROKES)


def draw_strokes(
    pen: ImageDraw.ImageDraw, strokes: str, box: tuple[int, int, int], ink: int, random: Random
) -> None:
    left, top, side = box
    for stroke in strokes.split():
        steps = [int(digit) + random.uniform(-0.3, 0.3) for digit in stroke]
        pairs = zip(steps[::2], steps[1::2], strict=True)
        pen.line([(left + x * side / 9, top + y * side / 9) for x, y in pairs], ink, width=2)


def render(text: str, random: Random) -> Image.Image:
    size, paper, ink = random.randint(18, 24), random.randint(170, 255), random.randint(0, 80)
    font = ImageFont.load_default(size)
    image = Image.new("L", (HEIGHT * (len(text) + 1), HEIGHT), paper)
    pen, left = ImageDraw.Draw(image), random.randint(2, 6)
    for character in text:
        middle = HEIGHT // 2 + random.randint(-2, 2)
        if character in STROKES:
            side = size - 4
            draw_strokes(pen, STROKES[character], (left + 1, middle - side // 2, side), ink, random)
            left += side + 3
        else:
            pen.text((left, middle), character, ink, font, anchor="lm")
            left += round(font.getlength(character))
        left += random.randint(1, 4)
    image = image.crop((0, 0, left + 3, HEIGHT)).filter(ImageFilter.GaussianBlur(random.random()))
    noise = Image.frombytes("L", image.size, random.randbytes(image.width * HEIGHT))
    return Image.blend(image, noise, random.uniform(0, 0.2))


def write(out: Path, counts: dict[str, int]) -> None:
    (out / "characters.txt").write_text("\n".join(CHARACTERS) + "\n", encoding="utf-8")
    for part, count in counts.items():
        (out / part).mkdir(exist_ok=True)
        random, labels = Random(part), []
        for nth in range(count):
            text = "".join(random.choices(CHARACTERS, k=random.randint(2, 8)))
            render(text, random).save(out / part / f"{nth:05}.png")
            labels.append(f"{part}/{nth:05}.png\t{text}\n")
        (out / f"{part}.txt").write_text("".join(labels), encoding="utf-8")
