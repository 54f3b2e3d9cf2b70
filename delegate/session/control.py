"""What a caller sets for one run."""

from dataclasses import dataclass
from numbers import Real

from delegate.device.client.cancellation import Cancellation
from delegate.device.client.failures import Deadline
from delegate.errors import ConfigError, DeviceError, ResultCode
from delegate.session.watching import Watcher


@dataclass(frozen=True)
class RunControl:
    deadline: Deadline | None = None
    """In place of the Delegate's `run_timeout`."""
    cancellation: Cancellation | None = None
    watcher: Watcher | None = None


def deadline_in(timeout: float | None) -> Deadline | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not (isinstance(timeout, Real) and timeout > 0):
        raise ConfigError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    return Deadline("the run", float(timeout))


def missed_its_turn(deadline: Deadline) -> DeviceError:
    message = f"earlier runs have kept the model's state for all the {deadline.seconds:g} s"
    return DeviceError(ResultCode.MISSED_DEADLINE_TRANSIENT, message)
