"""Finds the author's class for a kind, and refuses at build time one that cannot work."""

import dataclasses
import inspect
from types import ModuleType
from typing import Any, ClassVar, get_origin, get_type_hints

from .. import kinds

_STAGES = {"map_sample": "sample", "collate": "collate", "map_batch": "batch"}


def find(module: ModuleType, *bases: type) -> Any:
    """The one class in the module that derives from one of `bases`, and has no subclass there."""
    classes = {
        it
        for it in vars(module).values()
        if isinstance(it, type) and issubclass(it, bases) and it.__module__ != kinds.__name__
    }
    leaves = [it for it in classes if classes.isdisjoint(it.__subclasses__())]
    if len(leaves) != 1:
        wanted = " or ".join(f"trainer_sdk.{base.__name__}" for base in bases)
        found = " and ".join(sorted(it.__name__ for it in leaves)) or "none"
        raise TypeError(f"{module.__name__}.py must have one subclass of {wanted}, and has {found}")
    _check(leaves[0], bases)
    return leaves[0]


def stage(cls: type[kinds.Transform]) -> str:
    """What a transform takes and gives, by the method that it defines."""
    defined = [name for name in _STAGES if getattr(cls, name) is not getattr(kinds.Transform, name)]
    if len(defined) != 1:
        raise TypeError(f"{cls.__name__} must define exactly one of {', '.join(_STAGES)}")
    return _STAGES[defined[0]]


def _check(cls: type, bases: tuple[type, ...]) -> None:
    if missing := sorted(getattr(cls, "__abstractmethods__", ())):
        raise TypeError(f"{cls.__name__} must define {', '.join(missing)}")
    keys = {it.name for it in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for name, hint in get_type_hints(cls).items():
        if name not in keys and (get_origin(hint) or hint) not in (ClassVar, dataclasses.KW_ONLY):
            raise TypeError(f"{cls.__name__} needs @dataclass, for `{name}` to be a config key")
        if any(inspect.isfunction(getattr(base, name, None)) for base in bases):
            raise TypeError(f"{cls.__name__}: the config key `{name}` would hide a method")
