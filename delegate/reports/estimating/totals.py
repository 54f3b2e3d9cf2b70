"""Adds up a chip's and its host's work for a run, and folds it back onto source nodes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from delegate.device.protocol import Compilation, Timing
from delegate.graph.graph import Node
from delegate.ir.dims import is_static
from delegate.planner import workload
from delegate.planner.loops import run_counts
from delegate.planner.placement import Schedule
from delegate.planner.planning import Planning
from delegate.planner.toolchain.compiling import CompiledModel, nodes_of
from delegate.reports.estimating import demands
from delegate.reports.estimating.answers import checked_timing
from delegate.reports.estimating.demands import CostedPartition, Demands, NoCostsError
from delegate.reports.estimating.figures import (
    Bound,
    Estimate,
    EstimatedLoop,
    EstimatedNode,
    EstimatedPartition,
    HostNode,
)
from delegate.reports.estimating.host import host_cycles
from delegate.reports.naming import some_nodes
from delegate.reports.toolchain_findings import cannot_run
from delegate.runtime.storage import footprint
from delegate.text import counted

_OFF_DEVICE = {"cpu": "on the CPU", "host": "on the host", "unsupported": "with no kernel"}
_FUSED_AWAY = ("DequantizeLinear", "QuantizeLinear")
"""Fused with the op between them, these only state its scales, and the cost is that op's."""


