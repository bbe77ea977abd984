"""Writes images and labels in Fashion-MNIST's format."""

import gzip
from pathlib import Path

SIDE = 28


def write(folder: Path, split: str, images: bytes, labels: bytes, level: int) -> None:
    for kind, shape, elements in [
        ("images", [len(labels), SIDE, SIDE], images),
        ("labels", [len(labels)], labels),
    ]:
        header = bytes([0, 0, 8, len(shape)]) + b"".join(size.to_bytes(4) for size in shape)
        packed = gzip.compress(header + elements, level, mtime=0)
        (folder / f"{split}-{kind}-idx{len(shape)}-ubyte.gz").write_bytes(packed)
