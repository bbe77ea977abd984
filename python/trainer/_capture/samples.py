"""How each value of a trace depends on the batch's samples. That tells how a batch may be cut."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy

from .._batches import FLOAT
from .graph import Value, ancestors
from .sizes import Size, exact_quotient, plain, product, varies
from .trace import Trace

# Divisors of a term: nothing, and for a term that no sample changes.
SUM, CONSTANT = "sum", "constant"
_LINEAR = ("reshape", "permute", "broadcast", "slice", "neg", "sum", "mean", "stop_gradient")
_VIEWS = ("reshape", "permute", "broadcast", "cast")
# Beside a count, this only keeps it from being 0.
_TINY = 1e-5


@dataclass(frozen=True)
class Shared:
    """It is the same for every sample."""


@dataclass(frozen=True)
class Rows:
    """Each element is of one sample."""

    axis: int
    # How many neighbours along the axis each sample has in a row. `None` if no sample differs.
    run: Size | None


@dataclass(frozen=True)
class Totals:
    """A sum of sums over samples, each divided by another: a size, a value, `SUM` or `CONSTANT`."""

    terms: dict[Any, Value]


@dataclass(frozen=True)
class Mixed:
    """Anything else."""

    since: Value


Dependence: TypeAlias = Shared | Rows | Totals | Mixed


class Samples:
    def __init__(self, trace: Trace) -> None:
        self.batch, self.resolve = trace.batch_size, trace.sizes.resolve
        self.known: dict[Value, Dependence] = {}

    def __getitem__(self, value: Value) -> Dependence:
        for it in ancestors([value], stops=self.known.__contains__):
            if it not in self.known:
                self.known[it] = self.classify(it) or Mixed(it)
        return self.known[value]

    def as_used(self, value: Value) -> Dependence:
        """Rows that differ by no sample, as a draw's do, lie as do those that they meet."""
        own = self[value]
        if not isinstance(own, Rows) or own.run is not None:
            return own
        length, derived = self.resolve(value.shape[own.axis]), {value}
        for other, rows in self.known.items():
            if isinstance(rows, Rows) and not derived.isdisjoint(other.inputs):
                if rows.run is None:
                    derived.add(other)
                elif self.resolve(other.shape[rows.axis]) == length:
                    return Rows(own.axis, rows.run)
        return own

    def grows(self, size: Size) -> bool:
        return varies(size) and self.batch in size.free_symbols

    def per_sample(self, size: Size) -> Size | None:
        each = exact_quotient(self.resolve(size), self.batch)
        return None if each is None or self.grows(each) else each

    def classify(self, value: Value) -> Dependence | None:
        inputs = [self.known[it] for it in value.inputs]
        if value.function == "div" and (count := self.guarded_count(*value.inputs)):
            return self.divided(value, inputs[0], count)
        if mixed := next((it for it in inputs if isinstance(it, Mixed)), None):
            return mixed
        if any(isinstance(it, Totals) for it in inputs):
            return self.of_totals(value, inputs)
        if value.op == "scalar" and self.grows(value.attributes["value"]):
            return Totals({SUM: value}) if self.per_sample(value.attributes["value"]) else None
        axes = [axis for axis, size in enumerate(value.shape) if self.grows(size)]
        rows = [
            (it, own) for it, own in zip(value.inputs, inputs, strict=True) if isinstance(own, Rows)
        ]
        if not axes:
            return self.over_samples(value, rows) if rows else Shared()
        if len(axes) > 1 or value.op == "arange" or self.per_sample(value.shape[axes[0]]) is None:
            return None
        if not rows:
            return Rows(axes[0], 1 if value.op == "input" else None)
        return self.of_rows(value, axes[0], rows)

    def of_rows(self, value: Value, axis: int, rows: list[tuple[Value, Rows]]) -> Rows | None:
        runs = {own.run for _, own in rows} - {None}
        if len(runs) > 1:
            return None
        run, (source, own), settings = next(iter(runs), None), rows[0], value.attributes
        if value.op == "reshape" and run is not None:
            inner = self.resolve(run * product(source.shape[own.axis + 1 :]))
            run = exact_quotient(inner, self.resolve(product(value.shape[axis + 1 :])))
            is_whole = (
                run is not None
                and exact_quotient(self.per_sample(value.shape[axis]), run) is not None
            )
            return Rows(axis, run) if is_whole else None
        if value.op == "slice" and settings["axis"] == axis:
            block = self.batch * (run or 1)
            is_in_blocks = (
                settings["step"] == 1
                and exact_quotient(self.resolve(settings["start"]), block) is not None
            )
            return (
                Rows(axis, run)
                if is_in_blocks and exact_quotient(value.shape[axis], block)
                else None
            )
        is_along_samples = (
            source is value.inputs[0] and settings.get("axis") == own.axis and value.op != "concat"
        )
        is_windowed = value.op.startswith(("conv", "pool")) and (
            axis != 0 or source is not value.inputs[0]
        )
        is_normalized = value.op == "layer_norm" and axis == value.rank - 1
        return None if is_along_samples or is_windowed or is_normalized else Rows(axis, run)

    def over_samples(self, value: Value, rows: list[tuple[Value, Rows]]) -> Totals | None:
        if value.function in ("sum", "matmul") and len({own.run for _, own in rows} - {None}) <= 1:
            return Totals({SUM: value})
        if value.function != "mean":
            return None
        (source,), axes = value.inputs, value.attributes["axes"]
        return self.over_size(
            source.reduce("sum", axes), product(source.shape[axis] for axis in axes)
        )

    def over_size(self, total: Value, count: Size) -> Totals:
        """Counts that differ by a fixed factor become one, since each costs a backward pass."""
        factor, rest = sympy.sympify(self.resolve(count)).as_content_primitive()
        return Totals({rest: total / plain(factor)})

    def terms(self, value: Value, own: Dependence) -> dict[Any, Value] | None:
        return (
            own.terms
            if isinstance(own, Totals)
            else {CONSTANT: value}
            if isinstance(own, Shared)
            else None
        )

    def of_totals(self, value: Value, inputs: list[Dependence]) -> Totals | None:
        terms = [self.terms(it, own) for it, own in zip(value.inputs, inputs, strict=True)]
        given = [it for it in terms if it is not None]
        if len(given) < len(terms) or any(map(self.grows, value.shape)):
            return None
        function, shared = value.function, [isinstance(it, Shared) for it in inputs]
        if function in ("add", "sub", "concat"):
            zeros = [value.graph.full(it.shape, 0, it.dtype) for it in value.inputs]
            divisors = dict.fromkeys(divisor for own in given for divisor in own)
            parts = {
                it: [own.get(it, zero) for own, zero in zip(given, zeros, strict=True)]
                for it in divisors
            }
            return Totals({divisor: value.with_inputs(own) for divisor, own in parts.items()})
        is_cast = function == "cast" and (
            value.dtype == FLOAT or value.inputs[0] in value.graph.counts
        )
        if function in _LINEAR or is_cast or (function in ("mul", "div") and shared[1]):
            return Totals(
                {
                    divisor: value.with_inputs([it, *value.inputs[1:]])
                    for divisor, it in given[0].items()
                }
            )
        if function == "mul" and shared[0]:
            return Totals(
                {
                    divisor: value.with_inputs([value.inputs[0], it])
                    for divisor, it in given[1].items()
                }
            )
        if function == "div" and list(given[1]) == [SUM]:
            return self.divided(value, inputs[0], value.inputs[1])
        return None

    def divided(self, value: Value, numerator: Dependence, count: Value) -> Totals | None:
        if not isinstance(numerator, Totals) or list(numerator.terms) != [SUM]:
            return None
        if count.is_differentiable or count.count != 1:
            return None
        total, size = numerator.terms[SUM].broadcast(value.shape), count.as_number()
        return Totals({count.reshape([]): total}) if size is None else self.over_size(total, size)

    def guarded_count(self, total: Value, divisor: Value) -> Value | None:
        """The `count` of `count + eps`, or of `count.clamp(min=1)` for a mask of the terms."""
        divisor = _beneath(divisor, ("cast",))
        if divisor.function not in ("add", "maximum"):
            return None
        count, floor = divisor.inputs
        own, least = self.known[count], floor.as_number()
        if (
            not isinstance(own, Totals)
            or list(own.terms) != [SUM]
            or least is None
            or varies(least)
        ):
            return None
        if 0 <= least <= _TINY:
            return count.float()
        sums = [_beneath(it) for it in (count, total)]
        if divisor.function == "add" or least > 1 or any(it.function != "sum" for it in sums):
            return None
        mask, terms = (_beneath(it.inputs[0]) for it in sums)
        is_masked = terms.function == "mul" and mask in map(_beneath, terms.inputs)
        return count.float() if is_masked and mask.dtype != FLOAT else None


def _beneath(value: Value, views: tuple[str, ...] = _VIEWS) -> Value:
    while value.op in views:
        value = value.inputs[0]
    return value
