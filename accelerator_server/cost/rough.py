"""A rough cost for each operation, for a chip whose compiler cannot be asked.

An operation takes the longest of three times, and operations run one after another:

- its multiply-adds at `macs_per_cycle`, or the elements that it visits at `elements_per_cycle`;
- reading and writing each tensor that varies once, at `sram_bytes_per_cycle`;
- reading each constant once, uncompressed, at `flash_bytes_per_cycle`.

A reshape costs nothing, and nor does an operation that reads only constants. The SRAM in use is the
sum of the whole tensors that are live. A real chip wastes MACs on thin layers, and its compiler
saves memory by running layers in stripes, so expect to be off by several times.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

from accelerator_server.cost.figures import CostFigures
from delegate.device.protocol import Cost
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import Operand
from delegate.kernels.context import PrepareContext
from delegate.runtime.storage import assign_storage

_MOST = 2**63 - 1
"""Counts cross the protocol in 64 bits."""


def costs(
    chip: CostFigures, model: AcceleratorModel, accepted: Sequence[bool], sram: int | None = None
) -> list[Cost | None]:
    """A cost for each accepted operation. The others may be ill typed, and are not looked into."""
    counter = _Counter(chip, model, sram)
    live = _live_bytes(model) if all(accepted) else [0] * len(accepted)
    return [
        counter.cost(operation, live_bytes) if is_accepted else None
        for operation, is_accepted, live_bytes in zip(model.operations, accepted, live, strict=True)
    ]


class _Counter:
    def __init__(self, chip: CostFigures, model: AcceleratorModel, sram: int | None) -> None:
        self._chip = chip
        self._operands = model.operands
        self._cache_bytes = chip.sram_cache_bytes and (sram or chip.sram_cache_bytes)
        self._stored: set[int] = set()
        self._varying = set(model.inputs)
        for operation in model.operations:
            if not self._varying.isdisjoint(operation.reads):
                self._varying.update(operation.outputs)

    def cost(self, operation: Operation[int], live_bytes: int) -> Cost:
        chip, op = self._chip, operation.definition
        sram_bytes = min(live_bytes, self._cache_bytes or _MOST)
        least_sram = 0 if self._cache_bytes else sram_bytes
        if self._varying.isdisjoint(operation.reads) or op.storage == "view":
            return Cost(compute_cycles=0, sram_bytes=sram_bytes, min_sram_bytes=least_sram)

        work = op.work(PrepareContext(*operation.operands(self._operands)))
        rate = chip.macs_per_cycle if op.multiplies else chip.elements_per_cycle
        constants = set(operation.reads) - self._varying
        varying_bytes = self._bytes_of({*operation.reads, *operation.outputs} - constants)
        constant_bytes = self._bytes_of(constants)
        spilled_bytes = varying_bytes if live_bytes > sram_bytes else 0
        sram_cycles = varying_bytes / (chip.sram_bytes_per_cycle or math.inf)
        flash_cycles = (constant_bytes + spilled_bytes) / (chip.flash_bytes_per_cycle or math.inf)
        newly_stored = constants - self._stored
        self._stored |= constants
        return Cost(
            compute_cycles=work / (rate or chip.macs_per_cycle),
            memory_cycles=max(sram_cycles, flash_cycles),
            macs=min(work, _MOST) if op.multiplies else 0,
            memory_bytes=min(varying_bytes + constant_bytes, _MOST),
            sram_bytes=sram_bytes,
            min_sram_bytes=least_sram,
            flash_bytes=min(self._bytes_of(newly_stored), _MOST),
        )

    def _bytes_of(self, indices: Iterable[int]) -> int:
        return sum(_size(self._operands[index]) for index in indices)


def _size(operand: Operand) -> int:
    return operand.expected_size * operand.dtype.itemsize


def _live_bytes(model: AcceleratorModel) -> list[int]:
    """While each operation runs."""
    storage = assign_storage(model)
    sizes = [0] * len(storage.lifetimes)
    for index, block in storage.block_of.items():
        sizes[block] = max(sizes[block], _size(model.operands[index]))
    # Step 0 is before the first operation, and the outputs last one step past the end.
    changes = [0] * (len(model.operations) + 3)
    for size, (first, last) in zip(sizes, storage.lifetimes, strict=True):
        changes[first] += size
        changes[last + 1] -= size
    return list(accumulate(changes))[1 : len(model.operations) + 1]
