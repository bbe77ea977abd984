"""Compares a capture, as the trainer's own engine runs it, with eager PyTorch."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .. import _binary
from .._batches import FLOAT, map_tensors, size_of, tensors_of
from .._messages import Message
from ..errors import CaptureError
from . import eager
from .cutting import PER_NOTHING, Analysis, Program
from .eager import Reference
from .graph import Value, ancestors
from .samples import Dependence, Rows, Shared
from .sizes import Size, varies
from .trace import Batch, Task
from .writer import Writer

# Of a tensor's norm.
TOLERANCE = 1e-3
# A gradient may be rounding alone, so each is measured against at least this much of the largest.
FLOOR = 1e-2
# So many times what PyTorch's own result moves, when each weight does by this share, is allowed.
JITTER, ALLOWANCE = 3e-5, 4
# A ReLU or a maximum may tip either way by rounding, so a difference must show on each try.
TRIES = 3
# Weights that start at zero would hide the gradients behind them.
NEARLY_ZERO, NUDGE = 1e-4, 0.05
HUGE = 1e9
_WORDS = {
    "loss": "the loss",
    "output": "`{}`",
    "gradient": "the gradient of `{}`",
    "state": "the new value of `{}`",
}


@dataclass
class Case:
    analysis: Analysis
    batch: Batch
    # Of its micro-batches.
    sizes: list[int]


class Difference(NamedTuple):
    what: str
    error: float
    scale: float

    def __str__(self) -> str:
        share = self.error / self.scale if self.scale else math.inf
        return f"{self.what} differs" + (
            f" by {share:.2g} of its size" if math.isfinite(share) else ""
        )


def _at(size: Size, symbols: Mapping[Size, int]) -> Size:
    return int(size.xreplace(symbols)) if varies(size) else size


def _norm(tensor: torch.Tensor) -> float:
    """Of what is finite, and is no mask's fill value."""
    norm = float(torch.linalg.vector_norm(tensor := tensor.float()))
    return (
        norm
        if norm < HUGE
        else float(torch.linalg.vector_norm(tensor.where(tensor.abs() < HUGE, 0)))
    )


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    if one.shape != other.shape:
        return math.inf
    one, other = one.float(), other.float()
    if math.isfinite(distance := float(torch.linalg.vector_norm(one - other))):
        return distance
    gaps = torch.where((one == other) | (one.isnan() & other.isnan()), 0, one - other)
    return float(torch.linalg.vector_norm(gaps).nan_to_num(math.inf, math.inf))


