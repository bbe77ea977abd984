"""Pooling and resizing."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from ..graph import Value
from ..problems import Unsupported
from ..sizes import Size, most
from .rules import FUNCTIONS, OPERATORS, Call, function


def _each(values: Sequence[int], axes: int) -> list[int]:
    return list(values) * (axes // len(values))


def _pool(
    call: Call, x: Value, kind: str, size: list[int], stride: list[int], padding: list[int]
) -> Value:
    """Windows that hang over the end, as `ceil_mode` has them, meet padding."""
    axes, pixels = len(size), call.shape[-len(size) :]
    x = x.reshape([1] * (axes + 2 - x.rank) + list(x.shape))
    for nth in range(axes):
        over = (pixels[nth] - 1) * stride[nth] + size[nth] - x.shape[2 + nth] - 2 * padding[nth]
        if call.sizes.is_negative(-over):
            x = x.pad(2 + nth, 0, most(over, 0), -math.inf if kind == "max" else 0)
    settings = {"size": tuple(size), "stride": tuple(stride), "padding": tuple(padding)}
    return x.apply(f"pool{axes}d", [*x.shape[:2], *pixels], function=kind, **settings).reshape(
        call.shape
    )


def _max_pool(
    axes: int,
    call: Call,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    _: bool = False,
) -> list[Value]:
    if set(dilation) != {1}:
        raise Unsupported("max pooling with dilation cannot be captured")
    return [_pool(call, x, "max", *(_each(it, axes) for it in (size, stride or size, padding)))]


def _average_pool(
    axes: int,
    call: Call,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    size, stride, padding = (_each(it, axes) for it in (size, stride or size, padding))
    result = _pool(call, x, "average", size, stride, padding)
    if divisor:
        return result * (math.prod(size) / divisor)
    for nth, axis in enumerate(range(x.rank - axes, x.rank)):
        if ceil_mode or (padding[nth] and not counts_padding):
            margin = padding[nth] if counts_padding else 0
            starts = result.positions(axis) * stride[nth] - padding[nth]
            ends = (starts + size[nth]).binary("minimum", x.shape[axis] + margin)
            result *= size[nth] / (ends - starts.binary("maximum", -margin)).float()
    return result


def _adaptive_max_pool(call: Call, x: Value, sizes: Sequence[Size]) -> list[Value]:
    """An axis at a time, from the last, so that the first of equal elements wins."""
    for axis in reversed(range(x.rank - len(sizes), x.rank)):
        count = call.shape[axis]
        if count == 1:
            x = x.gather(axis, x.argmax(axis))
            continue
        length, count = call.sizes.fixed(x.shape[axis]), call.sizes.fixed(count)
        starts, ends = (
            torch.arange(count) * length // count,
            -(torch.arange(1, count + 1) * -length // count),
        )
        places = starts[:, None] + torch.arange(int((ends - starts).max()))
        windows = x.take(axis, call.graph.constant(places.minimum(ends[:, None] - 1)))
        x = windows.gather(axis + 1, windows.argmax(axis + 1)).squeeze([axis + 1])
    return [x]


def _resample(
    call: Call, x: Value, axis: int, resize: Callable[[torch.Tensor], torch.Tensor]
) -> Value:
    """Resizing is linear along each axis, so PyTorch's result for the identity is its matrix."""
    length = call.sizes.fixed(x.shape[axis])
    matrix = resize(torch.eye(length))
    count = matrix.shape[1]
    if not bool((matrix.amax(0) == 1).all() and (matrix.count_nonzero(0) == 1).all()):
        return x.move(axis, -1).matmul(call.graph.constant(matrix)).move(-1, axis)
    sources = matrix.argmax(0)
    if count % length or not torch.equal(sources, torch.arange(count) // (count // length)):
        return x.take(axis, call.graph.constant(sources))
    copies = x.unsqueeze(axis + 1)
    return copies.broadcast(copies.with_size(axis + 1, count // length)).reshape(
        x.with_size(axis, count)
    )


def _adaptive_average_pool(axes: int, call: Call, input: Value, output_size: Any) -> Value:
    x, last = input, range(input.rank - axes, input.rank)
    if all(call.shape[axis] == 1 for axis in last):
        return x.reduce("mean", last)
    lengths, counts = (
        [call.sizes.fixed(shape[axis]) for axis in last] for shape in (x.shape, call.shape)
    )
    if axes > 1 and all(length % count == 0 for length, count in zip(lengths, counts, strict=True)):
        size = [length // count for length, count in zip(lengths, counts, strict=True)]
        return x if set(size) == {1} else _pool(call, x, "average", size, size, [0] * axes)
    for axis, count in zip(last, counts, strict=True):
        x = _resample(call, x, axis, partial(functional.adaptive_avg_pool1d, output_size=count))
    return x


@function(functional.interpolate)
def interpolate(
    call: Call, input: Value, size: Any = None, scale_factor: Any = None, *rest: Any, **options: Any
) -> Value:
    x, axes = input, input.rank - 2
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * axes

    def resize(nth: int, identity: torch.Tensor) -> torch.Tensor:
        # Other axes of size 1 would take other paths through some kernels.
        lines = identity.reshape(
            1, len(identity), *(len(identity) if it == nth else 1 for it in range(axes))
        )
        lines = lines.expand(-1, -1, *(-1 if it == nth else 2 for it in range(axes)))
        if size is None:
            wanted = None, [factors[it] if it == nth else 1.0 for it in range(axes)]
        else:
            wanted = (
                [call.sizes.fixed(call.shape[2 + it]) if it == nth else 2 for it in range(axes)],
                None,
            )  # type: ignore[assignment]
        resized: torch.Tensor = functional.interpolate(lines, *wanted, *rest, **options)
        return resized[(0, slice(None), *(slice(None) if it == nth else 0 for it in range(axes)))]

    for nth in reversed(range(axes)):
        x = _resample(call, x, 2 + nth, partial(resize, nth))
    return x


for _axes in (2, 3):
    OPERATORS[f"max_pool{_axes}d_with_indices"] = partial(_max_pool, _axes)
    OPERATORS[f"avg_pool{_axes}d"] = partial(_average_pool, _axes)
    OPERATORS[f"adaptive_max_pool{_axes}d"] = _adaptive_max_pool
for _axes in (1, 2, 3):
    FUNCTIONS[getattr(functional, f"adaptive_avg_pool{_axes}d")] = partial(
        _adaptive_average_pool, _axes
    )
