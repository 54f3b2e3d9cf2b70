"""The rewrites into what TFLite has, a module per family. Importing this fills `LEGALIZATIONS`."""

from delegate.rules.legalizations import functions, indexing, layers, recurrent, types
from delegate.rules.legalizations.registry import LEGALIZATIONS

__all__ = ["LEGALIZATIONS", "functions", "indexing", "layers", "recurrent", "types"]
