"""An open device, the server behind it if we started one, and the models prepared on it."""

import os
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from delegate.device.client import checked
from delegate.device.client.checked import Prepared
from delegate.device.client.connection import Connection, check_unchanged
from delegate.device.client.credentials import Credentials
from delegate.device.client.embedded import EmbeddedServer, server_for
from delegate.device.client.failures import Deadline, StillLostError
from delegate.device.client.health import Health
from delegate.device.client.remote import RemoteDevice
from delegate.device.client.supervised import Supervised
from delegate.device.promises import keeps_promises
from delegate.device.protocol import Device, Execution, is_device
from delegate.device.wire.addresses import is_address
from delegate.errors import ConfigError, DelegateError, DeviceError, ResultCode
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Array
from delegate.planner.options import Options
from delegate.planner.target import Target
from delegate.session import redirect
from delegate.session.prepared_cache import prepared_with_cache

DeviceSpec = str | os.PathLike[str] | Device

_SILENT_PROBES = 3
"""An embedded server that lives, but has not answered so many probes in a row, is replaced."""


def connect(
    device: str | None, stack: ExitStack, token: str | None = None, ca_file: str | None = None
) -> Connection:
    """Reaches the server at an address, or starts one for a profile, or else for all built-in ones.

    `stack` closes what is opened.
    """
    return _connect(device, stack, token, ca_file)[0]


def _connect(
    device: str | None, stack: ExitStack, token: str | None, ca_file: str | None
) -> tuple[Connection, EmbeddedServer | None]:
    server = None
    if device is None or not is_address(device):
        server = server_for(device)
        stack.callback(server.close)
        device, token = server.address, ""
    connection = Connection(device, Credentials(device, token, ca_file))
    stack.callback(connection.close)
    return connection, server


class Link:
    def __init__(self, spec: DeviceSpec, options: Options, token: str | None = None) -> None:
        self.address: str | None = None
        self._pid = os.getpid()
        self._closed = False
        self._prepared: set[Prepared] = set()
        self._abandoned: deque[Prepared] = deque()
        self._connection: Connection | None = None
        self._server: EmbeddedServer | None = None
        self._silent_probes = 0
        timeouts = options.prepare_timeout, options.execute_timeout
        if options.cache_dir:
            options = replace(options, cache_dir=str(Path(options.cache_dir).absolute()))
        with ExitStack() as stack:
            if isinstance(spec, str | os.PathLike):
                self._connection, self._server = _connect(
                    os.fspath(spec), stack, token, options.ca_file
                )
                self.address = self._connection.address
                spec = RemoteDevice(self._connection, options.device_name, *timeouts)
            elif not is_device(spec):
                raise ConfigError(
                    "a device is a name, a profile's path, an address or a Device, not"
                    f" {type(spec).__name__}"
                )
            self.health = Health(self._probe, insistent=not options.may_fall_back)
            stack.callback(self.health.close)
            device = Supervised(spec, self.health, *timeouts)
            self.runs_many = device.runs_many
            self._target = Target(
                device, checked.info(spec), options, keeps_promises=keeps_promises(spec)
            )
            self._stack = stack.pop_all()
        if self.address:
            redirect.watch(self.address, self.health)

    @property
    def target(self) -> Target:
        self.check_usable()
        return self._target

    def check_usable(self) -> None:
        if self._closed:
            raise DelegateError("the Delegate is closed") from None
        if os.getpid() != self._pid:
            raise DelegateError(
                "a Delegate cannot be used after fork; create one in the new process"
            )

    def check_health(self) -> None:
        """Gives a lost device its moment to come back, and raises what must not fall back."""
        with suppress(StillLostError):
            self.health.require(self._target.options.execute_timeout)

    def wait_for_device(self, timeout: float) -> None:
        self.check_usable()
        error = self.health.wait(Deadline("info", timeout).left())
        self.check_usable()
        if isinstance(error, DeviceError):
            message = f"the device did not come back within {timeout:g} s: {error.message}"
            raise DeviceError(error.code, message)
        if error:
            raise error.with_traceback(None)

    def prepare(self, model: AcceleratorModel) -> Prepared:
        device = self.target.device
        with suppress(IndexError):
            while True:
                self.release([self._abandoned.popleft()])
        if cache_dir := self._target.options.cache_dir:
            prepared = prepared_with_cache(self._target, model, cache_dir)
        else:
            prepared = Prepared(device, model, **self._target.compile_options)
        self._prepared.add(prepared)
        return prepared

    def execute(
        self,
        prepared: Prepared,
        inputs: Sequence[Array],
        capture: Sequence[int] = (),
        deadline: Deadline | None = None,
        **options: Any,
    ) -> Execution:
        self.check_usable()
        return prepared.execute(inputs, capture, deadline=deadline, **options)

    def release(self, models: Iterable[Prepared]) -> None:
        """Frees each model once. A device that fails here has nothing more of ours to lose."""
        for prepared in models:
            with suppress(KeyError, DeviceError):
                self._prepared.remove(prepared)
                if os.getpid() == self._pid:
                    self._target.device.release(prepared.handle)

    def abandon(self, models: Iterable[Prepared]) -> None:
        """Has the models freed at the next prepare. The garbage collector calls this, on any
        thread, where waiting for the device could deadlock."""
        self._abandoned.extend(prepared for prepared in models if prepared in self._prepared)

    def close(self) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        if self.address is None:  # a server frees a stream's models by itself
            self.release(list(self._prepared))
        self._prepared.clear()
        self._stack.close()

    def _probe(self) -> None:
        if self._connection is None:
            check_unchanged(self._target.info, [checked.info(self._target.device)], "the device")
            return
        if self._server:
            is_stuck = self._silent_probes == _SILENT_PROBES
            self._silent_probes %= _SILENT_PROBES
            self._server.revive(even_if_alive=is_stuck)
        try:
            self._connection.probe()
        except DeviceError as error:
            self._silent_probes += error.code == ResultCode.DEAD_OBJECT
            raise
        self._silent_probes = 0
