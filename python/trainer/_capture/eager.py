"""Runs the model in PyTorch itself, for the graph to be compared with."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .._batches import Tree, map_tensors
from .dispatched import name_of
from .ops.creation import RANDOM
from .samples import Dependence, Rows
from .trace import HALVES, Batch, Task, tapping


def cut(tensor: torch.Tensor, layout: Dependence, sizes: Sequence[int]) -> list[torch.Tensor]:
    """Each micro-batch's part of a batch's tensor."""
    if not isinstance(layout, Rows):
        return [tensor] * len(sizes)
    blocks = tensor.unflatten(layout.axis, _blocks(tensor, layout, sum(sizes)))
    return [
        part.flatten(layout.axis, layout.axis + 2)
        for part in blocks.split(list(sizes), layout.axis + 1)
    ]


def _blocks(tensor: torch.Tensor, layout: Rows, size: int) -> list[int]:
    return [-1, size, layout.run or tensor.shape[layout.axis] // size]


class _Draws(TorchDispatchMode):
    def __init__(self, draws: list[torch.Tensor]) -> None:
        super().__init__()
        self.draws = draws

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if name_of(func).removesuffix("_") in RANDOM:
            self.draws.append((result[1] if isinstance(result, tuple) else result).detach().clone())
        return result


class _NormsApart(TorchFunctionMode):
    """Lets batch norm see one micro-batch at a time, as under DDP."""

    def __init__(self, layouts: Sequence[Dependence], sizes: Sequence[int]) -> None:
        super().__init__()
        self.layouts, self.sizes = iter(layouts), sizes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.batch_norm or not kwargs["training"]:
            return func(*args, **(kwargs or {}))
        (x, *running), layout = args, next(self.layouts, None)
        if not isinstance(layout, Rows):
            return func(*args, **kwargs)
        copies: list[Any] = [
            [it if it is None else it.clone() for it in running] for _ in self.sizes
        ]
        parts = [
            func(part, *own, **kwargs)
            for part, own in zip(cut(x, layout, self.sizes), copies, strict=True)
        ]
        for nth, statistic in enumerate(running):
            if statistic is not None:
                statistic.data.copy_(
                    sum(own[nth] * size for own, size in zip(copies, self.sizes, strict=True))
                    / sum(self.sizes)
                )
        blocks = [
            it.unflatten(layout.axis, _blocks(it, layout, size))
            for it, size in zip(parts, self.sizes, strict=True)
        ]
        return torch.cat(blocks, layout.axis + 1).flatten(layout.axis, layout.axis + 2)


@dataclass
class Reference:
    result: Tree = None
    loss: float = 0.0
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    # What stands in for a loss that is not in the graph: a factor for each element of each output.
    probes: dict[str, torch.Tensor] = field(default_factory=dict)
    draws: list[torch.Tensor] = field(default_factory=list)
    taps: list[tuple[str, torch.Tensor]] = field(default_factory=list)
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    state: dict[str, torch.Tensor] = field(default_factory=dict)


def copy_of(batch: Batch) -> Batch:
    """`forward` may change its inputs."""
    copied: Batch = map_tensors(
        lambda _, it: it.float() if it.dtype in HALVES else it.clone(), batch
    )
    return copied


def run(
    task: Task,
    batch: Batch,
    is_training: bool,
    values: Mapping[str, torch.Tensor] = {},
    seed: int = 0,
    apart: tuple[Sequence[Dependence], Sequence[int]] | None = None,
    has_taps: bool = False,
) -> Reference:
    """`apart` has the layout of each batch norm's input, and the micro-batches' sizes."""
    made, batch, model = Reference(), copy_of(batch), task.state.model
    with task.state.running(is_training, values=values) as tensors:
        torch.default_generator.manual_seed(seed)
        names = {id(tensor): name for name, tensor in tensors.items()}
        slots = [
            (it._buffers, key, names.get(id(held)))
            for it in model.modules()
            for key, held in it._buffers.items()
        ]
        with ExitStack() as stack:
            stack.enter_context(_Draws(made.draws))
            stack.enter_context(torch.set_grad_enabled(is_training))
            if apart:
                stack.enter_context(_NormsApart(*apart))
            with tapping(
                model,
                lambda name, it: (
                    made.taps.append((name, it.detach().clone())) if has_taps else None
                ),
            ):
                made.result, loss = task.run_model(batch)
            outputs = task.outputs(made.result, loss)
            made.outputs = {name: it.detach().clone() for name, it in outputs.items()}
            loss = task.loss(made.result, batch["target"]) if task.loss else loss
        if loss is None:
            made.probes = {
                name: torch.rand(it.shape) - 0.3
                for name, it in outputs.items()
                if it.is_floating_point()
            }
            loss = sum(
                ((outputs[name] * it).sum() for name, it in made.probes.items()), torch.zeros(())
            )
        made.loss = loss.item()
        if is_training:
            made.gradients = _gradients(task, tensors, loss)
            now = tensors | {name: table[key] for table, key, name in slots if name}
            made.state = {name: it.detach() for name, it in now.items() if it is not None}
    return made


def _gradients(
    task: Task, tensors: Mapping[str, torch.Tensor], loss: torch.Tensor
) -> dict[str, torch.Tensor]:
    """By `backward`, which checkpointing needs. A loss may hold a parameter beside its copy."""
    held = {it.name: {tensors[it.name], it.tensor} for it in task.state.entries if it.is_trained}
    with ExitStack() as undo:
        for tensor in (it for both in held.values() for it in both):
            undo.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        if loss.requires_grad:
            loss.sum().backward()
        found = {
            name: [it.grad.to_dense().cpu().float() for it in both if it.grad is not None]
            for name, both in held.items()
        }
    return {name: sum(parts[1:], parts[0]) for name, parts in found.items() if parts}
