"""Reads the TOML files that users write, and names the place of each error."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from delegate.errors import ConfigError
from delegate.text import printable

MAX_FILE_BYTES = 2**20


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES or not path.is_file():
            raise ConfigError(f"it must be a file of at most {MAX_FILE_BYTES:,} bytes")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError("it is not UTF-8 text; save it as UTF-8") from None
    except ValueError:  # a path that holds a null
        raise ConfigError("cannot read it: no file has such a name") from None


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError("it is nested too deeply") from None
    except ValueError as error:
        raise ConfigError(f"it is not valid TOML: {printable(str(error))}") from None


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Puts `place` before the message of a ConfigError."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{printable(str(place))}: {error}") from None
