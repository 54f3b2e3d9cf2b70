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
    multiply-adds, so that the whole chip grows with `macs_per_cycle`. Under `extends`, keys are
    inherited one by one.
    """

    clock_hz: _Clock
    macs_per_cycle: _Rate
    basis: str = ""
    """What the figures follow, for each estimate to say."""

    sram_bytes_per_cycle: _Rate | None = None
    """For tensors that vary. Here and below, None is no limit."""
    flash_bytes_per_cycle: _Rate | None = None
    """For constants."""
    transfer_bytes_per_cycle: _Rate | None = None
    """For a partition's inputs and outputs."""
    launch_cycles: _Amount = 0
    """For each partition."""
    latency_cycles: _Amount = 0
    """From the start of a pass over the MAC array until data flows."""
    channel_group: _Size = 1
    """Tensors inside a partition are stored in whole groups of channels."""
    weight_coding: _Rate | None = None
    """The size of 8-bit weights as a multiple of their entropy. None if they are not compressed."""
    channel_bytes: _Amount = 4
    """The bias and scale that are stored for each output channel."""

    burst_bytes: _Amount = 0
    """The least that one access moves."""

    sram_margin: Annotated[float, msgspec.Meta(ge=1, le=16)] = 1
    """The SRAM that tensors take as a multiple of their sizes, since gaps remain between them."""
    sram_cache_bytes: Annotated[int, msgspec.Meta(ge=1, le=2**48)] | None = None
    """If it is set, SRAM is a cache of this size, and what does not fit is with the constants."""
    spill_factor: _Amount = 1
    """The time for a byte of a tensor there, as a multiple of that for a constant."""
    stream_factor: _Amount = 1
    """A further one for an elementwise op, which goes through its tensors in order."""
    input_factor: _Amount = 1
    output_factor: _Amount = 1
    """The same for reading and for writing a tensor that is not in groups of channels."""

    mac_bytes: _Size | None = None
    """Wider values take several passes through a multiplier."""
    block_inputs: _Size = 1
    block_outputs: _Size = 1
    """The array multiplies so many input by so many output channels, for each of some pixels."""
    block_steps: _Size = 1
    """A block stays in the array for so many steps, over further channels or kernel taps."""
    channel_steps: _Size | None = None
    """The steps over channels, if they are not as many."""
    weight_load_cycles: _Amount = 0
    """The least time for one step, in which the next weights are loaded."""
    accumulators_per_mac: _Size | None = None
    """Sizes the tile of outputs that is summed at once."""
    fuses_activations: bool = False
    """Whether an activation or a table runs in the output stage of its only producer."""
    fuses_padding: bool = False
    """Whether a PAD is free before VALID convolutions and average pools."""
    free_slices: bool = False
    """Whether an operation can read and write part of a tensor where it lies."""

    output_cost: _Amount = 1
    """To rescale and store one sum; also for an element of RELU, MAXIMUM and MINIMUM."""
    wide_output_cost: _Amount = 1
    """The same for values wider than `mac_bytes`."""
    add_cost: _Amount = 1
    """For an element of ADD and SUB."""
    multiply_cost: _Amount = 1
    """For one of MUL and the other elementwise ops."""
    wide_cost: _Amount = 1
    """For one of 32 bits, and for each of five passes of a native SOFTMAX."""
    lookup_cost: _Amount = 1
    """For one of a table or a curve."""
    wide_lookup_cost: _Amount | None = None
    """For a table of 32-bit values. None if it is as for the others."""
    pool_cost: _Amount = 1
    """For one tap of a pool."""
    transpose_cost: _Amount = 0
    matmul_cost: _Amount | None = None
    """For each product of two tensors that vary. None if the array takes those like weights."""
    layer_cycles: _Amount = 0
    """To set up a layer with constant weights."""
    channel_cycles: _Amount = 0
    """The least that such a layer takes for each output channel, to fetch its scale."""
    elementwise_cycles: _Amount = 0
    """To set up an elementwise op."""
    gate_cycles: _Amount = 0
    """For each matrix in each step of a recurrent layer."""

    dense_factor: _Amount = 1
    """This and the next ones scale the time of a family of ops."""
    shallow_factor: _Amount = 1
    """For a layer whose input channels fill at most half a block."""
    wide_factor: _Amount = 1
    """For a layer on values wider than `mac_bytes`."""
    transposed_conv_factor: _Amount = 1
    depthwise_factor: _Amount = 1
    chain_factor: _Amount = 1
    """For an elementwise op that takes a layer's results as they come."""
    mean_factor: _Amount = 1
    pad_factor: _Amount = 1
    transpose_factor: _Amount = 1
    channel_transpose_factor: _Amount = 1
    """For a TRANSPOSE that moves the last axis."""
    bilinear_factor: _Amount = 1
    nearest_factor: _Amount = 1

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
