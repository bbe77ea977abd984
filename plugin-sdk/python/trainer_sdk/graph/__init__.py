"""Builds the tensor graph of a model or a loss.

The host checks each operation as it is added, so a wrong shape is a `ValueError` at the line
that made it.
"""

from . import init, nn
from .builder import Graph
from .value import Value

__all__ = ["Graph", "Value", "init", "nn"]
