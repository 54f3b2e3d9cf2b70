"""`devices`: which devices there are, and what each takes."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from delegate import extensions
from delegate.device.protocol import DeviceInfo
from delegate.device.tolerance import tolerance_in_words
from delegate.errors import ConfigError, DeviceError
from delegate.extras import RUNTIMES
from delegate.files import PathName
from delegate.session.link import connect
from delegate.text import printable, table

FORMAT_VERSION = 1


@dataclass(frozen=True)
class DeviceList:
    """`str()` of it is for people, and `to_dict()` is what `--json` prints."""

    devices: tuple[DeviceInfo, ...]
    name: str | None = None
    """What was asked about. None stands for all the built-in devices, which print as a table."""
    unopened: Mapping[str, str] = field(default_factory=dict)
    """A description of each other device, by name: the real runtimes, which are not started to be
    listed, and any of an extension's that could not be."""

    def to_dict(self) -> dict[str, Any]:
        devices = msgspec.json.decode(msgspec.json.encode(self.devices))
        unopened = [{"name": name, "description": text} for name, text in self.unopened.items()]
        return {"format_version": FORMAT_VERSION, "devices": devices, "unopened": unopened}

    def __str__(self) -> str:
        if self.name is None:
            rows = [(info.name, info.description) for info in self.devices]
            return "\n".join(table([("Device", "Description"), *rows, *self.unopened.items()]))
        lines = []
        for info in self.devices:
            lines.append(f"{info.name}: {info.description}" if info.description else info.name)
            lines += [f"  {limit}" for limit in info.limits]
            if tolerance := tolerance_in_words(info.tolerance):
                lines.append(f"  tolerance: {tolerance}")
        return "\n".join(map(printable, lines))


def devices(
    name: PathName | None = None, *, token: str | None = None, ca_file: PathName | None = None
) -> DeviceList:
    """Describes the built-in devices and those of extensions, or those behind a name.

    Args:
        name: A built-in device, a profile's path or a server's address.
        token: As for `Delegate`.
        ca_file: As for `Delegate`.
    """
    name = None if name is None else os.fspath(name)
    ca_file = None if ca_file is None else os.fspath(ca_file)
    with ExitStack() as stack:
        hosted = list(connect(name, stack, token, ca_file).devices)
    if name is not None:
        return DeviceList(tuple(hosted), name)
    unopened = dict(RUNTIMES)
    extensions.load()
    for provided in extensions.DEVICES:
        try:
            hosted.append(_provided_device(provided))
        except (ConfigError, DeviceError) as error:  # its hardware may be absent
            unopened[provided] = f"It cannot be opened: {' '.join(str(error).split())}"
    return DeviceList(tuple(hosted), unopened=unopened)


def _provided_device(name: str) -> DeviceInfo:
    """An extension's device, under the name that opens it."""
    with ExitStack() as stack:
        (info,) = connect(name, stack).devices
    return replace(info, name=name)
