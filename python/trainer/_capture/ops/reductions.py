"""Reductions, scans and sorting."""

import math
from collections.abc import Sequence
from functools import partial

from ..._batches import INT
from ..graph import Value
from ..sizes import Size, plain, product
from .rules import OPERATORS, Call, operator

Dims = int | Sequence[int] | None


def _axes(x: Value, dims: Dims) -> list[int]:
    if isinstance(dims, int):
        return [x.axis(dims)][: x.rank]
    return [x.axis(dim) for dim in dims or range(x.rank)][: x.rank]


def _reduce(function: str, _: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return x.reduce(function, _axes(x, dims), keepdim)


for _name, _function in {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}.items():
    OPERATORS[_name] = partial(_reduce, _function)


@operator("any")
def any_(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _reduce("sum", call, x.truth(), dims, keepdim).truth()


@operator("all")
def all_(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _reduce("sum", call, x.compare("eq", 0), dims, keepdim).compare("eq", 0)


def _winner(sign: int, call: Call, x: Value, dim: int | None = None, _: bool = False) -> Value:
    x, axis = (x.reshape([x.count]), 0) if dim is None or not x.rank else (x, x.axis(dim))
    return (x.float() * sign).argmax(axis).reshape(call.shape)


def _extremum(
    sign: int, call: Call, x: Value, dim: int | None = None, _: bool = False
) -> Value | list[Value]:
    """Along a dimension, the first winner has the gradient. Over all of them, winners share it."""
    if dim is None:
        return _reduce("max" if sign > 0 else "min", call, x)
    winners = (x.float() * sign).argmax(x.axis(dim))
    return [x.gather(x.axis(dim), winners).reshape(call.shape), winners.reshape(call.shape)]


OPERATORS.update(argmax=partial(_winner, 1), argmin=partial(_winner, -1))
OPERATORS.update(max=partial(_extremum, 1), min=partial(_extremum, -1))


@operator("var")
def variance(
    _: Call, x: Value, dims: Dims = None, correction: Size = None, keepdim: bool = False
) -> Value:
    axes, correction = _axes(x, dims), 1 if correction is None else correction
    count, biased = product(x.shape[axis] for axis in axes), x.reduce("variance", axes, keepdim)
    return biased if correction == 0 else biased * (x.beside(count) / (count - correction))


def _root(x: Value) -> Value:
    """With PyTorch's gradient of 0 at 0."""
    is_zero = x.compare("eq", 0)
    return is_zero.select(0, is_zero.select(1, x).unary("sqrt"))


@operator("std")
def deviation(
    call: Call, x: Value, dims: Dims = None, correction: Size = None, keepdim: bool = False
) -> Value:
    return _root(variance(call, x, dims, correction, keepdim))


for _name, _spread in {"var_mean": variance, "std_mean": deviation}.items():
    OPERATORS[_name] = lambda call, x, dims=None, correction=None, keepdim=False, spread=_spread: [
        spread(call, x, dims, correction, keepdim),
        _reduce("mean", call, x, dims, keepdim),
    ]


@operator("linalg_vector_norm norm")
def norm(
    call: Call, x: Value, order: float | None = 2, dims: Dims = None, keepdim: bool = False
) -> Value:
    if order in (2, None):
        return _root(_reduce("sum", call, x * x, dims, keepdim))
    sizes = x.unary("abs")
    if math.isinf(order):
        return _reduce("max" if order > 0 else "min", call, sizes, dims, keepdim)
    if order in (0, 1):
        return _reduce("sum", call, sizes if order else x.truth(), dims, keepdim)
    total = _reduce("sum", call, sizes.binary("pow", order), dims, keepdim)
    is_zero = total.compare("eq", 0)
    return is_zero.select(0, is_zero.select(1, total).binary("pow", 1 / order))


@operator("_weight_norm_interface")
def weight_norm(call: Call, direction: Value, length: Value, dim: int = 0) -> list[Value]:
    others = [axis for axis in range(direction.rank) if axis != direction.axis(dim)]
    return [direction * (length / norm(call, direction, 2, others, True))]


@operator("logsumexp")
def logsumexp(call: Call, x: Value, dims: Dims, _: bool = False) -> Value:
    highest = x.detach().reduce("max", _axes(x, dims))
    highest = highest.unary("abs").compare("eq", math.inf).select(0, highest)
    total = (x.float() - highest).unary("exp").reduce("sum", _axes(x, dims))
    return (total.unary("log") + highest).reshape(call.shape)


@operator("_softmax")
def softmax(_: Call, x: Value, dim: int, __: bool = False) -> Value:
    return x.apply("softmax", axis=x.axis(dim))


@operator("_log_softmax")
def log_softmax(_: Call, x: Value, dim: int, __: bool = False) -> Value:
    return x.apply("log_softmax", axis=x.axis(dim))


@operator("_safe_softmax")
def safe_softmax(call: Call, x: Value, dim: int, _: object = None) -> Value:
    """Zeros where all is masked, in the spelling that the engine knows."""
    weights = softmax(call, x, dim)
    return weights.compare("ne", weights).select(0, weights)


@operator("cumsum")
def cumsum(call: Call, x: Value, dim: int) -> Value:
    # No matmul, which would round positions to bfloat16.
    row = x.move(dim, -1).float()
    positions = call.graph.arange(row.shape[-1])
    is_earlier = positions.compare("le", positions.unsqueeze(1))
    terms = is_earlier.select(row.unsqueeze(row.rank - 1), 0)
    return terms.reduce("sum", [-1], keep=False).move(-1, dim)


def sorting_order(x: Value, is_descending: bool = False, count: Size = None) -> Value:
    """Of the last axis, stably. With a count, the first so many."""
    last, count = x.rank - 1, plain(x.shape[-1] if count is None else count)
    if x.dtype == INT:
        return _integer_order(x, is_descending).slice(last, 0, count)
    how = {"axis": last, "count": count, "largest": bool(is_descending)}
    return x.graph.add("top_k", [x.float()], x.with_size(last, count), INT, **how)


def _integer_order(x: Value, is_descending: bool) -> Value:
    """float32 would round large ones, so each element is compared with every other."""
    last = x.rank - 1
    own, other, positions = x.unsqueeze(last + 1), x.unsqueeze(last), x.graph.arange(x.shape[last])
    is_first = positions.compare("lt", positions.unsqueeze(1))
    is_ahead = other.compare("eq", own).select(
        is_first, other.compare("gt" if is_descending else "lt", own)
    )
    return sorting_order(is_ahead.reduce("sum", [-1], keep=False).float())


@operator("sort")
def sort(
    _: Call, x: Value, *options: int, dim: int = -1, descending: bool = False, stable: bool = True
) -> list[Value]:
    dim, descending = (*options, *(dim, descending)[len(options) :])  # type: ignore[assignment]
    order = sorting_order(x.move(dim, -1), descending).move(-1, dim)
    return [x.gather(x.axis(dim), order), order]


@operator("topk")
def topk(
    call: Call, x: Value, k: Size, dim: int = -1, largest: bool = True, _: bool = True
) -> list[Value]:
    order = sorting_order(x.move(dim, -1), largest, k).move(-1, dim)
    return [x.gather(x.axis(dim), order), order]
