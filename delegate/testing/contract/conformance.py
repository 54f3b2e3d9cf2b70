"""`conform`: the contract suite, against any server or profile."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from delegate.errors import ConfigError
from delegate.files import PathName
from delegate.session.link import connect
from delegate.testing.contract.lowering_checks import check_lowerings
from delegate.testing.contract.suite import CheckResult, Suite
from delegate.text import printable

FORMAT_VERSION = 1
_MOST_SECONDS = 86_400


@dataclass(frozen=True)
class Conformance:
    """`str()` of it has a line for each check, and `to_dict()` is what `--json` prints."""

    device: str
    checks: tuple[CheckResult, ...]

    @property
    def passed(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    def summary(self) -> str:
        counts = Counter(check.status for check in self.checks).most_common()
        return f"{printable(self.device)}: " + ", ".join(f"{n} {status}" for status, n in counts)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "device": self.device,
            "passed": self.passed,
            "checks": [asdict(check) for check in self.checks],
        }

    def __str__(self) -> str:
        return "\n".join([*map(str, self.checks), self.summary()])


def conform(
    device: PathName = "reference",
    *,
    device_name: str | None = None,
    timeout: float = 30,
    token: str | None = None,
    ca_file: PathName | None = None,
    on_check: Callable[[CheckResult], None] | None = None,
) -> Conformance:
    """Checks that a server and its device keep the contract of accelerator.proto.

    Args:
        device: A server's address, a built-in device or a profile's path. For a `Delegate`, give
            its `address`: the checks open connections of their own.
        device_name: As for `Delegate`.
        timeout: Seconds for each answer.
        token: As for `Delegate`.
        ca_file: As for `Delegate`.
        on_check: Is called with each check as soon as it has ended.
    """
    if not isinstance(device, str | os.PathLike):
        raise ConfigError(
            f"conform takes an address, a name or a profile's path, not {type(device).__name__}"
        )
    if not 0 < timeout <= _MOST_SECONDS:
        raise ConfigError(f"--timeout is {timeout:g}, not above 0 and at most {_MOST_SECONDS:,}")
    if os.fspath(device).lower() == "cpu":
        raise ConfigError("conform needs a device, and --device is cpu")
    ca_file = None if ca_file is None else os.fspath(ca_file)
    checks = []
    with ExitStack() as stack:
        connection = connect(os.fspath(device), stack, token, ca_file)
        suite = Suite(connection.another, device_name, timeout)
        for check in chain(suite.results(), check_lowerings()):
            checks.append(check)
            if on_check:
                on_check(check)
    return Conformance(suite.device, tuple(checks))
