"""Finds what a trace cannot see: randomness, state and hooks in Python."""

import copy
import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._batches import tensors_of
from .dispatched import flatten, tensors_in
from .eager import copy_of
from .problems import HOOK, NOWHERE, Line, Problem, is_users, users_line
from .state import Attributes
from .trace import Batch, Task

_SEED = 0x7EA1
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_DRAWS = "it draws from {}, which the graph would do only once; use `torch.rand`"
_COUNTS = (
    "it changes {} at each call, which the graph would keep as it is; register that as a buffer"
)

# By the problem that a change would be.
Watches = dict[str, Callable[[], Any]]


def _summary(held: Any) -> Any:
    if isinstance(held, random.Random):
        return held.getstate()
    if isinstance(held, np.random.Generator):
        return repr(held.bit_generator.state)
    if isinstance(held, np.random.RandomState):
        _, words, *rest = held.get_state()
        return bytes(words), rest  # type: ignore[arg-type]
    return repr(held) if isinstance(held, int | float) else None


def _variables(task: Task) -> Iterator[tuple[str, Callable[[], Any]]]:
    """The attributes of modules and of the loss, and what their functions can see."""
    owners: dict[str, Any] = {
        f"{name}.".lstrip("."): it for name, it in task.state.model.named_modules()
    }
    functions = {type(it).forward for it in owners.values()} | {
        it for own in owners.values() for it in vars(own).values() if inspect.isfunction(it)
    }
    if inspect.isfunction(task.loss):
        functions.add(task.loss)
    elif hasattr(task.loss, "__dict__"):
        owners["loss."] = task.loss
    for prefix, owner in owners.items():
        for name, held in vars(owner).items():
            if _summary(held) is not None:
                yield prefix + name, partial(vars(owner).get, name)
    for function in filter(inspect.isfunction, functions):
        for name in function.__code__.co_names:
            if _summary(function.__globals__.get(name)) is not None:
                yield name, partial(function.__globals__.get, name)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):
                if _summary(cell.cell_contents) is not None:
                    yield name, partial(getattr, cell, "cell_contents")


def _watches(task: Task) -> Watches:
    watches: Watches = {
        _DRAWS.format("Python's `random`"): random.getstate,
        _DRAWS.format("`numpy.random`"): lambda: _summary(np.random.mtrand._rand),
        "it seeds PyTorch's generator, which the graph would not do": torch.initial_seed,
    }
    for name, get in _variables(task):
        problem = _DRAWS if isinstance(get(), _GENERATORS) else _COUNTS
        watches[problem.format(f"`{name}`")] = lambda get=get: _summary(get())  # type: ignore[misc]
    return watches


def _lines_of_changes(watches: Watches, run: Callable[[], Any]) -> list[Problem]:
    """Looks again after each of the user's lines."""
    before, found, last = (
        {what: get() for what, get in watches.items()},
        dict[str, Line](),
        [NOWHERE],
    )

    def follow(frame: FrameType, event: str, _: Any) -> Any:
        if not is_users(frame.f_code.co_filename) or len(found) == len(watches):
            return None
        found.update(
            {
                what: last[0]
                for what, get in watches.items()
                if what not in found and get() != before[what]
            }
        )
        # A call has no line yet, and after a return the caller's goes on.
        own = frame.f_back if event == "return" else frame
        if own and event != "call" and is_users(own.f_code.co_filename):
            last[0] = Line(own.f_code.co_filename, own.f_lineno)
        return follow

    earlier = sys.gettrace()
    sys.settrace(follow)
    try:
        run()
    finally:
        sys.settrace(earlier)
    return [Problem(found.get(what, NOWHERE), what) for what in watches]


class _Operations(TorchDispatchMode):
    """Each with its line, its numbers, and whether it reads an earlier call's tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[int, torch.Tensor] = {}
        self.start()

    def start(self) -> list[tuple[Line, str]]:
        self.earlier, self.seen = copy.copy(self.made), list[tuple[Line, str]]()
        return self.seen

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        leaves = [
            id(it) in self.earlier if isinstance(it, torch.Tensor) else it
            for it in flatten([args, kwargs])
        ]
        self.seen.append((users_line(), f"{func}{leaves}"))
        if not func._schema.is_mutable:
            self.made.update({id(it): it for it in tensors_in(result)})
        return result


def problems(
    task: Task, batches: tuple[Batch, Batch], is_training: bool, copied: set[str]
) -> list[Problem]:
    """Its buffers aside, a model must give the same for a batch whether or not it has run."""
    with task.state.running(is_training, copied) as tensors, torch.no_grad():
        fresh, watches = Attributes(task.state.model), _watches(task)
        first = {
            name: it.clone()
            for name, it in tensors.items()
            if name in copied or not isinstance(it, torch.nn.Parameter)
        }
        slots = [(it._buffers, dict(it._buffers)) for it in task.state.model.modules()]

        def run(batch: Batch) -> list[torch.Tensor]:
            for name, tensor in first.items():
                tensors[name].data = tensor.clone()
            for table, buffers in slots:
                table.update({key: it for key, it in buffers.items() if it is not None})
            torch.default_generator.manual_seed(_SEED)
            batch = copy_of(batch)
            result, _ = task.run_model(batch)
            results = [it.clone() for it in tensors_of(result).values()]
            return results + ([task.loss(result, batch["target"])] if task.loss else [])

        run(batches[0])
        torch.default_generator.manual_seed(_SEED)
        before = {what: get() for what, get in watches.items()}
        second = run(batches[1])
        if changing := {what: get for what, get in watches.items() if get() != before[what]}:
            torch.default_generator.manual_seed(_SEED)
            return _lines_of_changes(changing, lambda: run(batches[1]))
        fresh.restore()
        if _are_alike(second, run(batches[1])):
            return []
        with _Operations() as operations:
            fresh.restore()
            alone = operations.start()
            run(batches[1])
            fresh.restore()
            run(batches[0])
            after = operations.start()
            run(batches[1])
    pairs = zip(*([it for it in seen if it[0] != NOWHERE] for seen in (alone, after)), strict=False)
    line = next((one[0] for one, other in pairs if one != other), NOWHERE)
    return [
        Problem(line, "what it does here depends on earlier calls, or on chance outside PyTorch")
    ]


def _are_alike(one: list[torch.Tensor], other: list[torch.Tensor]) -> bool:
    return len(one) == len(other) and all(
        a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)
        for a, b in zip(one, other, strict=True)
    )


def hooks(model: torch.nn.Module) -> list[Problem]:
    """Those on gradients. One that clips may do nothing on the samples of the check."""
    shared = torch.nn.modules.module
    tables: list[Any] = [shared._global_backward_hooks, shared._global_backward_pre_hooks]
    for module in model.modules():
        tables += [module._backward_hooks, module._backward_pre_hooks]
    for parameter in model.parameters():
        tables += [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
    codes = [getattr(hook, "__code__", None) for it in tables for hook in (it or {}).values()]
    lines = [Line(it.co_filename, it.co_firstlineno) if it else NOWHERE for it in codes]
    return [Problem(it, HOOK) for it in lines]
