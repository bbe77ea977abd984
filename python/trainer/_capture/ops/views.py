"""Operations that move elements without changing them."""

from collections.abc import Sequence
from typing import Any

from ..graph import Value
from ..problems import Unsupported
from ..sizes import Size, floor_divide
from .rules import Call, operator


@operator(
    "view _unsafe_view _reshape_alias squeeze unsqueeze view_copy prims.collapse_view "
    "prims.split_dim"
)
def reshape(call: Call, x: Value, *_: Any) -> Value:
    if call.dtype != x.dtype:
        raise Unsupported("a view as another dtype cannot be captured")
    return x.reshape(call.shape)


@operator("alias detach clone lift_fresh lift_fresh_copy prims.view_of")
def alias(_: Call, x: Value) -> Value:
    return x


@operator("expand")
def expand(call: Call, x: Value, *_: Any) -> Value:
    return x.broadcast(call.shape)


@operator("prims.broadcast_in_dim")
def broadcast_in_dim(call: Call, x: Value, shape: Sequence[Size], axes: list[int]) -> Value:
    sizes = [x.shape[axes.index(axis)] if axis in axes else 1 for axis in range(len(shape))]
    return x.reshape(sizes).broadcast(call.shape)


@operator("permute")
def permute(_: Call, x: Value, dims: list[int]) -> Value:
    return x.permute([x.axis(dim) for dim in dims])


@operator("transpose t")
def transpose(_: Call, x: Value, one: int = 0, other: int = -1) -> Value:
    return x.transpose(one, other)


def _position(call: Call, x: Value, axis: int, index: Size) -> Size:
    """PyTorch has guarded the same comparisons."""
    size, hint = x.shape[axis], call.sizes.hint
    index = index + size if hint(index) < 0 else index
    return 0 if hint(index) < 0 else size if hint(index) > hint(size) else index


@operator("slice")
def slice_(
    call: Call, x: Value, dim: int = 0, start: Size = None, _: Size = None, step: Size = 1
) -> Value:
    axis = x.axis(dim)
    start = _position(call, x, axis, 0 if start is None else start)
    return x.slice(axis, start, call.shape[axis], call.sizes.fixed(step))


@operator("select")
def select(call: Call, x: Value, dim: int, index: Size) -> Value:
    axis = x.axis(dim)
    return x.slice(axis, _position(call, x, axis, index), 1).squeeze([axis])


@operator("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def split(call: Call, x: Value, _: Any, dim: int = 0) -> list[Value]:
    axis = x.axis(dim)
    sizes = [shape[axis] for shape in call.shapes]
    return [x.slice(axis, sum(sizes[:nth]), size) for nth, size in enumerate(sizes)]


@operator("unbind")
def unbind(call: Call, x: Value, dim: int = 0) -> list[Value]:
    return [select(call, x, dim, index) for index in range(len(call.shapes))]


@operator("unfold")
def unfold(call: Call, x: Value, dim: int, size: Size, step: Size) -> Value:
    axis, graph = x.axis(dim), call.graph
    windows = call.shape[axis]
    if size == step:
        cut = x.slice(axis, 0, windows * size)
        cut = cut.reshape([*x.shape[:axis], windows, size, *x.shape[axis + 1 :]])
    else:
        cut = x.take(axis, graph.arange(windows).unsqueeze(1) * step + graph.arange(size))
    return cut.move(axis + 1, -1)


@operator("diagonal")
def diagonal(call: Call, x: Value, offset: int = 0, one: int = 0, other: int = 1) -> Value:
    last = [x.axis(one), x.axis(other)]
    x = x.permute([*(axis for axis in range(x.rank) if axis not in last), *last])
    *leading, rows, columns = x.shape
    start = offset if offset >= 0 else -offset * columns
    flat = x.reshape([*leading, rows * columns])
    return flat.take(len(leading), call.graph.arange(call.shape[-1]) * (columns + 1) + start)


@operator("cat")
def cat(call: Call, parts: list[Value], dim: int = 0) -> Value:
    # An empty vector may stand beside tensors of any rank.
    parts = [part.cast(call.dtype) for part in parts if part.rank == len(call.shape)]
    return call.graph.concat(parts, parts[0].axis(dim))


@operator("stack")
def stack(call: Call, parts: list[Value], dim: int = 0) -> Value:
    axis = dim % len(call.shape)
    return cat(call, [part.unsqueeze(axis) for part in parts], axis)


@operator("flip")
def flip(_: Call, x: Value, dims: list[int]) -> Value:
    for axis in map(x.axis, dims):
        x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@operator("roll")
def roll(call: Call, x: Value, shifts: list[Size], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return roll(call, x.reshape([x.count]), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, map(x.axis, dims), strict=True):
        size = x.shape[axis]
        moved = shift - size * floor_divide(shift, size)
        x = call.graph.concat(
            [x.slice(axis, size - moved, moved), x.slice(axis, 0, size - moved)], axis
        )
    return x


@operator("repeat")
def repeat(_: Call, x: Value, times: list[Size]) -> Value:
    x = x.reshape([1] * (len(times) - x.rank) + list(x.shape))
    for axis, count in enumerate(times):
        if count != 1:
            copies = x.unsqueeze(axis)
            x = copies.broadcast(copies.with_size(axis, count)).reshape(
                x.with_size(axis, count * x.shape[axis])
            )
    return x


@operator("constant_pad_nd")
def pad(call: Call, x: Value, widths: list[Size], value: float = 0) -> Value:
    for nth in range(len(widths) // 2):
        axis, ends = x.rank - 1 - nth, widths[2 * nth : 2 * nth + 2]
        cuts = [-end if call.sizes.is_negative(end) else 0 for end in ends]
        x = x.slice(axis, cuts[0], x.shape[axis] - sum(cuts))
        x = x.pad(axis, ends[0] + cuts[0], ends[1] + cuts[1], value)
    return x


@operator("slice_scatter")
def slice_scatter(
    call: Call,
    x: Value,
    part: Value,
    dim: int = 0,
    start: Size = None,
    _: Size = None,
    step: int = 1,
) -> Value:
    axis = x.axis(dim)
    return replace_slice(x, axis, _position(call, x, axis, start or 0), step, part)


@operator("select_scatter")
def select_scatter(call: Call, x: Value, part: Value, dim: int, index: Size) -> Value:
    return slice_scatter(call, x, part.unsqueeze(x.axis(dim)), dim, index)


def replace_slice(x: Value, axis: int, start: Size, step: int, part: Value) -> Value:
    count = part.shape[axis]
    end = start + (count - 1) * step + 1
    if step == 1:
        ends = x.slice(axis, 0, start), x.slice(axis, end, x.shape[axis] - end)
        return x.graph.concat([ends[0], part, ends[1]], axis)

    def spread(values: Value) -> Value:
        apart = values.unsqueeze(axis + 1).pad(axis + 1, 0, step - 1)
        apart = apart.reshape(values.with_size(axis, count * step)).slice(axis, 0, end - start)
        return apart.pad(axis, start, x.shape[axis] - end)

    marks = x.graph.full([count if other == axis else 1 for other in range(x.rank)], 1)
    return spread(marks).truth().select(spread(part), x)
