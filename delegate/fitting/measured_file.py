"""The figures of one of a fit's candidates."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MeasuredFile:
    """One that a fit has compiled and measured."""

    activations: str
    """A precision such as "int8", or "mixed"."""
    bits_cut: float
    """How many its weights have lost, on average."""
    sqnr: float
    """Of the worst part, on the held-out samples."""
    cycles: int | None
    seconds: float | None
    flash_bytes: int
    sram_bytes: int
    is_chosen: bool
    is_within_budgets: bool
    flags: str
    """Those that give such a file, in place of `--precision` and all the budgets."""
