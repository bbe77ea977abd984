"""What PyTorch's dispatcher hands over: an operator, and its arguments."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from .ops import OPERATORS


def map_arguments(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_arguments(change, it) for key, it in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(
            [map_arguments(change, it) for it in tree]
        )
    return change(tree)


def flatten(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_arguments(leaves.append, tree)
    return leaves


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [it for it in flatten(tree) if isinstance(it, torch.Tensor)]


@cache
def name_of(operator: OpOverload) -> str:
    """As the table of rules has it."""
    name = operator.overloadpacket.__name__
    name = name if operator.namespace == "aten" else f"{operator.namespace}.{name}"
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in OPERATORS
    return name.removesuffix("_") if is_in_place else name


@cache
def is_composite(operator: OpOverload) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return (
        operator.namespace == "aten"
        and torch._C._dispatch_has_kernel(operator.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
    )


def changed_by(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not operator._schema.is_mutable:
        return []
    given = dict(zip((it.name for it in operator._schema.arguments), args, strict=False)) | kwargs
    written = (
        it.name for it in operator._schema.arguments if it.alias_info and it.alias_info.is_write
    )
    return tensors_in([given.get(name) for name in written])
