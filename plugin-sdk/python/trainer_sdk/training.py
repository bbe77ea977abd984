"""What losses, metrics, samplers and schedulers exchange with the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ._names import find
from .data import Tensors
from .key import Key
from .tensor import Tensor

Better: TypeAlias = Literal["when_higher", "when_lower"]


@dataclass(frozen=True)
class Term:
    """`weight * total(name) / total(per)`, each total summed over the whole batch first."""

    name: str
    weight: float = 1.0
    per: str = "count"


@dataclass(frozen=True)
class Ratio:
    """A reported metric, `total(name) / total(per)`."""

    name: str
    per: str
    better: Better


@dataclass(frozen=True)
class Objective:
    """What a loss minimises and reports."""

    terms: Sequence[Term] = (Term("loss"),)
    metrics: Sequence[Ratio] = ()
    coupled: bool = False
    """A sample's loss depends on the others in its micro-batch."""


@dataclass(frozen=True)
class Gradient:
    """The gradient of a term's unweighted total with respect to a model output."""

    term: str
    output: str
    tensor: Tensor


@dataclass(frozen=True)
class LossValue:
    """What a loss in sandbox form makes of one micro-batch."""

    totals: Mapping[str, float]
    """One for each name and each `per` of the objective."""
    gradients: Sequence[Gradient] = ()
    per_sample: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors with a row a sample, for samplers."""


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    better: Better


@dataclass(frozen=True)
class Evaluation:
    step: int
    epoch: int
    figures: Sequence[Figure]

    def figure(self, name: str) -> Figure:
        return find({each.name: each for each in self.figures}, name)


@dataclass(frozen=True)
class Progress:
    """Where the run stands before a step. `step` and `epoch` count what is done, from 0."""

    step: int
    epoch: int
    step_in_epoch: int
    steps_in_epoch: int
    planned_steps: int


@dataclass(frozen=True)
class Group:
    """A parameter group, and its learning rate in the config."""

    name: str
    rate: float


@dataclass(frozen=True)
class Stop:
    """Ends the run before this step."""


Decision: TypeAlias = Sequence[float] | Stop


@dataclass(frozen=True)
class Epoch:
    """The epoch that is about to start. `key` follows from the seed and `number`."""

    number: int
    dataset_length: int
    batch: int
    """Each step takes this many positions, whatever the number of ranks."""
    key: Key


@dataclass(frozen=True)
class EpochPlan:
    """Begins an epoch of `length` positions."""

    length: int
    distinct: bool = False
    """No index comes twice; the host checks it."""
    observe: Sequence[str] = ()
    """Per-sample tensors to gather while training, and pass to `observe` when the epoch ends."""


@dataclass(frozen=True)
class Score:
    """Runs samples through the model in evaluation mode, and passes the tensors to `observe`."""

    indices: Sequence[int]
    tensors: Sequence[str]
    """Fields, model outputs or the loss's per-sample outputs."""


@dataclass(frozen=True)
class Read:
    """As `Score`, for fields as the dataset gives them: no transform runs, and no model."""

    indices: Sequence[int]
    tensors: Sequence[str]


@dataclass(frozen=True)
class Revise:
    """Passes bytes to every instance of the training set."""

    revision: bytes


Request: TypeAlias = EpochPlan | Score | Read | Revise


@dataclass
class Observation(Tensors):
    """Tensors with a row for each of `indices`."""

    indices: list[int]
    tensors: dict[str, Tensor]
