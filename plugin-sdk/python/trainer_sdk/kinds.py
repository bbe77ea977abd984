"""One base class for each kind of plugin.

A plugin is also its own config: make it a dataclass, and its fields are the keys of its table.
The host makes one from the table, calls `open` once, and then calls the rest. Only samplers and
schedulers may change after `open`, because the host calls any of many instances of the others.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, Literal, TypeVar

from .data import Batch, Description, Role, Sample
from .graph import Graph
from .key import Key
from .training import (
    Decision,
    Epoch,
    EpochPlan,
    Evaluation,
    Figure,
    Group,
    LossValue,
    Objective,
    Observation,
    Progress,
    Request,
)

Record = TypeVar("Record")
Tally = TypeVar("Tally")
Dependence = Literal["randomness", "batch", "padding", "target", "unlabelled", "order"]


class Declaring:
    """A kind that may list what its results are meant to depend on.

    `trainer plugin check` then reports that, and does not fail it.
    """

    depends_on: ClassVar[Sequence[Dependence]] = ()


class Dataset(ABC):
    """Samples by index."""

    def build_index(self, role: Role) -> None:
        """Does slow work once a machine, and leaves the result in `index`.

        It runs in an instance of its own, which is never opened.
        """

    def open(self, role: Role) -> None:
        """Called once for each loader thread, after `build_index`."""

    @abstractmethod
    def describe(self) -> Description:
        """The number of samples, and their fields."""

    @abstractmethod
    def get(self, index: int) -> Sample:
        """One sample. Its name is filled in from `name`."""

    def peek(self, index: int, fields: Sequence[str]) -> Sample:
        """As `get`, when only `fields` are wanted. Leave out others that are costly."""
        return self.get(index)

    def name(self, index: int) -> str:
        """Tells a person where a sample comes from: a path, a line."""
        return f"sample {index}"

    def revise(self, revision: bytes) -> None:
        """Takes a sampler's revision, which replaces the one before."""
        raise NotImplementedError("the sampler sent a revision, and this dataset takes none")


class Transform:
    """Changes samples or micro-batches. Define one of `map_sample`, `collate` and `map_batch`."""

    def open(self, data: Description) -> None:
        """`data` describes what comes in; change it to describe what goes out."""

    def map_sample(self, sample: Sample, key: Key) -> Sample:
        """Returns the sample, changed, or another."""
        raise NotImplementedError

    def collate(self, samples: list[Sample], key: Key) -> Batch:
        """Joins samples into a micro-batch, in place of the host's padding and stacking."""
        raise NotImplementedError

    def map_batch(self, batch: Batch, key: Key) -> Batch:
        """Returns the micro-batch, changed, or another."""
        raise NotImplementedError


class Stateful:
    """A kind whose state is part of a checkpoint."""

    def save(self) -> bytes:
        """All that later answers depend on: a call that fails is made again on a fresh instance."""
        return b""

    def restore(self, state: bytes) -> None:
        """Takes back what `save` gave, after `open`."""


class Sampler(Stateful, ABC):
    """The order of an epoch's samples."""

    def open(self, data: Description) -> None:
        """`data` describes the training set."""

    def prepare(self, epoch: Epoch) -> Request:
        """Called before an epoch, and again after each request, until it answers with a plan."""
        return EpochPlan(epoch.dataset_length, distinct=True)

    @abstractmethod
    def index(self, epoch: Epoch, position: int) -> int:
        """The index of the sample at `position` of the epoch. It must change no state."""

    def observe(self, observation: Observation) -> None:
        """Takes the tensors that `prepare` asked for, between epochs, a micro-batch at a time."""


class Model(Declaring, ABC):
    """A graph from fields to named outputs."""

    def open(self, data: Description) -> None:
        """`data` describes the samples after every transform."""

    @abstractmethod
    def build(self, graph: Graph) -> None:
        """Called for each mode and shape of micro-batch.

        The variables must not depend on the shape, and the training graph must declare them all.
        """


class Loss(Declaring):
    """What the two forms of loss share."""

    def open(self, data: Description) -> None:
        """`data` describes the samples after every transform."""

    def objective(self) -> Objective:
        """What is minimised and reported: by default, total `loss` over total `count`."""
        return Objective()


class GraphLoss(Loss, ABC):
    """A loss that runs on the device, which derives its gradient."""

    @abstractmethod
    def build(self, graph: Graph) -> None:
        """From the model's outputs and the fields, outputs a scalar for each total.

        Other outputs have a row a sample, for samplers.
        """


class SandboxLoss(Loss, ABC):
    """A loss that computes its own value and gradient."""

    @abstractmethod
    def compute(self, batch: Batch, want_gradients: bool) -> LossValue:
        """`batch` holds the model's outputs and the fields.

        Totals are sums, and gradients are those of the sums: the host divides once the whole
        batch is in.
        """


class Metric(Declaring, ABC, Generic[Record, Tally]):
    """Metrics over a whole evaluation. A record travels as JSON: a tuple comes back as a list."""

    def open(self, data: Description) -> None:
        """`data` describes the samples after every transform."""

    @abstractmethod
    def records(self, batch: Batch) -> Sequence[Record]:
        """One record a sample, from the model's outputs and the fields."""

    @abstractmethod
    def tally(self) -> Tally:
        """A new, empty tally."""

    @abstractmethod
    def fold(self, tally: Tally, record: Record) -> None:
        """Adds a record to the tally, in place."""

    @abstractmethod
    def finish(self, tally: Tally) -> Sequence[Figure]:
        """The metrics of a complete tally."""


class Scheduler(Stateful, ABC):
    """The learning rates of each step."""

    def open(self, groups: list[Group]) -> None:
        """`groups` are the parameter groups, with their learning rates from the config."""

    @abstractmethod
    def decide(self, progress: Progress) -> Decision:
        """Called once a step, in order: a learning rate for each group, or `Stop()`."""

    def observe(self, evaluation: Evaluation) -> None:
        """Takes each evaluation, before the next step is decided."""
