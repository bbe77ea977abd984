"""A capture from end to end: traces, their objective, the files and the check."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from .._batches import map_tensors, size_of, tensors_of
from ..errors import CaptureError
from . import python_state
from .check import Case, Check
from .cutting import Analysis, Cut, objective
from .problems import NOWHERE, Problem, Unsupported, refusal
from .recorder import BufferWritten
from .samples import Mixed, Rows
from .trace import Batch, LossNotCaptured, Task, Trace, is_too_large, trace
from .writer import Writer

# A mode gets another trace for sizes that its guards leave out, up to this many in all.
MOST_TRACES = 4


@dataclass
class Examples:
    # Two of different sizes, from different samples where there are any.
    small: Batch
    large: Batch
    # Others that the graphs must hold for.
    others: Sequence[Batch] = ()
    # The sizes of micro-batch that will come, and a way to get one.
    sizes: Iterable[int] = ()
    of_size: Callable[[int], Batch] | None = None


@dataclass
class Captured:
    task: Task
    cut: Cut
    # For `Cut.WHOLE`.
    reason: Problem | None
    # Why the loss runs in Python, if it does.
    loss_problem: Problem | None
    # If the loss scores one class for each sample.
    classes: int | None
    # The first one of training.
    trace: Trace


def _traces(task: Task, examples: Examples, is_training: bool) -> list[Trace]:
    traces = [trace(task, examples.small, is_training)]
    first = traces[0]
    if first.problems:
        return traces
    if broken := first.has_fixed_batch() and first.broken_guard(
        examples.small, size_of(examples.small) + 1
    ):
        first.problems.append(
            Problem(
                broken.line, "it takes the batch size for a plain number, so that could not vary"
            )
        )
        return traces
    wanted: list[tuple[Batch, int | None]] = [
        (it, None) for it in (examples.large, *examples.others)
    ]
    for batch, size in [*wanted, *((examples.small, size) for size in examples.sizes)]:
        if not all(misfits := [it.broken_guard(batch, size) for it in traces]):
            continue
        if size and examples.of_size:
            batch = examples.of_size(size)
        if len(traces) == MOST_TRACES or size_of(batch) == 1:
            assert misfits[0]
            line, what = misfits[0]
            first.problems.append(Problem(line, f"{what}, and micro-batches will have other sizes"))
            break
        traces.append(trace(task, batch, is_training))
    return traces


def _all_traces(task: Task, examples: Examples) -> list[Trace]:
    """Raises for all that is wrong, at once."""
    state = task.state
    while True:
        try:
            traces = [
                it for is_training in (True, False) for it in _traces(task, examples, is_training)
            ]
            break
        except BufferWritten as written:
            (name,) = written.args
            if name in state.written or any(
                it.name == name and is_too_large(it.tensor) for it in state.entries
            ):
                raise refusal(
                    [Problem(NOWHERE, f"`{name}` changes, and holds whole numbers beyond 2**24")]
                ) from None
            state.written.add(name)
    state.written |= {name for it in traces for name in it.updates}
    problems = [problem for it in traces for problem in it.problems]
    # After a problem, it is not known what `forward` changes. Here an error of the model's own is
    # raised as it is.
    copied = {it.name for it in state.entries} if problems else state.written
    pairs = [
        map_tensors(lambda _, tensor: tensor[:2], it) for it in (examples.large, examples.small)
    ]
    for is_training in (True, False):
        problems += python_state.problems(task, (pairs[0], pairs[1]), is_training, copied)
    if problems := problems + python_state.hooks(state.model):
        raise refusal(problems)
    return traces


def _cases(analyses: list[Analysis], examples: Examples, cut: Cut, handed_only: bool) -> list[Case]:
    cases, size = [], size_of(examples.large)
    for is_training in (True, False):
        fitting = (it for it in analyses if it.trace.is_training == is_training)
        analysis = next(it for it in fitting if not it.trace.broken_guard(examples.large))
        trace = analysis.trace
        # Batch norm cannot train on one sample.
        last = 2 if is_training and trace.graph.normalized else 1
        sizes = [size - last, last]
        is_cut = (
            cut != Cut.WHOLE
            and sizes[0] >= last
            and not any(trace.broken_guard(examples.large, it) for it in sizes)
        )
        # A draw that is gathered, or of a gathered loss, has no part for a micro-batch.
        is_cut &= not any(isinstance(analysis.samples[it], Mixed) for it in trace.graph.draws)
        is_cut &= not handed_only or all(
            isinstance(analysis.samples[it], Rows) for it in trace.outputs.values()
        )
        cases.append(Case(analysis, examples.large, sizes if is_cut else [size]))
    # Two micro-batches of one case have shown two batch sizes already.
    shown = {
        it.analysis
        for it in cases
        if len(it.sizes) > 1 and _lengths(it.batch) == _lengths(it.analysis.trace.example)
    }
    return cases + [
        Case(it, it.trace.example, [size_of(it.trace.example)])
        for it in analyses
        if it not in shown
    ]


def _lengths(batch: Batch) -> list[torch.Size]:
    return [it.shape[1:] for it in tensors_of(batch).values()]


def capture(task: Task, examples: Examples, folder: Path) -> Captured:
    _check_modules(task.state.model)
    loss_problem = None
    try:
        traces = _all_traces(task, examples)
    except LossNotCaptured as failure:
        loss_problem, task = (
            failure.args[0],
            dataclasses.replace(task, loss=None, keeps_result=True),
        )
        traces = _all_traces(task, examples)
    analyses = [Analysis(it, task.keeps_result) for it in traces]
    cut, terms, programs = objective(analyses)
    writer = Writer(folder, task.state)
    try:
        Check(task, writer, dict(zip(analyses, programs, strict=True)), terms).run(
            _cases(analyses, examples, cut, not terms)
        )
        for it, program in zip(traces, programs, strict=True):
            # What a sandboxed loss does not read would still be fetched at each step.
            if it.is_training and (terms or task.keeps_result):
                kept = ("loss.",) if task.keeps_result or cut == Cut.GATHERED else ("output",)
                program.outputs = {
                    name: value
                    for name, value in program.outputs.items()
                    if name.startswith(kept) and not name.startswith("output.")
                }
        writer.write(list(zip(traces, programs, strict=True)), terms)
    except Unsupported as problem:
        raise refusal([Problem(NOWHERE, str(problem))]) from None
    first, target = traces[0], traces[0].inputs.get("target")
    classes = first.graph.classes.get(target) if target and target.rank == 1 else None
    output = traces[-1].outputs.get("output")
    is_scored = output is not None and output.shape[1:] == (classes,)
    reason = next((it.reason for it in analyses if it.reason), None)
    return Captured(task, cut, reason, loss_problem, classes if is_scored else None, first)


def _check_modules(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(
            module, nn.DataParallel | nn.parallel.DistributedDataParallel | torch.jit.ScriptModule
        ):
            raise CaptureError(
                f"`{name or 'the model'}` is a {type(module).__name__}; pass the plain module"
            )
