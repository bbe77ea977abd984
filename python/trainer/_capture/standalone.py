"""`trainer.capture`: a model alone, for a config of the user's."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from .._batches import Tree, map_tensors, size_of, tensors_of, with_tensors
from .._calling import Convention
from ..errors import CaptureError, ConfigError
from . import copies, whole
from .cutting import Cut
from .state import ModelState
from .trace import Batch, Task
from .writer import CONSTANTS, GRAPH, GUARDS, WEIGHTS, add_copies


def sequence_axes(tensor: torch.Tensor) -> set[int]:
    """Those that may be lengths. One that the model needs fixed becomes so."""
    return set(range(1, tensor.dim())) if tensor.dim() <= 3 else set()


def capture(model: torch.nn.Module, example_inputs: Tree, path: str | os.PathLike[str]) -> Path:
    """Writes the model to a folder, for `[model] plugin = "torch"`, and checks it against PyTorch.

    Args:
        model: It is left as it is.
        example_inputs: A batch of real samples. A tensor is read from the field `input`, a
            tuple's from `input.0` and so on, and a dictionary's from the fields of their keys.
        path: The folder. It may hold an earlier capture.
    """
    given = with_tensors(example_inputs)
    if isinstance(given, list | tuple) and len(given) == 1:
        given = given[0]
    names = {key: key for key in given} if isinstance(given, Mapping) else {}
    batch = dict(given) if names else {"input": given}
    tensors = tensors_of(batch)
    if not tensors or any(
        it.dim() == 0 or len(it) != size_of(batch) or not len(it) for it in tensors.values()
    ):
        raise ConfigError("example_inputs: each tensor must have the batch as its first dimension")

    def rows(first: int, count: int) -> Batch:
        picked: Batch = map_tensors(
            lambda _, it: it[torch.arange(first, first + count) % len(it)], batch
        )
        return picked

    varying = {name: sequence_axes(it) for name, it in tensors.items()}
    task = Task(ModelState(model), Convention(names, None, has_own_loss=False), None, varying)
    folder = Path(path)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        captured = whole.capture(task, whole.Examples(rows(0, 3), rows(3, 5)), Path(draft))
        if captured.cut == Cut.WHOLE:
            raise CaptureError(
                f"{captured.reason}\n  `trainer.fit` can train it, as one micro-batch."
            )
        if found := copies.listed(task.state, captured.trace):
            add_copies(Path(draft), found)
        for name in WEIGHTS, CONSTANTS, GUARDS, GRAPH:
            shutil.move(Path(draft, name), folder / name)
    return folder
