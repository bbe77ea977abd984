"""Makes a loss mean what it means on the whole batch, however that is cut into micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from .graph import Value, ancestors
from .problems import Problem
from .samples import CONSTANT, SUM, Mixed, Rows, Samples, Shared, Totals
from .sizes import Size, varies
from .trace import Trace

# The totals that the host supplies.
PER_NOTHING, PER_WHOLE_BATCH = "1", "whole batch"
# A value that every sample shares is gathered once for each, so it must be small.
_MOST_SHARED = 4096


class Cut(IntEnum):
    """From the cheapest to the one that always works."""

    # Each micro-batch gives sums and counts.
    SUMS = 0
    # The loss runs once, on every micro-batch's outputs.
    GATHERED = 1
    # The batch is one micro-batch.
    WHOLE = 2


@dataclass
class Average:
    value: Value
    weight: Size
    momentum: float = 1.0


@dataclass
class Program:
    """A trace as the plugin gets it."""

    outputs: dict[str, Value]
    # `None` counts the steps.
    updates: dict[str, Average | None]
    totals: dict[str, Value]
    # What the loss's graph takes from the model's, each with whether it is sent in every row.
    handed: dict[Value, bool]
    is_gathered: bool = False


class Analysis:
    def __init__(self, trace: Trace, is_loss_in_python: bool) -> None:
        self.trace, self.samples = trace, Samples(trace)
        self.cut = Cut.SUMS
        self.reason: Problem | None = None
        self.updates = {
            name: self.update(name, *change)
            for name, change in trace.updates.items()
            if trace.is_training
        }
        if trace.loss is None:
            for value in trace.outputs.values():
                if is_loss_in_python or not isinstance(self.samples[value], Rows | Shared):
                    self.require_rows(value)
        elif not isinstance(self.samples[trace.loss], Totals | Shared):
            self.cut = max(self.cut, Cut.GATHERED)
            self.gathered()

    def needs_whole_batch(self, value: Value, what: str) -> None:
        own = self.samples[value]
        if self.cut != Cut.WHOLE:
            self.cut, self.reason = (
                Cut.WHOLE,
                Problem((own.since if isinstance(own, Mixed) else value).line, what),
            )

    def is_row(self, value: Value) -> bool:
        return isinstance(self.samples[value], Rows) and value.shape[0] == self.trace.batch_size

    def require_rows(self, value: Value) -> None:
        if not self.is_row(value):
            self.needs_whole_batch(value, "it mixes the samples of a batch")
        elif any(varies(self.trace.sizes.resolve(size)) for size in value.shape[1:]):
            self.needs_whole_batch(
                value, "the loss needs all samples at once, and their sizes vary"
            )

    def update(self, name: str, old: Value, new: Value) -> Average | None:
        if new.function == "add" and new.inputs[0] is old and new.inputs[1].as_number() == 1:
            return None
        if new in self.trace.graph.running:
            start, momentum, statistic, weight = self.trace.graph.running[new]
            return Average(statistic, weight, momentum) if start is old else Average(new, weight)
        new, own = new.detach().float(), self.samples[new]
        if isinstance(own, Shared):
            return Average(new, 1)
        counts = set(own.terms) - {CONSTANT} if isinstance(own, Totals) else set()
        if len(counts) == 1 and varies(count := counts.pop()):
            return Average(new, count)
        self.needs_whole_batch(new, f"`{name}` changes by something other than a mean over samples")
        return Average(new, 1)

    def terms(self) -> tuple[list[tuple[Value, Value]], Value | None]:
        """The means, each as a sum and a count, and any plain sum."""
        trace, loss = self.trace, self.trace.loss
        assert loss
        terms: dict[Any, Value] = dict(
            self.samples.terms(loss, self.samples[loss]) or {CONSTANT: loss}
        )
        plain_sum, constant = terms.pop(SUM, None), terms.pop(CONSTANT, None)
        means = [
            (total.reshape([]), trace.graph.operand(count, total.dtype))
            for count, total in terms.items()
        ]
        if constant and constant.as_number() != 0:
            total, count = (
                means[0] if means else (trace.graph.scalar(0), trace.graph.scalar(trace.batch_size))
            )
            means[:1] = [(total + constant.reshape([]) * count, count)]
        return means, plain_sum and plain_sum.reshape([])

    def _handed(self, roots: list[Value], is_models: Callable[[Value], bool]) -> list[Value]:
        return [
            it for it in ancestors(roots, stops=is_models) if is_models(it) and it.op != "input"
        ]

    def _of_model(self, roots: list[Value]) -> set[Value]:
        """The values that every sample shares, and that only the model's graph can give."""
        found: set[Value] = set()
        for value in ancestors(roots):
            is_own = value.op in ("variable", "random") or any(it in found for it in value.inputs)
            if is_own and isinstance(self.samples[value], Shared):
                found.add(value)
        return found

    def gathered(self) -> dict[Value, bool]:
        assert self.trace.loss
        shared = self._of_model([self.trace.loss])
        is_models = lambda it: it in shared or self.is_row(it)  # noqa: E731
        for value in filter(is_models, ancestors([self.trace.loss], stops=is_models)):
            if value not in shared:
                self.require_rows(value)
            elif varies(value.count) or value.count > _MOST_SHARED:
                self.needs_whole_batch(self.trace.loss, "it mixes the samples of a batch")
        return {it: it in shared for it in self._handed([self.trace.loss], is_models)}

    def summed(self, totals: list[Value]) -> dict[Value, bool]:
        """All that reads a weight stays in the model's graph. The loss's is always float32."""
        shared, every = self._of_model(totals), ancestors(totals)
        weighted = [
            it for it in every if it in shared or any(source in shared for source in it.inputs)
        ]
        models = set(ancestors([*weighted, *self.trace.outputs.values()]))
        handed = self._handed(totals, lambda it: it in models and it.as_number() is None)
        return dict.fromkeys(handed, False)


def objective(analyses: list[Analysis]) -> tuple[Cut, list[tuple[str, str]], list[Program]]:
    """One objective for all the traces, and each one's program."""
    cut = max(it.cut for it in analyses)
    if cut == Cut.GATHERED and analyses[0].trace.loss:
        handed = [it.gathered() for it in analyses]
        cut = max(it.cut for it in analyses)
    programs = [Program(dict(it.trace.outputs), it.updates, {}, {}) for it in analyses]
    if analyses[0].trace.loss is None:
        return cut, [], programs
    if cut == Cut.GATHERED:
        for analysis, program, own in zip(analyses, programs, handed, strict=True):
            assert analysis.trace.loss
            program.totals, program.handed = {"loss": analysis.trace.loss.reshape([])}, own
            program.is_gathered = True
        return cut, [("loss", PER_WHOLE_BATCH)], programs

    parts = [it.terms() for it in analyses]
    count, has_sum = max(len(means) for means, _ in parts), any(plain_sum for _, plain_sum in parts)
    terms = [(f"loss_{nth}", f"count_{nth}") for nth in range(1, count + 1)] + [
        ("loss_sum", PER_NOTHING)
    ] * has_sum
    terms = [("loss", terms[0][1])] if len(terms) == 1 else terms
    for analysis, program, (means, plain_sum) in zip(analyses, programs, parts, strict=True):
        zero = analysis.trace.graph.scalar(0)
        pairs = means + [(zero, zero)] * (count - len(means))
        for (name, per), (total, divisor) in zip(terms, pairs, strict=False):
            program.totals |= {name: total, per: divisor}
        if has_sum:
            program.totals[terms[-1][0]] = plain_sum or zero
        program.handed = analysis.summed(list(program.totals.values()))
    return cut, terms, programs
