"""A converter for each TFLite operator, a module per family. Importing this fills `CONVERTERS`."""

import importlib
import pkgutil

from delegate.formats.tflite.registry import CONVERTERS

__all__ = ["CONVERTERS"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
