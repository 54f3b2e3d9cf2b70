"""Each op's ONNX nodes, a module for each family."""

from delegate.formats.onnx.writing.forms import (  # noqa: F401 (they fill FORMS)
    detection,
    elementwise,
    indexing,
    layers,
    movement,
    reductions,
    sequences,
)
from delegate.formats.onnx.writing.forms.registry import FORMS

__all__ = ["FORMS"]
