"""NNEF's standard operations, as decompositions."""

from delegate.formats.nnef.operations import (
    elementwise,
    layers,
    movement,
    pooling,
    quantizers,
    reduction,
    sampling,
)
from delegate.formats.nnef.operations.registry import OPERATIONS

__all__ = [
    "OPERATIONS",
    "elementwise",
    "layers",
    "movement",
    "pooling",
    "quantizers",
    "reduction",
    "sampling",
]
