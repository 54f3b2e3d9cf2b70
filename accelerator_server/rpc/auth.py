"""TLS and the bearer token.

The token travels as the metadata `authorization: Bearer TOKEN`, is compared in constant time, and
is never logged. It is up to 4,096 printable ASCII characters without spaces. White space around it
and a UTF-8 or UTF-16 byte order mark in its file are ignored. Only `grpc.health.v1` answers without
it. There is one token for all clients, and a new token or certificate needs a restart.
"""

import codecs
import hashlib
import hmac
import os
import re
import ssl
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import grpc

from accelerator_server.rpc.logs import event
from delegate.errors import ConfigError
from delegate.text import printable

File: TypeAlias = str | os.PathLike[str]

_MOST_TOKEN_CHARACTERS = 4096  # gRPC starts to refuse metadata at twice this
_MOST_FILE_BYTES = 2**20
_HEALTH = "/grpc.health.v1.Health/"


def read_token(path: File) -> str:
    """The token in a file, whatever line ends and byte order mark its editor added."""
    raw = _read(path)
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's > writes
    token = raw.decode("utf-16" if wide else "utf-8-sig", errors="replace").strip()
    if not re.fullmatch(f"[!-~]{{1,{_MOST_TOKEN_CHARACTERS}}}", token):
        raise ConfigError(
            f"{_named(path)} must hold one token: 1 to {_MOST_TOKEN_CHARACTERS:,} printable ASCII"
            " characters on one line, without spaces"
        )
    return token


def tls_credentials(certificate: File, key: File) -> grpc.ServerCredentials:
    """gRPC would report any fault in these files as a port that it cannot bind."""

    def no_password() -> NoReturn:
        raise ConfigError(f"{_named(key)} is encrypted; give the key without a passphrase")

    chain, secret = _read(certificate), _read(key)
    if b"CERTIFICATE-----" not in chain:
        raise ConfigError(f"{_named(certificate)} holds no PEM certificate")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, no_password)
    except ssl.SSLError:
        raise ConfigError(
            f"{_named(key)} is not the PEM key of a valid certificate in {_named(certificate)}"
        ) from None
    return grpc.ssl_server_credentials([(secret, chain)])


class TokenCheck(grpc.ServerInterceptor):
    """Refuses a call without the token before any of its messages is read. Health stays open."""

    def __init__(self, token: str, on_refusal: Callable[[], None]) -> None:
        self._digest = hashlib.sha256(token.encode()).digest()
        self._on_refusal = on_refusal

    def _admits(self, metadata: Mapping[str, str | bytes]) -> bool:
        scheme, _, token = str(metadata.get("authorization", "")).partition(" ")
        # Digests, so that the time taken does not tell the token's length either.
        digest = hashlib.sha256(token.strip().encode(errors="replace")).digest()
        return hmac.compare_digest(digest, self._digest) and scheme.lower() == "bearer"

    def intercept_service(
        self, continuation: Callable[..., Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        metadata = dict(handler_call_details.invocation_metadata)
        if self._admits(metadata) or handler_call_details.method.startswith(_HEALTH):
            return continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    def _refuse(self, requests: object, context: grpc.ServicerContext) -> NoReturn:
        event("unauthenticated", peer=context.peer())
        self._on_refusal()
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")


def _read(path: File) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(_MOST_FILE_BYTES)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise ConfigError(f"cannot read {_named(path)}: {why}") from None


def _named(path: File) -> str:
    return printable(os.fspath(path))
