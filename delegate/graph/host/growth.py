"""Stops a loop that multiplies the size of a tensor, before the tensor takes gigabytes."""

import math
from collections.abc import Sequence

from delegate.errors import TooLargeError
from delegate.ir.tensors import MAX_TENSOR_BYTES, Array, format_shape

_SMALL = 2**24
"""Bytes that a tensor may reach at any rate."""
# Appending rows, or rows and columns, slows to less than this factor in fewer iterations.
_FACTOR = 1.75
_IN_A_ROW = 4


class Growth:
    """Follows the values that one run of a loop carries."""

    def __init__(self, values: Sequence[Array]) -> None:
        self._sizes = [x.nbytes for x in values]
        self._streaks = [0] * len(values)

    def check(self, values: Sequence[Array], remaining: float = math.inf) -> None:
        """Call it before each iteration. `remaining` is the most that may come, with this one."""
        for position, x in enumerate(values):
            before = self._sizes[position]
            size = x.nbytes
            streak = self._streaks[position] + 1 if 0 < _FACTOR * before <= size else 0
            self._sizes[position] = size
            self._streaks[position] = streak
            if (
                streak >= _IN_A_ROW
                and size > _SMALL
                and remaining > math.log2(MAX_TENSOR_BYTES / size) / math.log2(size / before)
            ):
                raise TooLargeError(
                    f"a tensor that it carries grows {size / before:.3g} times in an iteration, and"
                    f" is now {x.dtype}{format_shape(x.shape)}; at that rate it passes the limit of"
                    f" {MAX_TENSOR_BYTES:,} bytes for one tensor"
                )
