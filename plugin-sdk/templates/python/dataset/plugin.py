"""Labelled points in a plane, from a text file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from trainer_sdk import Dataset, Description, Example, Field, Role, Sample, Tensor


class Point(NamedTuple):
    line: int
    position: tuple[float, float]
    label: str


@dataclass
class Points(Dataset):
    path: Annotated[str, "A text file with lines of `x y label`.", Example("points.txt")]

    def open(self, role: Role) -> None:
        self.points = list(read_points(self.path))
        if role.training:
            self.classes = role.training.field("target").classes
        else:
            self.classes = sorted({point.label for point in self.points})

    def describe(self) -> Description:
        fields = [Field("input", "float32", [2]), Field.of_classes("target", self.classes)]
        return Description(len(self.points), fields)

    def get(self, index: int) -> Sample:
        _, position, label = self.points[index]
        if label not in self.classes:
            raise ValueError(f"{self.name(index)}: the training set has no class `{label}`")
        target = self.classes.index(label)
        return Sample({"input": Tensor.float32(position), "target": Tensor.int64(target)})

    def name(self, index: int) -> str:
        return f"{self.path}:{self.points[index].line}"


def read_points(path: str) -> Iterator[Point]:
    with Path(path).open(encoding="utf-8-sig") as file:
        for line, text in enumerate(file, start=1):
            if not text.strip():
                continue
            try:
                x, y, label = text.split()
                position = finite(x), finite(y)
            except ValueError:
                raise ValueError(f"{path}:{line}: {text.strip()!r} is not `x y label`") from None
            yield Point(line, position, label)


def finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not finite")
    return number
