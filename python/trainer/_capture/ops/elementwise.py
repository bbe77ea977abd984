"""Functions of each element. At a kink each has PyTorch's gradient."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..._batches import FLOAT, INT, UINT8
from ..graph import Operand, Value
from ..problems import Unsupported
from ..sizes import varies
from .rules import OPERATORS, Call, R, Rule, operator


def pointwise(names: str) -> Callable[[R], R]:
    """For a rule that takes no call, and whose tensors have the result's type."""

    def register(rule: R) -> R:
        def promoted(call: Call, first: Operand, *rest: Any, **options: Any) -> Value:
            others = (it.cast(call.dtype) if isinstance(it, Value) else it for it in rest)
            result: Value = rule(call.graph.operand(first, call.dtype), *others, **options)
            return (result.truth() if call.torch_dtype == torch.bool else result).broadcast(
                call.shape
            )

        operator(names)(promoted)
        return rule

    return register


def _unary(name: str, x: Value) -> Value:
    return x.unary(name)


for _name in ["exp", "log", "sqrt", "sin", "cos", "erf", "tanh", "sigmoid"]:
    pointwise(_name)(partial(_unary, _name))


def _absolute(x: Value) -> Value:
    return x.unary("abs") if x.dtype == FLOAT else x.binary("maximum", -x)


def floor(x: Value) -> Value:
    return x.unary("floor") if x.dtype == FLOAT else x


def _truncate(x: Value) -> Value:
    return x.compare("lt", 0).select(-floor(-x), floor(x))


def _near_zero(x: Value, series: Callable[[Value], Value], exact: Value) -> Value:
    """Where the plain formula would cancel."""
    is_small = x.unary("abs").compare("lt", 0.01)
    return is_small.select(series(is_small.select(x, 0)), exact)


def _expm1(x: Value) -> Value:
    return _near_zero(x, lambda x: x * (x * (x / 6 + 0.5) + 1), x.unary("exp") - 1)


def _log1p(x: Value) -> Value:
    return _near_zero(x, lambda x: x * (x * (x / 3 - 0.5) + 1), (x + 1).unary("log"))


@pointwise("round")
def round_(x: Value, decimals: int = 0) -> Value:
    if x.dtype != FLOAT:
        return x
    scale = 10.0**decimals
    x = x * scale
    below = floor(x)
    is_odd = (below - floor(below / 2) * 2).truth()
    is_up = is_odd.select((x - below).compare("ge", 0.5), (x - below).compare("gt", 0.5))
    return (below + is_up.float()) / scale


