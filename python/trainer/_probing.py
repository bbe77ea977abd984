"""The first samples, which come from a worker, as all others will."""

import hashlib
import json
import pickle
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

from ._batches import Tree, leaves_of, tensors_of, to_engine, with_tensors
from ._binary import Session
from ._calling import Convention
from ._capture.standalone import sequence_axes
from ._capture.trace import Batch
from ._messages import Message
from .errors import ConfigError

# So many are taken from a dataset's start, and as many from all over it.
FIRST = 8
# Each may cost two deadlines.
MOST_BAD = 3


class BadSample(ConfigError):
    """Training would skip it."""


class Probe:
    def __init__(self, session: Session, name: str, length: int) -> None:
        self.session, self.name = session, name
        # By index, each collated alone. Bad ones are left for training to skip.
        self.singles: dict[int, Tree] = {}
        spread = (length * (2 * nth + 1) // (2 * FIRST) for nth in range(FIRST))
        failures: list[BadSample] = []
        for index in dict.fromkeys([*range(min(FIRST, length)), *spread]):
            try:
                self.singles[index] = self.load([index])
            except BadSample as failure:
                failures.append(failure)
            if len(failures) == MOST_BAD:
                break
        if not self.singles:
            raise ConfigError(str(failures[0])) from None
        finite = [
            index
            for index, it in self.singles.items()
            if all(own.isfinite().all() for own in tensors_of(it).values())
        ]
        self.usable = finite or list(self.singles)

    def load(self, indices: Sequence[int]) -> Tree:
        reply = self.session.ask(
            Message({"config": {"set": self.name, "as_pickle": True}, "indices": indices})
        )
        if fault := reply.head.get("fault"):
            place = "dataset" if self.name == "train" else "eval_data"
            raise (BadSample if reply.head["sample_is_bad"] else ConfigError)(f"{place}: {fault}")
        return with_tensors(pickle.loads(reply.tensors["pickle"].numpy().data))

    def batch(self, size: int, first: int = 0) -> Tree:
        return self.load(list(islice(cycle(self.usable), first, first + size)))

    def digests(self) -> dict[str, str]:
        """Of each sample's values, and of no detail of how they are held."""

        def digest(sample: Tree) -> str:
            tensors, hashed = tensors_of(sample), hashlib.sha256()
            for name, leaf in leaves_of(sample).items():
                number = leaf if isinstance(leaf, int | float) else None
                own = list(leaf.shape) if name in tensors else number
                hashed.update(json.dumps([name, own]).encode())
                hashed.update(to_engine(leaf).numpy().tobytes() if name in tensors else b"")
            return hashed.hexdigest()

        return {str(index): digest(sample) for index, sample in self.singles.items()}


def has_listed_target(convention: Convention, one: Tree, other: Tree) -> bool:
    """For batches of two sizes."""
    first, second = (convention.name(it).get("target") for it in (one, other))
    are_lists = isinstance(first, list | tuple) and isinstance(second, list | tuple)
    return are_lists and len(first or ()) != len(second or ())


def check_fields(batches: Mapping[int, Batch]) -> None:
    """By their sizes."""
    shapes = [
        {name: getattr(it, "shape", it) for name, it in leaves_of(batch).items()}
        for batch in batches.values()
    ]
    for size, batch in batches.items():
        tensors = tensors_of(batch)
        if not tensors:
            raise ConfigError("dataset: its items hold no tensor")
        for name, tensor in tensors.items():
            if tensor.shape[:1] != (size,):
                raise ConfigError(
                    f"dataset: a batch of {size} has `{name}` of shape {list(tensor.shape)}; "
                    "the first dimension must be the batch"
                )
        for name in shapes[0].keys() | shapes[-1].keys():
            if name not in shapes[0].keys() & shapes[-1].keys() or (
                name not in tensors and shapes[0][name] != shapes[-1][name]
            ):
                raise ConfigError(
                    f"dataset: `{name}` differs between batches, which only a tensor may; "
                    "stack or pad it in `collate_fn`"
                )


def varying_axes(batches: Sequence[Batch], is_padded: bool) -> dict[str, set[int]]:
    """Those that are seen to, and those that a `collate_fn` may pad."""
    every = [tensors_of(it) for it in batches]
    varying: dict[str, set[int]] = {}
    for name, first in every[0].items():
        shapes: list[Any] = [
            it[name].shape for it in every if name in it and it[name].dim() == first.dim()
        ]
        seen = {
            axis for axis in range(1, first.dim()) if len({shape[axis] for shape in shapes}) > 1
        }
        varying[name] = seen | (sequence_axes(first) if is_padded else set())
    return varying
