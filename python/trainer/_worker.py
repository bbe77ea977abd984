"""A worker loads and collates samples, or computes a loss, for `host/loader/src/python`."""

import base64
import errno
import os
import pickle
import random
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import default_collate

from . import _messages, _objects
from ._batches import Tree, leaves_of, map_tensors, tensors_of, to_engine
from ._calling import Convention
from ._messages import Message

# The datasets and the `collate_fn`; and what is learnt from their first samples.
DATASETS, RECIPE = "datasets.pickle", "recipe.pickle"
# These are the machine's faults, and no sample's.
_MACHINE_ERRORS = {
    errno.EIO,
    errno.ESTALE,
    errno.ENOTCONN,
    errno.ETIMEDOUT,
    errno.EMFILE,
    errno.ENFILE,
}


@dataclass
class Recipe:
    convention: Convention
    # The leaves of a batch that are no tensors. The graph has their values.
    constants: dict[str, Any]
    # The target is a list with an object for each sample. It travels as text, for the loss alone.
    has_listed_target: bool
    # For a loss that runs here: examples of its two arguments, in evaluation and in training.
    loss: Callable[[Any, Any], torch.Tensor] | None = None
    examples: list[tuple[Tree, Tree]] = field(default_factory=list)

    def fields(self, collated: Tree, size: int) -> Message:
        named, texts = self.convention.name(collated), {}
        if self.has_listed_target:
            texts["target"] = [
                base64.b64encode(cloudpickle.dumps(it)).decode() for it in named.pop("target")
            ]
        constants = constants_of(named)
        for name in constants.keys() | self.constants.keys():
            if (now := constants.get(name)) != (was := self.constants.get(name)):
                raise ValueError(
                    f"`{name}` is {now!r}, and was {was!r} at first; only tensors may vary"
                )
        return Message("done", tensors_of(named), texts, size)


def constants_of(batch: Tree) -> dict[str, Any]:
    return {
        name: leaf for name, leaf in leaves_of(batch).items() if not isinstance(leaf, torch.Tensor)
    }


class Worker:
    def __init__(self, folder: Path) -> None:
        """What goes wrong here is told to the host by each worker, in place of its being ready."""
        self.failure: BaseException | None = None
        try:
            torch.set_num_threads(1)
            self.datasets, self.generators = _objects.load(folder / DATASETS)
            if (folder / RECIPE).exists():
                self.recipe, generators = _objects.load(folder / RECIPE)
                self.generators += generators
        except BaseException as error:
            self.failure = error

    def serve(self, connection: socket.socket, status: int) -> None:
        self.status, stream = status, connection.makefile("rwb")
        ready = Message({"ready": {"pid": os.getpid()}})
        _messages.write(stream, _raised(self.failure) if self.failure else ready)
        while True:
            request = _messages.read(stream)
            try:
                reply = (
                    self.load(request.head)
                    if request.head["kind"] == "dataset"
                    else self.compute(request)
                )
                reply = reply._replace(
                    tensors={k: to_engine(it) for k, it in reply.tensors.items()}
                )
            except BaseException as error:
                reply = _raised(error)
            sys.stdout.flush()
            _messages.write(stream, reply)

    def seed(self, key: int) -> None:
        random.seed(key)
        np.random.seed([key & 0xFFFF_FFFF, key >> 32])
        torch.default_generator.manual_seed(key)
        for nth, generator in enumerate(self.generators, 1):
            if isinstance(generator, torch.Generator):
                generator.manual_seed((key + nth) % 2**64)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)([key, nth]).state
            else:
                generator.seed((key + nth) % 2**32)

    def work_on(self, place: int | None) -> None:
        os.pwrite(self.status, (0 if place is None else place + 1).to_bytes(8, "little"), 0)

    def load(self, head: dict[str, Any]) -> Message:
        config, request, samples = head["config"], head["request"], []
        dataset = self.datasets[config["set"]]
        for place, (index, key) in enumerate(zip(request["indices"], request["keys"], strict=True)):
            self.work_on(place)
            self.seed(key)
            samples.append(dataset[index])
        self.work_on(None)
        self.seed(request["key"])
        collated = (self.datasets["collate_fn"] or default_collate)(samples)
        if config.get("as_pickle"):
            return Message(
                "done",
                {
                    "pickle": torch.frombuffer(
                        bytearray(cloudpickle.dumps(collated)), dtype=torch.uint8
                    )
                },
            )
        fields: Message = self.recipe.fields(collated, len(samples))
        return fields

    def compute(self, request: Message) -> Message:
        is_training, given = request.head["request"]["is_training"], request.tensors
        output, target = self.recipe.examples[is_training]
        learned = {
            name: it.requires_grad_(is_training)
            for name, it in given.items()
            if _is_learned(name, it)
        }
        # A copy, which the loss may change in place.
        output = map_tensors(
            lambda name, it: given[name].to(it.dtype, copy=True), output, "loss.output"
        )
        if self.recipe.has_listed_target:
            target = type(target)(
                pickle.loads(base64.b64decode(it)) for it in request.texts["target"]
            )
        else:
            target = map_tensors(lambda name, it: given[name].to(it.dtype), target, "target")
        self.seed(request.head["request"]["key"])
        loss = torch.as_tensor(self.recipe.loss(output, target)).reshape(())
        if loss.requires_grad and is_training:
            loss.backward(inputs=list(learned.values()))
        gradients = {name: it.grad for name, it in learned.items() if it.grad is not None}
        return Message("done", {"loss": loss.float(), **gradients})


def _is_learned(name: str, tensor: torch.Tensor) -> bool:
    return name.startswith("loss.") and tensor.is_floating_point()


def _raised(error: BaseException) -> Message:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    lines = "\n".join(f'File "{it.filename}", line {it.lineno} in {it.name}' for it in frames)
    message = "".join(traceback.format_exception_only(error)).strip()
    is_io = isinstance(error, OSError) and error.errno in _MACHINE_ERRORS
    # A file's name may hold bytes that are no text.
    message, lines = (it.encode(errors="backslashreplace").decode() for it in (message, lines))
    return Message({"raised": {"message": message, "traceback": lines, "is_io": is_io}})
