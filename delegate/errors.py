"""Every exception that the library raises on purpose derives from `DelegateError`.

| Error | Cause | Exit status |
|---|---|---|
| `PlacementError` | `require_full` is not met | 1 |
| `NoReproducerError` | `shrink` finds no failure to keep | 1 |
| `ModelError` | The file cannot be read, or contradicts itself | 2 |
| `UnsupportedError` | An op, type or option has no kernel | 2 |
| `InputError` | Bad input, a loop past its limit, or a custom op's result | 2 |
| `ConfigError` | An option, a device name or a profile | 2 |
| `DeviceError` | A device call failed. It has NNAPI's `code`, and the source `nodes` | 3 |
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum


class DelegateError(Exception):
    """The base of all errors that this library raises on purpose."""


class ModelError(DelegateError):
    """A model cannot be read, or contradicts itself."""


class UnsupportedError(DelegateError):
    """A valid model needs ops, types or options that have no kernel here."""


class InputError(DelegateError):
    """An input has the wrong name, type, shape or value."""


class ConfigError(DelegateError):
    """An option, a device name or a profile is wrong."""


class PlacementError(DelegateError):
    """A node is on the CPU although `require_full` is set."""


class ResultCode(StrEnum):
    """Why a device call failed: NNAPI's result names, in NNAPI's order."""

    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    INCOMPLETE = "INCOMPLETE"
    UNEXPECTED_NULL = "UNEXPECTED_NULL"
    BAD_DATA = "BAD_DATA"
    OP_FAILED = "OP_FAILED"
    BAD_STATE = "BAD_STATE"
    UNMAPPABLE = "UNMAPPABLE"
    OUTPUT_INSUFFICIENT_SIZE = "OUTPUT_INSUFFICIENT_SIZE"
    UNAVAILABLE_DEVICE = "UNAVAILABLE_DEVICE"
    MISSED_DEADLINE_TRANSIENT = "MISSED_DEADLINE_TRANSIENT"
    MISSED_DEADLINE_PERSISTENT = "MISSED_DEADLINE_PERSISTENT"
    RESOURCE_EXHAUSTED_TRANSIENT = "RESOURCE_EXHAUSTED_TRANSIENT"
    RESOURCE_EXHAUSTED_PERSISTENT = "RESOURCE_EXHAUSTED_PERSISTENT"
    DEAD_OBJECT = "DEAD_OBJECT"


class DeviceError(DelegateError):
    """A device call failed.

    A device names the `operations` at fault by their index in the model that it was given. The
    delegate maps those to the ids of source `nodes` before the error reaches the user.
    """

    def __init__(
        self,
        code: ResultCode | str,
        message: str = "the device call failed",
        *,
        operations: Iterable[int] = (),
        nodes: Iterable[int] = (),
    ) -> None:
        self.code = ResultCode(code)
        self.message = message
        self.operations = tuple(operations)
        self.nodes = tuple(nodes)
        super().__init__(self.code, message)

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"


class NoReproducerError(DelegateError):
    """The model does not fail on the device, or fails only with values that must not be shared."""


class FallbackWarning(RuntimeWarning):
    """A device call failed, and the CPU did the work. `Session.fallbacks` has the event."""


class OpError(ModelError):
    """An op's attributes, operands or values are invalid.

    The code that knows which node or operation was being handled catches this and names it.
    """

    def __init__(self, message: str, operation: int | None = None) -> None:
        super().__init__(message)
        self.operation = operation


class TooLargeError(OpError):
    """A tensor or an arena would pass a stated size limit."""


@contextmanager
def blaming(position: int) -> Iterator[None]:
    """Puts an operation's position on the errors that its rule or kernel raises."""
    try:
        yield
    except OpError as error:
        raise type(error)(str(error), position) from None
    except MemoryError:
        raise TooLargeError("there is not enough memory", position) from None
