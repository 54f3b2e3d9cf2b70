"""Binds a server to all of an address, or to none of it.

gRPC is content with any one of a name's addresses, and takes over a Unix socket that is in use.
"""

import errno
import socket
from pathlib import Path

import grpc

from delegate.device.wire.addresses import grpc_target, host_and_port, socket_path
from delegate.errors import ConfigError
from delegate.text import printable

_FREE_PORT_TRIES = 8
_WILDCARDS = ("::", "0.0.0.0")
_NOT_ON_THIS_MACHINE = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


def bind(server: grpc.Server, listen: str, credentials: grpc.ServerCredentials | None) -> str:
    """Returns the address for clients."""

    def add(target: str) -> None:
        if credentials:
            server.add_secure_port(target, credentials)
        else:
            server.add_insecure_port(target)

    try:
        if path := socket_path(listen):
            _check_socket(path)
            add(grpc_target(listen))
            Path(path).chmod(0o600)
            return f"unix:{path}"
        name, port = host_and_port(listen)
        hosts, port = _free(_resolve(name.strip("[]")), port)
        for host in hosts[:1] if hosts[0] in _WILDCARDS else hosts:  # gRPC's wildcard is both
            add(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
        return f"{'grpcs' if credentials else 'grpc'}://{name}:{port}"
    except (OSError, RuntimeError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or "it is in use, or not allowed"
        raise ConfigError(f"cannot listen on {printable(listen)}: {why}") from None


def _resolve(name: str) -> list[str]:
    if name == "localhost":  # gRPC's clients try both, whatever the hosts file says
        return ["127.0.0.1", "::1"]
    found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    hosts = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    return list(_WILDCARDS) if hosts[0] in _WILDCARDS else hosts


def _free(hosts: list[str], port: int) -> tuple[list[str], int]:
    """Those of the hosts that this machine has, and a port that is free on them all."""
    for _ in range(0 if port else _FREE_PORT_TRIES):
        try:
            return _try(hosts, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    return _try(hosts, port)


def _try(hosts: list[str], port: int) -> tuple[list[str], int]:
    usable = []
    for host in hosts:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            with socket.create_server((host, port), family=family) as trial:
                port = trial.getsockname()[1]
            usable.append(host)
        except OSError as error:
            if error.errno not in _NOT_ON_THIS_MACHINE:
                raise OSError(error.errno, "it is in use, or not allowed") from None
    if not usable:
        raise OSError(errno.EADDRNOTAVAIL, "this machine has no such address")
    return usable, port


def _check_socket(path: str) -> None:
    """Only a socket that refuses connections was left behind. A busy server's does not answer."""
    if Path(path).is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            if probe.connect_ex(path) not in (errno.ECONNREFUSED, errno.ENOENT):
                raise OSError(errno.EADDRINUSE, "another server does")
