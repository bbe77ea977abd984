"""Writes what a run of `fit` reads: the folder of the data's objects, and that of the model."""

import json
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from . import _binary, _folder, _objects, _pretrained, _probing, _python_loss, _server
from ._batches import Tree, engine_dtype, tensors_of
from ._calling import Convention
from ._capture import whole
from ._capture.problems import NOWHERE, Problem
from ._capture.state import ModelState
from ._capture.trace import Batch, Loss, Task
from ._probing import Probe
from ._settings import Settings
from ._worker import DATASETS, RECIPE, Recipe, constants_of
from .errors import ConfigError

_NO_CLASS = -100


class Data:
    def __init__(self, train: Any, held_out: Any, collate_fn: Callable[..., Any] | None) -> None:
        self.sets, self.collate_fn = {"train": train}, collate_fn
        self.lengths = {"train": _length(train, "dataset")}
        if held_out is not None:
            self.sets["eval"], self.lengths["eval"] = held_out, _length(held_out, "eval_data")


def _length(dataset: Any, name: str) -> int:
    if isinstance(dataset, DataLoader):
        raise ConfigError(
            f"{name}: pass the DataLoader's `dataset` and `collate_fn`, "
            "with its batch size as train.batch"
        )
    has_indices = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not has_indices:
        raise ConfigError(
            f"{name}: an iterable has no indices, so a sample could not be named, retried or "
            "resumed from. Give it `__len__` and `__getitem__`, pass `list(dataset)`, or write it "
            "out with `trainer.write_shards`"
        )
    if len(dataset) == 0:
        raise ConfigError(f"{name}: it has no samples")
    return len(dataset)


class _FirstBatches:
    """What the first samples show of all that will come."""

    def __init__(
        self,
        model: torch.nn.Module,
        loss: Loss | None,
        data: Data,
        settings: Settings,
        probes: Mapping[str, Probe],
    ) -> None:
        train, is_padded = probes["train"], data.collate_fn is not None
        # The check should need no more memory than a step.
        few, more = (3, 5) if settings.micro_batch > 2 else (2, 3)
        collated = train.batch(few), train.batch(more, first=few)
        has_own_loss = loss is None and "loss" not in settings.tables
        self.convention = Convention.find(model, collated[0], has_own_loss)
        self.target = self.convention.name(collated[0]).get("target")
        if loss and self.target is None:
            raise ConfigError(
                "dataset: `loss` needs a target; "
                "give items as `(input, target)`, or with the key `labels`"
            )
        self.is_listed = loss is not None and _probing.has_listed_target(self.convention, *collated)

        small, large = map(self.named, collated)
        _probing.check_fields({few: small, more: large})
        singles = [self.named(it) for probe in probes.values() for it in probe.singles.values()]
        self.varying = _probing.varying_axes([small, large, *singles], is_padded)
        others = [
            self.named(probe.batch(few, first))
            for probe in probes.values()
            for first in range(0, len(probe.usable), few)
            if is_padded or probe is not train
        ]
        sizes = sorted(set().union(*map(settings.sizes_of_micro_batches, data.lengths.values())))
        self.examples = whole.Examples(
            small, large, others, sizes, lambda size: self.named(train.batch(size))
        )

    def named(self, collated: Tree) -> Batch:
        """A target that is a list is no input of the graph."""
        batch = self.convention.name(collated)
        return {name: it for name, it in batch.items() if not self.is_listed or name != "target"}

    def fields(self, classes: list[str]) -> list[dict[str, Any]]:
        def field(name: str, tensor: torch.Tensor) -> dict[str, Any]:
            shape = [None if n in self.varying[name] else it for n, it in enumerate(tensor.shape)]
            own = classes if name == "target" else []
            return {
                "name": name,
                "dtype": engine_dtype(tensor.dtype),
                "shape": shape[1:],
                "optional": False,
                "padding": _NO_CLASS if own else 0,
                "classes": own,
                "columns": [],
            }

        return [field(*it) for it in tensors_of(self.examples.small).items()]


def prepare(
    model: torch.nn.Module, loss: Loss | None, data: Data, settings: Settings, draft: Path
) -> tuple[whole.Captured, dict[str, Any]]:
    """Also gives the run's identity, but for its config."""
    folder, limits = draft / "data", json.dumps(settings.tables["limits"])
    folder.mkdir()
    _server.describe_script(folder)
    _dump(data.sets | {"collate_fn": data.collate_fn}, folder / DATASETS, "the data")
    with _binary.session("samples", str(folder), limits, "--allow-python") as session:
        probes = {name: Probe(session, name, length) for name, length in data.lengths.items()}
        first = _FirstBatches(model, loss, data, settings, probes)
        task = Task(
            ModelState(model),
            first.convention,
            None if first.is_listed else loss,
            first.varying,
            keeps_result=first.is_listed,
        )
        captured = whole.capture(task, first.examples, draft / "model")
    _pretrained.save(model, [data.collate_fn, data.sets["train"]], draft / "model/pretrained")
    if first.is_listed:
        captured.loss_problem = Problem(NOWHERE, "its target is a list")

    batch, value = first.examples.small, None
    recipe = Recipe(first.convention, constants_of(batch), first.is_listed)
    if loss and (why := captured.loss_problem):
        recipe.loss = loss
        recipe.examples, value = _python_loss.examine(captured.task, loss, batch, first.target, why)
    _dump(recipe, folder / RECIPE, "the loss")
    fields = first.fields(_class_names(data.sets["train"], captured.classes))
    for name, length in data.lengths.items():
        (folder / f"{name}.json").write_text(json.dumps({"length": length, "fields": fields}))
    sets = {name: [data.lengths[name], probe.digests()] for name, probe in probes.items()}
    return captured, _folder.digests_of_model(draft / "model") | {"sets": sets, "loss": value}


def _dump(objects: Any, path: Path, what: str) -> None:
    try:
        _objects.dump(objects, path)
    except (TypeError, AttributeError, ValueError, pickle.PicklingError) as error:
        advice = "Open files and connections on first use, and not in `__init__`"
        raise ConfigError(f"{what} cannot be sent to a worker: {error}. {advice}") from error


def _class_names(dataset: Any, count: int | None) -> list[str]:
    while not hasattr(dataset, "classes") and isinstance(dataset, Subset):
        dataset = dataset.dataset
    given = getattr(dataset, "classes", None)
    names = [str(it) for it in given] if isinstance(given, list | tuple) else []
    are_right = len(set(names)) == len(names) == count
    return names if are_right else [str(it) for it in range(count or 0)]
