"""Samples, micro-batches and their descriptions."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, Self, TypeAlias

from ._names import find
from .key import Key
from .tensor import DType, Tensor

Mode: TypeAlias = Literal["train", "evaluate", "predict"]

NO_CLASS = -100
"""The label of a sample that has none; PyTorch's default `ignore_index`."""


class Tensors:
    """Lets `holder["input"]` stand for `holder.tensors["input"]`."""

    tensors: dict[str, Tensor]

    def __getitem__(self, name: str) -> Tensor:
        return find(self.tensors, name)

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = tensor

    def __contains__(self, name: str) -> bool:
        return name in self.tensors


@dataclass
class Sample(Tensors):
    """One example. `name` tells a person where it came from."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    name: str = ""


@dataclass
class Batch(Tensors):
    """A micro-batch. The first axis of each tensor, and each list of texts, runs over samples."""

    size: int
    tensors: dict[str, Tensor] = field(default_factory=dict)
    texts: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class Field:
    """One named part of every sample."""

    name: str
    dtype: DType | None
    """None for text."""
    shape: Sequence[int | None] = ()
    """None where the size varies. The host then pads, and adds `<name>.lengths`."""
    _: KW_ONLY
    optional: bool = False
    """Samples may lack it. The host then fills it with padding, and adds `<name>.present`."""
    padding: float = 0.0
    classes: Sequence[str] = ()
    """If not empty, each element is an index into these names, or the padding."""
    columns: Sequence[str] = ()
    """If not empty, the names of the elements, in order."""

    @classmethod
    def of_classes(
        cls, name: str, classes: Sequence[str], shape: Sequence[int | None] = ()
    ) -> Self:
        """Indices into `classes`: by default, one a sample."""
        return cls(name, "int64", shape, padding=NO_CLASS, classes=classes)

    @classmethod
    def text(cls, name: str) -> Self:
        return cls(name, None)


@dataclass
class Description:
    """The number of samples in a set, and their fields."""

    length: int
    fields: list[Field]

    def field(self, name: str) -> Field:
        return find({each.name: each for each in self.fields}, name)


@dataclass(frozen=True)
class Role:
    """What a dataset is opened for."""

    mode: Mode
    key: Key
    """Follows from the seed and the mode, for datasets that generate their samples."""
    training: Description | None = None
    """The training set, when this is another: its classes and columns are the ones to use."""
