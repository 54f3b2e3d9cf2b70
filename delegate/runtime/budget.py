"""What programs may take: memory within limits, and time for as long as somebody waits."""

import math
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TypeAlias

from delegate.errors import DeviceError, ResultCode, TooLargeError
from delegate.ir.tensors import MAX_TENSOR_BYTES, Operand, format_shape

MAX_ARENA_BYTES = 2**34

Abandoned: TypeAlias = Callable[[], bool] | None
"""Turns true when nobody waits for the work any more."""
OnOperation: TypeAlias = Callable[[int], None] | None
"""Is given the position of each operation as that ends."""


def given_up() -> DeviceError:
    return DeviceError(ResultCode.INCOMPLETE, "the work was abandoned")


def expected_bytes(operands: Iterable[Operand]) -> int:
    return sum([operand.expected_size * operand.dtype.itemsize for operand in operands])


class Budget:
    """Limits on one tensor, on one model's working memory, and on that of all who share this."""

    def __init__(
        self,
        tensor_bytes: int = MAX_TENSOR_BYTES,
        arena_bytes: int = MAX_ARENA_BYTES,
        total_bytes: float = math.inf,
    ) -> None:
        self._tensor_bytes, self._total_bytes = tensor_bytes, total_bytes
        self._arena_bytes = min(arena_bytes, total_bytes)
        self.used = 0
        self._lock = threading.RLock()  # the garbage collector can refund from within a charge

    def check_tensor(self, operand: Operand) -> None:
        if operand.expected_size * operand.dtype.itemsize > self._tensor_bytes:
            raise TooLargeError(
                f"{operand.dtype}{format_shape(operand.expected_shape)} is above the limit of"
                f" {self._tensor_bytes:,} bytes for one tensor"
            )

    def check_arena(self, size: int) -> None:
        if size > self._arena_bytes:
            raise TooLargeError(
                f"{size:,} bytes of working memory are above the limit of {self._arena_bytes:,}"
            )

    def is_ample_for(self, size: int) -> bool:
        """Whether an arena of that size leaves at least half of each limit."""
        return 2 * size <= self._arena_bytes and 2 * (self.used + size) <= self._total_bytes

    def charge(self, owner: object, size: int) -> None:
        """Counts `size` bytes for as long as `owner` lives. Call it before allocating them."""
        self.check_arena(size)
        with self._lock:
            if self.used + size > self._total_bytes:
                raise DeviceError(
                    ResultCode.RESOURCE_EXHAUSTED_TRANSIENT,
                    f"{size:,} more bytes of working memory would pass the limit of"
                    f" {self._total_bytes:,} for all models",
                )
            self.used += size
        weakref.finalize(owner, self._refund, size).atexit = False

    def _refund(self, size: int) -> None:
        with self._lock:
            self.used -= size


DEFAULT_BUDGET = Budget()
