"""The time that a chip's MAC array takes over a layer, in whole blocks and tiles."""

import math
from dataclasses import dataclass
from typing import Literal

from accelerator_server.cost.figures import CostFigures

Kind = Literal["dense", "depthwise", "pool"]


@dataclass(frozen=True, kw_only=True)
class LayerShape:
    """One pass over the array: an image of outputs, each a sum over `taps` x `inputs` values."""

    kind: Kind
    height: int
    width: int
    outputs: int
    inputs: int = 1
    taps: int = 1
    itemsize: int = 1


@dataclass(frozen=True)
class Pass:
    cycles: float
    input_reads: int
    """How many times the input is read: once for each tile of output channels."""
    weight_reads: int
    """Once for each tile of pixels."""


def whole(count: int, unit: int) -> int:
    """`count`, rounded up to a multiple of `unit`."""
    return -(-count // unit) * unit


def run(chip: CostFigures, layer: LayerShape) -> Pass:
    """The array and the output stage work on successive tiles, so the slower sets the pace."""
    block_height, block_width = _block(chip, layer)
    pixels = whole(layer.height, block_height) * whole(layer.width, block_width)
    channels = whole(layer.outputs, chip.block_outputs)
    tile_pixels, tile_depth = _tile(chip, layer, pixels, channels)
    weight_reads = math.ceil(pixels / tile_pixels)

    slots = _slots(chip, layer)
    array = pixels * channels * slots / chip.macs_per_cycle
    if layer.kind != "pool":
        steps = slots * channels / (chip.block_inputs * chip.block_outputs)
        steps /= _width(chip, layer) if layer.kind == "depthwise" else 1
        array = max(array, weight_reads * steps * chip.weight_load_cycles)
    finish = chip.output_cost if _width(chip, layer) == 1 else chip.wide_output_cost
    output = layer.height * layer.width * channels * finish / chip.macs_per_cycle

    cycles = max(array, output) + chip.latency_cycles
    if chip.accumulators_per_mac:  # the first tile, or the last, has nothing to overlap with
        cycles += min(array, output) * tile_pixels * tile_depth / (pixels * channels)
    input_reads = math.ceil(channels / tile_depth) if layer.kind == "dense" else 1
    return Pass(cycles, input_reads, weight_reads)


def _width(chip: CostFigures, layer: LayerShape) -> int:
    """How many times a multiplier is used for one product."""
    return math.ceil(layer.itemsize / chip.mac_bytes) if chip.mac_bytes else 1


def _block(chip: CostFigures, layer: LayerShape) -> tuple[int, int]:
    """The pixels that the array works on at once: as near a square as fits, or part of a row."""
    if (per_pixel := chip.block_inputs * chip.block_outputs) == 1:
        return 1, 1  # a chip without blocks finds work for every MAC
    pixels = max(int(chip.macs_per_cycle // per_pixel), 1)
    height = 1 if layer.height == layer.taps == 1 else 2 ** ((pixels.bit_length() - 1) // 2)
    return height, pixels // height


def _tile(chip: CostFigures, layer: LayerShape, pixels: int, channels: int) -> tuple[int, int]:
    """The pixels and channels that are summed at once.

    A dense layer rereads its input for each tile of channels and its weights for each tile of
    pixels, so a square tile reads least. Other layers reread only borders, and take a thin one.
    """
    if chip.accumulators_per_mac is None:
        return pixels, channels
    room = max(int(chip.accumulators_per_mac * chip.macs_per_cycle) // _width(chip, layer), 1)
    depth = math.isqrt(room) if layer.kind == "dense" else 1
    depth = min(whole(max(depth, room // pixels), chip.channel_group), channels)
    return min(max(room // depth, 1), pixels), depth


def _slots(chip: CostFigures, layer: LayerShape) -> float:
    """The multiply-adds that one output occupies, used or not."""
    steps, lanes, width = chip.block_steps, chip.block_inputs, _width(chip, layer)
    if layer.kind == "pool":
        return max(layer.taps, steps) * width * chip.pool_cost
    if layer.kind == "depthwise":
        return whole(layer.taps, steps) * width * lanes * chip.depthwise_factor
    along_channels = whole(layer.inputs * width, lanes * (chip.channel_steps or steps)) * layer.taps
    along_taps = whole(layer.inputs, lanes) * whole(layer.taps * width, steps)
    factor = chip.dense_factor * (chip.shallow_factor if 2 * layer.inputs <= lanes else 1)
    return min(along_channels, along_taps) * factor * (chip.wide_factor if width > 1 else 1)
