"""What the `accelerator` fixture is: a real server that a test can script, crash and question.

- `address`: for `Delegate(...)`, in this process or another. A private Unix socket.
- `device`: the `Device` that is served, with its faults and records. `device.wrapped` has neither.
- `restart()`: kills the server if it is up, and starts it empty at the same address. Faults, their
  counts and the records carry on. The next run in this process is on the device; another process
  calls `npu.wait_for_device()`.
- `heal()`: ends the faults scripted so far. Calls that they delay go on.
- `load(path)`: scripts the faults in a file.
- `calls(name=None)`: the calls that reached the device, in order. They survive a crash.
- `redirect()`: points the application's own `Delegate(...)` here.

A recorded call has `name`, `model` (the `AcceleratorModel`; for `execute` and `release`, the one
that was prepared), `ops` (its op names), `inputs`, `options` and `faults` (those that fired on it).
Records stay in memory until the test ends.

`redirect()` lasts until the test ends, or as `with accelerator.redirect():` until the block does.
It applies to every `Delegate` created meanwhile on any thread of this process.

- A profile, by name or path: that profile, whatever the marker says.
- A `Device` object: that object, behind a server.
- An address: the built-in profile that `device_name` names, or else the fixture's device.

A crash takes all of them down until `restart()`. An embedded server, in contrast, is restarted by
its `Delegate`.
"""

import os
import shutil
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from accelerator_server.devices import open_device
from accelerator_server.faults import Fault, FaultyDevice, load_faults, parse_fault, suspended
from accelerator_server.faults.data import CALLS, canonical_name
from accelerator_server.faults.script import RecordedCall, Script
from accelerator_server.profiles.profile import built_in_names
from accelerator_server.rpc.server import serve
from accelerator_server.testing.relay import Relay
from accelerator_server.tomlfile import naming
from delegate.device.protocol import Device, is_device
from delegate.device.wire.addresses import is_address, socket_folder
from delegate.errors import ConfigError
from delegate.session.redirect import announce_restart, redirections
from delegate.text import counted

DeviceSpec = str | os.PathLike[str] | Device

# A test may be stopped in a debugger for long, and only its script should end a stream.
_LIMITS = {"idle_seconds": 0, "keepalive_seconds": 0}
_THREADS_END_SECONDS = 1


@dataclass
class _Endpoint:
    """One device's server. Clients reach it through a relay, which is None while it is down."""

    identity: object
    device: FaultyDevice
    front: Path
    back: Path
    relay: Relay | None = None

    @property
    def address(self) -> str:
        return f"unix:{self.front}"


