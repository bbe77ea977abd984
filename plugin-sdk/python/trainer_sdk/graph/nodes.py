"""The parts of a graph, as the host will see them. Nodes refer to each other by place."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from ..tensor import Tensor
from .init import Init

VariableKind: TypeAlias = Literal["parameter", "frozen", "buffer"]


@dataclass(frozen=True)
class Input:
    name: str


@dataclass(frozen=True)
class Variable:
    name: str
    kind: VariableKind
    shape: tuple[int, ...]
    init: Init


@dataclass(frozen=True)
class Operation:
    json: str
    inputs: tuple[int, ...]


Node: TypeAlias = Input | Variable | Tensor | Operation


@dataclass(frozen=True)
class Average:
    value: int
    weight: float
    momentum: float


@dataclass(frozen=True)
class Follow:
    variable: str
    momentum: float


@dataclass(frozen=True)
class Increment:
    pass


Rule: TypeAlias = Average | Follow | Increment
