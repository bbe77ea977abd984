"""A plugin's table as a dataclass: read strictly from JSON, and described as a JSON Schema.

A key's type is `bool`, `int`, `float`, `str`, a `Literal`, another dataclass, or `list[T]`,
`dict[str, T]` or `T | None` of those. `Annotated[T, "meaning", Example(..)]` describes it.
"""

import dataclasses
import json
from dataclasses import MISSING, dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from ._names import unknown

T = TypeVar("T")

_JSON_TYPES: dict[type, str] = {bool: "boolean", int: "integer", float: "number", str: "string"}


class ConfigError(ValueError):
    """A mistake in the value of a dotted config key. The host points at its line."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class Example:
    """A value for a required key, with which `trainer plugin check` can open the plugin."""

    value: object


def parse(cls: type[T], table: dict[str, Any]) -> T:
    """Makes a dataclass from its table. Any other class takes no keys."""
    keys = _keys(cls)
    for name in table:
        if name not in keys:
            raise ConfigError(name, unknown("field", name, keys))
    values = {name: _read(keys[name].hint, value, name) for name, value in table.items()}
    for name, key in keys.items():
        if key.default is MISSING and name not in table:
            raise ConfigError(name, f"missing field `{name}`")
    return cls(**values)


def schema(cls: type) -> dict[str, Any]:
    """The JSON Schema of the tables that `parse` takes."""
    keys = _keys(cls)
    return {
        "type": "object",
        "properties": {name: key.schema() for name, key in keys.items()},
        "required": [name for name, key in keys.items() if key.default is MISSING],
        "additionalProperties": False,
    }


@dataclass(frozen=True)
class _Key:
    hint: Any
    default: Any

    def schema(self) -> dict[str, Any]:
        if self.default is MISSING:
            return _describe(self.hint)
        default = json.loads(json.dumps(self.default, default=dataclasses.asdict))
        return _describe(self.hint) | {"default": default}


def _keys(cls: type) -> dict[str, _Key]:
    if not dataclasses.is_dataclass(cls):
        return {}
    hints = get_type_hints(cls, include_extras=True)
    return {
        field.name: _Key(
            hints[field.name],
            field.default if field.default_factory is MISSING else field.default_factory(),
        )
        for field in dataclasses.fields(cls)
        if field.init
    }


def _optional(hint: Any) -> Any:
    """The `T` of `T | None`, or else None."""
    if get_origin(hint) not in (Union, UnionType):
        return None
    others = [choice for choice in get_args(hint) if choice is not NoneType]
    return others[0] if len(others) == 1 else None


def _describe(hint: Any) -> dict[str, Any]:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        described = _describe(arguments[0])
        for note in arguments[1:]:
            if isinstance(note, str):
                described["description"] = note
            elif isinstance(note, Example):
                described.setdefault("examples", []).append(note.value)
        return described
    if inner := _optional(hint):
        described = _describe(inner)
        if "enum" in described:
            described["enum"].append(None)
        return described | {"type": [described["type"], "null"]}
    if origin is Literal and len({type(choice) for choice in arguments}) == 1:
        return _describe(type(arguments[0])) | {"enum": list(arguments)}
    if origin is list:
        return {"type": "array", "items": _describe(arguments[0])}
    if origin is dict and arguments[0] is str:
        return {"type": "object", "additionalProperties": _describe(arguments[1])}
    if hint in _JSON_TYPES:
        return {"type": _JSON_TYPES[hint]}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return schema(hint)
    raise TypeError(
        f"a config key cannot be of type {hint}; use bool, int, float, str, Literal, "
        "a dataclass, list[T], dict[str, T] or T | None"
    )


def _read(hint: Any, value: Any, key: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _read(arguments[0], value, key)
    if inner := _optional(hint):
        return None if value is None else _read(inner, value, key)
    if origin is Literal:
        if _read(type(arguments[0]), value, key) not in arguments:
            raise ConfigError(key, unknown("variant", value, arguments))
        return value
    if origin is list and isinstance(value, list):
        return [_read(arguments[0], item, key) for item in value]
    if origin is dict and isinstance(value, dict):
        return {name: _read(arguments[1], item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(value, dict):
        try:
            return parse(hint, value)
        except ConfigError as error:
            error.key = f"{key}.{error.key}"
            raise
    # Not `isinstance`, by which a bool is an int.
    if type(value) is hint:
        return value
    if type(value) is int and hint is float:
        return float(value)
    found = json.dumps(value, ensure_ascii=False)
    raise ConfigError(key, f"invalid type: {found}, expected {_describe(hint)['type']}")
