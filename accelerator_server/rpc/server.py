"""Puts devices on a socket, with gRPC health and reflection."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from accelerator_server.faults import FaultyDevice, load_faults
from accelerator_server.faults.script import Script
from accelerator_server.rpc import service
from accelerator_server.rpc.auth import File, read_token, tls_credentials
from accelerator_server.rpc.capacity import Capacity
from accelerator_server.rpc.limits import Limits, make_limits
from accelerator_server.rpc.listening import bind
from accelerator_server.rpc.logs import event
from accelerator_server.rpc.threads import DaemonThreads
from delegate.device.protocol import Device
from delegate.device.tolerance import tolerance_problem
from delegate.device.wire.addresses import is_loopback, socket_path, uses_tls
from delegate.errors import ConfigError
from delegate.text import quoted

_SHORT_CALLS = 256  # at once, besides each client's stream and its listing of the devices
_LAST_STATUS_SECONDS = 0.2
_NEVER_MS = 2**31 - 1


class Server:
    """A running server. Get one from `serve`."""

    def __init__(
        self,
        devices: Mapping[str, Device],
        listen: str,
        limits: Limits,
        credentials: grpc.ServerCredentials | None,
        token: str | None,
        metrics: str | None,
    ) -> None:
        capacity = Capacity(limits)
        self._service = service.Service(devices, capacity, token)
        check = self._service.token_check
        self._server = grpc.server(
            DaemonThreads(),
            [self._service.handler()],
            [check] if check else [],
            options=_options(limits),
            maximum_concurrent_rpcs=2 * limits.clients + _SHORT_CALLS,
        )
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self._health.set(service.NAME, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection(
            [service.NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        self.metrics_url: str | None = None
        with ExitStack() as stack:
            if metrics:
                from accelerator_server.rpc.metrics import Metrics

                self._service.metrics = exporter = Metrics(capacity, metrics)
                stack.callback(exporter.close)
                self.metrics_url = exporter.url
            self.address = bind(self._server, listen, credentials)
            """What `Delegate` takes to reach this server."""
            self._stack = stack.pop_all()
        self._server.start()
        self._service.start()
        event("listening", address=self.address, devices=list(devices), metrics=self.metrics_url)

    def close(self, grace: float = 0) -> None:
        """Stops listening, and ends every stream.

        Calls in flight get `grace` seconds to finish. Without any, streams end as if by a crash.
        """
        self._health.enter_graceful_shutdown()
        if grace:
            self._server.stop(grace + _LAST_STATUS_SECONDS)
        self._service.stop(grace)
        self._server.stop(_LAST_STATUS_SECONDS if grace else None).wait()
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def serve(
    *devices: Device,
    listen: str = "127.0.0.1:0",
    tls_cert: File | None = None,
    tls_key: File | None = None,
    token_file: File | None = None,
    limits: Mapping[str, float] | None = None,
    faults: File | None = None,
    metrics: int | str | None = None,
    insecure: bool = False,
) -> Server:
    """Starts a server for the devices, on threads of this process.

    Args:
        listen: `HOST:PORT`, where port 0 picks a free one, or `unix:PATH`.
        tls_cert: A PEM file with the certificate and its chain.
        tls_key: A PEM file with its unencrypted key.
        token_file: Holds the token that clients must send.
        limits: Those to change, by key.
        faults: A TOML file of faults for the devices to suffer. A `crash` kills this process.
        metrics: `PORT` on loopback, or `HOST:PORT`, on which to serve Prometheus metrics.
        insecure: Allows an address beyond loopback without both TLS and a token.
    """
    by_name = {_checked_name(device): device for device in devices}
    if not devices or len({name.lower() for name in by_name}) < len(devices):
        raise ConfigError(
            "a server needs at least one device, and each must have a name of its own"
        )
    if faults is not None:
        script = Script(load_faults(faults))
        by_name = {name: FaultyDevice(device, script) for name, device in by_name.items()}
    credentials = _credentials(listen, tls_cert, tls_key)
    token = None if token_file is None else read_token(token_file)
    if not (insecure or (credentials and token) or socket_path(listen) or is_loopback(listen)):
        raise ConfigError(
            f"{quoted(listen)} is beyond loopback, which needs both TLS (--tls-cert, --tls-key) and"
            " --token-file; pass --insecure to listen there all the same"
        )
    if metrics is not None:
        metrics = f"127.0.0.1:{metrics}" if str(metrics).isdigit() else str(metrics)
        if not (is_loopback(metrics) or insecure):
            raise ConfigError(
                f"{quoted(metrics)} is beyond loopback, and metrics have no encryption or login;"
                " pass --insecure to serve them there all the same"
            )
    return Server(by_name, listen, make_limits(limits or {}), credentials, token, metrics)


def _checked_name(device: Device) -> str:
    """The wire could not carry a tolerance that is out of range, for a client to refuse."""
    info = device.info()
    if problem := tolerance_problem(info.tolerance):
        raise ConfigError(f"the device {quoted(info.name)} cannot be served: {problem}")
    return info.name


def _credentials(
    listen: str, certificate: File | None, key: File | None
) -> grpc.ServerCredentials | None:
    if certificate is None and key is None and not uses_tls(listen):
        return None
    if certificate is None or key is None:
        raise ConfigError("TLS needs both --tls-cert and --tls-key")
    if socket_path(listen):
        raise ConfigError("TLS needs HOST:PORT to listen on; a Unix socket is private already")
    return tls_credentials(certificate, key)


def _options(limits: Limits) -> list[tuple[str, int]]:
    keepalive = math.ceil(limits.keepalive_seconds * 1000) or _NEVER_MS
    return [
        ("grpc.max_receive_message_length", limits.message_bytes),
        ("grpc.so_reuseport", 0),  # or two servers share a port
        ("grpc.keepalive_time_ms", keepalive),
        ("grpc.keepalive_timeout_ms", keepalive),
        ("grpc.http2.ping_timeout_ms", keepalive),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),  # or a client's own keepalive would get it cut off
    ]
