"""The rewrites into what TFLite has, a module per family. Importing this fills `LEGALIZATIONS`."""

from delegate.exporting.rules import functions, indexing, layers, recurrent, types
from delegate.exporting.rules.registry import LEGALIZATIONS

__all__ = ["LEGALIZATIONS", "functions", "indexing", "layers", "recurrent", "types"]
