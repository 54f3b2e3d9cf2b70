"""Estimates each operation of a model: what it asks of the chip's engines and memories.

An operation takes the largest of its compute time, its SRAM time and its flash time. Operations run
one after another. One that reads only constants costs nothing per run.

- Convolutions, FULLY_CONNECTED: whole blocks of pixels and channels, so thin layers waste MACs. The
  array overlaps the output stage, and the slower sets the pace.
- Depthwise, MEAN, SUM: the same, on one input lane of each block.
- Pools, other reductions, resizes: `pool_cost` for each tap.
- Elementwise ops and activations: a cost for each element.
- LSTM, RNN, SVDF: each step fetches and applies every matrix, and then its gate.
- Reshapes: free, unless they join a partition's input to its output.
- TRANSPOSE: `transpose_cost` for each element.
- Anything else: a copy of its outputs, as a pool of one tap.

Tensors that vary are in SRAM, and constants in flash. A layer that does not fit the accumulators
runs in tiles: it rereads its input for each tile of channels, and its weights, from a copy in SRAM,
for each tile of pixels. Compressed weights take their entropy, so pruning shows.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from itertools import compress

import numpy as np

from accelerator_server.cost import engines
from accelerator_server.cost.dataflow import Dataflow, image
from accelerator_server.cost.engines import LayerShape
from accelerator_server.cost.figures import CostFigures
from accelerator_server.cost.memory import Share, SramLayout, SramPlanner
from accelerator_server.cost.weights import weight_bytes
from delegate.device.protocol import Cost
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Operand
from delegate.kernels.context import PrepareContext
from delegate.ops import Op
from delegate.ops.activations import Rectifier
from delegate.ops.elementwise import Elementwise, Extreme, Linear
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
_BUFFERED_GROUPS = 8
"""Of output channels, whose weights are in SRAM at once."""
_SHORTEST_RUN = 3
"""In bytes. Pixels that are shorter are read several at a time."""
_NORMALIZING_PASSES = 5
"""Softmax and its kin: find the peak, subtract it, apply the curve, sum, and scale."""


@dataclass(slots=True)
class _Demand:
    cycles: float = 0
    sram_bytes: float = 0
    flash_bytes: float = 0
    macs: float = 0
    serial_cycles: float = 0
    """Computing that no fetch can overlap."""
    buffer: float = 0
    """The SRAM that it would copy its weights to."""

    def __add__(self, other: "_Demand") -> "_Demand":
        return _Demand(*map(operator.add, _figures(self), _figures(other)))

    def __mul__(self, times: float) -> "_Demand":
        return _Demand(*[figure * times for figure in _figures(self)])


_figures = operator.attrgetter(*(field.name for field in fields(_Demand)))


def costs(
    chip: CostFigures, model: AcceleratorModel, accepted: Sequence[bool], sram: int | None = None
) -> list[Cost | None]:
    """A cost for each accepted operation. The others may be ill typed, and are not looked into."""
    flow = Dataflow(chip, model)
    chosen = smallest = SramLayout()
    if all(accepted):
        planner = SramPlanner(chip, flow)
        chosen = planner.plan(sram)
        if not chip.sram_cache_bytes:  # a cache serves in any size, so it has no least
            smallest = planner.plan(0)
    estimator = Estimator(chip, flow, chosen)
    found: list[Cost | None] = [None] * len(accepted)
    for position in compress(range(len(accepted)), accepted):
        cost = estimator.cost(position)
        least = round(smallest.shares.get(position, Share()).used_bytes)
        if chip.sram_cache_bytes and chosen.overflows:  # a compiler then fills it
            filled = min(sram or chip.sram_cache_bytes, chip.sram_cache_bytes)
            cost = replace(cost, sram_bytes=max(cost.sram_bytes, filled))
        found[position] = replace(cost, min_sram_bytes=min(least, _MOST))
    return found


class Estimator:
    def __init__(self, chip: CostFigures, flow: Dataflow, layout: SramLayout) -> None:
        self._chip, self._flow, self._layout = chip, flow, layout
        self._edges, self._varying = flow.edges, flow.varying
        self._share, self._weight_bytes = Share(), cache(partial(weight_bytes, chip))
        self._stored: set[Operand] = set()
        self._results: Sequence[Operand] = ()

    def cost(self, position: int) -> Cost:
        (op, prep), share = (
            self._flow.operations[position],
            self._layout.shares.get(position, Share()),
        )
        reads = [operand for operand in prep.inputs if operand]
        if self._varying.isdisjoint(reads) or not any(o.expected_size for o in prep.outputs):
            return _FREE
        chip, self._share, self._results = self._chip, share, prep.outputs
        if not reads[0].expected_size or not prep.outputs[0].expected_size:
            demand = self._copy(prep.outputs)
        else:
            demand = self._demand(op, prep, reads)
        memory = max(
            demand.sram_bytes / (chip.sram_bytes_per_cycle or math.inf),
            demand.flash_bytes / (chip.flash_bytes_per_cycle or math.inf),
        )
        return Cost(
            compute_cycles=demand.cycles + demand.serial_cycles,
            memory_cycles=memory and memory + demand.serial_cycles,
            macs=min(round(demand.macs), _MOST),
            memory_bytes=min(round(demand.sram_bytes + demand.flash_bytes), _MOST),
            sram_bytes=min(round(share.used_bytes + min(demand.buffer, share.room)), _MOST),
            flash_bytes=round(sum(self._constants(op, prep))),
        )

    def _constants(self, op: Op, prep: PrepareContext) -> Iterator[float]:
        """What it adds to the flash. A layer's bias is stored with its weights."""
        weights = (1,) if isinstance(op, Weighted | BatchMatMul) else op.weight_inputs
        for position, x in enumerate(prep.inputs):
            if not x or x in self._varying or x in self._stored or not x.expected_size:
                continue
            self._stored.add(x)
            if position in weights:
                is_layer = isinstance(op, Weighted | BatchMatMul)
                channels = image(prep.outputs[0])[-1] if is_layer else x.expected_shape[0]
                yield self._weight_bytes(x, channels)
            elif not weights and position not in op.shape_inputs:
                yield x.expected_size * x.dtype.itemsize

    def _demand(self, op: Op, prep: PrepareContext, reads: list[Operand]) -> _Demand:
        chip, x, out = self._chip, reads[0], prep.outputs[0]
        if op.storage == "view":
            return self._copy([out]) if {x, out} <= self._edges else _Demand()
        if isinstance(op, Weighted):
            factor = chip.transposed_conv_factor if op.name == "TRANSPOSE_CONV" else 1
            return replace(self._weighted(op, x, reads[1], out) * factor, macs=op.work(prep))
        if isinstance(op, BatchMatMul):
            return self._matmul(op.work(prep), x, reads[1], out)
        if isinstance(op, Recurrent | Svdf | Sequential):
            return self._recurrent(op, prep, x, out)
        if isinstance(op, Pool):
            taps = math.prod(map(min, op.size, x.expected_shape[1:3]))
            return self._over_image("pool", x, out, taps=taps)
        if isinstance(op, Reduction | SaturatingSum):
            return self._reduction(op, x, out) * (chip.mean_factor if op.name == "MEAN" else 1)
        if isinstance(op, Resize):
            factor = chip.bilinear_factor if op.name == "RESIZE_BILINEAR" else chip.nearest_factor
            return self._over_image("pool", x, out, taps=4) * factor
        if isinstance(op, AlongAxis):
            return self._elementwise(reads, out, chip.wide_cost) * _NORMALIZING_PASSES
        if isinstance(op, Rectifier | Unary | Table):
            return self._activation(op, reads, out)
        if op.name == "QUANTIZE":
            return self._over_image("pool", x, out)
        if self._flow.is_free_slice(op):
            return self._copy([part for part in prep.outputs if part in self._edges])
        if self._flow.is_fused_padding(op, x, out):
            return _Demand()
        if op.name == "PAD":  # each border is filled by a pass of its own
            borders = np.count_nonzero(reads[1].data) if reads[1].data is not None else 0
            return self._copy([out]) * chip.pad_factor + _Demand(int(borders) * chip.latency_cycles)
        if op.name == "TRANSPOSE":
            cycles = (
                chip.latency_cycles + out.expected_size * chip.transpose_cost / chip.macs_per_cycle
            )
            keeps_depth = image(x)[-1] == image(out)[-1]
            factor = chip.transpose_factor if keeps_depth else chip.channel_transpose_factor
            return _Demand(cycles) + self._moved(x, out) * factor
        if op.name == "CONCATENATION":
            return self._copy([x for x in reads if not self._flow.is_written_in_place(op, x)])
        if isinstance(op, Elementwise) and self._flow.is_chained(reads):
            return self._elementwise(reads, out, self._element_cost(op, x)) * chip.chain_factor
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
            return _Demand(cycles, macs=macs) + self._moved(a, b, out)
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
                    engines.run(chip, gate).cycles + chip.gate_cycles,
                )
        return step * (out.expected_size // out.expected_shape[-1])

    def _reduction(self, op: Reduction | SaturatingSum, x: Operand, out: Operand) -> _Demand:
        count, itemsize = max(x.expected_size // out.expected_size, 1), x.dtype.itemsize
        depth = image(x)[-1]
        # A reduction over the channels leaves one, and the array's other lanes idle.
        outputs = depth if image(out)[-1] == depth and out.expected_size % depth == 0 else 1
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
        tables = self._moved(*(o for o in reads if o not in self._varying))
        cost = chip.output_cost if isinstance(op, Rectifier) else chip.lookup_cost
        if out.dtype.itemsize == 4 and isinstance(op, Table):
            cost = chip.wide_lookup_cost or cost
        if self._flow.is_fused_activation(op, x):
            extra = max(cost - chip.output_cost, 0) * out.expected_size / chip.macs_per_cycle
            return _Demand(extra) + tables
        alone = self._over_image("pool", x, out)
        cycles = max(alone.cycles, cost * out.expected_size / chip.macs_per_cycle)
        return replace(alone, cycles=cycles) + tables

    def _elementwise(self, reads: Sequence[Operand], out: Operand, cost: float) -> _Demand:
        elements = self._flow.stored_bytes(out) / out.dtype.itemsize
        cycles = elements * cost / self._chip.macs_per_cycle + self._chip.elementwise_cycles
        moved = self._moved(*reads, out)
        return _Demand(cycles, moved.sram_bytes, moved.flash_bytes * self._chip.stream_factor)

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
        images, height, width, depth = image(out)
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
        chip, stripes = self._chip, self._share.stripes
        done = engines.run(chip, layer)
        cycles = (done.cycles + (stripes - 1) * chip.latency_cycles) * passes
        demand = _Demand(cycles) + self._moved(x) * done.input_reads + self._moved(out)
        if not weights:
            return demand
        reads = max(done.weight_reads, stripes)
        if weights in self._varying:
            return demand + self._moved(weights) * reads
        channels = image(out)[-1]
        size = self._weight_bytes(weights, channels)
        demand.cycles = max(cycles, channels * chip.channel_cycles) + chip.layer_cycles
        group = size * min(chip.channel_group / channels, 1)
        if reads == 1 or group > self._share.room:  # a cache takes them a little ahead all the same
            ahead = min(size, 2 * group) if chip.sram_cache_bytes else 0
            return demand + _Demand(flash_bytes=size * reads, buffer=ahead)
        # They are copied to SRAM, and reread from there. At the start nothing hides the first copy.
        wait = group / (chip.flash_bytes_per_cycle or math.inf) * (x in self._edges)
        fetches = 1 if size <= self._share.room else stripes
        buffer = min(size, _BUFFERED_GROUPS * group)
        return demand + _Demand(wait, size * (1 + reads), size * fetches, buffer=buffer)

    def _moved(self, *operands: Operand) -> _Demand:
        """Reading or writing each once."""
        chip, sram, flash = self._chip, 0.0, 0.0
        for operand in operands:
            size, factor = float(self._flow.stored_bytes(operand)), chip.spill_factor
            if operand in self._flow.unpadded and operand.rank > 2 and operand.dtype.itemsize < 4:
                # A run of channels that is shorter than a burst takes a whole one.
                is_result, depth = operand in self._results, image(operand)[-1]
                run = min(depth, chip.channel_group) if is_result else depth
                size *= max(chip.burst_bytes / max(run * operand.dtype.itemsize, _SHORTEST_RUN), 1)
                factor = chip.output_factor if is_result else chip.input_factor
            if operand in self._layout.spilled:
                flash += size * factor
            elif operand in self._varying:
                sram += size
            else:
                flash += size
        return _Demand(0, sram, flash)
