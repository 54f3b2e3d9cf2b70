"""Runs the checks against a server, each on a connection of its own.

After two checks have run out of time, the rest are skipped. `--json` prints `format_version`,
`device`, `passed` and `checks`, each with `name`, `status` and `message`. The suite asks about
small models of 17 common ops in 6 types, and builds its checks on the first that the device
accepts. A check is skipped if the device refuses what it needs; a device that accepts no model
fails. It tests the protocol, and not each op's arithmetic. A result may be off by the device's
stated `tolerance`. A failure names the model's op, type and rank.

- `info`: the device has a name, known traits, and a tolerance and timing figures in range.
- `verdicts`: there is one for each operation, the same each time. Reasons have a code and a
  message, and costs are finite and not negative.
- `accepted_models_run`: every model that is accepted can be prepared, and gives the right result.
- `unknown_ops`, `attributes`: what is not understood is refused, and fails a prepare with
  `BAD_DATA`. An attribute that is left out has its default.
- `invalid_models`, `vast_models`: an invalid model gets `BAD_DATA`, and one of 2⁵⁰ elements is
  neither accepted nor prepared.
- `options`: each `preference` and `priority`, and `allow_fp16`, is taken.
- `statelessness`, `threads`, `reply_ids`: no run affects another, in turn or at once. Each request
  gets one reply with its id, in any order.
- `capture`: exactly the operands asked for come back, with their values. It is skipped if the
  device captures nothing.
- `handles`, `released_handles`: a handle that is released or unknown gets `BAD_STATE`, and others
  go on.
- `bad_inputs`, `bad_requests`: they get `BAD_DATA`, or `UNAVAILABLE_DEVICE` for an unknown device,
  and the stream goes on.
- `dynamic_shapes`: a symbolic dim takes any size, 0 included.
- `large_tensors`: messages above gRPC's default of 4 MiB get through.
- `uploads`, `hashes`: a constant is missing until its last chunk. Chunks may repeat. A wrong hash
  or order gets `BAD_DATA`.
- `private_models`, `private_constants`: a stream cannot use another's.
- `deadlines`, `cancelling`: a run past its deadline fails, and a release does not. A cancel gets no
  reply, and its request gets one.
- `compile`, if the device names a `compiler`: it gives a file and a verdict for each operator, and
  the same figures with `figures_only`. It takes each option, and fails on what is no model.
- `host_operations`, if it names a `host_runtime`: as `verdicts`, and the host runs some model.
"""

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
from delegate.testing.contract.subject import (
    BreachError,
    DeviceUnderTest,
    InapplicableError,
    naming,
)
from delegate.testing.contract.talk import Talk
from delegate.testing.contract.toolchain_checks import declared_checks
from delegate.text import printable

_ON_DEVICE = {check.__name__: check for check in DEVICE_CHECKS}
_ON_STREAM = {check.__name__: check for check in STREAM_CHECKS}
CHECKS = (*_ON_DEVICE, *_ON_STREAM)
_MOST_TIMEOUTS = 2


@dataclass(frozen=True)
class CheckResult:
    """How one check of `conform` ended."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    message: str = ""

    def __str__(self) -> str:
        width = max(map(len, CHECKS))
        return f"{self.status:7}  {self.name:{width}}  {printable(self.message)}".rstrip()


class Suite:
    """`dial` opens a connection to the server. It raises DeviceError if that is not there.

    `timeout` bounds each call to the device, and each raw stream as a whole.
    """

    def __init__(self, dial: Callable[[], Connection], device: str | None, timeout: float) -> None:
        self._dial, self._timeout = dial, timeout
        with closing(dial()) as connection:
            info = connection.use(device)
        self.device = info.name
        self._declared = declared_checks(info)
        self._sample: Sample | None = None
        self._timeouts = 0

    def results(self) -> Iterator[CheckResult]:
        last = None
        for name in (*CHECKS, *self._declared):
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
            device = RemoteDevice(connection, self.device, self._timeout, self._timeout)
            subject = DeviceUnderTest(device, self._sample)
            try:
                self._run(name, subject, connection)
            except InapplicableError as error:
                return CheckResult(name, "skipped", str(error))
            except (BreachError, DelegateError) as error:
                self._timeouts += isinstance(error, DeadlineError)
                return CheckResult(name, "failed", naming(subject.in_use, str(error)))
            finally:
                self._sample = subject.found
        return CheckResult(name, "passed")

    def _run(self, name: str, subject: DeviceUnderTest, connection: Connection) -> None:
        if check := (_ON_DEVICE | self._declared).get(name):
            check(subject)
        else:
            _ON_STREAM[name](Talk(connection, self.device, subject.sample, self._timeout))
