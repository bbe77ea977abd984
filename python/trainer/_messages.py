"""What crosses to and from the binary. `host/loader/src/python/message.rs` is the other end."""

import json
import struct
from collections.abc import Mapping
from io import BufferedIOBase
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from ._batches import engine_dtype, to_engine

_LENGTH = struct.Struct("<I")


class Message(NamedTuple):
    head: Any
    tensors: Mapping[str, torch.Tensor] = {}
    texts: Mapping[str, list[str]] = {}
    # The number of samples.
    size: int = 0


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.numpy().reshape(-1).view(np.uint8).data


def write(to: IO[bytes] | BufferedIOBase, message: Message) -> None:
    tensors = {name: to_engine(tensor) for name, tensor in message.tensors.items()}
    types = [
        [name, {"dtype": engine_dtype(it.dtype), "shape": list(it.shape)}]
        for name, it in tensors.items()
    ]
    envelope = {
        "head": message.head,
        "size": message.size,
        "tensors": types,
        "texts": [*message.texts.items()],
    }
    text = json.dumps(envelope).encode()
    to.write(_LENGTH.pack(len(text)) + text)
    for tensor in tensors.values():
        to.write(_bytes_of(tensor))
    to.flush()


def read(source: Any) -> Message:
    """Raises EOFError once the other end has closed."""

    def fill(buffer: Any) -> Any:
        if source.readinto(buffer) < len(buffer):
            raise EOFError
        return buffer

    (length,) = _LENGTH.unpack(fill(bytearray(_LENGTH.size)))
    envelope = json.loads(fill(bytearray(length)))
    tensors = {}
    for name, wanted in envelope["tensors"]:
        tensors[name] = torch.empty(
            wanted["shape"], dtype=getattr(torch, wanted["dtype"]), device="cpu"
        )
        fill(_bytes_of(tensors[name]))
    return Message(envelope["head"], tensors, dict(envelope["texts"]), envelope["size"])