class Accelerator:
    """A gRPC server on threads of this process, on a private socket.

    A method that scripts a fault takes the name of the call to strike, and triggers as keywords:
    `call=n`, `first=n`, `probability=p` with `seed`, and `op="NAME"`. Without one, it strikes every
    call. Calls are counted from when the fault is scripted.
    """

    def __init__(self, device: DeviceSpec = "reference") -> None:
        self._calls: list[RecordedCall] = []
        self._script = Script(die=self._die, record=self._calls.append)
        self._endpoints: list[_Endpoint] = []
        self._lock = threading.RLock()
        self._closed = False
        self._stack = ExitStack()
        self._stack.callback(_await_threads, set(threading.enumerate()))
        self._folder = socket_folder("accelerator-")
        self._stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
        try:
            self._own = self._host(device)
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> str:
        """What `Delegate` takes. It stays the same through crashes and restarts."""
        return self._own.address

    @property
    def device(self) -> FaultyDevice:
        """The Device that is served, with its faults and records. Spy on it, or call it."""
        return self._own.device

    def refuse(self, *ops: str, **keys: Any) -> None:
        """The device no longer supports these ops."""
        for op in ops or [keys.pop("op", None)]:
            self._add("refuse", keys, op=op)

    def fail(self, on: str | None = None, code: str | None = None, **keys: Any) -> None:
        """The call fails with an NNAPI result code. With `op`, the error names those operations."""
        self._add("fail", keys, on=on, code=code)

    def delay(self, on: str | None = None, seconds: float | None = None, **keys: Any) -> None:
        """The call is answered late."""
        self._add("delay", keys, on=on, seconds=seconds)

    def hang(self, on: str | None = None, **keys: Any) -> None:
        """The call is not answered while its client waits."""
        self._add("hang", keys, on=on)

    def drop(self, on: str | None = None, **keys: Any) -> None:
        """The caller's stream ends, and its models with it. The server lives on."""
        self._add("drop", keys, on=on)

    def crash(self, on: str | None = None, **keys: Any) -> None:
        """The server dies during the call, or with no arguments now. It is down until `restart`."""
        if on is None and not keys:
            self._die()
        else:
            self._add("crash", keys, on=on)

    def miscount(self, on: str | None = None, **keys: Any) -> None:
        """`supported_operations` gives `by` verdicts too many: by default -1, one too few."""
        self._add("miscount", keys, on=on)

    def corrupt(self, on: str | None = None, **keys: Any) -> None:
        """`execute` gives outputs with `what` wrong: "values", "shape", "dtype" or "count"."""
        self._add("corrupt", keys, on=on)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Scripts the faults in a file that `accelerator-server --faults` would take."""
        for fault in load_faults(path):
            self._script.add(fault)

    def heal(self) -> None:
        """Ends the faults scripted so far. Calls that they delay go on."""
        self._script.lift()

    def restart(self) -> None:
        """Kills the server if it is up, and starts it empty. Faults and records carry on.

        The next run in this process tries the device. Another process can `wait_for_device`.
        """
        with self._lock:
            self._check_open()
            self._die()
            self._script.death = threading.Event()
            for endpoint in self._endpoints:
                endpoint.relay = Relay(endpoint.front, endpoint.back)
                announce_restart(endpoint.address)

    def calls(self, name: str | None = None) -> list[RecordedCall]:
        """The calls of that name, or all, that have reached the device, in order of arrival."""
        with naming("calls"):
            wanted = CALLS if name is None else [canonical_name(name, CALLS)]
        return [call for call in self._calls.copy() if call.name in wanted]

    def redirect(self) -> AbstractContextManager[object]:
        """Points every new `Delegate(...)` here, until the test or the `with` block ends.

        Each gets the device that it asked for, with this fixture's faults and records. One that
        asked for an address gets the built-in profile in its `device_name`, or else `device`.
        """
        self._check_open()
        undo = self._stack.enter_context(ExitStack())
        redirections.append(self._resolve)
        undo.callback(redirections.remove, self._resolve)
        return undo

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._die()
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _add(self, kind: str, keys: dict[str, Any], **named: Any) -> None:
        with naming(kind):
            self._script.add(parse_fault(dict(kind=kind, **named, **keys)))

    def _die(self) -> None:
        """A server has no state but its streams', so cutting them leaves it as new."""
        with self._lock, self._script.dying():
            for endpoint in self._endpoints:
                if endpoint.relay:
                    endpoint.relay.cut()
                    endpoint.relay = None

    def _host(self, spec: DeviceSpec) -> _Endpoint:
        if isinstance(spec, str | os.PathLike):
            device: Device = open_device(spec)
            # The info tells apart the profiles that were written to one path in turn.
            identity: object = (os.fspath(spec).lower(), device.info())
        elif is_device(spec):
            identity = device = spec
        else:
            raise ConfigError(
                f"a device is a name, a profile's path or a Device, not {type(spec).__name__}"
            )
        with self._lock:
            self._check_open()
            for endpoint in self._endpoints:
                if identity == endpoint.identity or spec is endpoint.device:
                    return endpoint
            front = self._folder / str(len(self._endpoints))
            back = front.with_suffix(".server")
            endpoint = _Endpoint(identity, FaultyDevice(device, self._script), front, back)
            with suspended():
                server = serve(endpoint.device, listen=f"unix:{back}", limits=_LIMITS)
            self._stack.enter_context(server)
            if not self._script.death.is_set():
                endpoint.relay = Relay(front, back)
            self._endpoints.append(endpoint)
            return endpoint

    def _resolve(self, device: Any, name: str | None) -> tuple[Any, str | None]:
        if not isinstance(device, str) or not is_address(device):
            return self._host(device).address, name
        if any(device == endpoint.address for endpoint in self._endpoints):
            return device, name
        with suppress(ConfigError):
            return self._host(canonical_name(name, built_in_names())).address, name
        return self.address, None

    def _check_open(self) -> None:
        if self._closed:
            raise ConfigError("the accelerator fixture is closed")


def _await_threads(older: set[threading.Thread]) -> None:
    """A closed server's threads end a moment later, which a check for leaks would catch.

    The wait is bounded, since some may be another server's, or stuck in a device of the user's.
    """
    end = time.monotonic() + _THREADS_END_SECONDS
    for thread in set(threading.enumerate()) - older:
        serves = thread.name.startswith("accelerator-") or thread.name.endswith("(_serve)")
        if serves and thread.is_alive():  # the second is how gRPC's own is named
            thread.join(max(0, end - time.monotonic()))


def unfired_faults(accelerator: Accelerator, *, except_on: str | None = None) -> str | None:
    """A report of the scripted faults that have not fired, if there are any."""
    script = accelerator._script  # noqa: SLF001 (this module's own class)
    idle = [each for each in script.armed if not each.fired and each.fault.on != except_on]
    if not idle:
        return None
    lines = [f"{counted(len(idle), 'scripted fault')} never fired:"]
    for armed in idle:
        calls = accelerator.calls(armed.fault.on)
        lines.append(f"  {armed.fault}: {_why_idle(armed.fault, armed.seen, calls)}")
    return "\n".join(lines)


def _why_idle(fault: Fault, seen: int, calls: Sequence[RecordedCall]) -> str:
    why = f"it saw {counted(seen, 'matching call')}, of {len(calls):,} to {fault.on} in all"
    if fault.op and calls and not seen:
        ops = {op for call in calls for op in call.ops}
        why += f"; their ops were {', '.join(sorted(ops))}"
    return why
