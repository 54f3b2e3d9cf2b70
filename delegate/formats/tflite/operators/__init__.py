"""A row for each TFLite operator, which turns it into an op. Each family has a module of rows."""

import importlib
import pkgutil

from delegate.formats.tflite.source import Row

ROWS: dict[str, Row] = {
    name: row
    for module in pkgutil.iter_modules(__path__)
    for name, row in importlib.import_module(f"{__name__}.{module.name}").ROWS.items()
}
