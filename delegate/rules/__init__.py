"""Every rewrite of a graph, by family. Importing this package registers all the built-in rules."""

import importlib
import pkgutil

for _family in ("lowerings", "legalizations", "simplifications", "fusion"):
    _package = importlib.import_module(f"{__name__}.{_family}")
    for _module in pkgutil.iter_modules(_package.__path__):
        importlib.import_module(f"{_package.__name__}.{_module.name}")
for _name in ("preparation", "plain_formulas", "integer_forms", "expansions"):
    importlib.import_module(f"{__name__}.quantization.{_name}")
