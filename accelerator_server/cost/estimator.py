"""Estimates each operation of a model: what it asks of the chip's engines and memories."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from accelerator_server.cost import engines
from accelerator_server.cost.engines import LayerShape, whole
from accelerator_server.cost.figures import CostFigures
from delegate.device.protocol import Cost
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import Array, Operand
from delegate.kernels.context import PrepareContext
from delegate.ops import Op
from delegate.ops.activations import Rectifier
from delegate.ops.elementwise import Arithmetic, Elementwise, Extreme, Linear
from delegate.ops.layers import Weighted
from delegate.ops.matmul import BatchMatMul
from delegate.ops.normalization import AlongAxis
from delegate.ops.pooling import Pool
from delegate.ops.primitives import SaturatingSum, Table
from delegate.ops.recurrent import Svdf
from delegate.ops.recurrent_base import Recurrent
from delegate.ops.reduction import Reduction
from delegate.ops.resize import Resize
from delegate.ops.sequences import Sequential
from delegate.ops.unary import Unary

_FREE = Cost(compute_cycles=0)
_MOST = 2**63 - 1
"""Counts cross the protocol in 64 bits."""
_SAMPLE = 2**16
_SLICES = frozenset({"SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK"})
_NORMALIZING_PASSES = 5
"""Softmax and its kin: find the peak, subtract it, apply the curve, sum, and scale."""


@dataclass(frozen=True)
class _Demand:
    cycles: float = 0
    sram_bytes: float = 0
    flash_bytes: float = 0
    macs: int = 0
    serial_cycles: float = 0
    """Computing that no fetch can overlap."""

    def __add__(self, other: "_Demand") -> "_Demand":
        return _Demand(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __mul__(self, times: int) -> "_Demand":
        return _Demand(*(a * times for a in vars(self).values()))


def costs(
    chip: CostFigures, model: AcceleratorModel, accepted: Sequence[bool]
) -> list[Cost | None]:
    """A cost for each accepted operation. The others may be ill typed, and are not looked into."""
    estimator = _Estimator(chip, model)
    return [
        estimator.cost(operation) if wanted else None
        for operation, wanted in zip(model.operations, accepted, strict=True)
    ]


class _Estimator:
    def __init__(self, chip: CostFigures, model: AcceleratorModel) -> None:
        self._chip = chip
        # Operands are told apart by identity here, and a model may list one object twice.
        self._operands = operands = [replace(operand) for operand in model.operands]
        self._edges = {operands[index] for index in (*model.inputs, *model.outputs)}
        self._varying = {operands[index] for index in model.inputs}
        self._writers: dict[Operand, Op] = {}
        self._readers: dict[Operand, list[Op]] = {}
        for operation in model.operations:
            reads = [operands[index] for index in operation.reads]
            writes = [operands[index] for index in operation.outputs]
            for operand in reads:
                self._readers.setdefault(operand, []).append(operation.definition)
            self._writers.update(dict.fromkeys(writes, operation.definition))
            if not self._varying.isdisjoint(reads):
                self._varying.update(writes)
        self._entropies: dict[Operand, float] = {}

    def cost(self, operation: Operation[int]) -> Cost:
        prep = PrepareContext(*operation.operands(self._operands))
        reads = [operand for operand in prep.inputs if operand]
        if self._varying.isdisjoint(reads) or not any(o.expected_size for o in prep.outputs):
            return _FREE
        if not reads[0].expected_size or not prep.outputs[0].expected_size:
            demand = self._copy(prep.outputs)
        else:
            demand = self._demand(operation.definition, prep, reads)
        chip = self._chip
        memory = max(
            demand.sram_bytes / (chip.sram_bytes_per_cycle or math.inf),
            demand.flash_bytes / (chip.flash_bytes_per_cycle or math.inf),
        )
        return Cost(
            compute_cycles=demand.cycles + demand.serial_cycles,
            memory_cycles=memory and memory + demand.serial_cycles,
            macs=min(demand.macs, _MOST),
            memory_bytes=min(round(demand.sram_bytes + demand.flash_bytes), _MOST),
        )

    def _demand(self, op: Op, prep: PrepareContext, reads: list[Operand]) -> _Demand:
        chip, x, out = self._chip, reads[0], prep.outputs[0]
        if op.storage == "view":
            return self._copy([out]) if {x, out} <= self._edges else _Demand()
        if isinstance(op, Weighted):
            return replace(self._weighted(op, x, reads[1], out), macs=op.work(prep))
        if isinstance(op, BatchMatMul):
            return self._matmul(op.work(prep), x, reads[1], out)
        if isinstance(op, Recurrent | Svdf | Sequential):
            return self._recurrent(op, prep, x, out)
        if isinstance(op, Pool):
            taps = math.prod(map(min, op.size, x.expected_shape[1:3]))
            return self._over_image("pool", x, out, taps=taps)
        if isinstance(op, Reduction | SaturatingSum):
            return self._reduction(op, x, out)
        if isinstance(op, Resize):
            return self._over_image("pool", x, out, taps=4)
        if isinstance(op, AlongAxis):
            return self._elementwise(reads, out, chip.wide_cost) * _NORMALIZING_PASSES
        if isinstance(op, Rectifier | Unary | Table):
            return self._activation(op, reads, out)
        if op.name == "QUANTIZE":
            return self._over_image("pool", x, out)
        if op.name in _SLICES and chip.free_slices:
            return self._copy([part for part in prep.outputs if part in self._edges])
        if op.name == "PAD" and chip.fuses_padding and out not in self._edges:
            readers = self._readers.get(out, ())
            if _image(x)[-1] == _image(out)[-1] and all(map(_pads_itself, readers)):
                return _Demand()
        if op.name == "TRANSPOSE":  # it only changes addresses, so the array stays idle
            return _Demand(chip.latency_cycles, self._bytes(x) + self._bytes(out))
        if op.name == "CONCATENATION":
            return self._copy(reads)
        if isinstance(op, Elementwise):
            return self._elementwise(reads, out, self._element_cost(op, x))
        visits = max(op.work(prep) / sum(o.expected_size for o in prep.outputs), 1)
        demand = self._copy(prep.outputs)
        macs = op.work(prep) if op.multiplies else 0
        return replace(demand, cycles=demand.cycles * visits, macs=macs)

    def _element_cost(self, op: Elementwise, x: Operand) -> float:
        chip = self._chip
        if x.dtype.itemsize > 2:
            return chip.wide_cost
        if isinstance(op, Linear):
            return chip.add_cost
        return chip.output_cost if isinstance(op, Extreme) else chip.multiply_cost

    def _weighted(self, op: Weighted, x: Operand, weights: Operand, out: Operand) -> _Demand:
        shape, channels = weights.expected_shape, out.expected_shape[-1]
        if op.name == "FULLY_CONNECTED":
            return self._dense(x, weights, out, out.expected_size // channels, shape[-1])
        inputs = shape[-2] if op.name == "CONV_3D" else shape[-1]
        if op.name == "DEPTHWISE_CONV_2D":
            inputs = 1
        taps = max(weights.expected_size // max(channels * inputs, 1), 1)
        if op.name == "DEPTHWISE_CONV_2D" and x.expected_shape[-1] > 1:
            return self._over_image("depthwise", x, out, weights, taps=taps)
        groups = max(x.expected_shape[-1] // max(inputs, 1), 1)
        return self._over_image("dense", x, out, weights, taps=taps, inputs=inputs, groups=groups)

    def _dense(self, x: Operand, weights: Operand, out: Operand, rows: int, inputs: int) -> _Demand:
        outputs, itemsize = out.expected_size // rows, x.dtype.itemsize
        layer = LayerShape(
            kind="dense", height=1, width=rows, outputs=outputs, inputs=inputs, itemsize=itemsize
        )
        return self._layer(layer, 1, x, out, weights)

    def _matmul(self, macs: int, a: Operand, b: Operand, out: Operand) -> _Demand:
        chip, columns = self._chip, out.expected_shape[-1]
        if b in self._varying and chip.matmul_cost is not None:
            cycles = macs * chip.matmul_cost / chip.macs_per_cycle + columns * chip.latency_cycles
            return _Demand(cycles, sum(map(self._bytes, (a, b, out))), macs=macs)
        demand = self._dense(a, b, out, out.expected_size // columns, macs // out.expected_size)
        return replace(demand, macs=macs)

    def _recurrent(self, op: Op, prep: PrepareContext, x: Operand, out: Operand) -> _Demand:
        """Each step waits for the one before, and fetches each matrix anew for its gate."""
        chip, step = self._chip, _Demand()
        for position in op.weight_inputs if isinstance(op, Recurrent) else (1, 2):
            weights = prep.inputs[position] if position < len(prep.inputs) else None
            if weights and weights.rank == 2 and weights.expected_size:
                units, inputs = weights.expected_shape
                gate = LayerShape(kind="pool", height=1, width=1, outputs=units, itemsize=2)
                product = replace(gate, kind="dense", inputs=inputs, itemsize=x.dtype.itemsize)
                step += _Demand(
                    engines.run(chip, product).cycles,
                    (inputs + units) * x.dtype.itemsize,
                    self._weight_bytes(weights, units),
                    weights.expected_size,
                    engines.run(chip, gate).cycles,
                )
        return step * (out.expected_size // out.expected_shape[-1])

    def _reduction(self, op: Reduction | SaturatingSum, x: Operand, out: Operand) -> _Demand:
        count, itemsize = max(x.expected_size // out.expected_size, 1), x.dtype.itemsize
        depth = _image(x)[-1]
        # A reduction over the channels leaves one, and the array's other lanes idle.
        outputs = depth if _image(out)[-1] == depth and out.expected_size % depth == 0 else 1
        width = out.expected_size // outputs
        layer = LayerShape(
            kind="pool", height=1, width=width, outputs=outputs, taps=count, itemsize=itemsize
        )
        if op.name in ("MEAN", "SUM", "SATURATING_SUM"):
            layer = replace(layer, kind="depthwise")
            if count == depth and outputs == 1:
                layer = replace(layer, kind="dense", taps=1, inputs=count, itemsize=1)
        return self._layer(layer, 1, x, out, None)

    def _activation(self, op: Op, reads: list[Operand], out: Operand) -> _Demand:
        chip, x = self._chip, reads[0]
        tables = sum(self._bytes(o) for o in reads if o not in self._varying)
        cost = chip.output_cost if isinstance(op, Rectifier) else chip.lookup_cost
        if (
            chip.fuses_activations
            and isinstance(self._writers.get(x), Weighted | Pool | Arithmetic)
            and len(self._readers[x]) == 1
            and x not in self._edges
        ):
            extra = max(cost - chip.output_cost, 0) * out.expected_size / chip.macs_per_cycle
            return _Demand(extra, flash_bytes=tables)
        alone = self._over_image("pool", x, out)
        cycles = max(alone.cycles, cost * out.expected_size / chip.macs_per_cycle)
        return replace(alone, cycles=cycles, flash_bytes=tables)

    def _elementwise(self, reads: Sequence[Operand], out: Operand, cost: float) -> _Demand:
        elements = self._bytes(out) / out.dtype.itemsize
        return _Demand(
            elements * cost / self._chip.macs_per_cycle,
            sum(self._bytes(o) for o in (*reads, out) if o in self._varying),
            sum(o.expected_size * o.dtype.itemsize for o in reads if o not in self._varying),
        )

    def _copy(self, tensors: Sequence[Operand]) -> _Demand:
        copies = (self._over_image("pool", x, x) for x in tensors if x.expected_size)
        return sum(copies, _Demand())

    def _over_image(
        self,
        kind: engines.Kind,
        x: Operand,
        out: Operand,
        weights: Operand | None = None,
        *,
        taps: int = 1,
        inputs: int = 1,
        groups: int = 1,
    ) -> _Demand:
        images, height, width, depth = _image(out)
        layer = LayerShape(
            kind=kind,
            height=height,
            width=width,
            outputs=max(depth // groups, 1),
            inputs=inputs,
            taps=taps,
            itemsize=x.dtype.itemsize,
        )
        return self._layer(layer, images * groups, x, out, weights)

    def _layer(
        self, layer: LayerShape, passes: int, x: Operand, out: Operand, weights: Operand | None
    ) -> _Demand:
        chip = self._chip
        done = engines.run(chip, layer)
        cycles, flash = done.cycles * passes, 0.0
        sram: float = self._bytes(x) * done.input_reads + self._bytes(out)
        if weights and weights in self._varying:
            sram += self._bytes(weights) * done.weight_reads
        elif weights:
            channels = _image(out)[-1]
            flash = self._weight_bytes(weights, channels)
            if done.weight_reads > 1:  # they are copied to SRAM once, and reread from there
                sram += flash * (1 + done.weight_reads)
                if x in self._edges:  # no earlier operation hides the first group's copy
                    first = flash * min(chip.channel_group / channels, 1)
                    cycles += first / (chip.flash_bytes_per_cycle or math.inf)
        return _Demand(cycles, sram, flash)

    def _bytes(self, operand: Operand) -> int:
        *outer, depth = _image(operand)
        if operand in self._varying and operand not in self._edges:
            depth = whole(depth, self._chip.channel_group)
        return math.prod(outer) * depth * operand.dtype.itemsize

    def _weight_bytes(self, weights: Operand, channels: int) -> float:
        chip = self._chip
        size: float = weights.expected_size * weights.dtype.itemsize
        if chip.weight_coding and weights.data is not None and weights.dtype.itemsize == 1:
            if weights not in self._entropies:
                self._entropies[weights] = _entropy(weights.data)
            # The zeros that fill the last block of channels take a bit each.
            filling = whole(channels, chip.block_outputs) / channels - 1
            size *= (self._entropies[weights] * chip.weight_coding + filling) / 8
        return size + channels * chip.channel_bytes


def _pads_itself(op: Op) -> bool:
    """Whether the op can read a border of zeros that is not stored."""
    windowed = op.op_name in ("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D")
    return windowed and op.attributes()["padding"] == "VALID"


def _image(operand: Operand) -> tuple[int, int, int, int]:
    """A shape as images, height, width and channels."""
    *outer, height, width, depth = (1, 1, 1, *operand.expected_shape)
    return math.prod(outer), height, width, depth


def _entropy(data: Array) -> float:
    """The bits that an ideal code spends on each byte, from a sample if there are many."""
    flat = data.reshape(-1).view(np.uint8)
    if flat.size > _SAMPLE:
        # A stride could fall in step with the channels. Steps of the golden ratio never do.
        flat = flat[(np.arange(_SAMPLE) * 0.6180339887498949 % 1 * flat.size).astype(np.intp)]
    counts = np.bincount(flat)
    shares = counts[counts > 0] / flat.size
    return float(-(shares * np.log2(shares)).sum())
