"""A handle to a node, and the operations on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn, TypeAlias

from ..tensor import DType, Tensor, TensorType

if TYPE_CHECKING:
    from .builder import Graph

Operand: TypeAlias = "Value | float"


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Its methods are named after PyTorch's, with `axis` for `dim`.

    A negative axis counts from the end, and a reduction with no axes takes them all. A number
    beside a value takes its element type. Comparisons give uint8 tensors of 0 and 1.
    """

    graph: Graph = field(repr=False)
    node: int
    type: TensorType

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    def axis(self, axis: int) -> int:
        """An axis counted from the start."""
        if not -len(self.shape) <= axis < len(self.shape):
            raise ValueError(f"shape {self.shape} has no dimension {axis}")
        return axis % len(self.shape)

    def __bool__(self) -> NoReturn:
        raise TypeError("a value has no elements until the graph runs; choose with `select`")

    # Elementwise

    def __add__(self, other: Operand) -> Value:
        return self._apply("binary", self._beside(other), function="add")

    def __radd__(self, other: Operand) -> Value:
        return self._beside(other)._apply("binary", self, function="add")

    def __sub__(self, other: Operand) -> Value:
        return self._apply("binary", self._beside(other), function="sub")

    def __rsub__(self, other: Operand) -> Value:
        return self._beside(other)._apply("binary", self, function="sub")

    def __mul__(self, other: Operand) -> Value:
        return self._apply("binary", self._beside(other), function="mul")

    def __rmul__(self, other: Operand) -> Value:
        return self._beside(other)._apply("binary", self, function="mul")

    def __truediv__(self, other: Operand) -> Value:
        return self._apply("binary", self._beside(other), function="div")

    def __rtruediv__(self, other: Operand) -> Value:
        return self._beside(other)._apply("binary", self, function="div")

    def __pow__(self, other: Operand) -> Value:
        return self._apply("binary", self._beside(other), function="pow")

    def __rpow__(self, other: Operand) -> Value:
        return self._beside(other)._apply("binary", self, function="pow")

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._apply("compare", self._beside(other), function="eq")

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._apply("compare", self._beside(other), function="ne")

    def __lt__(self, other: Operand) -> Value:
        return self._apply("compare", self._beside(other), function="lt")

    def __le__(self, other: Operand) -> Value:
        return self._apply("compare", self._beside(other), function="le")

    def __gt__(self, other: Operand) -> Value:
        return self._apply("compare", self._beside(other), function="gt")

    def __ge__(self, other: Operand) -> Value:
        return self._apply("compare", self._beside(other), function="ge")

    def __neg__(self) -> Value:
        return self._apply("unary", function="neg")

    def maximum(self, other: Operand) -> Value:
        return self._apply("binary", self._beside(other), function="maximum")

    def minimum(self, other: Operand) -> Value:
        return self._apply("binary", self._beside(other), function="minimum")

    def select(self, chosen: Value, otherwise: Operand) -> Value:
        """`torch.where`: `chosen` where this condition is not 0, and `otherwise` where it is."""
        return self._apply("select", chosen, chosen._beside(otherwise))

    def abs(self) -> Value:
        return self._apply("unary", function="abs")

    def sign(self) -> Value:
        return self._apply("unary", function="sign")

    def floor(self) -> Value:
        return self._apply("unary", function="floor")

    def exp(self) -> Value:
        return self._apply("unary", function="exp")

    def log(self) -> Value:
        return self._apply("unary", function="log")

    def sqrt(self) -> Value:
        return self._apply("unary", function="sqrt")

    def sin(self) -> Value:
        return self._apply("unary", function="sin")

    def cos(self) -> Value:
        return self._apply("unary", function="cos")

    def erf(self) -> Value:
        return self._apply("unary", function="erf")

    def tanh(self) -> Value:
        return self._apply("unary", function="tanh")

    def sigmoid(self) -> Value:
        return self._apply("unary", function="sigmoid")

    def softplus(self) -> Value:
        return self._apply("unary", function="softplus")

    def relu(self) -> Value:
        return self._apply("unary", function="relu")

    def gelu(self, *, approximate: bool = False) -> Value:
        return self._apply("gelu", approximate=approximate)

    def cast(self, to: DType) -> Value:
        return self if self.dtype == to else self._apply("cast", to=to)

    def stop_gradient(self) -> Value:
        """The same value, through which no gradient flows: PyTorch's `detach`."""
        return self._apply("stop_gradient")

    # Along axes

    def sum(self, *axes: int, keep_axes: bool = False) -> Value:
        return self._reduce("sum", axes, keep_axes)

    def mean(self, *axes: int, keep_axes: bool = False) -> Value:
        return self._reduce("mean", axes, keep_axes)

    def max(self, *axes: int, keep_axes: bool = False) -> Value:
        return self._reduce("max", axes, keep_axes)

    def min(self, *axes: int, keep_axes: bool = False) -> Value:
        return self._reduce("min", axes, keep_axes)

    def variance(self, *axes: int, keep_axes: bool = False) -> Value:
        """Without Bessel's correction."""
        return self._reduce("variance", axes, keep_axes)

    def argmax(self, axis: int) -> Value:
        return self._apply("argmax", axis=self.axis(axis))

    def top_k(self, axis: int, count: int, largest: bool = True) -> tuple[Value, Value]:
        """The values in order, and their indices. Of the whole axis, it is a stable sort."""
        indices = self._apply("top_k", axis=self.axis(axis), count=count, largest=largest)
        return self.gather(axis, indices), indices

    def softmax(self, axis: int) -> Value:
        return self._apply("softmax", axis=self.axis(axis))

    def log_softmax(self, axis: int) -> Value:
        return self._apply("log_softmax", axis=self.axis(axis))

    def __matmul__(self, other: Value) -> Value:
        return self._apply("matmul", other)

    # Layout

    def reshape(self, shape: Sequence[int]) -> Value:
        """The same elements in another shape, of which one size may be -1: what is left over."""
        known = math.prod(size for size in shape if size != -1)
        rest = math.prod(self.shape) // max(known, 1)
        sizes = tuple(rest if size == -1 else size for size in shape)
        return self if sizes == self.shape else self._apply("reshape", shape=sizes)

    def flatten(self) -> Value:
        """One row a sample: `[batch, ..]` becomes `[batch, features]`."""
        return self.reshape((self.shape[self.axis(0)], -1))

    def unsqueeze(self, axis: int) -> Value:
        """Adds an axis of size 1, which is `axis` of the result."""
        axes = len(self.shape) + 1
        if not -axes <= axis < axes:
            raise ValueError(f"shape {self.shape} cannot be unsqueezed at dimension {axis}")
        place = axis % axes
        return self.reshape((*self.shape[:place], 1, *self.shape[place:]))

    def squeeze(self, axis: int) -> Value:
        """Removes an axis of size 1."""
        place = self.axis(axis)
        return self.reshape(self.shape[:place] + self.shape[place + 1 :])

    def permute(self, *axes: int) -> Value:
        return self._apply("permute", axes=[self.axis(axis) for axis in axes])

    def transpose(self, first: int, second: int) -> Value:
        axes = list(range(len(self.shape)))
        axes[self.axis(first)], axes[self.axis(second)] = second, first
        return self.permute(*axes)

    def broadcast(self, shape: Sequence[int]) -> Value:
        """Repeats the value to fill a shape, by NumPy's rule."""
        return self._apply("broadcast", shape=shape)

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
        """`[start:stop:step]` of an axis."""
        axis = self.axis(axis)
        kept = range(self.shape[axis])[start:stop:step]
        return self._apply("slice", axis=axis, start=kept.start, count=len(kept), step=step)

    def pad(self, axis: int, before: int, after: int, value: float = 0.0) -> Value:
        """Pads an axis at both ends with a constant."""
        return self._apply("pad", axis=self.axis(axis), before=before, after=after, value=value)

    def gather(self, axis: int, indices: Value) -> Value:
        """Picks along an axis by int64 indices that match this shape on every other axis."""
        return self._apply("gather", indices, axis=self.axis(axis))

    def take(self, axis: int, indices: Value) -> Value:
        """Looks up int64 indices of any shape, which replaces the axis."""
        return self._apply("take", indices, axis=self.axis(axis))

    def _apply(self, op: str, *others: Value, **attributes: object) -> Value:
        return self.graph.apply(op, self, *others, **attributes)

    def _beside(self, other: Operand) -> Value:
        if isinstance(other, Value):
            return other
        return self.graph.constant(Tensor.of(self.dtype, other))

    def _reduce(self, function: str, axes: Sequence[int], keep_axes: bool) -> Value:
        places = [self.axis(axis) for axis in axes or range(len(self.shape))]
        return self._apply("reduce", function=function, axes=places, keep_axes=keep_axes)

    # Last, because below it `float` would name this method.
    def float(self) -> Value:
        return self.cast("float32")
