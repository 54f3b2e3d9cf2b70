"""The gRPC service: lists devices, admits streams, and retires them."""

import itertools
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc

from accelerator_server.rpc.auth import TokenCheck
from accelerator_server.rpc.capacity import Capacity
from accelerator_server.rpc.client_state import ClientState
from accelerator_server.rpc.logs import event
from accelerator_server.rpc.stream_handler import StreamHandler
from delegate.device.protocol import Device, as_offered, runs_many
from delegate.device.wire.answers import encode_info
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.errors import DeviceError

if TYPE_CHECKING:
    from accelerator_server.rpc.metrics import Metrics

NAME = pb.DESCRIPTOR.services_by_name["Accelerator"].full_name
_SWEEPS_PER_TIMEOUT = 4


class Service:
    def __init__(
        self, devices: Mapping[str, Device], capacity: Capacity, token: str | None
    ) -> None:
        self._devices, self._capacity = devices, capacity
        refused = partial(self._count_ending, "unauthenticated")
        self.token_check = TokenCheck(token, refused) if token else None
        self.metrics: Metrics | None = None
        self._numbers = itertools.count(1)
        self._open: set[StreamHandler] = set()
        self._stopping = threading.Event()

    def handler(self) -> grpc.GenericRpcHandler:
        listing: grpc.RpcMethodHandler[bytes, pb.ListDevicesReply] = (
            grpc.unary_unary_rpc_method_handler(
                self._list_devices,
                None,  # its request has no fields, and so is not parsed
                pb.ListDevicesReply.SerializeToString,
            )
        )
        connect: grpc.RpcMethodHandler[bytes, bytes]
        connect = grpc.stream_stream_rpc_method_handler(self._connect)
        methods: dict[str, Any] = {"ListDevices": listing, "Connect": connect}
        return grpc.method_handlers_generic_handler(NAME, methods)

    def start(self) -> None:
        if self._capacity.limits.idle_seconds:
            threading.Thread(target=self._sweep, name="accelerator-idle", daemon=True).start()

    def stop(self, grace: float) -> None:
        """Retires every stream, and waits that long at most for them to end."""
        self._stopping.set()
        if grace:
            end, handlers = time.monotonic() + grace, self._open.copy()
            for handler in handlers:
                handler.retire("shutdown")
            for handler in handlers:
                handler.ended.wait(end - time.monotonic())

    def _count_ending(self, reason: str) -> None:
        if self.metrics:
            self.metrics.ended(reason)

    def _list_devices(self, request: bytes, context: grpc.ServicerContext) -> pb.ListDevicesReply:
        try:
            return pb.ListDevicesReply(
                devices=[
                    encode_info(as_offered(device.info(), device), runs_many(device))
                    for device in self._devices.values()
                ],
                takes_pieces=True,
            )
        except DeviceError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    def _connect(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        peer = context.peer()
        try:
            self._capacity.clients.take()
        except DeviceError as error:
            event("stream_refused", peer=peer, message=error.message)
            self._count_ending("refused")
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, error.message)
        handler = StreamHandler(
            next(self._numbers),
            ClientState(self._devices, self._capacity),
            self._capacity,
            context,
            self.metrics,
            self._forget,
        )
        event("stream_opened", client=handler.number, peer=peer)
        self._open.add(handler)
        try:
            handler.start(requests)
        except RuntimeError as error:  # no thread has started that would forget it
            self._forget(handler)
            event("stream_failed", logging.ERROR, error, peer=peer)
            context.abort(grpc.StatusCode.UNAVAILABLE, "the server could not take the stream")
        if self._stopping.is_set():
            handler.retire("shutdown")
        return handler.replies()

    def _forget(self, handler: StreamHandler) -> None:
        reason = handler.ending or "closed"
        event("stream_ended", client=handler.number, reason=reason)
        self._count_ending(reason)
        self._capacity.clients.give_back()
        self._open.discard(handler)

    def _sweep(self) -> None:
        timeout = self._capacity.limits.idle_seconds
        while not self._stopping.wait(timeout / _SWEEPS_PER_TIMEOUT):
            self._end_idle(time.monotonic() - timeout)

    def _end_idle(self, since: float) -> None:
        for handler in self._open.copy():
            handler.end_if_idle(since)
