"""Which value each tensor holds, through views and writes in place."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .graph import Graph, Value
from .ops.views import replace_slice
from .problems import Unsupported


@dataclass(eq=False)
class Storage:
    """What a tensor and its views share."""

    root: torch.Tensor
    # `None` while the root is a real tensor whose own elements are right.
    value: Value | None
    # It was there before `forward`.
    is_outside: bool = False
    # Of the model's parameter or buffer.
    name: str | None = None
    # What it was at first, once it has been written.
    first: Value | None = None

    def read(self, graph: Graph) -> Value:
        return self.value or graph.constant(self.root)


@dataclass(eq=False)
class Alias:
    storage: Storage
    # A view has a parent, and the way from that one's value to its own.
    parent: "Alias | None" = None
    view: Callable[[Value], Value] | None = None
    _last: tuple[Value, Value] | None = None

    def read(self, graph: Graph) -> Value:
        if self.parent is None or self.view is None:
            return self.storage.read(graph)
        source = self.parent.read(graph)
        if self._last is None or self._last[0] is not source:
            self._last = source, self.view(source)
        return self._last[1]

    def write(self, graph: Graph, new: Value) -> None:
        if self.parent is None:
            self.storage.first = self.storage.first or self.read(graph)
            self.storage.value = new
            return
        source, old = self.parent.read(graph), self.read(graph)
        while old is not source:
            new, old = _undo(old, new), old.inputs[0]
        self.parent.write(graph, new)


def _undo(view: Value, new: Value) -> Value:
    """What the view's input is, once the view holds `new`."""
    source, settings = view.inputs[0], view.attributes
    match view.op:
        case "reshape":
            return new.reshape(source.shape)
        case "broadcast" if view.count == source.count:
            return new.reshape(source.shape)
        case "permute":
            return new.permute([settings["axes"].index(axis) for axis in range(view.rank)])
        case "slice":
            return replace_slice(source, settings["axis"], settings["start"], settings["step"], new)
        case "stop_gradient":
            return new.with_gradient_of(source)
    raise Unsupported("writing in place to this kind of view cannot be captured; write to a clone")
