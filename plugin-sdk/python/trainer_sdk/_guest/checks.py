"""Refuses values that the contract cannot carry. The bindings would trap on them.

`what` names the value in the error.
"""

import json
import reprlib
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, TypeVar

T = TypeVar("T")
Check = Callable[[Any, str], T]


def instance(value: object, cls: type[T], what: str) -> T:
    if not isinstance(value, cls):
        raise mismatch(value, f"of type {cls.__name__}", what)
    return value


def nothing(value: object, what: str) -> None:
    if value is not None:
        raise mismatch(value, "None", what)


def u32(value: object, what: str) -> int:
    return _unsigned(value, 32, what)


def u64(value: object, what: str) -> int:
    return _unsigned(value, 64, what)


def number(value: object, what: str) -> float:
    if not isinstance(value, Real):
        raise mismatch(value, "a number", what)
    return float(value)


def flag(value: object, what: str) -> bool:
    return instance(value, bool, what)


def text(value: object, what: str) -> str:
    """A lone surrogate, as from an undecodable file name, is written as its escape."""
    return instance(value, str, what).encode(errors="backslashreplace").decode()


def binary(value: object, what: str) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise mismatch(value, "bytes", what)
    return bytes(value)


def as_json(value: object, what: str) -> str:
    try:
        return json.dumps(value, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError):
        raise mismatch(value, "plain JSON data with finite numbers", what) from None


def case(value: object, enum: Any, what: str) -> Any:
    """The member of one of the bindings' enums that has this name in lower case."""
    members = {member.name.lower(): member for member in enum}
    if not isinstance(value, str) or value not in members:
        raise mismatch(value, " or ".join(map(repr, members)), what)
    return members[value]


def each(values: object, check: Check[T], what: str) -> list[T]:
    if not isinstance(values, Iterable) or isinstance(values, str | Mapping):
        raise mismatch(values, "a sequence", what)
    return [check(value, f"each of {what}") for value in values]


def named(values: object, check: Check[T], what: str) -> list[tuple[str, T]]:
    if not isinstance(values, Mapping):
        raise mismatch(values, "a dict", what)
    return [
        (text(name, f"each name in {what}"), check(value, f"`{name}` in {what}"))
        for name, value in values.items()
    ]


def mismatch(value: object, expected: str, what: str) -> TypeError:
    return TypeError(f"{what} must be {expected}, not {reprlib.repr(value)}")


def _unsigned(value: object, bits: int, what: str) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise mismatch(value, "an int", what)
    if not 0 <= value < 1 << bits:
        raise ValueError(f"{what} must be from 0 to 2**{bits} - 1, not {value}")
    return int(value)
