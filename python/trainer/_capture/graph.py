"""A graph of the trainer's own operations, whose sizes may be formulas."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from .._batches import FLOAT, INT, UINT8, engine_dtype, to_engine
from .problems import NOWHERE, Line, Unsupported
from .sizes import Shape, Size, plain, product, shape_of, varies

MOST_AXES = 8

# A value, or a number that takes the type of the value beside it.
Operand: TypeAlias = Any


@dataclass(eq=False, repr=False)
class Value:
    """A node. `op` is one of the contract's, or input, variable, constant, scalar or arange."""

    graph: Graph
    op: str
    attributes: dict[str, Any]
    inputs: tuple[Value, ...]
    shape: Shape
    dtype: str
    is_differentiable: bool = False
    line: Line = NOWHERE
    number: int = 0

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return product(self.shape)

    @property
    def function(self) -> str:
        """The name that tells its operation from any other."""
        return str(self.attributes.get("function", self.op))

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def with_size(self, axis: int, size: Size) -> Shape:
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def as_number(self) -> Size | None:
        """If all its elements are one known number."""
        if self.op in ("reshape", "broadcast", "permute", "slice"):
            return self.inputs[0].as_number()
        return self.attributes["value"] if self.op == "scalar" else None

    def apply(self, op: str, shape: Sequence[Size] | None = None, /, **attributes: Any) -> Value:
        shape = self.shape if shape is None else shape
        return self.graph.add(op, [self], shape, self.dtype, **attributes)

    def with_inputs(self, inputs: Sequence[Value]) -> Value:
        return self.graph.add(self.op, inputs, self.shape, self.dtype, **self.attributes)

    # Elementwise.

    def beside(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.graph.scalar(other, self.dtype)

    def cast(self, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        # A count is added up as floats, and mostly used as one.
        if dtype == FLOAT and self.op == "cast" and self.inputs[0] in self.graph.counts:
            return self.inputs[0]
        return self.graph.add("cast", [self], self.shape, dtype, to=dtype)

    def float(self) -> Value:
        return self.cast(FLOAT)

    def truth(self) -> Value:
        return self if self.op == "compare" else self.compare("ne", 0)

    def detach(self) -> Value:
        return self.apply("stop_gradient") if self.is_differentiable else self

    def with_gradient_of(self, other: Value) -> Value:
        return (
            self.detach() + (other - other.detach()) if other.is_differentiable else self.detach()
        )

    def unary(self, function: str) -> Value:
        return self.float().apply("unary", function=function)

    def binary(self, function: str, other: Operand) -> Value:
        both = [self, self.beside(other)]
        return self.graph.add("binary", both, broadcast_shape(both), self.dtype, function=function)

    def compare(self, function: str, other: Operand) -> Value:
        both = [self, self.beside(other)]
        return self.graph.add("compare", both, broadcast_shape(both), UINT8, function=function)

    def select(self, chosen: Operand, otherwise: Operand) -> Value:
        """With two numbers it gives floats."""
        dtype = next((it.dtype for it in (chosen, otherwise) if isinstance(it, Value)), FLOAT)
        inputs = [self, *(self.graph.operand(it, dtype) for it in (chosen, otherwise))]
        return self.graph.add("select", inputs, broadcast_shape(inputs), dtype)

    def __add__(self, other: Operand) -> Value:
        return self if _is(other, 0) else self.binary("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self if _is(other, 0) else self.binary("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self if _is(other, 1) else self.binary("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self if _is(other, 1) else self.binary("div", other)

    def __rsub__(self, other: Operand) -> Value:
        return self.beside(other).binary("sub", self)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.beside(other).binary("div", self)

    def __neg__(self) -> Value:
        return self.unary("neg") if self.dtype == FLOAT else 0 - self

    # Moving elements.

    def reshape(self, shape: Sequence[Size]) -> Value:
        shape = shape_of(shape)
        return self if shape == self.shape else self.apply("reshape", shape, shape=shape)

    def unsqueeze(self, axis: int) -> Value:
        return self.reshape([*self.shape[:axis], 1, *self.shape[axis:]])

    def squeeze(self, axes: Sequence[int]) -> Value:
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in axes])

    def along(self, axis: int, rank: int) -> Value:
        """A vector, turned to broadcast along that axis."""
        return self.reshape([self.count, *[1] * (rank - 1 - axis)])

    def broadcast(self, shape: Sequence[Size]) -> Value:
        shape = shape_of(shape)
        return self if shape == self.shape else self.apply("broadcast", shape, shape=shape)

    def permute(self, axes: Sequence[int]) -> Value:
        if list(axes) == sorted(axes):
            return self
        return self.apply("permute", [self.shape[axis] for axis in axes], axes=tuple(axes))

    def transpose(self, one: int = -2, other: int = -1) -> Value:
        axes, one, other = list(range(self.rank)), self.axis(one), self.axis(other)
        if one != other:
            axes[one], axes[other] = other, one
        return self.permute(axes)

    def move(self, axis: int, to: int) -> Value:
        axes = [other for other in range(self.rank) if other != self.axis(axis)]
        axes.insert(self.axis(to), self.axis(axis))
        return self.permute(axes)

    def slice(self, axis: int, start: Size, count: Size, step: int = 1) -> Value:
        start, count = plain(start), plain(count)
        if (start, count, step) == (0, self.shape[axis], 1):
            return self
        shape = self.with_size(axis, count)
        return self.apply("slice", shape, axis=axis, start=start, count=count, step=step)

    def pad(self, axis: int, before: Size, after: Size, value: Operand = 0) -> Value:
        before, after = plain(before), plain(after)
        if (before, after) == (0, 0):
            return self
        if not math.isfinite(value):
            ends = [self.graph.full(self.with_size(axis, it), value) for it in (before, after)]
            return self.graph.concat([ends[0], self, ends[1]], axis)
        shape = self.with_size(axis, self.shape[axis] + before + after)
        return self.apply("pad", shape, axis=axis, before=before, after=after, value=value + 0.0)

    def take(self, axis: int, indices: Value) -> Value:
        shape = [*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :]]
        return self.graph.add("take", [self, indices], shape, self.dtype, axis=axis)

    def gather(self, axis: int, indices: Value) -> Value:
        return self.graph.add("gather", [self, indices], indices.shape, self.dtype, axis=axis)

    def positions(self, axis: int) -> Value:
        """Each element's index along that axis, to broadcast against it."""
        return self.graph.arange(self.shape[axis]).along(axis, self.rank)

    # Sums and products.

    def reduce(self, function: str, axes: Iterable[int], keep: bool = True) -> Value:
        axes = tuple(sorted({self.axis(axis) for axis in axes})) if self.rank else ()
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        if not axes:
            return self.float() * 0 if function == "variance" else self.float()
        kept = self.float().apply("reduce", shape, function=function, axes=axes, keep_axes=True)
        reduced = kept if keep else kept.squeeze(axes)
        if self.dtype != FLOAT and function == "sum":
            self.graph.counts.add(reduced)
        return reduced

    def sum(self) -> Value:
        return self.reduce("sum", range(self.rank), keep=False)

    def sum_to(self, shape: Shape) -> Value:
        padded = (1,) * (self.rank - len(shape)) + shape
        axes = [axis for axis, size in enumerate(padded) if size == 1 != self.shape[axis]]
        return self.reduce("sum", axes).reshape(shape)

    def argmax(self, axis: int) -> Value:
        """It keeps the axis."""
        shape = [size for other, size in enumerate(self.shape) if other != axis]
        return self.graph.add("argmax", [self.float()], shape, INT, axis=axis).unsqueeze(axis)

    def matmul(self, other: Value) -> Value:
        leading = _broadcast([self.shape[:-2], other.shape[:-2]])
        shape = [*leading, self.shape[-2], other.shape[-1]]
        return self.graph.add("matmul", [self.float(), other.float()], shape, FLOAT)


def _is(operand: Operand, number: int) -> bool:
    return not isinstance(operand, Value) and operand == number


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(min((it for it in sizes if it != 1), key=varies, default=1) for sizes in columns)


def broadcast_shape(values: Sequence[Value]) -> Shape:
    return _broadcast([value.shape for value in values])


def ancestors(
    roots: Iterable[Value], stops: Callable[[Value], bool] = lambda _: False
) -> list[Value]:
    """The roots and all that they read, in the graph's order. The search ends at what `stops`."""
    found: set[Value] = set()
    pending = list(roots)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending.extend(() if stops(value) else value.inputs)
    return sorted(found, key=lambda value: value.number)


@dataclass
class Graph:
    """Equal nodes are one, so that values can be compared by identity."""

    # For the nodes that are added.
    line: Line = NOWHERE
    # The result of each random operation, in the order that PyTorch draws them.
    draws: list[Value] = field(default_factory=list)
    # Sums of whole numbers.
    counts: set[Value] = field(default_factory=set)
    # For `(1 - momentum) * old + momentum * statistic`: those three, and a micro-batch's weight.
    running: dict[Value, tuple[Value, float, Value, Size]] = field(default_factory=dict)
    # The input of each batch norm that takes its statistics.
    normalized: list[Value] = field(default_factory=list)
    # How many classes a loss has scored against these targets.
    classes: dict[Value, Size] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    _nodes: dict[Any, Value] = field(default_factory=dict)

    def add(
        self,
        op: str,
        inputs: Sequence[Value],
        shape: Sequence[Size],
        dtype: str,
        /,
        **attributes: Any,
    ) -> Value:
        if len(shape) > MOST_AXES:
            raise Unsupported(f"a tensor may have {MOST_AXES} dimensions, and one has {len(shape)}")
        shape = shape_of(shape)
        # `stream` keeps two draws apart.
        key = (op, *inputs, shape, dtype, *attributes.items())
        if (value := self._nodes.get(key)) is None:
            value = self._nodes[key] = Value(self, op, attributes, tuple(inputs), shape, dtype)
            passes = dtype == FLOAT and op != "stop_gradient"
            value.is_differentiable = passes and any(it.is_differentiable for it in inputs)
            value.line, value.number = self.line, len(self._nodes)
        return value

    def input(self, name: str, shape: Sequence[Size], dtype: str) -> Value:
        return self.add("input", [], shape, dtype, name=name)

    def variable(self, name: str, shape: Sequence[Size], is_trained: bool) -> Value:
        value = self.add("variable", [], shape, FLOAT, name=name)
        value.is_differentiable = is_trained
        return value

    def scalar(self, number: Size, dtype: str = FLOAT) -> Value:
        number = plain(number)
        if isinstance(number, complex):
            raise Unsupported("complex numbers cannot be captured")
        if not varies(number):
            number = number + 0.0 if dtype == FLOAT else int(number)
        return self.add("scalar", [], [], dtype, value=number)

    def operand(self, operand: Operand, dtype: str) -> Value:
        return operand.cast(dtype) if isinstance(operand, Value) else self.scalar(operand, dtype)

    def full(self, shape: Sequence[Size], number: Operand, dtype: str = FLOAT) -> Value:
        return self.operand(number, dtype).broadcast(shape)

    def arange(self, count: Size) -> Value:
        return self.add("arange", [], [count], INT, count=plain(count))

    def constant(self, tensor: torch.Tensor) -> Value:
        if tensor.is_complex() or tensor.layout != torch.strided:
            raise Unsupported("complex and sparse tensors cannot be captured")
        shape, dtype = tensor.shape, engine_dtype(tensor.dtype)
        for axis, stride in enumerate(tensor.stride()):
            if stride == 0:
                tensor = tensor.narrow(axis, 0, min(shape[axis], 1))
        flat = to_engine(tensor).flatten()
        if flat.numel() == 0 or bool((flat == flat[0]).all()):
            return self.full(shape, flat[0].item() if flat.numel() else 0, dtype)
        if dtype == INT and torch.equal(flat, torch.arange(flat.numel())):
            return self.arange(flat.numel()).reshape(tensor.shape).broadcast(shape)
        digest = hashlib.sha256(flat.numpy().data).hexdigest()
        if digest not in self.tensors:
            self.tensors[digest] = flat.clone()
        return self.add("constant", [], tensor.shape, dtype, digest=digest).broadcast(shape)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        shape = parts[0].with_size(axis, sum(part.shape[axis] for part in parts))
        return self.add("concat", parts, shape, parts[0].dtype, axis=axis)

    def random(self, distribution: str, shape: Sequence[Size]) -> Value:
        settings = {"distribution": distribution, "shape": shape_of(shape)}
        return self.add("random", [], shape, FLOAT, stream=len(self.draws), **settings)

    def drawn(self, value: Value) -> Value:
        self.draws.append(value)
        return value
