"""Loads the packages that extend this one, and keeps the profiles and devices that they add."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from delegate.errors import ConfigError
from delegate.text import printable, quoted

GROUP = "delegate.extensions"

PROFILES: dict[str, Path] = {}
DEVICES: dict[str, Callable[[], Any]] = {}
"""What makes each device, by its name in lower case."""

_lock = threading.RLock()
_names: dict[str, str] = {}
"""Each extension's name, by its top-level package."""
_state: dict[str, ConfigError | None] = {}


def load() -> None:
    """Imports each installed extension, once. Only installed code is ever loaded."""
    with _lock:
        if "outcome" not in _state:
            _state["outcome"] = None  # an extension may use us while it is imported
            _state["outcome"] = _import_all()
        if error := _state["outcome"]:
            raise error.with_traceback(None)


def _import_all() -> ConfigError | None:
    from importlib import metadata

    for entry in sorted(metadata.entry_points(group=GROUP), key=lambda entry: entry.name):
        _names[entry.module.partition(".")[0]] = entry.name
        try:
            entry.load()
        except Exception as error:
            kind = "" if isinstance(error, ConfigError) else f"{type(error).__name__}: "
            problem = f"{kind}{printable(str(error))}"
            return ConfigError(f"the extension {quoted(entry.name)} cannot be loaded: {problem}")
    return None


def owner(definition: object) -> str | None:
    """The extension that a class or function comes from, in words. None if it is built in."""
    package = str(getattr(definition, "__module__", "")).partition(".")[0]
    if package in ("delegate", "functools"):
        return None
    return f"the extension {quoted(_names.get(package, package))}"


def taken(what: str, new: object, old: object) -> ConfigError:
    """The error for a second definition of a name."""
    first, second = (owner(each) or "npu-delegate" for each in (old, new))
    return ConfigError(f"{second} defines {what}, which {first} has defined already")
