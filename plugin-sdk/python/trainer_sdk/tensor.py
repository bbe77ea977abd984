"""Tensors: a shape, and a flat `array` of elements. They hold data, and do no arithmetic."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

DType: TypeAlias = Literal["float32", "int64", "uint8"]
Nested: TypeAlias = float | Iterable["Nested"]

_TYPECODES: dict[DType, str] = {"float32": "f", "int64": "q", "uint8": "B"}
_DTYPES = {typecode: dtype for dtype, typecode in _TYPECODES.items()}


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    """Elements in row-major order. `values` may be changed in place.

    `float32`, `int64` and `uint8` make one from a number or from nested iterables. Their `shape`
    replaces the nesting's:

    >>> Tensor.int64(range(4), shape=(2, 2)).tolist()
    [[0, 1], [2, 3]]
    """

    shape: tuple[int, ...]
    values: array[Any]

    def __post_init__(self) -> None:
        self.check()

    @staticmethod
    def float32(data: Nested, shape: Sequence[int] | None = None) -> Tensor:
        return Tensor.of("float32", data, shape)

    @staticmethod
    def int64(data: Nested, shape: Sequence[int] | None = None) -> Tensor:
        return Tensor.of("int64", data, shape)

    @staticmethod
    def uint8(data: Nested, shape: Sequence[int] | None = None) -> Tensor:
        return Tensor.of("uint8", data, shape)

    @staticmethod
    def of(dtype: DType, data: Nested, shape: Sequence[int] | None = None) -> Tensor:
        typecode = _TYPECODES[dtype]
        if dtype == "uint8" and isinstance(data, bytes | bytearray):
            nesting, values = [len(data)], array(typecode, data)
        else:
            nesting, flat = _flatten(data)
            try:
                values = array(typecode, flat)
            except (TypeError, OverflowError) as error:
                raise ValueError(f"an element does not fit {dtype}: {error}") from None
        return Tensor(tuple(nesting if shape is None else shape), values)

    @property
    def dtype(self) -> DType:
        return _DTYPES[self.values.typecode]

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def item(self) -> Any:
        """The only element."""
        if len(self.values) != 1:
            raise ValueError(f"a tensor of shape {self.shape} has no single element")
        return self.values[0]

    def tolist(self) -> Any:
        """Nested lists, or a number if there are no axes."""
        level: list[Any] = self.values.tolist()
        for axis, size in reversed(list(enumerate(self.shape))):
            rows = range(math.prod(self.shape[:axis]))
            level = [level[row * size : (row + 1) * size] for row in rows]
        return level[0]

    def check(self) -> None:
        """Raises unless the elements fill the shape."""
        if not isinstance(self.values, array) or self.values.typecode not in _DTYPES:
            raise TypeError("make a tensor with Tensor.float32, Tensor.int64 or Tensor.uint8")
        if min(self.shape, default=0) < 0 or math.prod(self.shape) != len(self.values):
            raise ValueError(f"{len(self.values)} elements do not fill the shape {self.shape}")


def _flatten(data: Nested) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    level: list[Any] = [data]
    while level and _is_axis(level[0]):
        rows = [list(row) for row in level if _is_axis(row)]
        if len(rows) != len(level) or any(len(row) != len(rows[0]) for row in rows):
            raise ValueError(f"the rows differ in length along dimension {len(shape)}")
        shape.append(len(rows[0]))
        level = [item for row in rows for item in row]
    return shape, level


def _is_axis(data: object) -> bool:
    return isinstance(data, Iterable) and not isinstance(data, str)
