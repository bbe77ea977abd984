"""Sizes that may vary between micro-batches, as SymPy formulas."""

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy import functions

from .problems import Unsupported

# A number, or a formula.
Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def plain(size: Size) -> Size:
    """Python's number, where it is one."""
    if isinstance(size, SYMBOLIC):
        size = size.node.expr
    if isinstance(size, sympy.logic.boolalg.BooleanAtom):
        return bool(size)
    if isinstance(size, sympy.Expr) and size.is_Number:
        return int(size) if size.is_Integer else float(size)
    return size


def shape_of(sizes: Iterable[Size]) -> Shape:
    return tuple(map(plain, sizes))


def varies(size: Size) -> bool:
    return isinstance(size, sympy.Basic)


def product(sizes: Iterable[Size]) -> Size:
    return plain(math.prod(sizes))


def floor_divide(a: Size, b: Size) -> Size:
    return plain(functions.FloorDiv(a, b)) if varies(a) or varies(b) else a // b


def least(a: Size, b: Size) -> Size:
    return plain(sympy.Min(a, b)) if varies(a) or varies(b) else min(a, b)


def most(a: Size, b: Size) -> Size:
    return plain(sympy.Max(a, b)) if varies(a) or varies(b) else max(a, b)


def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b`, if that is whole whatever the sizes are."""
    if not varies(a) and not varies(b):
        return a // b if b and a % b == 0 else None
    numerator, denominator = sympy.cancel(sympy.sympify(a) / b).as_numer_denom()
    return plain(numerator) if denominator == 1 else None


def to_json(size: Size) -> Any:
    """As `plugins/models/torch/src/sizes.rs` reads it."""
    size = plain(size)
    if not varies(size):
        return int(size) if isinstance(size, bool) else size
    if size.is_Symbol:
        return size.name
    # A third of a size is not exact as a product.
    if size.is_Mul and (fraction := size.as_numer_denom())[1] != 1:
        return ["div", [to_json(part) for part in fraction]]
    spell = _SPELLINGS.get(type(size).__name__)
    if spell is None:
        raise Unsupported(f"a size of {size} cannot be captured")
    return spell(*map(to_json, size.args))


def _call(function: str) -> Any:
    return lambda *operands: [function, list(operands)]


_div, _floor, _equal, _less, _mul = map(_call, ["div", "floor", "eq", "lt", "mul"])
_SPELLINGS = {
    **dict.fromkeys(["Add", "Or"], _call("add")),
    **dict.fromkeys(["Mul", "And"], _mul),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], _div),
    **dict.fromkeys(["Pow", "FloatPow", "PowByNatural"], _call("pow")),
    **dict.fromkeys(["Mod", "PythonMod"], _call("mod")),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], lambda a, b: _floor(_div(a, b))),
    **dict.fromkeys(["FloorToInt", "floor"], _floor),
    **dict.fromkeys(["CeilToInt", "ceiling"], lambda x: _mul(-1, _floor(_mul(-1, x)))),
    **dict.fromkeys(["TruncToInt", "TruncToFloat"], _call("trunc")),
    **dict.fromkeys(["ToFloat", "Identity"], lambda x: x),
    "RoundToInt": _call("round"),
    "OpaqueUnaryFn_sqrt": lambda x: ["pow", [x, 0.5]],
    "Abs": lambda x: ["max", [x, _mul(-1, x)]],
    "Min": _call("min"),
    "Max": _call("max"),
    "Equality": _equal,
    "Unequality": lambda a, b: _equal(_equal(a, b), 0),
    "StrictLessThan": _less,
    "StrictGreaterThan": lambda a, b: _less(b, a),
    "LessThan": lambda a, b: _equal(_less(b, a), 0),
    "GreaterThan": lambda a, b: _equal(_less(a, b), 0),
    "Not": lambda x: _equal(x, 0),
}