class Estimation:
    """With a compiled model, the work is counted on the nodes of its file, as its compiler places
    them. Every id in the result is one of the source's."""

    def __init__(
        self,
        source: Planning,
        forecast: Mapping[int, Schedule],
        compiled: CompiledModel | None,
        why_not_compiled: str,
        *,
        finds_least_sram: bool,
    ) -> None:
        assert source.target
        self._source, self._target = source, source.target
        self._source_nodes = nodes_of(source.model)
        self._compiled, self._why_not_compiled = compiled, why_not_compiled
        self._smallest: Compilation | None = None
        if compiled and finds_least_sram:
            self._smallest = demands.smallest_compilation(compiled)
        self._schedules = compiled.schedules if compiled else forecast
        self._entry = (compiled.file if compiled else source).signature.graph
        self._runs, self._loops = run_counts(self._schedules, self._entry)
        self._off_device = {
            node_id: placement
            for index in sorted(self._runs)
            for node_id, (placement, _) in self._schedules[index].placements.items()
            if placement in _OFF_DEVICE and (not compiled or node_id in compiled.left_to_host)
        }
        # A compiler's total has them, and the first run must meet a deadline too.
        self._initializers = (
            demands.initializers(self._schedules, self._entry) if compiled else set()
        )

    def within(self, sram: int | None) -> Estimate:
        info = self._target.info
        blank = Estimate(
            device=info.name,
            sram_limit=sram,
            uncounted_nodes=tuple(node.id for node in self._sources(self._off_device)),
        )
        if info.timing is None:
            note = "it gives no cost figures, which a profile holds in its [cost] table"
            return replace(blank, notes=(note,))
        timing = checked_timing(info.timing)
        if not any(self._schedules[index].partitions for index in self._runs):
            return replace(blank, notes=("no node of this model runs on it", *self._why_none()))
        try:
            asked = self._demands(timing, sram)
        except NoCostsError as error:
            return replace(blank, notes=(str(error),))

        nodes: list[EstimatedNode] = []
        partitions = []
        for part in asked.partitions:
            runs = self._runs.get(part.graph.index, 1)
            rows = list(self._node_rows(part, timing, runs))
            partitions.append(_partition(part, rows, timing, runs))
            nodes += rows
        cycles = sum(partition.estimated_cycles for partition in partitions)
        work = workload.work_in_a_run({i: self._schedules[i] for i in self._runs}, self._entry)
        on_device = replace(
            blank,
            estimated_cycles=cycles,
            estimated_seconds=cycles / timing.clock_hz,
            clock_hz=timing.clock_hz,
            macs=sum(node.macs for node in nodes),
            memory_bytes=sum(node.memory_bytes for node in nodes),
            min_sram_bytes=asked.min_sram_bytes,
            sram_bytes=asked.sram_bytes,
            sram_is_cache=asked.sram_is_cache,
            flash_bytes=asked.flash_bytes,
            constants_in_sram=asked.constants_in_sram,
            dram_bytes=asked.dram_bytes,
            file_bytes=asked.file_bytes,
            unfit_nodes=tuple(node.id for node in self._sources(asked.unfit_nodes)),
            device_share=1 - workload.total(work, self._off_device) / (sum(work.values()) or 1),
            macs_per_cycle=timing.macs_per_cycle or None,
            basis=timing.basis,
            compiler=info.compiler if self._compiled else None,
            nodes=tuple(nodes),
            partitions=tuple(partitions),
            notes=(*self._notes(timing, partitions), *_lacking_macs(asked.partitions, nodes)),
            holes=tuple(self._holes(timing)),
            obstacles=self._obstacles,
        )
        return self._with_host(on_device, timing)

    def _why_none(self) -> Iterator[str]:
        """Where the verdicts had promised otherwise."""
        reasons = self._compiled.disagreements.values() if self._compiled else ()
        if reason := next(filter(None, reasons), None):
            yield reason.message
            tensors = self._source.inferences[self._source.signature.graph].tensors
            if not all(is_static(x.shape) for x in tensors):
                yield "--shape fixes its dynamic dims"

    def _demands(self, timing: Timing, sram: int | None) -> Demands:
        if self._compiled:
            graphs = {*self._runs, *self._initializers}
            return demands.by_compiler(self._compiled, graphs, sram, self._smallest)
        return demands.by_verdicts(self._target, timing, self._schedules, self._runs, sram)

    def _sources(self, node_ids: Iterable[int]) -> list[Node]:
        if self._compiled:
            return self._compiled.source_nodes(node_ids)
        return [self._source_nodes[node_id] for node_id in sorted(node_ids)]

    def _node_rows(
        self, part: CostedPartition, timing: Timing, runs: int
    ) -> Iterator[EstimatedNode]:
        totals: dict[int, Counter[str]] = defaultdict(Counter)
        fused: dict[int, set[int]] = defaultdict(set)
        for node_ids, cost, _ in part.charges:
            waits_for = "memory" if cost.memory_cycles > cost.compute_cycles else "compute"
            amounts = {
                waits_for: math.ceil(cost.cycles),
                "macs": cost.macs,
                "bytes": cost.memory_bytes,
            }
            owners = self._sources(node_ids)
            payers = _payers(owners)
            for key, amount in amounts.items():
                for payer, share in _shares(amount, payers):
                    totals[payer.id][key] += share * runs
                    fused[payer.id].update(node.id for node in owners if node not in payers)
        for node_id, total in sorted(totals.items()):
            node, cycles = self._source_nodes[node_id], total["compute"] + total["memory"]
            bound: Bound = "memory" if total["memory"] > total["compute"] else "compute"
            yield EstimatedNode(
                id=node_id,
                op=node.op,
                name=node.name,
                partition=part.number,
                estimated_cycles=cycles,
                estimated_seconds=cycles / timing.clock_hz,
                macs=total["macs"],
                memory_bytes=total["bytes"],
                bound=bound if cycles else None,
                fused=tuple(sorted(fused[node_id])),
            )

    def _with_host(self, on_device: Estimate, timing: Timing) -> Estimate:
        times = host_cycles(self._schedules, self._runs, timing) if timing.host else {}
        times = {node_id: times[node_id] for node_id in self._off_device if node_id in times}
        crossing = math.ceil(timing.crossing_cycles) if timing.host else 0
        by_graph: Counter[int] = Counter()
        for part in on_device.partitions:
            by_graph[part.subgraph] += part.estimated_cycles + crossing * part.runs
        for index in self._runs:
            nodes = self._schedules[index].inference.graph.nodes
            by_graph[index] += workload.total(times, (node.id for node in nodes))
        # Every run starts the device once. Only further starts are crossings.
        total = max(by_graph.total() - crossing, on_device.estimated_cycles or 0)
        loops = (
            EstimatedLoop(
                node=self._sources([loop.node.id])[0].id,
                trips=loop.trips,
                cycles_per_iteration=sum(by_graph[g] // max(self._runs[g], 1) for g in loop.graphs),
            )
            for loop in self._loops
        )
        return replace(
            on_device,
            host=timing.host or None,
            host_cycles=total - (on_device.estimated_cycles or 0) if timing.host else None,
            total_cycles=total,
            total_seconds=total / timing.clock_hz,
            host_nodes=tuple(self._host_rows(times)),
            loops=tuple(loops),
        )

    def _host_rows(self, times: Mapping[int, int]) -> Iterator[HostNode]:
        by_source: Counter[int] = Counter()
        for node_id, cycles in times.items():
            for payer, share in _shares(cycles, _payers(self._sources([node_id]))):
                by_source[payer.id] += share
        for node_id, cycles in sorted(by_source.items()):
            node = self._source_nodes[node_id]
            yield HostNode(id=node.id, op=node.op, name=node.name, estimated_cycles=cycles)

    def _placed(self, *placements: str) -> list[Node]:
        return self._sources(i for i, own in self._off_device.items() if own in placements)

    @cached_property
    def _obstacles(self) -> tuple[str, ...]:
        if self._compiled:
            return tuple(cannot_run(self._compiled))
        timing = self._target.info.timing
        if not (timing and timing.stands_in_for):
            return ()
        why = self._why_not_compiled or "it is not installed where the device runs"
        return (f"only {timing.stands_in_for} can vouch for the figures, and {why}",)

    def _holes(self, timing: Timing) -> Iterator[str]:
        for loop in self._loops:
            if loop.trips is None:
                node = self._sources([loop.node.id])[0]
                yield f"{node} is a loop of unknown length, whose body is counted once"
        if (on_cpu := self._placed(*workload.OFF_DEVICE)) and not timing.host:
            yield f"the CPU's time is not known, and it runs {some_nodes(on_cpu)}"

    def _notes(self, timing: Timing, partitions: Sequence[EstimatedPartition]) -> Iterator[str]:
        for placement, where in _OFF_DEVICE.items():
            if nodes := self._placed(placement):
                whose = "the device's cycles leave" if timing.host else "it leaves"
                yield f"{whose} out {counted(len(nodes), 'node')} {where}: {some_nodes(nodes)}"
        if any(loop.trips is None for loop in self._loops):
            yield "a loop of unknown length is counted once, however often it runs"
        if self._runs.keys() - {self._entry, *(g for loop in self._loops for g in loop.graphs)}:
            yield "each branch is counted once, as if it were taken"
        once = (part for part in partitions if part.subgraph in self._initializers)
        if cycles := sum(part.estimated_cycles for part in once):
            yield f"only the first run takes the {counted(cycles, 'cycle')} of the initializers"
        if left_out := len(self._schedules.keys() - {*self._runs, *self._initializers}):
            yield f"other signatures and initializers are left out: {counted(left_out, 'subgraph')}"
        inferences = self._source.inferences
        reached = inferences.keys() if self._compiled else self._runs
        if not all(is_static(x.shape) for index in reached for x in inferences[index].tensors):
            yield "dynamic dims are taken as the file stores them, or else as small as will do"


def _payers(owners: Sequence[Node]) -> Sequence[Node]:
    return [node for node in owners if node.op not in _FUSED_AWAY] or owners


def _shares(amount: int, payers: Sequence[Node]) -> Iterator[tuple[Node, int]]:
    """Whole numbers that add up exactly."""
    share, rest = divmod(amount, len(payers))
    for position, payer in enumerate(payers):
        yield payer, share + (position < rest)


def _lacking_macs(
    partitions: Iterable[CostedPartition], rows: Sequence[EstimatedNode]
) -> Iterator[str]:
    """A row of 0 for a node that multiplies would pass for a count."""
    has_macs = {row.id for row in rows if row.macs}
    lacking = {
        charge.nodes[-1]
        for part in partitions
        for charge in part.charges
        if charge.multiplies and has_macs.isdisjoint(charge.nodes)
    }
    if lacking:
        yield f"the device counts no MACs for {some_nodes([r for r in rows if r.id in lacking])}"


def _partition(
    part: CostedPartition, rows: list[EstimatedNode], timing: Timing, runs: int
) -> EstimatedPartition:
    model = part.model
    sizes = [
        sum(model.operands[i].expected_size * model.operands[i].dtype.itemsize for i in edge)
        for edge in (model.inputs, model.outputs)
    ]
    launch = math.ceil(timing.launch_cycles) * runs
    inward, outward = (math.ceil(size * timing.transfer_cycles_per_byte) * runs for size in sizes)
    memory = footprint(model)
    return EstimatedPartition(
        id=part.number,
        subgraph=part.graph.index,
        estimated_cycles=launch + inward + sum(row.estimated_cycles for row in rows) + outward,
        runs=runs,
        launch_cycles=launch,
        input_cycles=inward,
        output_cycles=outward,
        transfer_bytes=sum(sizes),
        working_bytes=memory.working_bytes,
        constant_bytes=memory.constant_bytes,
    )
