"""A model's tensors, and a way to run it that leaves no mark on it."""

import copy
import random
from collections.abc import Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

_CONTAINERS = (list, dict, set)


@dataclass
class Entry:
    tensor: torch.Tensor
    # The first is its own, and the others are ties.
    names: list[str]
    is_in_state_dict: bool
    is_trained: bool = False

    @property
    def name(self) -> str:
        return self.names[0]


class Attributes:
    """Each module's attributes. Containers are put back in place, since others may hold them."""

    def __init__(self, model: nn.Module) -> None:
        self.saved: list[tuple[Any, Any]] = []
        for module in model.modules():
            own = vars(module)
            self.saved += [
                (it, copy.copy(it)) for it in (own, *own.values()) if isinstance(it, _CONTAINERS)
            ]

    def restore(self) -> None:
        for container, contents in self.saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


class ModelState:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        # As `from_pretrained` leaves it, a whole model in eval mode means nothing.
        self.left_in_eval = [it for it in model.modules() if model.training and not it.training]
        by_id: dict[int, Entry] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.Tensor) and tensor.numel():
                by_id.setdefault(id(tensor), Entry(tensor, [], True)).names.append(name)
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if tensor.numel():
                by_id.setdefault(
                    id(tensor), Entry(tensor, [name], isinstance(tensor, nn.Parameter))
                )
        self.entries = list(by_id.values())
        # The names of those that `forward` changes.
        self.written: set[str] = set()
        with self.running(is_training=True, copied=set()) as tensors:
            for entry in self.entries:
                entry.is_trained = (
                    isinstance(entry.tensor, nn.Parameter) and tensors[entry.name].requires_grad
                )

    def variables(self) -> list[Entry]:
        """The rest are constants of the graph."""
        return [it for it in self.entries if it.is_in_state_dict or it.name in self.written]

    @contextmanager
    def running(
        self,
        is_training: bool,
        copied: Set[str] | None = None,
        values: Mapping[str, torch.Tensor] = {},
    ) -> Iterator[dict[str, torch.Tensor]]:
        """Sets the mode, and gives the model float32 tensors on the CPU, with these `values`.

        Buffers are copies, as are the parameters in `copied`: by default, what `forward` changes.
        """
        copied = self.written if copied is None else copied
        with ExitStack() as undo:
            undo.callback(Attributes(self.model).restore)
            tensors = {
                it.name: _stand_in(it.tensor, it.name in copied, values.get(it.name))
                for it in self.entries
            }
            by_id = {id(entry.tensor): tensors[entry.name] for entry in self.entries}
            for module in self.model.modules():
                tables: list[dict[str, Any]] = [module._parameters, module._buffers]
                for table in tables:
                    table |= {name: by_id[id(it)] for name, it in table.items() if id(it) in by_id}
            # A module's own `train` may freeze parameters, or merge them.
            for parameter in self.model.parameters():
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
            undo.callback(self.model.train, self.model.training)
            self.model.train(is_training)
            for module in self.left_in_eval:
                module.training = False
            undo.enter_context(_same_everywhere())
            yield tensors


def _stand_in(tensor: torch.Tensor, is_copied: bool, value: torch.Tensor | None) -> torch.Tensor:
    source = tensor if value is None else value
    dtype = torch.float32 if source.is_floating_point() else source.dtype
    is_parameter = isinstance(tensor, nn.Parameter)
    converted = source.to("cpu", dtype)
    if converted is tensor and is_parameter and not is_copied:
        return tensor
    own = converted.detach().clone()
    return nn.Parameter(own, tensor.requires_grad) if is_parameter else own


@contextmanager
def _same_everywhere() -> Iterator[None]:
    """Keeps the script's random generators and settings out of a run, and the run out of them."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autocast("cpu", enabled=False))
        # That path gives zeros for padding.
        undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        yield
