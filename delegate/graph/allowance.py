"""A limit on the sum of the constants that are made from a file, which may be tiny."""

from delegate.errors import TooLargeError
from delegate.ir.tensors import MAX_TENSOR_BYTES

_FOR_EACH_STORED_BYTE = 32
"""Enough to unpack 4-bit weights and dequantize them in a few steps."""


class OverdrawnError(TooLargeError):
    """The constants are too large together."""


class Allowance:
    """Counts bytes before they are allocated."""

    def __init__(self, stored: int) -> None:
        self.stored = stored
        """The bytes that the constants are made from."""
        self.spent = 0

    def spend(self, size: int) -> None:
        self.spent += size
        if self.spent > (limit := MAX_TENSOR_BYTES + _FOR_EACH_STORED_BYTE * self.stored):
            raise OverdrawnError(
                f"the constants that the model makes come to {self.spent:,} bytes or more, which is"
                f" above the limit of {limit:,} for all together"
            )
