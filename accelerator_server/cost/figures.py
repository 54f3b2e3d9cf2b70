"""The figures that a profile gives for its chip's speed."""

from typing import Annotated

import msgspec

from delegate.device.protocol import Timing

# The bounds also rule out NaN and infinity, and keep every product of figures finite.
_Clock = Annotated[float, msgspec.Meta(ge=1, le=1e12)]
_Rate = Annotated[float, msgspec.Meta(ge=1e-6, le=1e9)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class CostFigures(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A profile's `[cost]` table: what a data sheet gives.

    Only `clock_hz` is in seconds, so it changes the time and not the cycles. Under `extends`, keys
    are inherited one by one.
    """

    clock_hz: _Clock
    macs_per_cycle: _Rate
    elements_per_cycle: _Rate | None = None
    """For the ops that do not multiply. By default, as many as MACs."""
    basis: str = ""
    """What the figures follow, for each estimate to say."""

    sram_bytes_per_cycle: _Rate | None = None
    """For tensors that vary. Here and below, None is no limit."""
    flash_bytes_per_cycle: _Rate | None = None
    """For constants, in whichever memory holds them."""
    transfer_bytes_per_cycle: _Rate | None = None
    """For a partition's inputs and outputs."""
    launch_cycles: _Amount = 0
    """For each partition."""
    sram_cache_bytes: Annotated[int, msgspec.Meta(ge=1, le=2**48)] | None = None
    """If it is set, SRAM is a cache of this size, and what does not fit is with the constants."""

    host: str = ""
    """The core that runs what the chip does not. Without one, its time is not counted."""
    host_mac_cycles: _Amount = 1
    """In the chip's cycles, as are the next three."""
    host_float_mac_cycles: _Amount = 4
    host_element_cycles: _Amount = 8
    crossing_cycles: _Amount = 0

    @property
    def timing(self) -> Timing:
        rate = self.transfer_bytes_per_cycle
        return Timing(
            clock_hz=self.clock_hz,
            launch_cycles=self.launch_cycles,
            transfer_cycles_per_byte=1 / rate if rate else 0,
            host=self.host,
            host_mac_cycles=self.host_mac_cycles,
            host_float_mac_cycles=self.host_float_mac_cycles,
            host_element_cycles=self.host_element_cycles,
            crossing_cycles=self.crossing_cycles,
            macs_per_cycle=self.macs_per_cycle,
            basis=self.basis,
            shares_sram=bool(self.host) and self.sram_cache_bytes is None,
        )
