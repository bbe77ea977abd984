"""How PyTorch's operations are spelt in the trainer's. The rest are decomposed by PyTorch."""

from . import creation, elementwise, indexing, layers, losses, pooling, reductions, views
from .rules import FUNCTIONS, OPERATORS, Call

__all__ = [
    "FUNCTIONS",
    "OPERATORS",
    "Call",
    "creation",
    "elementwise",
    "indexing",
    "layers",
    "losses",
    "pooling",
    "reductions",
    "views",
]
