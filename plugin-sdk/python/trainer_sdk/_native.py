"""Stands in for the host in unit tests."""

import logging
from collections.abc import Sequence

from .tensor import Tensor, TensorType

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warn": logging.WARNING}

kept: dict[str, bytes] = {}
index = bytearray()
micro_batch_sizes = [1]
attributes: dict[tuple[str, str], str] = {}


def log(level: str, message: str) -> None:
    logging.getLogger("trainer_sdk").log(_LEVELS[level], message)


def progress() -> None:
    pass


def micro_batches() -> list[int]:
    return list(micro_batch_sizes)


def keep(name: str, contents: bytes) -> None:
    kept[name] = contents


def append_index(data: bytes, *, stamps: bool) -> None:
    index.extend(data)


def reserve_index(size: int) -> None:
    pass


def index_size(*, of_earlier: bool) -> int:
    return 0 if of_earlier else len(index)


def read_index(offset: int, length: int, *, of_earlier: bool) -> bytes:
    edition = bytearray() if of_earlier else index
    if not 0 <= offset <= offset + length <= len(edition):
        raise OSError(f"{length} bytes at {offset} are outside an index of {len(edition)}")
    return bytes(edition[offset : offset + length])


def set_attributes(subject: str, name: str, json: str) -> None:
    attributes[subject, name] = json


def field_attributes(name: str) -> str:
    return attributes.get(("field", name), "{}")


def decode_image(data: bytes, channels: int) -> Tensor:
    raise _needs_host("decoding an image")


def resize_image(image: Tensor, height: int, width: int, filter: str) -> Tensor:
    raise _needs_host("resizing an image")


def infer(operation: str, inputs: Sequence[TensorType]) -> TensorType:
    raise _needs_host("the shape of an operation's result")


def _needs_host(what: str) -> NotImplementedError:
    return NotImplementedError(f"{what} needs the host; try it with `trainer plugin check`")
