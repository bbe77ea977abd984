"""The symbols for sizes that vary, and what a trace has assumed of them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from .problems import Line, users_line
from .sizes import Size, plain, varies


class _Watched(list[Any]):
    def __init__(self, notify: Callable[[Any], None]) -> None:
        self.notify = notify

    def append(self, guard: Any) -> None:
        super().append(guard)
        self.notify(guard.expr)


def _is_about_layout(condition: Any) -> bool:
    """PyTorch's kernels ask whether sizes are 1, or differ, only to choose among strides."""
    if isinstance(condition, sympy.And | sympy.Or):
        return any(map(_is_about_layout, condition.args))
    if isinstance(condition, sympy.Ne):
        return True
    least = getattr(condition, "lts", None)
    return least is not None and bool(least.is_Number and least <= 2)


class Guards:
    def __init__(self) -> None:
        self.environment = ShapeEnv(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self.environment.guards = _Watched(self._note_pytorchs)
        self.hints: dict[sympy.Symbol, int] = {}
        # Each with the line that first assumed it.
        self.conditions: dict[Any, Line] = {}

    def symbol(self, name: str, example: int) -> torch.SymInt:
        symbol = self.environment.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        self.hints[symbol] = example
        size: torch.SymInt = self.environment.create_symintnode(symbol, hint=example)  # type: ignore[assignment]
        return size

    def assume(self, condition: Any) -> None:
        if varies(condition) and condition not in (sympy.true, sympy.false):
            self.conditions.setdefault(condition, users_line())

    def _note_pytorchs(self, condition: Any) -> None:
        if not _is_about_layout(condition):
            self.assume(condition)

    @contextmanager
    def suppressed(self, is_on: bool = True) -> Iterator[None]:
        """For operations whose guards only choose among PyTorch's kernels."""
        if is_on:
            with self.environment.suppress_guards():
                yield
        else:
            yield

    def hint(self, size: Size) -> Any:
        return plain(size.xreplace(self.hints)) if varies(size) else size

    def resolve(self, size: Size) -> Size:
        """With one symbol for those that have been found equal."""
        return plain(self.environment.replace(size)) if varies(size) else size

    def fixed(self, size: Size) -> Any:
        """Its number, which it must then always be."""
        return plain(self.environment.evaluate_expr(size)) if varies(size) else size

    def is_negative(self, size: Size) -> bool:
        answer = bool(self.hint(size) < 0)
        self.assume(size < 0 if answer else size >= 0)
        return answer

    def differ(self, one: Iterable[Size], other: Iterable[Size]) -> bool:
        return list(map(self.hint, one)) != list(map(self.hint, other))
