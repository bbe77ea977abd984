"""Layers with PyTorch's variable names, layouts and initial values.

`load_state_dict` therefore takes the weights. Input sizes are inferred, and a name used
twice shares its weights.
"""

import math
from typing import TypeAlias

from . import init
from .value import Value

Size: TypeAlias = int | tuple[int, int]
"""`(vertical, horizontal)`, or one number for both."""

_NORM_EPSILON = 1e-5
_BATCH_NORM_MOMENTUM = 0.1


def linear(x: Value, name: str, outputs: int) -> Value:
    """`nn.Linear` on the last axis, with `<name>.weight` and `<name>.bias`."""
    return x.graph.apply("linear", x, *_weight_and_bias(x, name, outputs, x.shape[-1]))


def conv2d(
    x: Value,
    name: str,
    channels: int,
    kernel: Size,
    *,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Value:
    """`nn.Conv2d` on `[n, c, h, w]`, with `<name>.weight` and `<name>.bias`."""
    return x.graph.apply(
        "conv2d",
        x,
        *_weight_and_bias(x, name, channels, x.shape[1] // groups, *_pair(kernel)),
        stride=_pair(stride),
        padding=_pair(padding),
        dilation=_pair(dilation),
        groups=groups,
    )


def conv_transpose2d(
    x: Value,
    name: str,
    channels: int,
    kernel: Size,
    *,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Value:
    """`nn.ConvTranspose2d` on `[n, c, h, w]`, with `<name>.weight` and `<name>.bias`."""
    shape = (x.shape[1], channels // groups, *_pair(kernel))
    return x.graph.apply(
        "conv_transpose2d",
        x,
        *_weight_and_bias(x, name, *shape, outputs=channels),
        stride=_pair(stride),
        padding=_pair(padding),
        output_padding=_pair(output_padding),
        dilation=_pair(dilation),
        groups=groups,
    )


def max_pool2d(x: Value, size: Size, *, stride: Size | None = None, padding: Size = 0) -> Value:
    """`nn.MaxPool2d`. The stride defaults to the kernel size."""
    return _pool2d(x, "max", size, stride, padding)


def avg_pool2d(x: Value, size: Size, *, stride: Size | None = None, padding: Size = 0) -> Value:
    """`nn.AvgPool2d`. The stride defaults to the kernel size."""
    return _pool2d(x, "average", size, stride, padding)


def embedding(indices: Value, name: str, rows: int, width: int) -> Value:
    """`nn.Embedding`: a row of `<name>.weight` for each int64 index."""
    weight = indices.graph.parameter(f"{name}.weight", (rows, width), init.Normal(0, 1))
    return weight.take(0, indices)


def batch_norm(x: Value, name: str) -> Value:
    """`nn.BatchNorm1d` or `nn.BatchNorm2d` on `[n, c, ..]`.

    Training uses the micro-batch's own statistics and updates the running ones, which the other
    modes use.
    """
    graph, channels = x.graph, x.shape[1]
    mean, variance = f"{name}.running_mean", f"{name}.running_var"
    steps = f"{name}.num_batches_tracked"
    affine = _scale_and_shift(x, name, channels)
    running = (
        graph.buffer(mean, [channels], init.Constant(0)),
        graph.buffer(variance, [channels], init.Constant(1)),
    )
    graph.buffer(steps, [], init.Count())
    if not graph.is_training:
        return graph.apply("batch_norm", x, *affine, *running, epsilon=_NORM_EPSILON)

    axes = (0, *range(2, len(x.shape)))
    values = math.prod(x.shape) // channels
    # One value has no variance, so such a micro-batch does not update the running statistics.
    say, bessel = (x.shape[0], values / (values - 1)) if values > 1 else (0, 1)
    graph.update_average(mean, x.mean(*axes), say, _BATCH_NORM_MOMENTUM)
    graph.update_average(variance, x.variance(*axes) * bessel, say, _BATCH_NORM_MOMENTUM)
    graph.update_count(steps)
    return graph.apply("batch_norm", x, *affine, epsilon=_NORM_EPSILON)


def layer_norm(x: Value, name: str) -> Value:
    """`nn.LayerNorm` on the last axis, with `<name>.weight` and `<name>.bias`."""
    affine = _scale_and_shift(x, name, x.shape[-1])
    return x.graph.apply("layer_norm", x, *affine, epsilon=_NORM_EPSILON)


def dropout(x: Value, probability: float) -> Value:
    """`nn.Dropout`: it acts in training only."""
    if not x.graph.is_training or probability == 0:
        return x
    return x.graph.apply("dropout", x, probability=probability)


def attention(queries: Value, keys: Value, values: Value, *, causal: bool = False) -> Value:
    """`scaled_dot_product_attention` of `[.., q, d]` to keys and values `[.., k, d]`."""
    return queries.graph.apply("attention", queries, keys, values, causal=causal)


def _pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _pool2d(x: Value, function: str, size: Size, stride: Size | None, padding: Size) -> Value:
    stride = size if stride is None else stride
    window = {"size": _pair(size), "stride": _pair(stride), "padding": _pair(padding)}
    return x.graph.apply("pool2d", x, function=function, **window)


def _weight_and_bias(x: Value, name: str, *shape: int, outputs: int = 0) -> tuple[Value, Value]:
    start = init.fan_in(math.prod(shape[1:]))
    return (
        x.graph.parameter(f"{name}.weight", shape, start),
        x.graph.parameter(f"{name}.bias", [outputs or shape[0]], start),
    )


def _scale_and_shift(x: Value, name: str, size: int) -> tuple[Value, Value]:
    return (
        x.graph.parameter(f"{name}.weight", [size], init.Constant(1)),
        x.graph.parameter(f"{name}.bias", [size], init.Constant(0)),
    )
