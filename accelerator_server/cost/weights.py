"""The size of a layer's weights as the chip stores them."""

import numpy as np

from accelerator_server.cost.engines import whole
from accelerator_server.cost.figures import CostFigures
from delegate.ir.tensors import Array, Operand

_SAMPLE = 2**16


def weight_bytes(chip: CostFigures, weights: Operand, channels: int) -> float:
    """With the bias and the scale of each output channel."""
    size: float = weights.expected_size * weights.dtype.itemsize
    if chip.weight_coding and weights.data is not None and weights.dtype.itemsize == 1:
        # The zeros that fill the last block of channels take a bit each.
        filling = whole(channels, chip.block_outputs) / channels - 1
        size *= (_entropy(weights.data) * chip.weight_coding + filling) / 8
    return size + channels * chip.channel_bytes


def _entropy(data: Array) -> float:
    """The bits that an ideal code spends on each byte, from a sample if there are many."""
    flat = data.reshape(-1).view(np.uint8)
    if flat.size > _SAMPLE:
        # A stride could fall in step with the channels. Steps of the golden ratio never do.
        flat = flat[(np.arange(_SAMPLE) * 0.6180339887498949 % 1 * flat.size).astype(np.intp)]
    counts = np.bincount(flat)
    shares = counts[counts > 0] / flat.size
    return float(-(shares * np.log2(shares)).sum())
