"""Operations that make tensors, random ones among them."""

from typing import Any

import torch
from torch.nn import functional

from ..._batches import FLOAT, INT
from ..graph import Operand, Value
from ..sizes import Size
from .reductions import sorting_order
from .rules import OPERATORS, Call, function, operator

# Each one's result is a draw. The check records them in PyTorch, and gives the graph the same.
RANDOM = {
    *[
        "bernoulli",
        "uniform",
        "normal",
        "rand",
        "rand_like",
        "randn",
        "randn_like",
        "randint",
        "randint_like",
    ],
    *["exponential", "randperm", "native_dropout"],
}


@operator("zeros zeros_like new_zeros zero empty empty_like new_empty")
@operator("empty_strided new_empty_strided empty_permuted")
def zeros(call: Call, *_: Any) -> Value:
    return call.graph.full(call.shape, 0, call.dtype)


@operator("ones ones_like new_ones")
def ones(call: Call, *_: Any) -> Value:
    return call.graph.full(call.shape, 1, call.dtype)


@operator("full full_like new_full fill scalar_tensor")
def full(call: Call, *arguments: Any) -> Value:
    return convert(call, call.graph.operand(arguments[-1], _own_dtype(call, arguments[-1])))


def _own_dtype(call: Call, operand: Operand) -> str:
    if isinstance(operand, Value):
        return operand.dtype
    return FLOAT if call.torch_dtype == torch.bool and operand not in (0, 1) else call.dtype


@operator("_to_copy prims.convert_element_type")
def convert(call: Call, x: Value, *_: Any) -> Value:
    is_bit = x.as_number() in (0, 1) and x.dtype == call.dtype
    return (
        x.truth() if call.torch_dtype == torch.bool and not is_bit else x.cast(call.dtype)
    ).broadcast(call.shape)


@operator("copy")
def copy(call: Call, _: Value, source: Value, *__: Any) -> Value:
    if not isinstance(source, Value):
        return full(call, source)
    return convert(call, source.reshape(source.shape[max(source.rank - len(call.shape), 0) :]))


@operator("arange")
def arange(call: Call, *bounds: Size) -> Value:
    start, step = (0, 1) if len(bounds) == 1 else (bounds[0], (*bounds, 1)[2])
    return call.graph.arange(call.shape[0]).cast(call.dtype) * step + start


@operator("eye")
def eye(call: Call, *_: Any) -> Value:
    rows, columns = map(call.graph.arange, call.shape)
    return rows.unsqueeze(1).compare("eq", columns).cast(call.dtype)


@operator("rand rand_like")
def rand(call: Call, *_: Any) -> Value:
    return call.graph.drawn(call.graph.random("uniform", call.shape))


@operator("randn randn_like")
def randn(call: Call, *_: Any) -> Value:
    return call.graph.drawn(call.graph.random("normal", call.shape))


@operator("uniform")
def uniform(call: Call, _: Value, low: float = 0, high: float = 1) -> Value:
    return call.graph.drawn(call.graph.random("uniform", call.shape) * (high - low) + low)


@operator("normal")
def normal(call: Call, mean: Operand, deviation: Operand = 1, *_: Any) -> Value:
    # PyTorch passes no gradient through it.
    return call.graph.drawn((call.graph.random("normal", call.shape) * deviation + mean).detach())


OPERATORS["normal_"] = lambda call, _, mean=0, deviation=1: normal(call, mean, deviation)


@operator("bernoulli")
def bernoulli(call: Call, x: Value, probability: Operand = None) -> Value:
    draws = call.graph.random("uniform", call.shape)
    return call.graph.drawn(
        draws.compare("lt", x if probability is None else probability).cast(call.dtype)
    )


OPERATORS["bernoulli_"] = lambda call, x, probability=0.5: bernoulli(call, x, probability)


@operator("exponential")
def exponential(call: Call, _: Value, rate: float = 1) -> Value:
    # Never 0, whose logarithm Gumbel noise would take.
    above_zero = call.graph.random("uniform", call.shape).binary("maximum", 2**-25)
    return call.graph.drawn(above_zero.unary("log") / -rate)


@operator("randint")
def randint(call: Call, *arguments: Any) -> Value:
    low, high = (0, *arguments[:-1])[-2:]
    draws = (call.graph.random("uniform", call.shape) * (high - low)).unary("floor").cast(INT)
    return call.graph.drawn((draws.binary("minimum", high - low - 1) + low).cast(call.dtype))


OPERATORS["randint_like"] = lambda call, _, *bounds: randint(call, *bounds, None)


@operator("randperm")
def randperm(call: Call, _: Size) -> Value:
    return call.graph.drawn(sorting_order(call.graph.random("uniform", call.shape)))


def dropped(x: Value, probability: float) -> Value:
    if probability in (0, 1) or x.count == 0:
        return x * (1 - probability)
    return x.graph.drawn(x.apply("dropout", probability=probability, stream=len(x.graph.draws)))


@function(functional.dropout)
def dropout(
    call: Call, input: Value, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Value:
    result = dropped(input, p if training else 0)
    if inplace:
        call.writes.append((input, result))
    return result


@operator("native_dropout")
def native_dropout(_: Call, x: Value, probability: float, is_training: bool | None) -> list[Value]:
    return [dropped(x, 0 if is_training is False else probability)]
