"""Runs the checks against a server, each on a connection of its own."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from delegate.device.client.connection import Connection
from delegate.device.client.failures import DeadlineError
from delegate.device.client.remote import RemoteDevice
from delegate.errors import DelegateError, DeviceError
from delegate.testing.contract.device_checks import DEVICE_CHECKS
from delegate.testing.contract.samples import Sample
from delegate.testing.contract.stream_checks import STREAM_CHECKS
from delegate.testing.contract.subject import BreachError, DeviceUnderTest, InapplicableError
from delegate.testing.contract.talk import Talk

_ON_DEVICE = {check.__name__: check for check in DEVICE_CHECKS}
_ON_STREAM = {check.__name__: check for check in STREAM_CHECKS}
CHECKS = (*_ON_DEVICE, *_ON_STREAM)
_MOST_TIMEOUTS = 2


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: Literal["passed", "failed", "skipped"]
    message: str = ""


class Suite:
    """`dial` opens a connection to the server. It raises DeviceError if that is not there.

    `timeout` bounds each call to the device, and each raw stream as a whole.
    """

    def __init__(self, dial: Callable[[], Connection], device: str | None, timeout: float) -> None:
        self._dial, self._timeout = dial, timeout
        with closing(dial()) as connection:
            self.device = connection.use(device).name
        self._sample: Sample | None = None
        self._timeouts = 0

    def results(self) -> Iterator[CheckResult]:
        last = None
        for name in CHECKS:
            try:
                result = self.check(name)
            except DeviceError as error:
                where = f"after the check {last}" if last else "before any check"
                message = f"the server was lost {where}: {error.message}"
                raise DeviceError(error.code, message) from None
            last = name
            yield result

    def check(self, name: str) -> CheckResult:
        if self._timeouts >= _MOST_TIMEOUTS:
            return CheckResult(name, "skipped", f"{_MOST_TIMEOUTS} checks have run out of time")
        with closing(self._dial()) as connection:
            try:
                self._run(name, connection)
            except InapplicableError as error:
                return CheckResult(name, "skipped", str(error))
            except (BreachError, DelegateError) as error:
                self._timeouts += isinstance(error, DeadlineError)
                return CheckResult(name, "failed", str(error))
        return CheckResult(name, "passed")

    def _run(self, name: str, connection: Connection) -> None:
        device = RemoteDevice(connection, self.device, self._timeout, self._timeout)
        subject = DeviceUnderTest(device, self._sample)
        try:
            if name in _ON_DEVICE:
                _ON_DEVICE[name](subject)
            else:
                _ON_STREAM[name](Talk(connection, self.device, subject.sample, self._timeout))
        finally:
            self._sample = subject.found
