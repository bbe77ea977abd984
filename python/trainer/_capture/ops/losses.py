"""The losses whose decompositions would be slow, or have other gradients."""

import warnings

from torch.nn import _reduction, functional

from ..._batches import FLOAT
from ..graph import Value
from .reductions import log_softmax
from .rules import Call, function, operator

NONE, MEAN, SUM = range(3)
NO_CLASS = -100


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == NONE:
        return losses
    return losses.reduce("mean" if reduction == MEAN else "sum", range(losses.rank), keep=False)


def _against_classes(
    log_probabilities: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    smoothing: float,
) -> Value:
    axis = min(1, log_probabilities.rank - 1)
    if ignored == NO_CLASS:
        target.graph.classes[target] = log_probabilities.shape[axis]
    is_counted = target.compare("ne", ignored)
    classes, counts = is_counted.select(target, 0).cast("int64"), is_counted.float()
    if weight:
        log_probabilities *= weight.along(axis, log_probabilities.rank)
        counts *= weight.take(0, classes)
    scores = log_probabilities.gather(axis, classes.unsqueeze(axis)).squeeze([axis])
    if smoothing:
        scores = (
            scores * (1 - smoothing)
            + log_probabilities.reduce("mean", [axis], keep=False) * smoothing
        )
    losses = is_counted.select(-scores, 0)
    return losses.sum() / counts.sum() if reduction == MEAN else _reduced(losses, reduction)


@operator("nll_loss_forward nll_loss2d_forward")
def nll_loss(
    _: Call, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> list[Value]:
    return [_against_classes(x, target, weight, reduction, ignored, 0)]


@function(functional.cross_entropy)
def cross_entropy(
    call: Call,
    input: Value,
    target: Value,
    weight: Value | None = None,
    size_average: bool | None = None,
    ignore_index: int = NO_CLASS,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    if size_average is not None or reduce is not None:
        with warnings.catch_warnings(action="ignore"):
            reduction = _reduction.legacy_get_string(size_average, reduce)
    axis, how = min(1, input.rank - 1), _reduction.get_enum(reduction)
    log_probabilities = log_softmax(call, input, axis)
    if target.dtype != FLOAT:
        return _against_classes(
            log_probabilities, target, weight, how, ignore_index, label_smoothing
        )
    wanted = target * (1 - label_smoothing) + label_smoothing / input.shape[axis]
    wanted = wanted * weight.along(axis, input.rank) if weight else wanted
    return _reduced(-(log_probabilities * wanted).reduce("sum", [axis], keep=False), how)


@operator("binary_cross_entropy")
def binary_cross_entropy(
    _: Call, x: Value, target: Value, weight: Value | None = None, reduction: int = MEAN
) -> Value:
    def log(probability: Value) -> Value:
        is_zero = probability.compare("lt", 1e-37)
        return is_zero.select(-100, is_zero.select(1, probability).unary("log"))

    losses = (target - 1) * log(1 - x) - target * log(x)
    return _reduced(losses * weight if weight else losses, reduction)


@operator("xlogy")
def xlogy(call: Call, x: Value, y: Value) -> Value:
    x, y = (call.graph.operand(it, FLOAT) for it in (x, y))
    return x * x.compare("eq", 0).select(1, y).unary("log")
