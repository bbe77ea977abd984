"""Trains a PyTorch model on its own dataset, without hanging. PyTorch is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import CaptureError, ConfigError, Stopped, TrainerError, TrainingError

if TYPE_CHECKING:
    from ._capture.standalone import capture
    from ._fit import Run, fit
    from .shards import write_shards

__all__ = [
    "CaptureError",
    "ConfigError",
    "Run",
    "Stopped",
    "TrainerError",
    "TrainingError",
    "capture",
    "fit",
    "write_shards",
]

_HOMES = {
    "capture": "._capture.standalone",
    "fit": "._fit",
    "Run": "._fit",
    "write_shards": ".shards",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
