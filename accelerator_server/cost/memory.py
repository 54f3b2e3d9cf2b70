"""Plans a model's SRAM as an NPU's compiler does.

In a cascade, a chain of layers runs a stripe of rows at a time, so that the tensors between them
need only a few rows each. That saves SRAM, and costs a fetch of the weights for every stripe.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from accelerator_server.cost.dataflow import Dataflow, image
from accelerator_server.cost.engines import whole
from accelerator_server.cost.figures import CostFigures
from delegate.ir.tensors import Operand
from delegate.kernels.context import PrepareContext
from delegate.ops import Op
from delegate.ops.elementwise import Elementwise
from delegate.ops.layers import Convolution
from delegate.ops.pooling import Pool
from delegate.ops.recurrent_base import Recurrent

_LONGEST_CASCADE = 24
_ALIGNMENT = 16


@dataclass(frozen=True)
class Share:
    """What a plan gives one operation."""

    used_bytes: float = 0
    """All that is in SRAM while it runs, but for its weights."""
    room: float = math.inf
    """What is left for its weights."""
    stripes: int = 1


@dataclass(eq=False)
class _Block:
    """The memory of a tensor and of its views, from the first step that uses it to the last."""

    size: int
    first: int
    last: int
    is_edge: bool
    readers: int = 0


@dataclass
class _ScheduledOp:
    """An operation that writes memory, and those that are fused with it."""

    positions: list[int]
    x: Operand
    out: Operand
    reads: list[_Block]
    writes: list[_Block]
    span: int = 1
    stride: int = 1
    streams: bool = False
    in_place: bool = False
    scratch: int = 0


@dataclass
class SramLayout:
    shares: dict[int, Share] = field(default_factory=dict)
    """By the position of each operation that uses memory."""
    spilled: set[Operand] = field(default_factory=set)
    """The tensors that are kept in external memory."""
    overflows: bool = False
    """Whether the cache is too small for whole tensors."""


class SramPlanner:
    def __init__(self, chip: CostFigures, flow: Dataflow) -> None:
        self._chip, self._flow = chip, flow
        self._blocks: dict[Operand, _Block] = {}
        self._steps: list[_ScheduledOp] = []
        self._writers: dict[_Block, _ScheduledOp] = {}
        for operand in flow.inputs:
            self._allocate(operand, 0)
        for position, (op, prep) in enumerate(flow.operations):
            self._add(position, op, prep)
        for block in filter(None, map(self._blocks.get, flow.outputs)):
            block.last, block.is_edge = max(len(self._steps) - 1, block.first), True
        for now, step in enumerate(self._steps):
            (x, *_), (out, *_) = step.reads, step.writes
            step.in_place &= any(b.last == now and b.size == out.size for b in step.reads)
            step.streams &= x.first <= now and image(step.out)[1] > 1

    def plan(self, sram: int | None) -> SramLayout:
        """The fastest layout within so many bytes. If there is none, the smallest."""
        if cache := self._chip.sram_cache_bytes:
            return self._cached(sram or cache)
        limit = math.inf if sram is None else sram
        live, target = self._live(set(self._blocks.values())), limit / self._chip.sram_margin
        used, stripes = list(live), [1] * len(live)
        peak, start = target, 0
        while start < len(live):
            size, end = self._best_cascade(live, start, peak)
            peak = max(peak, size)
            if end > start:
                fixed = size - self._buffers(start, end, 1)
                buffers, count = self._tallest(start, end, target - fixed)
                for i in range(start, end + 1):
                    used[i], stripes[i] = fixed + buffers, count
            start = end + 1
        return self._layout(used, stripes, max(limit, peak * self._chip.sram_margin))

    def _cached(self, limit: float) -> SramLayout:
        """SRAM is a cache. It holds cascades' stripes first, and then the tensors that fit."""
        whole_blocks = {block for block in self._blocks.values() if not block.is_edge}
        live, target = self._live(whole_blocks), limit / self._chip.sram_margin
        extra, stripes, start = [0] * len(live), [1] * len(live), 0
        while start < len(live):
            end = start
            for later in self._chain(start):
                if live[later] <= target or self._buffers(start, later, 1) > target:
                    break
                end = later
            if end > start:
                buffers, count = self._tallest(start, end, target)
                whole_blocks -= {step.writes[0] for step in self._steps[start:end]}
                for i in range(start, end + 1):
                    extra[i], stripes[i] = buffers, count
            start = end + 1
        used = [a + b for a, b in zip(self._live(whole_blocks), extra, strict=True)]
        outside = {block for block in self._blocks.values() if block.is_edge}
        for block in sorted(
            whole_blocks, key=lambda b: (-b.size * (b.last - b.first + 1), b.first)
        ):
            span = range(block.first, min(block.last + 1, len(used)))
            if any(used[i] > target for i in span):
                outside.add(block)
                for i in span:
                    used[i] = max(used[i] - block.size, 0)
        layout = self._layout(used, stripes, limit)
        layout.overflows = max(live, default=0) > target
        layout.spilled = {x for x, block in self._blocks.items() if block in outside}
        return layout

    def _tallest(self, start: int, end: int, room: float) -> tuple[int, int]:
        """The buffers of a cascade with the tallest stripes that fit, and how many those are."""
        height, rows = image(self._steps[end].out)[1], 1
        while 2 * rows < height and self._buffers(start, end, 2 * rows) <= room:
            rows *= 2
        return self._buffers(start, end, rows), math.ceil(height / rows)

    def _layout(self, used: Sequence[int], stripes: Sequence[int], limit: float) -> SramLayout:
        shares = {}
        for step, size, count in zip(self._steps, used, stripes, strict=True):
            needed = size * self._chip.sram_margin
            shares.update(dict.fromkeys(step.positions, Share(needed, limit - needed, count)))
        return SramLayout(shares)

    def _live(self, blocks: set[_Block]) -> list[int]:
        """The bytes that each step needs, with whole tensors."""
        changes: Counter[int] = Counter()
        for block in blocks:
            changes[block.first] += block.size
            changes[block.last + 1] -= block.size
        totals = accumulate(changes[now] for now in range(len(self._steps)))
        return [
            total
            + step.scratch
            - step.writes[0].size * (step.in_place and blocks >= {*step.reads, *step.writes})
            for total, step in zip(totals, self._steps, strict=True)
        ]

    def _best_cascade(self, live: Sequence[int], start: int, peak: float) -> tuple[int, int]:
        """Its size and its last step. It grows no longer than it must to stay below `peak`."""
        best, last = live[start], start
        for end in self._chain(start):
            size = self._size(live, start, end)
            if best <= peak and live[end] <= peak:
                break
            if size < max(best, live[end]):
                best, last = size, end
            if size - self._steps[end].writes[0].size > best:
                break
        return best, last

    def _chain(self, start: int) -> Iterator[int]:
        """The steps that may follow `start` in a cascade."""
        steps = self._steps[start : start + _LONGEST_CASCADE]
        for end, (before, step) in enumerate(pairwise(steps), start + 1):
            between = before.writes[0]
            if not (before.streams and step.streams and between in step.reads):
                return
            if between.is_edge or between.readers > 1 or before.out in self._flow.unpadded:
                return
            yield end

    def _buffers(self, start: int, end: int, rows: int) -> int:
        """The rows between a cascade's steps, if its last step writes so many at a time."""
        steps, total, stripe = self._steps[start : end + 1], 0, rows
        for step, before in pairwise(reversed(steps)):
            _, height, width, depth = image(before.out)
            wanted = min((stripe - 1) * step.stride + step.span, height)
            stripe = step.stride * (stripe if rows > 1 else 1)
            if not (before.in_place and before is not steps[0] and wanted == 1):
                row = width * whole(depth, self._chip.channel_group) * before.out.dtype.itemsize
                total += row * whole(stripe + wanted, wanted)
        return total

    def _size(self, live: Sequence[int], start: int, end: int) -> int:
        """The least SRAM for a cascade: its input, buffers and output, and what waits for later."""
        steps, source = self._steps[start : end + 1], self._steps[start].reads[0]
        inner, waiting = {source, *(step.writes[0] for step in steps)}, 0
        for now, step in enumerate(steps, start):
            own = sum(block.size for block in inner if block.first <= now <= block.last)
            waiting = max(waiting, live[now] + step.in_place * step.writes[0].size - own)
        return source.size + self._buffers(start, end, 1) + steps[-1].writes[0].size + waiting

    def _allocate(self, operand: Operand, now: int) -> _Block:
        size = whole(self._flow.stored_bytes(operand), _ALIGNMENT)
        self._blocks[operand] = block = _Block(size, now, now, operand in self._flow.edges)
        return block

    def _add(self, position: int, op: Op, prep: PrepareContext) -> None:
        flow, now = self._flow, len(self._steps)
        if not (reads := [x for x in prep.inputs if x and x in self._blocks]):
            return
        x, out, source = reads[0], prep.outputs[0], self._blocks[reads[0]]
        if flow.is_fused_activation(op, x):
            self._writers[source].positions.append(position)
            self._blocks[out] = source
            source.size = whole(flow.stored_bytes(out), _ALIGNMENT)
            return
        is_slice = flow.is_free_slice(op) and flow.edges.isdisjoint(prep.outputs)
        is_view = op.storage == "view" and not (source.is_edge and out in flow.edges)
        if is_view or is_slice or flow.is_fused_padding(op, x, out):
            source.readers += is_slice  # a part of a tensor cannot be streamed
            self._blocks.update(dict.fromkeys(prep.outputs, source))
            return
        blocks = [self._blocks[operand] for operand in reads]
        for block in blocks:
            block.last, block.readers = now, block.readers + 1
        step = _ScheduledOp(
            [position], x, out, blocks, [self._allocate(y, now) for y in prep.outputs]
        )
        for part in (x for x in reads if flow.is_written_in_place(op, x)):
            block, joined = self._blocks[part], step.writes[0]
            joined.first, block.size = min(joined.first, block.first), 0
            self._writers[block].streams = self._writers[block].in_place = False
        if isinstance(op, Convolution | Pool) and op.op_name != "TRANSPOSE_CONV":
            weights = prep.inputs[1] if isinstance(op, Convolution) else None
            window = op.window if isinstance(op, Pool) else op.window(weights or x)
            step.span, step.stride, step.streams = window.span(0), window.stride[0], True
        elif isinstance(op, Elementwise) or op.op_name in ("QUANTIZE", "TABLE", "RESCALE"):
            step.reads.sort(key=lambda block: (-block.size, -block.first))
            step.streams, step.in_place = True, x.dtype == out.dtype
        elif isinstance(op, Recurrent):  # four gates in 16 bits
            step.scratch = 8 * whole(image(out)[-1], self._chip.channel_group)
        self._steps.append(step)
        self._writers.update(dict.fromkeys(step.writes, step))
