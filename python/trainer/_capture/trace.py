"""One run of a model and its loss on fake tensors."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import nn

from .._batches import FLOAT, Tree, engine_dtype, map_tensors, size_of, tensors_of
from .._calling import Convention, outputs_of, own_loss
from ..errors import ConfigError
from .aliases import Alias, Storage
from .functions import Functions
from .graph import Graph, Value, ancestors
from .guards import Guards
from .problems import NOWHERE, Line, Problem, is_users
from .recorder import MISSING, BufferWritten, Recorder
from .sizes import Size, plain, varies
from .state import ModelState

Batch = dict[str, Tree]
Loss = Callable[[Any, Any], torch.Tensor]
LARGEST_EXACT = 1 << 24
HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Task:
    """What is captured."""

    state: ModelState
    convention: Convention
    # Unless it is the model's own, or runs outside the graph.
    loss: Loss | None
    # For each field, the axes after the first whose sizes may vary.
    varying: Mapping[str, Set[int]]
    # A loss that runs in Python takes all of the model's result, by these names.
    keeps_result: bool = False

    def run_model(self, batch: Batch) -> tuple[Tree, torch.Tensor | None]:
        """Gives the model's result, and its own loss."""
        result = self.convention.call(self.state.model, batch)
        return result, own_loss(result) if self.convention.has_own_loss else None

    def outputs(self, result: Tree, loss: torch.Tensor | None) -> dict[str, torch.Tensor]:
        return outputs_of(result, loss) | (
            tensors_of(result, "loss.output") if self.keeps_result else {}
        )


class LossNotCaptured(Exception):
    """The model can be captured, and its separate loss cannot."""


@dataclass
class Trace:
    is_training: bool
    example: Batch
    graph: Graph
    sizes: Guards
    batch_size: Size
    problems: list[Problem]
    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    loss: Value | None = None
    # For each variable that has been written: its value before and after.
    updates: dict[str, tuple[Value, Value]] = field(default_factory=dict)
    # What each module has returned, in order.
    taps: list[tuple[str, Value]] = field(default_factory=list)

    def has_fixed_batch(self) -> bool:
        return not varies(self.sizes.resolve(self.batch_size))

    def symbols(self, batch: Batch, size: int | None = None) -> dict[Size, int]:
        """Their values for that batch, or for one like it of another size."""
        tensors = tensors_of(batch)
        pairs = (
            it
            for name, own in self.inputs.items()
            for it in zip(own.shape, tensors[name].shape, strict=False)
        )
        return {formula: found for formula, found in pairs if varies(formula)} | {
            self.batch_size: size or size_of(batch)
        }

    def broken_guard(self, batch: Batch, size: int | None = None) -> Problem | None:
        for name, tensor in tensors_of(batch).items():
            own = self.inputs[name]
            if own.rank != tensor.dim() or any(
                not varies(it) and it != found
                for it, found in zip(own.shape, tensor.shape, strict=True)
            ):
                return Problem(
                    NOWHERE,
                    f"the graph holds only for `{name}` of shape "
                    f"{list(map(self.sizes.hint, own.shape))}",
                )
        symbols = self.symbols(batch, size)
        for condition, line in self.sizes.conditions.items():
            if not condition.xreplace(symbols):
                return Problem(line, f"the graph holds only where {self.describe(condition)}")
        return None

    def describe(self, condition: Any) -> str:
        names = {self.batch_size: "the batch size"}
        for name, value in self.inputs.items():
            for axis, formula in enumerate(value.shape):
                names.setdefault(formula, f"{name}.shape[{axis}]")
        spelt = condition.xreplace({it: sympy.Symbol(names[it]) for it in condition.free_symbols})
        return f"{spelt.lhs} {spelt.rel_op} {spelt.rhs}" if spelt.is_Relational else str(spelt)


@contextmanager
def tapping(model: nn.Module, note: Callable[[str, torch.Tensor], None]) -> Iterator[None]:
    """Shows `note` the first float tensor that each module returns."""

    def hook(name: str) -> Callable[..., None]:
        def show(_: nn.Module, __: Any, result: Tree) -> None:
            for tensor in [it for it in tensors_of(result).values() if it.is_floating_point()][:1]:
                note(name, tensor)

        return show

    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_hook(hook(name)))
        yield


def _declare(
    recorder: Recorder, state: ModelState, tensors: Mapping[str, torch.Tensor]
) -> dict[str, Storage]:
    graph, storages = recorder.graph, {}
    for entry in state.entries:
        tensor, value = tensors[entry.name], None
        if (entry.is_in_state_dict or entry.name in state.written) and not is_too_large(tensor):
            value = graph.variable(entry.name, tensor.shape, entry.is_trained).cast(
                engine_dtype(tensor.dtype)
            )
        storages[entry.name] = Storage(tensor, value, is_outside=True, name=entry.name)
        for held in tensor, entry.tensor:
            recorder.bind(held, Alias(storages[entry.name]))
    return storages


def is_too_large(tensor: torch.Tensor) -> bool:
    """For a variable, which is float32."""
    return engine_dtype(tensor.dtype) == "int64" and bool(tensor.abs().max() > LARGEST_EXACT)


