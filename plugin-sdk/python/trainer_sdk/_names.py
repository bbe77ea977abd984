"""Look-ups whose errors list the names there are, in the words that the host adds a hint to."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def unknown(noun: str, name: object, known: Iterable[object]) -> str:
    listed = ", ".join(f"`{other}`" for other in known)
    hint = f"expected one of {listed}" if listed else f"there are no {noun}s"
    return f"unknown {noun} `{name}`, {hint}"


def find(named: Mapping[str, T], name: str) -> T:
    if name not in named:
        raise LookupError(unknown("name", name, named))
    return named[name]
