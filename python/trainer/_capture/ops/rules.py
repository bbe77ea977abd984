"""The tables of rules. One takes a `Call` and PyTorch's arguments, with values for tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import torch

from ..._batches import engine_dtype
from ..graph import Graph, Value
from ..guards import Guards
from ..sizes import Shape, shape_of

Rule: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Rule)

# By the name of an ATen operator. One that works in place takes the rule of its plain form.
OPERATORS: dict[str, Rule] = {}
# Functions that stay whole, though PyTorch would take them apart before its dispatcher.
FUNCTIONS: dict[Rule, Rule] = {}


@dataclass
class Call:
    graph: Graph
    sizes: Guards
    # The shapes of the results that PyTorch gives, and the type of the first.
    shapes: list[Shape]
    torch_dtype: torch.dtype
    # Arguments that it changes in place, each with its new value.
    writes: list[tuple[Value, Value]] = field(default_factory=list)

    @classmethod
    def giving(cls, graph: Graph, sizes: Guards, results: Sequence[torch.Tensor]) -> "Call":
        return cls(graph, sizes, [shape_of(it.shape) for it in results], results[0].dtype)

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def dtype(self) -> str:
        return engine_dtype(self.torch_dtype)


def operator(names: str) -> Callable[[R], R]:
    def register(rule: R) -> R:
        OPERATORS.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def function(whole: Rule) -> Callable[[R], R]:
    def register(rule: R) -> R:
        FUNCTIONS[whole] = rule
        return rule

    return register
