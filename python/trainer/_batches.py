"""Batches as PyTorch has them, nested, and as the trainer does: flat and named."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

FLOAT, INT, UINT8 = "float32", "int64", "uint8"

# Leaves within any mappings, sequences and dataclasses.
Tree: TypeAlias = Any


def engine_dtype(dtype: torch.dtype) -> str:
    return (
        FLOAT if dtype.is_floating_point else UINT8 if dtype in (torch.bool, torch.uint8) else INT
    )


def to_engine(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        raise TypeError("the trainer has no complex numbers")
    return tensor.detach().to("cpu", getattr(torch, engine_dtype(tensor.dtype))).contiguous()


def map_leaves(change: Callable[[str, Any], Any], tree: Tree, path: str = "") -> Tree:
    """`change` gets each leaf with its dotted path."""

    def child(key: Any, item: Tree) -> Tree:
        return map_leaves(change, item, f"{path}.{key}" if path else str(key))

    if isinstance(tree, Mapping):
        mapping: Any = copy.copy(tree)
        for key, item in tree.items():
            mapping[key] = child(key, item)
        return mapping
    if isinstance(tree, list | tuple) and not isinstance(tree, torch.Size):
        items = [child(nth, item) for nth, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(record, field.name, child(field.name, getattr(tree, field.name)))
        return record
    return change(path, tree)


def leaves_of(tree: Tree, path: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(found.setdefault, tree, path)
    return found


def tensors_of(tree: Tree, path: str = "") -> dict[str, torch.Tensor]:
    return {
        name: leaf for name, leaf in leaves_of(tree, path).items() if isinstance(leaf, torch.Tensor)
    }


def map_tensors(change: Callable[[str, torch.Tensor], Any], tree: Tree, path: str = "") -> Tree:
    return map_leaves(
        lambda name, it: change(name, it) if isinstance(it, torch.Tensor) else it, tree, path
    )


def with_tensors(tree: Tree) -> Tree:
    """A `collate_fn` may leave arrays, and a dataset may give tensors that are on a GPU."""

    def convert(_: str, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            return torch.from_numpy(leaf.copy())
        return (
            leaf.detach().cpu().as_subclass(torch.Tensor)
            if isinstance(leaf, torch.Tensor)
            else leaf
        )

    return map_leaves(convert, tree)


def size_of(batch: Tree) -> int:
    return next(iter(tensors_of(batch).values())).shape[0]
