"""How a variable is initialised."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Constant:
    value: float


@dataclass(frozen=True)
class Uniform:
    low: float
    high: float


@dataclass(frozen=True)
class Normal:
    mean: float
    deviation: float


@dataclass(frozen=True)
class Values:
    """Every element, in row-major order."""

    values: Sequence[float]


@dataclass(frozen=True)
class Copy:
    """A copy of an earlier variable's initial values, even if a weights file gives them."""

    variable: str


@dataclass(frozen=True)
class Count:
    """Zero. The variable holds whole numbers, and is saved as int64."""


Init: TypeAlias = Constant | Uniform | Normal | Values | Copy | Count


def fan_in(inputs: int) -> Uniform:
    """PyTorch's default for a layer with this many inputs to each output."""
    bound = 1 / math.sqrt(max(inputs, 1))
    return Uniform(-bound, bound)
