"""The channel to a server, the devices that it hosts, and the one open stream."""

import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any
from weakref import WeakKeyDictionary

import grpc

from delegate.device.client.credentials import REFUSED, Credentials
from delegate.device.client.failures import Deadline
from delegate.device.client.stream import Stream
from delegate.device.protocol import DeviceInfo
from delegate.device.wire import answers
from delegate.device.wire.addresses import grpc_target
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.generated.accelerator_pb2_grpc import AcceleratorStub
from delegate.device.wire.tensors import CHANNEL_OPTIONS
from delegate.errors import ConfigError, DeviceError, ResultCode
from delegate.text import printable, quoted, suggestion

CONNECT_SECONDS = 4

_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.enable_http_proxy", 0),  # or http_proxy would capture loopback traffic too
    ("grpc.use_local_subchannel_pool", 1),  # or another channel's backoff would be inherited
    ("grpc.enable_retries", 0),  # they would buffer the stream's requests
    # A stock gRPC server cuts off a client that pings a quiet stream more often than every 300 s.
    ("grpc.keepalive_time_ms", 310_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),  # a long prepare sends nothing
)
_FIRST_TO_SURVIVE_A_FORK = (1, 82)
_OPENED_BY: "WeakKeyDictionary[Connection, int]" = WeakKeyDictionary()
"""The process id behind each open connection."""


def _check_fork() -> None:
    is_forked = any(pid != os.getpid() for pid in list(_OPENED_BY.values()))
    version = tuple(map(int, grpc.__version__.split(".")[:2]))
    if is_forked and version < _FIRST_TO_SURVIVE_A_FORK:
        raise ConfigError(
            f"grpcio {grpc.__version__} hangs or crashes in a process that was forked with a "
            'connection open; start workers with "spawn", or install grpcio 1.82 or later'
        )


class Connection:
    """A server that has answered.

    Each later stream gets a new channel: an old one would add gRPC's own backoff to ours. And each
    begins with the list of devices, since it may have reached another server.
    """

    def __init__(self, address: str, credentials: Credentials | None = None) -> None:
        _check_fork()
        self.address = address
        self._credentials = credentials or Credentials(address)
        self._stream: Stream | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._in_use: list[DeviceInfo] = []
        self._open_channel()
        try:
            self.devices = self._list(ResultCode.UNAVAILABLE_DEVICE)
        except BaseException:
            self._channel.close()
            raise
        _OPENED_BY[self] = os.getpid()

    def use(self, name: str | None) -> DeviceInfo:
        """Picks the device of that name, in any letter case, or else the only one.

        After each reconnection, the server must still host it with the same traits.
        """
        names = [device.name for device in self.devices]
        found = [d for d in self.devices if name is None or d.name.lower() == name.lower()]
        if len(found) != 1:
            hosted = f"{self.address} hosts {', '.join(map(quoted, names)) or 'no device'}"
            if name is None:
                raise ConfigError(f"{hosted}; choose one with device_name")
            hint = suggestion(name, names)
            raise ConfigError(f"there is no device {quoted(name)}: {hosted}{hint}")
        self._in_use += found
        # Opened now, so that it reaches the same server that listed the devices.
        self._stream = self._stream or self._new_stream()
        return found[0]

    def stream(self, deadline: Deadline) -> Stream:
        """The open stream: a new one if the last has ended."""
        if not self._lock.acquire(timeout=deadline.left()):
            raise deadline.missed(self.address)
        try:
            if self._stream is None or not self._stream.is_open:
                self._check_open()
                self._channel.close()
                self._open_channel()
                self._check_devices(deadline)
                self._stream = self._new_stream()
            return self._stream
        except ValueError:  # gRPC raises this if another thread has closed the channel
            self._check_open()
            raise
        finally:
            self._lock.release()
            if self._closed:
                self._channel.close()

    def another(self) -> "Connection":
        return Connection(self.address, self._credentials)

    def raw_stream(self, requests: Iterator[pb.Request], timeout: float) -> Any:
        """gRPC's own call object, for a stream that is the caller's to read."""
        return self._stub.Connect(requests, timeout=timeout, metadata=self._credentials.metadata)

    def probe(self) -> None:
        """Raises DeviceError unless the server answers, and hosts the devices in use."""
        deadline = Deadline("info", 2 * CONNECT_SECONDS)
        before = self._stream
        if (stream := self.stream(deadline)) is before:
            try:
                self._check_devices(deadline)
            except (DeviceError, ValueError) as error:
                stream.close()  # its other callers need not wait out their timeouts
                if isinstance(error, DeviceError):
                    raise
                raise DeviceError(ResultCode.DEAD_OBJECT, "the channel was closed") from None

    def close(self) -> None:
        self._closed = True
        _OPENED_BY.pop(self, None)
        if self._stream:
            self._stream.close()
        self._channel.close()

    def _check_open(self) -> None:
        if self._closed:
            message = f"the connection to {self.address} is closed"
            raise DeviceError(ResultCode.DEAD_OBJECT, message) from None

    def _new_stream(self) -> Stream:
        return Stream(self._channel, self.address, self._credentials)

    def _open_channel(self) -> None:
        target, tls = grpc_target(self.address), self._credentials.tls
        self._channel = (
            grpc.secure_channel(target, tls, _OPTIONS)
            if tls
            else grpc.insecure_channel(target, _OPTIONS)
        )
        self._stub: Any = AcceleratorStub(self._channel)  # type: ignore[no-untyped-call]

    def _list(self, code: ResultCode, deadline: Deadline | None = None) -> list[DeviceInfo]:
        timeout = min(CONNECT_SECONDS, deadline.left()) if deadline else CONNECT_SECONDS
        try:
            # Ctrl-C in a blocking call would abandon its completion queue.
            reply = self._stub.ListDevices.future(
                pb.ListDevicesRequest(), timeout=timeout, metadata=self._credentials.metadata
            ).result()
        except grpc.RpcError as error:
            if error.code() in REFUSED:
                raise self._credentials.refusal() from None
            if deadline and not deadline.left():
                raise deadline.missed(self.address) from None
            message = (
                f"no accelerator server answers at {printable(self.address)}:"
                f" {self._credentials.masked(error.details() or '')}"
            )
            raise DeviceError(code, message) from None
        self.running_many = {device.name for device in reply.devices if device.runs_many}
        self.takes_pieces = reply.takes_pieces
        return [answers.decode_info(device) for device in reply.devices]

    def _check_devices(self, deadline: Deadline) -> None:
        hosted = self._list(ResultCode.DEAD_OBJECT, deadline)
        for info in self._in_use:
            check_unchanged(info, hosted, self.address)


def check_unchanged(info: DeviceInfo, hosted: Sequence[DeviceInfo], where: str) -> None:
    """Raises unless `hosted` has this device, since plans are valid for no other."""
    if info in hosted:
        return
    if same := next((other for other in hosted if other.name == info.name), None):
        traits = [f.name for f in fields(info) if getattr(info, f.name) != getattr(same, f.name)]
        change = f"{quoted(info.name)} has changed its {', '.join(traits)}"
    else:
        names = ", ".join(quoted(other.name) for other in hosted) or "nothing"
        change = f"it has {names} in place of {quoted(info.name)}"
    raise DeviceError(
        ResultCode.UNAVAILABLE_DEVICE,
        f"{where} came back as another device: {change}; create a new Delegate to use it",
    )
