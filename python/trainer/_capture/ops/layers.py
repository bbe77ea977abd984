"""Matmuls, convolutions, norms and attention."""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from ..._batches import FLOAT
from ..graph import Value
from ..problems import Unsupported
from ..sizes import Size, floor_divide, least, most, product
from .creation import dropped
from .reductions import safe_softmax, softmax
from .rules import Call, function, operator


@operator("mm bmm")
def matmul(_: Call, a: Value, b: Value) -> Value:
    return a.matmul(b)


@operator("addmm baddbmm")
def addmm(_: Call, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    scaled = a.matmul(b) * alpha
    return scaled if beta == 0 else scaled + bias * beta


@operator("mv dot")
def vector_product(_: Call, a: Value, vector: Value) -> Value:
    return (a * vector).reduce("sum", [-1], keep=False)


@function(functional.linear)
def linear(call: Call, input: Value, weight: Value, bias: Value | None = None) -> Value:
    if weight.rank == 2 and weight.count != 0 and (bias is None or bias.shape == weight.shape[:1]):
        return call.graph.add(
            "linear", [input, weight, *([bias] if bias else [])], call.shape, FLOAT
        )
    columns = weight.reshape([product(weight.shape[:-1]), weight.shape[-1]]).transpose()
    result = (
        input.reshape([*input.shape[:-1], 1, input.shape[-1]]).matmul(columns).reshape(call.shape)
    )
    return result + bias if bias else result


@operator("convolution _convolution")
def convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    is_transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
    *_: bool,
) -> Value:
    axes, shape = x.rank - 2, call.shape
    if is_transposed and axes == 3:
        raise Unsupported("ConvTranspose3d cannot be captured")

    def each(values: Sequence[Size], neutral: int) -> tuple[Size, ...]:
        return (neutral,) * (axes == 1) + tuple(values) * (axes // len(values))

    settings = {
        "stride": each(stride, 1),
        "padding": each(padding, 0),
        "dilation": each(dilation, 1),
    }
    if is_transposed:
        settings["output_padding"] = each(output_padding, 0)
    if axes == 1:
        x, weight, shape = x.unsqueeze(2), weight.unsqueeze(2), (*shape[:2], 1, shape[2])
    op = "conv_transpose2d" if is_transposed else "conv3d" if axes == 3 else "conv2d"
    inputs = [x, weight, *([bias] if bias else [])]
    return call.graph.add(op, inputs, shape, FLOAT, groups=groups, **settings).reshape(call.shape)


def _affine(call: Call, size: Size, weight: Value | None, bias: Value | None) -> list[Value]:
    given = zip([weight, bias], [1, 0], strict=True)
    return [it.reshape([size]) if it else call.graph.full([size], neutral) for it, neutral in given]


def _standardized(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return (x - x.reduce("mean", axes)) / (x.reduce("variance", axes) + epsilon).unary("sqrt")


def _per_channel(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x * weight.along(1, x.rank) if weight else x
    return x + bias.along(1, x.rank) if bias else x


@operator("native_layer_norm")
def layer_norm(
    call: Call,
    x: Value,
    shape: Sequence[Size],
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
) -> list[Value]:
    rows = x.reshape([*x.shape[: x.rank - len(shape)], product(shape)])
    inputs = [rows, *_affine(call, product(shape), weight, bias)]
    result = call.graph.add("layer_norm", inputs, rows.shape, FLOAT, epsilon=max(epsilon, 1e-37))
    return [result.reshape(x.shape)]


@function(functional.rms_norm)
def rms_norm(
    _: Call,
    input: Value,
    normalized_shape: Sequence[Size],
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    square = (input * input).reduce("mean", range(-len(normalized_shape), 0))
    result = input / (square + (torch.finfo().eps if eps is None else eps)).unary("sqrt")
    return result * weight if weight else result


@function(functional.group_norm)
def group_norm(
    _: Call,
    input: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    batch, channels, *pixels = input.shape
    groups = input.reshape([batch, num_groups, floor_divide(channels, num_groups), *pixels])
    return _per_channel(
        _standardized(groups, range(2, groups.rank), eps).reshape(input.shape), weight, bias
    )


def _track(
    call: Call, running: Sequence[Value], statistics: Sequence[Value], momentum: float, weight: Size
) -> None:
    for old, statistic in zip(running, statistics, strict=True):
        statistic = statistic.detach().reshape(old.shape)
        new = old * (1 - momentum) + statistic * momentum
        call.graph.running[new] = old, momentum, statistic, weight
        call.writes.append((old, new))


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Size]:
    """As running statistics take them, and the number of values that each is of."""
    count = product(x.shape[axis] for axis in axes)
    return (
        x.reduce("mean", axes),
        x.reduce("variance", axes) * (x.beside(count) / most(count - 1, 1)),
        count,
    )


@function(functional.batch_norm)
def batch_norm(
    call: Call,
    input: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    running = [running_mean, running_var] if running_mean and running_var else []
    if training:
        call.graph.normalized.append(input)
    if training and running:
        mean, variance, count = _moments(input, [0, *range(2, input.rank)])
        # One value has no variance, so such a micro-batch has no say.
        _track(call, running, [mean, variance], momentum, input.shape[0] * least(count - 1, 1))
    inputs = [input, *_affine(call, input.shape[1], weight, bias), *([] if training else running)]
    return call.graph.add("batch_norm", inputs, input.shape, FLOAT, epsilon=max(eps, 1e-37))


@function(functional.instance_norm)
def instance_norm(
    call: Call,
    input: Value,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    weight: Value | None = None,
    bias: Value | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if not use_input_stats:
        return batch_norm(call, input, running_mean, running_var, weight, bias, eps=eps)
    pixels = range(2, input.rank)
    if running_mean and running_var:
        statistics = [it.reduce("mean", [0]) for it in _moments(input, pixels)[:2]]
        _track(call, [running_mean, running_var], statistics, momentum, input.shape[0])
    return _per_channel(_standardized(input, pixels, eps), weight, bias)


@function(functional.scaled_dot_product_attention)
def attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Size = None,
    enable_gqa: bool = False,
) -> Value:
    """In plain operations, which the engine fuses."""

    def for_each_head(x: Value) -> Value:
        if not enable_gqa or x.shape[-3] == query.shape[-3]:
            return x
        copies = x.unsqueeze(x.rank - 2)
        copies = copies.broadcast(copies.with_size(x.rank - 2, query.shape[-3] // x.shape[-3]))
        return copies.reshape(x.with_size(x.rank - 3, query.shape[-3]))

    scores = query.matmul(for_each_head(key).transpose())
    scores *= call.sizes.fixed(query.shape[-1]) ** -0.5 if scale is None else scale
    if is_causal:
        is_seen = scores.positions(scores.rank - 1).compare("le", scores.positions(scores.rank - 2))
        scores += is_seen.select(0, -math.inf)
    if attn_mask:
        scores += attn_mask if attn_mask.dtype == FLOAT else attn_mask.select(0, -math.inf)
    weights = (safe_softmax if attn_mask else softmax)(call, scores, -1)
    return dropped(weights, dropout_p).matmul(for_each_head(value))
