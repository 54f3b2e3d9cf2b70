"""The gRPC service: lists devices, admits streams, and retires them."""

import itertools
import threading
import time
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import grpc

from accelerator_server.auth import TokenCheck
from accelerator_server.calls import Call
from accelerator_server.capacity import Capacity
from accelerator_server.conversation import Conversation
from accelerator_server.logs import event
from accelerator_server.tenant import Tenant
from delegate.core.device import Device
from delegate.core.errors import DeviceError
from delegate.wire.answers import encode_info
from delegate.wire.generated import accelerator_pb2 as pb

if TYPE_CHECKING:
    from accelerator_server.metrics import Metrics

NAME = pb.DESCRIPTOR.services_by_name["Accelerator"].full_name
CONNECT = f"/{NAME}/Connect"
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
        self._open: set[Conversation] = set()
        self._stopping = threading.Event()

    def handler(self) -> grpc.GenericRpcHandler:
        """For all but CONNECT, whose calls go to `connect`."""
        listing: grpc.RpcMethodHandler[bytes, pb.ListDevicesReply] = (
            grpc.unary_unary_rpc_method_handler(
                self._list_devices,
                None,  # its request has no fields, and so is not parsed
                pb.ListDevicesReply.SerializeToString,
            )
        )
        return grpc.method_handlers_generic_handler(NAME, {"ListDevices": listing})

    def start(self) -> None:
        if self._capacity.limits.idle_seconds:
            threading.Thread(target=self._sweep, name="accelerator-idle", daemon=True).start()

    def stop(self, grace: float) -> None:
        """Retires every stream, and waits that long at most for them to end."""
        self._stopping.set()
        if grace:
            end, conversations = time.monotonic() + grace, self._open.copy()
            for conversation in conversations:
                conversation.retire("shutdown")
            for conversation in conversations:
                conversation.ended.wait(end - time.monotonic())

    def _count_ending(self, reason: str) -> None:
        if self.metrics:
            self.metrics.ended(reason)

    def _list_devices(self, request: bytes, context: grpc.ServicerContext) -> pb.ListDevicesReply:
        try:
            return pb.ListDevicesReply(
                devices=[encode_info(device.info()) for device in self._devices.values()]
            )
        except DeviceError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    def connect(self, call: Call) -> None:
        if self.token_check and not self.token_check.admits(call.metadata):
            call.abort(*self.token_check.refusal(call.peer))
            return
        try:
            self._capacity.clients.take()
        except DeviceError as error:
            event("stream_refused", peer=call.peer, message=error.message)
            self._count_ending("refused")
            call.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, error.message)
            return
        conversation = Conversation(
            next(self._numbers),
            Tenant(self._devices, self._capacity),
            self._capacity,
            call,
            self.metrics,
            self._forget,
        )
        event("stream_opened", client=conversation.number, peer=call.peer)
        self._open.add(conversation)
        try:
            conversation.start()
        except RuntimeError:  # no thread has started that would forget it
            self._forget(conversation)
            raise
        if self._stopping.is_set():
            conversation.retire("shutdown")

    def _forget(self, conversation: Conversation) -> None:
        reason = conversation.ending or "closed"
        event("stream_ended", client=conversation.number, reason=reason)
        self._count_ending(reason)
        self._capacity.clients.give_back()
        self._open.discard(conversation)

    def _sweep(self) -> None:
        timeout = self._capacity.limits.idle_seconds
        while not self._stopping.wait(timeout / _SWEEPS_PER_TIMEOUT):
            self._end_idle(time.monotonic() - timeout)

    def _end_idle(self, since: float) -> None:
        for conversation in self._open.copy():
            conversation.end_if_idle(since)
