"""The ways in which a source node can be put to a device. Each module's rules register here."""

import importlib
import pkgutil

from delegate.planner.lowerings.hybrid import Hybrid
from delegate.planner.lowerings.registry import lowers

__all__ = ["Hybrid", "lowers"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