class Check:
    def __init__(
        self,
        task: Task,
        writer: Writer,
        programs: Mapping[Analysis, Program],
        terms: list[tuple[str, str]],
    ) -> None:
        self.task, self.writer, self.terms = task, writer, terms or [("loss", PER_NOTHING)]
        self.programs = {
            it: own if terms else _with_probes(it, own) for it, own in programs.items()
        }
        generator = torch.Generator().manual_seed(0)
        self.values = {
            it.name: torch.randn(it.tensor.shape, generator=generator) * NUDGE
            for it in task.state.entries
            if it.is_trained and it.tensor.abs().max() <= NEARLY_ZERO
        }

    def write(self, programs: Mapping[Analysis, Program]) -> None:
        self.writer.write(
            [(it.trace, own) for it, own in programs.items()],
            self.terms,
            self.values,
            takes_draws=True,
        )

    def run(self, cases: Sequence[Case]) -> None:
        """The first must be for training."""
        self.write(self.programs)
        with _binary.session("step", str(self.writer.folder)) as session:
            for case in cases:
                tries = (self.compare(session, case, seed) for seed in range(TRIES))
                if (difference := next(tries)) and all(tries):
                    break
            else:
                return
        mode = "training" if case.analysis.trace.is_training else "evaluation"
        cut = f", with a batch cut into {case.sizes}" if len(case.sizes) > 1 else ""
        raise CaptureError(
            f"the captured graph does not compute what PyTorch does. In {mode}{cut}, {difference}; "
            f"the tolerance is {TOLERANCE}.\n  {self.locate(cases[0], case)}"
        )

    def layout(self, case: Case, value: Value) -> Dependence:
        """With the sizes of this batch."""
        own = case.analysis.samples.as_used(value)
        return (
            Rows(own.axis, _at(own.run, case.analysis.trace.symbols(case.batch)))
            if isinstance(own, Rows)
            else own
        )

    def reference(
        self, case: Case, seed: int, values: Mapping[str, torch.Tensor], has_taps: bool = False
    ) -> Reference:
        trace = case.analysis.trace
        layouts = [self.layout(case, it) for it in trace.graph.normalized]
        apart = (layouts, case.sizes) if len(case.sizes) > 1 else None
        return eager.run(self.task, case.batch, trace.is_training, values, seed, apart, has_taps)

    def step(
        self, session: _binary.Session, case: Case, reference: Reference, wanted: Sequence[str]
    ) -> Message:
        trace = case.analysis.trace
        if len(reference.draws) != len(trace.graph.draws):
            counts = (
                f"{len(reference.draws)} random tensors, "
                f"and the captured graph {len(trace.graph.draws)}"
            )
            raise CaptureError(
                f"PyTorch draws {counts}; does `forward` do something else when it is traced?"
            )
        symbols = trace.symbols(case.batch)
        fields = {name: (it, Rows(0, 1)) for name, it in tensors_of(case.batch).items()}
        given: dict[str, tuple[torch.Tensor, Dependence]] = dict(fields)
        for nth, (drawn, value) in enumerate(zip(reference.draws, trace.graph.draws, strict=True)):
            drawn = drawn.reshape([_at(size, symbols) for size in value.shape])
            given[f"draw.{nth}"] = (
                drawn.float() if value.dtype == FLOAT else drawn,
                self.layout(case, value),
            )
        for name, probe in reference.probes.items():
            given[f"probe.{name}"] = probe, self.layout(case, trace.outputs[name])
        parts = {name: eager.cut(*it, case.sizes) for name, it in given.items()}
        requests = [
            Message(
                {
                    "is_training": trace.is_training,
                    "is_last": nth + 1 == len(case.sizes),
                    "wanted": list(wanted),
                },
                {name: own[nth] for name, own in parts.items()},
                size=size,
            )
            for nth, size in enumerate(case.sizes)
        ]
        return session.ask(*requests)

    def results(self, case: Case, reference: Reference) -> dict[str, torch.Tensor]:
        """By the names that the engine gives them."""
        trace, results = case.analysis.trace, dict[str, torch.Tensor]()
        for name, tensor in reference.outputs.items():
            layout = self.layout(case, trace.outputs[name]) if name in trace.outputs else Shared()
            if isinstance(layout, Rows | Shared) or len(case.sizes) == 1:
                results |= {
                    f"output/{nth}/{name}": it
                    for nth, it in enumerate(eager.cut(tensor, layout, case.sizes))
                }
        results["loss"] = torch.tensor(reference.loss)
        results |= {f"gradient/{name}": it for name, it in reversed(reference.gradients.items())}
        for entry in self.task.state.entries:
            start, now = self.values.get(entry.name, entry.tensor), reference.state.get(entry.name)
            is_changed = (
                now is not None
                and now.data_ptr() != start.data_ptr()
                and _distance(now, start.detach().cpu()) > 0
            )
            if now is not None and (
                entry.name in case.analysis.updates or (is_changed and not entry.is_trained)
            ):
                results[f"state/{entry.name}"] = now
        return results

    def compare(self, session: _binary.Session, case: Case, seed: int) -> Difference | None:
        if seed:
            case = dataclasses.replace(
                case, batch=map_tensors(lambda _, it: _jittered(it, 1e-3, seed), case.batch)
            )
        reference = self.reference(case, seed, self.values)
        if not math.isfinite(reference.loss):
            raise CaptureError(
                f"in PyTorch itself, the loss of the first samples is {reference.loss}"
            )
        reply = self.step(session, case, reference, list(case.analysis.trace.outputs))
        loss = reply.head["loss"]
        ours = {"loss": torch.tensor(math.nan if loss is None else loss), **reply.tensors}
        theirs = self.results(case, reference)
        extra = [name for name in ours if name.startswith("gradient/") and name not in theirs]
        theirs |= {name: torch.zeros_like(ours[name]) for name in extra}
        found = _differences(ours, theirs, reference)
        if found:
            trained = {it.name: it.tensor for it in self.task.state.entries if it.is_trained}
            values = {
                name: _jittered(it.detach().float().cpu(), JITTER, nth)
                for nth, (name, it) in enumerate((trained | self.values).items())
            }
            moved = self.results(case, self.reference(case, seed, values))
            found = {
                name: it
                for name, it in found.items()
                if name not in moved
                or not it.error <= ALLOWANCE * _distance(moved[name], theirs[name]) < math.inf
            }
        return next(iter(found.values()), None)

    def locate(self, first: Case, case: Case) -> str:
        """Names the first module whose output differs, or else the last whose gradient does."""
        whole = dataclasses.replace(case, sizes=[size_of(case.batch)])
        taps = {f"tap.{nth}": value for nth, (_, value) in enumerate(case.analysis.trace.taps)}
        own = self.programs[case.analysis]
        tapped = dataclasses.replace(own, outputs=own.outputs | taps)
        self.write({**self.programs, case.analysis: tapped})
        reference = self.reference(whole, 0, self.values, has_taps=True)
        with _binary.session("step", str(self.writer.folder)) as session:
            self.step(session, first, self.reference(first, 0, self.values), [])
            ours = self.step(session, whole, reference, list(taps)).tensors
        for nth, (name, theirs) in enumerate(reference.taps):
            tensor = ours.get(f"output/0/tap.{nth}")
            if tensor is None or _distance(tensor, theirs) > TOLERANCE * _norm(theirs):
                return f"The first module whose output differs is {self.module(name)}."

        gradients = {f"gradient/{name}": it for name, it in reference.gradients.items()}
        differing = _differences(ours, gradients, reference)
        wrong = {name.removeprefix("gradient/").rpartition(".")[0] for name in differing}
        order = [name for name, _ in reference.taps]
        last = max((nth for nth, name in enumerate(order) if name in wrong), default=None)
        if last is None:
            return (
                "Each module's output agrees, so the cause lies in the loss, in a buffer's update, "
                "or in how samples interact."
            )
        module, *following = map(self.module, order[last : last + 2])
        between = "".join(f", or between it and the end of {it}" for it in following)
        return (
            f"Going backward, the first module whose gradient differs is {module}. "
            f"The cause lies in it{between}."
        )

    def module(self, name: str) -> str:
        kind = type(self.task.state.model.get_submodule(name)).__name__
        return f"`{name}` ({kind})" if name else f"the model itself ({kind})"


