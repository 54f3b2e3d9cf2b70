"""The figures that a profile gives for its chip's speed."""

from typing import Annotated

import msgspec

from delegate.device.protocol import Timing

# The bounds also rule out NaN and infinity, and keep every product of figures finite.
_Clock = Annotated[float, msgspec.Meta(ge=1, le=1e12)]
_Rate = Annotated[float, msgspec.Meta(ge=1e-6, le=1e9)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]


class CostFigures(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A profile's `[cost]` table. The defaults describe an ideal chip, which wastes no MAC.

    Only `clock_hz` is in seconds, so it changes the time and not the cycles. Each `_cost` counts
    multiply-adds, so that the whole chip grows with `macs_per_cycle`.
    """

    clock_hz: _Clock
    macs_per_cycle: _Rate

    sram_bytes_per_cycle: _Rate | None = None
    """For tensors that vary. Here and below, None is no limit."""
    flash_bytes_per_cycle: _Rate | None = None
    """For constants."""
    transfer_bytes_per_cycle: _Rate | None = None
    """For a partition's inputs and outputs."""
    launch_cycles: _Amount = 0
    latency_cycles: _Amount = 0
    """From the start of a pass over the MAC array until data flows."""
    channel_group: _Size = 1
    """Tensors inside a partition are stored in whole groups of channels."""
    weight_coding: _Rate | None = None
    """The size of 8-bit weights as a multiple of their entropy. None if they are not compressed."""
    channel_bytes: _Amount = 4
    """The bias and scale that are stored for each output channel."""

    mac_bytes: _Size | None = None
    """Wider values take several passes through a multiplier."""
    block_inputs: _Size = 1
    block_outputs: _Size = 1
    """The array multiplies so many input by so many output channels, for each of some pixels."""
    block_steps: _Size = 1
    """A block stays in the array for so many steps, over further channels or kernel taps."""
    weight_load_cycles: _Amount = 0
    """The least time for one step, in which the next weights are loaded."""
    accumulators_per_mac: _Size | None = None
    """Sizes the tile of outputs that is summed at once."""
    fuses_activations: bool = False
    fuses_padding: bool = False
    free_slices: bool = False
    """Whether an operation can read part of a tensor where it lies."""

    output_cost: _Amount = 1
    """To rescale and store one sum. The rest are for one element, as docs/estimates.md lists."""
    wide_output_cost: _Amount = 1
    add_cost: _Amount = 1
    multiply_cost: _Amount = 1
    wide_cost: _Amount = 1
    lookup_cost: _Amount = 1
    pool_cost: _Amount = 1
    matmul_cost: _Amount | None = None
    """For each product of two tensors that vary. None if the array takes those like weights."""

    @property
    def timing(self) -> Timing:
        rate = self.transfer_bytes_per_cycle
        return Timing(
            clock_hz=self.clock_hz,
            launch_cycles=self.launch_cycles,
            transfer_cycles_per_byte=1 / rate if rate else 0,
        )