@pointwise("div")
def divide(x: Value, other: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return x / x.beside(other)
    other = x.beside(other)
    if rounding_mode == "floor":
        return _floor_divide(x, other)
    size = _floor_divide(_absolute(x), _absolute(other))
    return x.compare("lt", 0).compare("ne", other.compare("lt", 0)).select(-size, size)


def _floor_divide(x: Value, divisor: Value) -> Value:
    if x.dtype == FLOAT:
        return floor(x / divisor)
    x, divisor = x.cast(INT), divisor.cast(INT)
    quotient = x.beside(0)
    # Only floats divide, and each round gets 22 more bits right.
    for _ in range(3):
        quotient += floor((x - quotient * divisor).float() / divisor.float()).cast(INT)
    rest, sign = x - quotient * divisor, divisor.unary("sign").cast(INT)
    is_short = (rest * sign).compare("ge", divisor * sign).cast(INT)
    return quotient + is_short - (rest * sign).compare("lt", 0).cast(INT)


@pointwise("pow")
def power(x: Value, exponent: Operand) -> Value:
    if x.dtype == FLOAT:
        return x.binary("pow", exponent)
    if not isinstance(exponent, int):
        raise Unsupported("an integer to the power of a tensor cannot be captured; use floats")
    return math.prod([x] * exponent, start=x.beside(1))


def _slope_at_bound(bound: Any) -> float:
    """It differs between releases of PyTorch."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros([], requires_grad=True, device="cpu")
        return torch.autograd.grad(x.clamp(min=bound), x)[0].item()


_SLOPES_AT_BOUND = {False: _slope_at_bound(0), True: _slope_at_bound(torch.zeros([], device="cpu"))}


@pointwise("clamp")
def clamp(x: Value, least: Operand = None, most: Operand = None) -> Value:
    for bound, beyond, extremum in (least, "l", "maximum"), (most, "g", "minimum"):
        if bound is not None:
            slope = _SLOPES_AT_BOUND[isinstance(bound, Value)]
            if slope == 0.5 or not x.is_differentiable:
                x = x.binary(extremum, bound)
            else:
                x = x.compare(beyond + ("t" if slope else "e"), bound).select(x.beside(bound), x)
    return x


@pointwise("hardtanh")
def hardtanh(x: Value, least: float = -1, most: float = 1) -> Value:
    x = (
        x.unary("relu")
        if least == 0 and x.dtype == FLOAT
        else x.compare("le", least).select(least, x)
    )
    return x.compare("ge", most).select(most, x)


@pointwise("elu")
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    is_positive = x.compare("gt", 0)
    return is_positive.select(x, _expm1(is_positive.select(0, x) * input_scale) * alpha) * scale


@pointwise("softplus")
def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    smooth = (x * beta).unary("softplus") / beta
    return smooth if threshold == 20 else (x * beta).compare("gt", threshold).select(x, smooth)


@operator("log_sigmoid_forward")
def log_sigmoid(_: Call, x: Value) -> list[Value]:
    return [-(-x).unary("softplus")]


@operator("where")
def where(call: Call, condition: Value, *branches: Operand) -> Value:
    return condition.select(*(call.graph.operand(it, call.dtype) for it in branches))


@operator("masked_fill")
def masked_fill(call: Call, x: Value, mask: Value, value: Operand) -> Value:
    return where(call, mask, value, x)


def _is_float(operand: Operand) -> bool:
    if isinstance(operand, Value):
        return operand.dtype == FLOAT
    return not operand.is_integer if varies(operand) else isinstance(operand, float)


def _compare(function: str, call: Call, x: Value, other: Operand) -> Value:
    # LayerDrop at a rate of 0 asks this of a draw, and branches on the answer.
    if x.attributes.get("distribution") == "uniform" and other == 0 and function in ("lt", "ge"):
        return call.graph.full(call.shape, function == "ge", UINT8)
    is_same = isinstance(other, Value) and other.dtype == x.dtype
    dtype = x.dtype if is_same else FLOAT if _is_float(x) or _is_float(other) else INT
    return x.cast(dtype).compare(function, call.graph.operand(other, dtype))


for _name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    OPERATORS[_name] = partial(_compare, _name)


def _logical(combine: Rule, call: Call, *operands: Operand) -> Value:
    if call.torch_dtype != torch.bool:
        raise Unsupported("bitwise operations on integers cannot be captured")
    bits = (
        it.truth() if isinstance(it, Value) else call.graph.scalar(bool(it), UINT8)
        for it in operands
    )
    result: Value = combine(*bits)
    return result


_LOGIC: dict[str, Rule] = {
    "not": lambda x: x.compare("eq", 0),
    "and": lambda x, other: x.binary("minimum", other),
    "or": lambda x, other: x.binary("maximum", other),
    "xor": lambda x, other: x.compare("ne", other),
}
for _name, _formula in _LOGIC.items():
    operator(f"logical_{_name} bitwise_{_name}")(partial(_logical, _formula))

OPERATORS["isnan"] = lambda _, x: x.compare("ne", x)
OPERATORS["isinf"] = lambda _, x: x.unary("abs").compare("eq", math.inf)
OPERATORS["isposinf"] = lambda _, x: x.float().compare("eq", math.inf)
OPERATORS["isneginf"] = lambda _, x: x.float().compare("eq", -math.inf)


_FORMULAS: dict[str, Rule] = {
    "neg": lambda x: -x,
    "abs": _absolute,
    "sign sgn": lambda x: x.unary("sign"),
    "relu": lambda x: x.unary("relu") if x.dtype == FLOAT else x.binary("maximum", 0),
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "trunc": _truncate,
    "frac": lambda x: x - _truncate(x),
    "rsqrt": lambda x: 1 / x.unary("sqrt"),
    "reciprocal": lambda x: 1 / x,
    "expm1": _expm1,
    "log1p": _log1p,
    "exp2": lambda x: (x * math.log(2)).unary("exp"),
    "log2": lambda x: x.unary("log") / math.log(2),
    "log10": lambda x: x.unary("log") / math.log(10),
    "erfc": lambda x: 1 - x.unary("erf"),
    "tan": lambda x: x.unary("sin") / x.unary("cos"),
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) / 2,
    "cosh": lambda x: (x.unary("exp") + (-x).unary("exp")) / 2,
    "add": lambda x, other, alpha=1: x + other * alpha,
    "sub": lambda x, other, alpha=1: x - other * alpha,
    "rsub": lambda x, other, alpha=1: x.beside(other) - x * alpha,
    "mul": lambda x, other: x * other,
    "maximum": lambda x, other: x.binary("maximum", other),
    "minimum": lambda x, other: x.binary("minimum", other),
    "lerp": lambda x, end, weight: x + (end - x) * weight,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "silu": lambda x: x * x.unary("sigmoid"),
    "mish": lambda x: x * x.unary("softplus").unary("tanh"),
    "gelu": lambda x, approximate="none": x.apply("gelu", approximate=approximate == "tanh"),
    "leaky_relu _prelu_kernel": lambda x, slope=0.01: x.compare("gt", 0).select(x, x * slope),
    "threshold": lambda x, threshold, value: x.compare("le", threshold).select(value, x),
    "hardsigmoid": lambda x: hardtanh(x * (1 / 6) + 0.5, 0, 1),
    "hardswish": lambda x: x * hardtanh(x * (1 / 6) + 0.5, 0, 1),
    "celu": lambda x, alpha=1: elu(x, alpha, 1, 1 / alpha),
    "clamp_min": lambda x, least: clamp(x, least),
    "clamp_max": lambda x, most: clamp(x, None, most),
    "floor_divide": lambda x, other: _floor_divide(x, x.beside(other)),
    "remainder": lambda x, other: x - _floor_divide(x, x.beside(other)) * other,
    "fmod": lambda x, other: x - divide(x, other, rounding_mode="trunc") * other,
}
for _names, _formula in _FORMULAS.items():
    pointwise(_names)(_formula)
