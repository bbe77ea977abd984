"""Reading and writing by index."""

from collections.abc import Sequence
from typing import Any

from ..._batches import INT, UINT8
from ..graph import Operand, Value, broadcast_shape
from ..problems import Unsupported
from ..sizes import Size, product
from .rules import Call, operator


@operator("embedding")
def embedding(
    _: Call,
    weight: Value,
    indices: Value,
    padding: int = -1,
    scales: bool = False,
    sparse: bool = False,
) -> Value:
    if scales:
        raise Unsupported("`scale_grad_by_freq` cannot be captured")
    rows = weight.take(0, indices)
    if padding < 0 or not rows.is_differentiable:
        return rows
    return indices.unsqueeze(indices.rank).compare("eq", padding).select(rows.detach(), rows)


@operator("index_select")
def index_select(call: Call, x: Value, dim: int, indices: Value) -> Value:
    return x.take(x.axis(dim), indices).reshape(call.shape)


@operator("gather")
def gather(_: Call, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    for axis, size in enumerate(indices.shape):
        if axis != x.axis(dim):
            x = x.slice(axis, 0, size)
    return x.gather(x.axis(dim), indices)


def _counts_through(indices: Value, size: Size) -> bool:
    """Whether it is an `arange(size)` that lies along one axis."""
    is_line = sum(it != 1 for it in indices.shape) <= 1
    while indices.op in ("reshape", "broadcast") and indices.inputs[0].count == indices.count:
        indices = indices.inputs[0]
    return is_line and indices.op == "arange" and indices.shape == (size,)


def _flat(indices: Sequence[Value], sizes: Sequence[Size]) -> Value:
    """One index into the axes together. One that is out of its own range is out of that."""
    flat, is_outside = None, None
    for own, size in zip(indices, sizes, strict=True):
        if not _counts_through(own, size):
            own = own.compare("lt", 0).select(own + size, own)
            wrong = own.compare("lt", 0).binary("maximum", own.compare("ge", size))
            is_outside = wrong if is_outside is None else is_outside.binary("maximum", wrong)
        flat = own if flat is None else flat * size + own
    assert flat is not None
    return flat if is_outside is None or len(sizes) == 1 else is_outside.select(-1, flat)


def _indexed_first(
    x: Value, indices: Sequence[Value | None]
) -> tuple[list[int], list[Value], list[int]]:
    """The axes that are indexed, their indices, and the other axes."""
    axes = [axis for axis, own in enumerate(indices) if own is not None]
    given = [own for own in indices if own is not None]
    return axes, given, [axis for axis in range(x.rank) if axis not in axes]


@operator("index _unsafe_index")
def index(call: Call, x: Value, indices: list[Value | None]) -> Value:
    axes, given, others = _indexed_first(x, indices)
    if any(own.dtype != INT for own in given):
        raise Unsupported(
            "indexing by a mask gives a shape that depends on values; use `torch.where`"
        )
    picked = broadcast_shape(given)
    # The indices' shape stands where their axes were, if those are neighbours.
    place = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    sizes, rest = [x.shape[axis] for axis in axes], [x.shape[axis] for axis in others]
    x = x.permute([*others[:place], *axes, *others[place:]])
    first = given[0]
    # As in `x[arange(batch), positions]`, which mixes no samples.
    if (
        place == 0
        and len(given) > 1
        and _counts_through(first, sizes[0])
        and (first.rank == len(picked) and first.shape[0] == picked[0] == sizes[0])
    ):
        within = _flat(given[1:], sizes[1:])
        rows = x.reshape([sizes[0], product(sizes[1:]), *rest])
        if within.rank < len(picked) or within.shape[0] == 1:
            return rows.take(1, within.reshape(picked[1:])).reshape(call.shape)
        within = within.reshape([sizes[0], product(picked[1:]), *[1] * len(rest)])
        return rows.gather(1, within.broadcast([*within.shape[:2], *rest])).reshape(call.shape)
    if len(given) == 1 and _counts_through(first, sizes[0]):
        return x.reshape(call.shape)
    merged = x.reshape([*rest[:place], product(sizes), *rest[place:]])
    return merged.take(place, _flat(given, sizes))


def _scattered(x: Value, axis: int, indices: Value, source: Value, adds: bool) -> Value:
    """Each place of `x` looks through all the indices, shaped as `source`. The last wins."""
    places = x.positions(axis).unsqueeze(1)
    hits = indices.unsqueeze(axis).compare("eq", places)
    if adds:
        return x + hits.select(source.unsqueeze(axis), 0).reduce(
            "sum", [axis + 1], keep=False
        ).cast(x.dtype)
    numbers = hits.select(hits.positions(axis + 1).float() + 1, 0).reduce(
        "max", [axis + 1], keep=False
    )
    winners = (numbers - 1).unary("relu").cast(INT).broadcast(x.shape)
    return numbers.truth().select(source.gather(axis, winners), x)


@operator("scatter")
def scatter(
    call: Call, x: Value, dim: int, indices: Value, source: Operand, reduce: str | None = None
) -> Value:
    axis = x.axis(dim)
    if reduce not in (None, "add") or call.sizes.differ(
        indices.with_size(axis, 1), x.with_size(axis, 1)
    ):
        raise Unsupported("`scatter` is captured only where it sets or adds along whole rows")
    source = call.graph.operand(source, x.dtype)
    for own, size in enumerate(indices.shape[: source.rank]):
        source = source.slice(own, 0, size)
    return _scattered(x, axis, indices, source.broadcast(indices.shape), reduce == "add")


@operator("scatter_add")
def scatter_add(call: Call, *arguments: Any) -> Value:
    return scatter(call, *arguments, reduce="add")  # type: ignore[misc]


@operator("index_put _unsafe_index_put _index_put_impl")
def index_put(
    _: Call, x: Value, indices: list[Value | None], source: Value, adds: bool = False, *__: bool
) -> Value:
    axes, given, others = _indexed_first(x, indices)
    source = source.cast(x.dtype)
    if given[0].dtype == UINT8:
        after = x.rank - axes[0] - given[0].rank
        if len(given) > 1 or product(source.shape[: max(source.rank - after, 0)]) != 1:
            raise Unsupported(
                "writing a tensor through a mask cannot be captured; use `torch.where`"
            )
        source = source.reshape(source.shape[max(source.rank - after, 0) :])
        return (
            given[0]
            .reshape([*given[0].shape, *[1] * after])
            .select(x + source if adds else source, x)
        )
    picked = broadcast_shape(given)
    place = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    sizes, rest = [x.shape[axis] for axis in axes], [x.shape[axis] for axis in others]
    order = [*others[:place], *axes, *others[place:]]
    arranged = x.permute(order)
    whole = [*rest[:place], *picked, *rest[place:]]
    source = source.reshape(source.shape[max(source.rank - len(whole), 0) :]).broadcast(whole)
    source = source.reshape([*rest[:place], product(picked), *rest[place:]])
    flat = _flat(given, sizes).broadcast(picked)
    flat = flat.reshape([*[1] * place, product(picked), *[1] * (len(rest) - place)])
    merged = arranged.reshape([*rest[:place], product(sizes), *rest[place:]])
    written = _scattered(merged, place, flat, source, adds).reshape(arranged.shape)
    return written.permute([order.index(axis) for axis in range(x.rank)])
