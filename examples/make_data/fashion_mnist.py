"""The first images of Fashion-MNIST, as PNG files in a folder for each class."""

import gzip
import struct
from pathlib import Path

from PIL import Image

CLASSES = [
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
]
SPLITS = {"train": "train", "eval": "t10k"}


def read(folder: Path, name: str) -> bytes:
    try:
        return gzip.decompress((folder / name).read_bytes())
    except FileNotFoundError:
        raise SystemExit(
            f"There is no {folder / name}. Install Debian's or Ubuntu's dataset-fashion-mnist, or "
            "download it from https://github.com/zalandoresearch/fashion-mnist and pass --idx."
        ) from None


def write(out: Path, idx: Path, counts: dict[str, int]) -> None:
    for part, count in counts.items():
        images = read(idx, f"{SPLITS[part]}-images-idx3-ubyte.gz")
        labels = read(idx, f"{SPLITS[part]}-labels-idx1-ubyte.gz")[8:]
        height, width = struct.unpack_from(">II", images, 8)
        for nth, label in enumerate(labels[:count]):
            pixels = images[16 + nth * height * width : 16 + (nth + 1) * height * width]
            (out / part / CLASSES[label]).mkdir(parents=True, exist_ok=True)
            Image.frombytes("L", (width, height), pixels).save(
                out / part / CLASSES[label] / f"{nth:05}.png"
            )
