"""`devices`: which devices there are, and what each takes."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import msgspec

from delegate.device.protocol import DeviceInfo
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

    def to_dict(self) -> dict[str, Any]:
        devices = msgspec.json.decode(msgspec.json.encode(self.devices))
        return {"format_version": FORMAT_VERSION, "devices": devices}

    def __str__(self) -> str:
        if self.name is None:
            rows = [(info.name, info.description) for info in self.devices]
            return "\n".join(table([("Device", "Description"), *rows]))
        lines = []
        for info in self.devices:
            lines.append(f"{info.name}: {info.description}" if info.description else info.name)
            lines += [f"  {limit}" for limit in info.limits]
        return "\n".join(map(printable, lines))


def devices(
    name: PathName | None = None, *, token: str | None = None, ca_file: PathName | None = None
) -> DeviceList:
    """Describes the built-in devices, or those behind a name.

    Args:
        name: A built-in device, a profile's path or a server's address.
        token: As for `Delegate`.
        ca_file: As for `Delegate`.
    """
    name = None if name is None else os.fspath(name)
    ca_file = None if ca_file is None else os.fspath(ca_file)
    with ExitStack() as stack:
        return DeviceList(tuple(connect(name, stack, token, ca_file).devices), name)
