"""Stands in for the host in a plugin's unit tests, which run on ordinary Python.

Files are the real file system's, and `host.info` and the like log to the logger `trainer_sdk`.

Images and the operations' shape rules are the host's alone. A test of a model or a graph loss can
cover its config, `open` and `objective`, but `build` raises `NotImplementedError` at its first
operation. `trainer plugin check` builds the graph and runs it.
"""

import copy
import json
from collections.abc import Sequence

from . import _native
from .data import Batch, Description, Field, Role
from .key import Key
from .kinds import Dataset, Metric, Record, Sampler, Tally
from .training import Epoch, EpochPlan, Progress

TRAINING = Role("train", Key(0))
"""The role of a training set."""


def evaluation(training: Description) -> Role:
    """The role of a set that is evaluated beside the given training set."""
    return Role("evaluate", Key(1), training)


def classification_data(shape: Sequence[int], classes: int) -> Description:
    """Describes 100 samples: a float32 `input`, and a `target` among "0", "1" and so on."""
    names = [str(number) for number in range(classes)]
    return Description(100, [Field("input", "float32", shape), Field.of_classes("target", names)])


def progress(step: int, steps_in_epoch: int = 10, planned_steps: int = 100) -> Progress:
    """Where a run with epochs of equal length stands after `step` steps."""
    return Progress(step, *divmod(step, steps_in_epoch), steps_in_epoch, planned_steps)


def open_dataset(dataset: Dataset, role: Role = TRAINING) -> None:
    """Builds the dataset's index, which replaces the last one, and opens the dataset."""
    _native.index.clear()
    # On a copy, since what `build_index` leaves on `self` never reaches `open`.
    copy.deepcopy(dataset).build_index(role)
    dataset.open(role)


def epoch_order(sampler: Sampler, epoch: Epoch) -> list[int]:
    """The indices of an epoch, from an opened sampler that begins it with no other request."""
    plan = sampler.prepare(epoch)
    if not isinstance(plan, EpochPlan):
        raise AssertionError(f"the sampler asked for {plan} before the epoch")
    return [sampler.index(epoch, position) for position in range(plan.length)]


def figures(metric: Metric[Record, Tally], *batches: Batch) -> dict[str, float]:
    """An opened metric's values over some micro-batches, its records passed through JSON."""
    tally = metric.tally()
    for batch in batches:
        for record in metric.records(batch):
            metric.fold(tally, json.loads(json.dumps(record, allow_nan=False)))
    return {figure.name: figure.value for figure in metric.finish(tally)}


def take_kept() -> dict[str, bytes]:
    """The files handed to `host.keep` since the last call."""
    kept = _native.kept.copy()
    _native.kept.clear()
    return kept
