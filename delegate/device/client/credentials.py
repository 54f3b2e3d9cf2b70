"""TLS and the bearer token, for one server's address."""

import os
import re
import ssl
from pathlib import Path

import grpc

from delegate.device.client.failures import FatalError
from delegate.device.wire.addresses import is_loopback, socket_path, uses_tls
from delegate.errors import ConfigError, ResultCode
from delegate.text import printable

REFUSED = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)

_VARIABLE = "DELEGATE_TOKEN"
_MOST_TOKEN_CHARACTERS = 4096
_TOKEN = re.compile(f"[!-~]{{0,{_MOST_TOKEN_CHARACTERS}}}")


class RefusedError(FatalError):
    """The server did not accept the token, or the lack of one."""


class Credentials:
    """A `token` of None is $DELEGATE_TOKEN, and an empty one is none at all."""

    def __init__(self, address: str, token: str | None = None, ca_file: str | None = None) -> None:
        self._address = printable(address)
        self.tls = grpc.ssl_channel_credentials(_roots(ca_file)) if uses_tls(address) else None
        is_local = socket_path(address) is not None
        if ca_file is not None and not (self.tls or is_local):
            raise ConfigError(f"ca_file is set, but {self._address} has no TLS; write grpcs://")
        self._is_private = bool(self.tls) or is_local or is_loopback(address)
        if self._is_private:
            self._token = _checked(os.environ.get(_VARIABLE, "") if token is None else token)
        elif token:
            raise ConfigError(
                f"the token would travel in clear to {self._address}, which is beyond loopback;"
                " write grpcs://"
            )
        else:  # the variable may be meant for another server, so it is only withheld
            self._token = ""

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self._token}"),) if self._token else ()

    def refusal(self) -> RefusedError:
        if self._token:
            problem = "refused the token"
        elif self._is_private:
            problem = f"needs a token; set {_VARIABLE}"
        else:
            problem = "needs a token, and none is sent in clear beyond loopback; write grpcs://"
        return RefusedError(ResultCode.UNAVAILABLE_DEVICE, f"{self._address} {problem}")

    def masked(self, text: str) -> str:
        """A status's text, in which a server or a proxy may have quoted the request's headers."""
        return printable(text.replace(self._token, "***") if self._token else text)


def _checked(token: object) -> str:
    if isinstance(token, str) and _TOKEN.fullmatch(token.strip()):
        return token.strip()
    raise ConfigError(
        f"the token (or {_VARIABLE}) must be a string of at most {_MOST_TOKEN_CHARACTERS:,}"
        " printable ASCII characters, without spaces"
    )


def _roots(ca_file: str | None) -> bytes | None:
    """gRPC would report any fault in the file as a server that does not answer."""
    if ca_file is None:
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca_file)
        return Path(ca_file).read_bytes()
    except ssl.SSLError:
        raise ConfigError(f"ca_file: {printable(ca_file)} holds no PEM certificate") from None
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise ConfigError(f"ca_file: cannot read {printable(ca_file)}: {why}") from None
