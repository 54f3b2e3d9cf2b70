"""Server addresses: `grpc://HOST:PORT`, `grpcs://HOST:PORT` (with TLS) and `unix:PATH`."""

import ipaddress
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

from delegate.errors import ConfigError
from delegate.text import quoted

MOST_SOCKET_PATH_BYTES = 103
"""What every platform allows: Linux takes 107."""


def is_address(text: str) -> bool:
    return text.startswith("unix:") or "://" in text


def uses_tls(address: str) -> bool:
    return address.lower().startswith("grpcs://")


def socket_path(address: str) -> str | None:
    """The path in a `unix:` address."""
    if not address.startswith("unix:"):
        return None
    path = address.removeprefix("unix:").removeprefix("//")
    if "\0" in path or not 0 < len(os.fsencode(path)) <= MOST_SOCKET_PATH_BYTES:
        raise ConfigError(
            f"{quoted(address)}: a socket's path must have 1 to {MOST_SOCKET_PATH_BYTES} bytes,"
            " none of them null"
        )
    return path


def socket_folder(prefix: str) -> Path:
    """A new private folder, whose path is short enough to hold a socket."""
    roomy = len(os.fsencode(tempfile.gettempdir())) < MOST_SOCKET_PATH_BYTES - 40
    return Path(tempfile.mkdtemp(prefix=prefix, dir=None if roomy else "/tmp"))


def host_and_port(address: str) -> tuple[str, int]:
    """The parts of `grpc[s]://HOST:PORT` or `HOST:PORT`. An IPv6 host keeps its brackets."""
    try:
        parts = urlsplit(address if "://" in address else f"grpc://{address}")
        if (
            parts.scheme in ("grpc", "grpcs")
            and parts.hostname
            and parts.port is not None
            and address.isprintable()
            and not (parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc)
        ):
            return f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname, parts.port
    except ValueError:
        pass
    raise ConfigError(
        f"{quoted(address)} is not an address; write grpc://HOST:PORT"
        " (grpcs:// for TLS) or unix:PATH"
    )


def grpc_target(address: str) -> str:
    """The address in the form that gRPC takes."""
    if path := socket_path(address):
        return f"unix:{quote(os.fsencode(path))}"
    host, port = host_and_port(address)
    return f"{host}:{port}"


def is_loopback(address: str) -> bool:
    host = host_and_port(address)[0]
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"
