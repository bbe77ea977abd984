"""A loss that cannot be captured, and so runs in a worker."""

from typing import Any

import torch

from ._batches import Tree, map_leaves, map_tensors
from ._capture import eager
from ._capture.problems import Problem
from ._capture.trace import Batch, Loss, Task
from .errors import CaptureError, ConfigError


def _skeleton(tree: Tree) -> Tree:
    """With empty tensors, and without what only the model could use, such as a cache."""

    def bare(_: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return torch.empty(0, dtype=leaf.dtype)
        return leaf if isinstance(leaf, int | float | str) else None

    return map_leaves(bare, tree)


def examine(
    task: Task, loss: Loss, batch: Batch, target: Tree, why: Problem
) -> tuple[list[tuple[Tree, Tree]], float | None]:
    """Gives its arguments' structure in each mode, and a value that tells it from another loss."""
    results = [eager.run(task, batch, is_training).result for is_training in (False, True)]

    def value(result: Tree) -> torch.Tensor:
        with task.state.running(is_training=True):
            torch.default_generator.manual_seed(0)
            found = loss(result, map_tensors(lambda _, it: it.clone(), target))
        if not isinstance(found, torch.Tensor) or found.numel() != 1:
            raise ConfigError("the loss must return a tensor of one number")
        return found

    def detached(_: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone()

    first, second = (value(map_tensors(detached, results[1])) for _ in range(2))
    if first.requires_grad or not torch.allclose(first, second, equal_nan=True):
        what = "reads parameters" if first.requires_grad else "keeps state between calls"
        raise CaptureError(f"the loss {what}, so it must be captured, and it cannot be:\n  {why}")
    learned = map_tensors(
        lambda _, it: it.detach().requires_grad_(it.is_floating_point()).clone(), results[1]
    )
    if not value(learned).requires_grad:
        raise ConfigError("the loss has no gradient with respect to the model's output")

    # Not the model's own outputs, which depend on its first weights.
    generator = torch.Generator().manual_seed(0)

    def arbitrary(_: str, like: torch.Tensor) -> torch.Tensor:
        return (torch.rand(like.shape, generator=generator) * 0.8 + 0.1).to(like.dtype)

    try:
        fingerprint = value(map_tensors(arbitrary, results[1])).nan_to_num().item()
    except Exception:
        fingerprint = None
    return [(_skeleton(result), _skeleton(target)) for result in results], fingerprint
