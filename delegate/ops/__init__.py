"""The op vocabulary, a module per family. Importing this package fills `OPS`."""

import importlib
import pkgutil

from delegate.ops.base import OPS, Op

__all__ = ["OPS", "Op"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