def trace(task: Task, example: Batch, is_training: bool) -> Trace:
    recorder = Recorder()
    functions, graph, sizes = Functions(recorder), recorder.graph, recorder.sizes
    batch_size = sizes.symbol("batch", size_of(example))
    made = Trace(is_training, example, graph, sizes, plain(batch_size), recorder.problems)

    def fake_input(name: str, tensor: torch.Tensor) -> torch.Tensor:
        shape: list[Any] = [batch_size, *tensor.shape[1:]]
        for axis in task.varying.get(name, ()):
            shape[axis] = (
                sizes.symbol(f"{name}.{axis}", shape[axis]) if shape[axis] > 1 else shape[axis]
            )
        made.inputs[name] = graph.input(name, shape, engine_dtype(tensor.dtype))
        return recorder.fake(
            shape, torch.float32 if tensor.dtype in HALVES else tensor.dtype, made.inputs[name]
        )

    batch = map_tensors(fake_input, example)
    with task.state.running(is_training, copied=set()) as tensors:
        storages = _declare(recorder, task.state, tensors)
        slots = _slots(task.state.model, tensors)
        parameters = dict(task.state.model.named_parameters())
        with functions.tracing():
            try:
                with tapping(
                    task.state.model,
                    lambda name, it: made.taps.append((name, functions.value_of(it))),
                ):
                    result, loss = task.run_model(batch)
                made.outputs = {
                    name: functions.value_of(it) for name, it in task.outputs(result, loss).items()
                }
                if task.loss and not made.problems:
                    loss = _run_loss(task.loss, result, batch, made)
                made.loss = None if loss is None else functions.value_of(loss)
                for (table, key), name in slots:
                    if table.get(key) is not tensors[name]:
                        _note_replacement(made, functions, storages[name], table.get(key))
            except (ConfigError, LossNotCaptured, BufferWritten):
                raise
            except Exception as error:
                if not made.problems:
                    made.problems.append(_failure(error))
        made.problems += _replaced(task.state.model, parameters)
    for name, storage in storages.items():
        if storage.first and storage.value:
            made.updates[name] = storage.first, storage.value
    results = [
        *made.outputs.values(),
        *(new for _, new in made.updates.values()),
        *filter(None, [made.loss]),
    ]
    for value in [] if made.problems else ancestors(results):
        if value.op == "input" and value.attributes["name"].startswith(MISSING):
            made.problems.append(
                Problem(value.line, "one of this operation's results cannot be captured")
            )
    if made.loss and (made.loss.count != 1 or made.loss.dtype != FLOAT):
        raise ConfigError(
            "the loss must be one number, "
            f"and it has the shape {list(map(sizes.hint, made.loss.shape))}"
        )
    return made


def _slots(
    model: nn.Module, tensors: Mapping[str, torch.Tensor]
) -> list[tuple[tuple[Any, str], str]]:
    """Where each buffer is held, since `forward` may put another tensor there."""
    names = {id(tensor): name for name, tensor in tensors.items()}
    tables = [module._buffers for module in model.modules()]
    return [
        ((table, key), names[id(it)])
        for table in tables
        for key, it in table.items()
        if id(it) in names
    ]


def _replaced(model: nn.Module, before: Mapping[str, nn.Parameter]) -> list[Problem]:
    """The graph would use the new parameter once, and never keep it."""
    now = dict(model.named_parameters(remove_duplicate=False))
    what = "`forward` replaces the parameter `{}`; change it in place, with `copy_` under `no_grad`"
    replaced = [name for name, it in before.items() if now.get(name, it) is not it]
    return [Problem(NOWHERE, what.format(name)) for name in replaced[:1]]


def _note_replacement(
    made: Trace, functions: Functions, storage: Storage, new: torch.Tensor | None
) -> None:
    if storage.value is None:
        raise BufferWritten(storage.name)
    value = None if new is None else functions.value_of(new)
    if value is None or value.shape != storage.value.shape:
        what = f"`forward` changes the shape of the buffer `{storage.name}`"
        made.problems.append(Problem(value.line if value else NOWHERE, what))
    else:
        storage.first, storage.value = storage.first or storage.value, value


def _run_loss(loss: Loss, result: Tree, batch: Batch, made: Trace) -> torch.Tensor:
    was_fixed = made.has_fixed_batch()
    try:
        value = loss(result, batch["target"])
    except BufferWritten:
        raise
    except Exception as error:
        raise LossNotCaptured(made.problems[0] if made.problems else _failure(error)) from error
    if made.problems:
        raise LossNotCaptured(made.problems[0])
    if (
        not was_fixed
        and made.has_fixed_batch()
        and (broken := made.broken_guard(made.example, size_of(made.example) + 1))
    ):
        raise LossNotCaptured(broken)
    if not isinstance(value, torch.Tensor):
        raise ConfigError(f"the loss must return a tensor, and it returns {type(value).__name__}")
    return value


def _failure(error: Exception) -> Problem:
    lines = [
        Line(frame.f_code.co_filename, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
    ]
    line = next((it for it in reversed(lines) if is_users(it.file)), NOWHERE)

    return Problem(
        line,
        f"tracing it raises {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}",
    )