def _jittered(tensor: torch.Tensor, share: float, seed: int) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    # Toward zero, so that a probability stays one.
    noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(seed))
    return (tensor * (1 - share * noise)).to(tensor.dtype)


def _differences(
    ours: Mapping[str, torch.Tensor], theirs: Mapping[str, torch.Tensor], reference: Reference
) -> dict[str, Difference]:
    floors = {
        "gradient": FLOOR * max(map(_norm, reference.gradients.values()), default=0),
        # A sum of products of either sign may be near zero.
        "loss": sum(_norm(reference.outputs[name]) for name in reference.probes),
    }
    differences = {}
    for name, wanted in theirs.items():
        kind, own = name.partition("/")[0], name.rpartition("/")[2]
        found = ours.get(name, torch.zeros_like(wanted) if kind == "gradient" else None)
        scale = max(_norm(wanted), floors.get(kind, 0))
        error = math.inf if found is None else _distance(found, wanted)
        if error > TOLERANCE * scale:
            differences[name] = Difference(_WORDS[kind].format(own), error, scale)
    return differences


def _with_probes(analysis: Analysis, program: Program) -> Program:
    """For a loss that is not in the graph, the outputs are weighted at random and added up."""
    graph = analysis.trace.graph
    floats = {name: it for name, it in analysis.trace.outputs.items() if it.dtype == FLOAT}
    terms = (
        (it * graph.input(f"probe.{name}", it.shape, FLOAT)).sum() for name, it in floats.items()
    )
    total = sum(terms, graph.scalar(0))
    handed = [
        it
        for it in ancestors([total], stops=lambda it: it in floats.values())
        if it in floats.values()
    ]
    return dataclasses.replace(program, totals={"loss": total}, handed=dict.fromkeys(handed, False))
