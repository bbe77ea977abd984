"""The host's services, with arguments checked and refusals raised as ordinary exceptions."""

from collections.abc import Callable, Sequence
from typing import Any

from componentize_py_types import Err
from wit_world.imports import attributes, batching, host, images, index, shapes

from ..tensor import Tensor, TensorType
from . import lift, lower
from .checks import binary, case, text, u32, u64


def log(level: str, message: str) -> None:
    host.log(case(level, host.Level, "the level"), text(str(message), "the message"))


def progress() -> None:
    host.progress()


def micro_batches() -> list[int]:
    return list(batching.micro_batches())


def keep(name: str, contents: bytes) -> None:
    _ask(OSError, host.keep, text(name, "the name"), binary(contents, "the contents"))


def append_index(data: bytes, *, stamps: bool) -> None:
    _ask(OSError, index.append_stamps if stamps else index.append, binary(data, "the data"))
    host.progress()


def reserve_index(size: int) -> None:
    _ask(OSError, index.reserve, u64(size, "the size"))


def index_size(*, of_earlier: bool) -> int:
    return int(index.earlier_size() if of_earlier else index.size())


def read_index(offset: int, length: int, *, of_earlier: bool) -> bytes:
    read = index.read_earlier if of_earlier else index.read
    return bytes(_ask(OSError, read, u64(offset, "the offset"), u32(length, "the length")))


def set_attributes(subject: str, name: str, json: str) -> None:
    which = case(subject, attributes.Subject, "the subject")
    _ask(ValueError, attributes.set, which, text(name, "the name"), json)


def field_attributes(name: str) -> str:
    return str(attributes.get(attributes.Subject.FIELD, text(name, "the name")))


def decode_image(data: bytes, channels: int) -> Tensor:
    arguments = lower.latin1(binary(data, "the data")), u32(channels, "the channels")
    return lift.tensor(_ask(ValueError, images.decode_latin1, *arguments))


def resize_image(image: Tensor, height: int, width: int, filter: str) -> Tensor:
    arguments = (
        lower.tensor(image, "the image"),
        u32(height, "the height"),
        u32(width, "the width"),
        case(filter, images.Filter, "the filter"),
    )
    return lift.tensor(_ask(ValueError, images.resize, *arguments))


def infer(operation: str, inputs: Sequence[TensorType]) -> TensorType:
    types = [lower.tensor_type(each) for each in inputs]
    return lift.tensor_type(_ask(ValueError, shapes.infer, operation, types))


def _ask(refusal: type[Exception], service: Callable[..., Any], *arguments: object) -> Any:
    try:
        return service(*arguments)
    except Err as error:
        raise refusal(error.value) from None
