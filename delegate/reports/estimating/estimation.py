"""Asks a device what a model's partitions cost, and folds the answers back onto source nodes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from delegate.device.client import checked
from delegate.device.protocol import Cost, Timing
from delegate.errors import ConfigError
from delegate.graph.graph import Graph, Node
from delegate.graph.host.custom import CustomOps
from delegate.ir.dims import is_static
from delegate.ir.model import AcceleratorModel
from delegate.planner import workload
from delegate.planner.interface import ShapesByName
from delegate.planner.linker import LoweredPartition
from delegate.planner.loops import run_counts
from delegate.planner.placement import Schedule
from delegate.planner.plan import PlannedNode
from delegate.planner.planning import Planning, require_kernels
from delegate.planner.target import Target
from delegate.reports.estimating.answers import checked_cost, checked_timing
from delegate.reports.estimating.figures import (
    Bound,
    Estimate,
    EstimatedLoop,
    EstimatedNode,
    EstimatedPartition,
    HostNode,
)
from delegate.reports.estimating.host import host_cycles, host_sram
from delegate.reports.naming import first_few, source_name
from delegate.runtime.storage import footprint
from delegate.session.delegate import Delegate, link_of
from delegate.session.loading import ModelLike, parse
from delegate.session.parsed import ParsedModel
from delegate.text import counted, printable, quoted

_OFF_DEVICE = {"cpu": "on the CPU", "host": "on the host", "unsupported": "with no kernel"}
_FUSED_AWAY = ("DequantizeLinear", "QuantizeLinear")
"""Fused with the op between them, these only state its scales, and the cost is that op's."""
_MOST_NAMED = 5
_CURVE_POINTS = 6
_SMALLEST_CACHE = 1 / 16
"""Where any size serves, the curve starts at this share of the SRAM at which it is fastest."""


def estimate(
    model: ModelLike,
    device: Delegate,
    *,
    signature: str | None = None,
    input_shapes: ShapesByName | None = None,
    custom_ops: CustomOps | None = None,
    sram: int | None = None,
) -> Estimate:
    """What one run of the model would cost the device, with at most `sram` bytes of SRAM.

    Nothing is prepared or run.
    """
    check_sram(sram)
    target = link_of(device).target
    parsed = parse(model, custom_ops=custom_ops, signature=signature, input_shapes=input_shapes)
    return estimate_parsed(parsed, target, sram)


def check_sram(sram: int | None) -> None:
    if sram is not None and not (isinstance(sram, int) and 0 < sram < 2**48):
        raise ConfigError(f"sram: expected a number of bytes above 0, but got {quoted(sram)}")


def estimate_parsed(
    parsed: ParsedModel, target: Target | None, sram: int | None, *, sweep: bool = False
) -> Estimate:
    parsed.check_not_compiled()
    planning = parsed.planning(target)
    result = estimate_planned(planning, target, planning.schedules(), sram, sweep=sweep)
    return replace(result, model=source_name(parsed))


def estimate_planned(
    planning: Planning,
    target: Target | None,
    schedules: Mapping[int, Schedule],
    sram: int | None = None,
    *,
    sweep: bool = False,
) -> Estimate:
    model = source_name(planning.model.name)
    if target is None:
        return Estimate(device="cpu", model=model, notes=("only a device has cost figures",))
    estimation = _Estimation(planning, target, schedules)
    result = replace(estimation.within(sram), model=model)
    if sweep and result.sram_bytes:
        return replace(result, sram_curve=_sram_curve(estimation, result))
    return result


def _sram_curve(estimation: "_Estimation", result: Estimate) -> tuple[tuple[int, float], ...]:
    """From the least SRAM to that at which the model is fastest, and at the limit if it fits."""
    unlimited = estimation.within(None) if result.sram_limit else result
    fastest = (unlimited.sram_bytes or 0) + 1  # the figure is rounded, and may be a little short
    least = unlimited.min_sram_bytes or math.ceil(fastest * _SMALLEST_CACHE)
    sizes = {round(size) for size in np.geomspace(least, fastest, _CURVE_POINTS)}
    estimates = {size: estimation.within(size) for size in sizes}
    if result.sram_limit:
        estimates[result.sram_limit] = result
    return tuple(
        (size, each.total_seconds or 0)
        for size, each in sorted(estimates.items())
        if not each.unfit_nodes
    )


class _SramNeed(NamedTuple):
    """What is in SRAM while some nodes run, in bytes."""

    nodes: Sequence[int]
    least: int
    used: int
    """For the cycles that were estimated."""


class _Estimation:
    def __init__(
        self, planning: Planning, target: Target, schedules: Mapping[int, Schedule]
    ) -> None:
        self._planning, self._target, self._schedules = planning, target, schedules
        self._runs, self._loops = run_counts(schedules, planning.signature.graph)
        self._off_device = {
            schedules[index].inference.graph.node(node_id): placement
            for index in sorted(self._runs)
            for node_id, (placement, _) in schedules[index].placements.items()
            if placement in _OFF_DEVICE
        }
        planned = (
            (schedules[index].inference.graph, lowered)
            for index in sorted(schedules)
            for lowered in schedules[index].partitions
        )
        self._parts = [
            (number, graph, lowered)
            for number, (graph, lowered) in enumerate(planned)
            if graph.index in self._runs
        ]
        """The partitions that a run reaches, each with its number in the plan."""

    def within(self, sram: int | None) -> Estimate:
        info, parts = self._target.info, self._parts
        blank = Estimate(
            device=info.name,
            sram_limit=sram,
            uncounted_nodes=tuple(node.id for node in self._off_device),
        )
        if info.timing is None:
            return replace(
                blank,
                notes=("it gives no cost figures, which a profile holds in its [cost] table",),
            )
        timing = checked_timing(info.timing)
        if not parts:
            require_kernels(self._planning.model.name, self._planning.inferences.values())
            return replace(blank, notes=("no node of this model runs on it",))
        options = self._target.compile_options | ({"sram_bytes": sram} if sram else {})
        verdicts = (checked.verdicts(self._target.device, p.model, **options) for *_, p in parts)
        answers = [checked_cost(verdict) for own in verdicts for verdict in own]
        if missing := answers.count(None):
            return replace(
                blank,
                notes=(f"it gave no cost for {missing:,} of {counted(len(answers), 'operation')}",),
            )

        costs = list(filter(None, answers))
        nodes: list[EstimatedNode] = []
        partitions = []
        left = iter(costs)
        for number, graph, lowered in parts:
            runs = self._runs[graph.index]
            rows = list(_node_rows(number, graph, lowered, left, timing, runs))
            partitions.append(_partition(number, graph, lowered.model, rows, timing, runs))
            nodes += rows
        cycles = sum(partition.estimated_cycles for partition in partitions)
        needs = list(self._sram_needs(costs, timing))
        work = workload.work_in_a_run(
            {i: self._schedules[i] for i in self._runs}, self._planning.signature.graph
        )
        share_off_device = workload.total(work, blank.uncounted_nodes) / (sum(work.values()) or 1)
        too_large = [need for need in needs if sram and need.least > sram]
        unfit = {node_id for need in too_large for node_id in need.nodes}
        on_device = replace(
            blank,
            estimated_cycles=cycles,
            estimated_seconds=cycles / timing.clock_hz,
            clock_hz=timing.clock_hz,
            macs=sum(node.macs for node in nodes),
            memory_bytes=sum(node.memory_bytes for node in nodes),
            min_sram_bytes=max(need.least for need in needs),
            sram_bytes=max(need.used for need in needs),
            flash_bytes=sum(cost.flash_bytes for cost in costs),
            unfit_nodes=tuple(sorted(unfit)),
            device_share=1 - share_off_device,
            macs_per_cycle=timing.macs_per_cycle or None,
            basis=timing.basis,
            nodes=tuple(nodes),
            partitions=tuple(partitions),
            notes=(*self._notes(timing), *_lacking_macs(parts, nodes)),
            holes=tuple(self._holes(timing)),
        )
        return self._with_host(on_device, timing)

    def _sram_needs(self, costs: Sequence[Cost], timing: Timing) -> Iterator[_SramNeed]:
        left = iter(costs)
        for index in sorted(self._runs):
            schedule = self._schedules[index]
            lowered = iter(schedule.partitions)
            for node_id, host_bytes in host_sram(schedule):
                shared = host_bytes if timing.shares_sram else 0
                if node_id is not None:
                    yield _SramNeed([node_id], shared, shared)
                    continue
                for origin, cost in zip(next(lowered).op_map, left, strict=False):
                    least, used = shared + cost.min_sram_bytes, shared + cost.sram_bytes
                    yield _SramNeed(origin.nodes, least, used)

    def _with_host(self, on_device: Estimate, timing: Timing) -> Estimate:
        times = host_cycles(self._schedules, self._runs, timing) if timing.host else {}
        rows = tuple(
            HostNode(id=node.id, op=node.op, name=node.name, estimated_cycles=times[node.id])
            for node in self._off_device
            if node.id in times
        )
        crossing = math.ceil(timing.crossing_cycles) if timing.host else 0
        by_graph: Counter[int] = Counter()
        for part in on_device.partitions:
            by_graph[part.subgraph] += part.estimated_cycles + crossing * part.runs
        for index in self._runs:
            own = (
                node.id
                for node in self._schedules[index].inference.graph.nodes
                if node in self._off_device
            )
            by_graph[index] += workload.total(times, own)
        # Every run starts the device once. Only further starts are crossings.
        total = max(by_graph.total() - crossing, on_device.estimated_cycles or 0)
        loops = (
            EstimatedLoop(
                node=loop.node.id,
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
            host_nodes=rows,
            loops=tuple(loops),
        )

    def _holes(self, timing: Timing) -> Iterator[str]:
        for loop in self._loops:
            if loop.trips is None:
                yield f"{loop.node} is a loop of unknown length, whose body is counted once"
        on_cpu = [node for node, own in self._off_device.items() if own in workload.OFF_DEVICE]
        if on_cpu and not timing.host:
            yield f"the CPU's time is not known, and it runs {some_nodes(on_cpu)}"

    def _notes(self, timing: Timing) -> Iterator[str]:
        inferences = self._planning.inferences
        for placement, where in _OFF_DEVICE.items():
            if nodes := [node for node, own in self._off_device.items() if own == placement]:
                whose = "the device's cycles leave" if timing.host else "it leaves"
                yield f"{whose} out {counted(len(nodes), 'node')} {where}: {some_nodes(nodes)}"
        if any(loop.trips is None for loop in self._loops):
            yield "a loop of unknown length is counted once, however often it runs"
        if self._runs.keys() - {
            self._planning.signature.graph,
            *(g for loop in self._loops for g in loop.graphs),
        }:
            yield "each branch is counted once, as if it were taken"
        if left_out := len(inferences) - len(self._runs):
            yield f"other signatures and initializers are left out: {counted(left_out, 'subgraph')}"
        tensors = (tensor for index in self._runs for tensor in inferences[index].tensors)
        if not all(is_static(tensor.shape) for tensor in tensors):
            yield "dynamic dims are taken as the file stores them, or else as small as will do"


def some_nodes(nodes: Sequence[Node | PlannedNode | EstimatedNode]) -> str:
    """Such as "2 GRU, 1 Tanh (nodes 3, 7, 8)"."""
    ops = [f"{n:,} {printable(op)}" for op, n in Counter(x.op for x in nodes).most_common()]
    ids = [str(node.id) for node in nodes]
    noun = "nodes" if len(nodes) > 1 else "node"
    return f"{first_few(ops, _MOST_NAMED)} ({noun} {first_few(ids, _MOST_NAMED)})"


def _lacking_macs(
    parts: Iterable[tuple[int, Graph, LoweredPartition]], rows: Sequence[EstimatedNode]
) -> Iterator[str]:
    """A row of 0 for a node that multiplies would pass for a count."""
    has_macs = {row.id for row in rows if row.macs}
    lacking = {
        origin.nodes[-1]
        for *_, lowered in parts
        for operation, origin in zip(lowered.model.operations, lowered.op_map, strict=True)
        if operation.definition.multiplies and has_macs.isdisjoint(origin.nodes)
    }
    if lacking:
        yield f"the device counts no MACs for {some_nodes([r for r in rows if r.id in lacking])}"


def _node_rows(
    number: int,
    graph: Graph,
    lowered: LoweredPartition,
    costs: Iterator[Cost],
    timing: Timing,
    runs: int,
) -> Iterator[EstimatedNode]:
    """Takes the partition's costs off `costs`. Shares are whole numbers that add up exactly."""
    totals: dict[int, Counter[str]] = defaultdict(Counter)
    fused: dict[int, set[int]] = {}
    for origin in lowered.op_map:
        cost = next(costs)
        waits_for = "memory" if cost.memory_cycles > cost.compute_cycles else "compute"
        amounts = {waits_for: math.ceil(cost.cycles), "macs": cost.macs, "bytes": cost.memory_bytes}
        payers = [i for i in origin.nodes if graph.node(i).op not in _FUSED_AWAY] or origin.nodes
        for position, node_id in enumerate(payers):
            fused.setdefault(node_id, set()).update(set(origin.nodes) - set(payers))
            for key, amount in amounts.items():
                share, rest = divmod(amount, len(payers))
                totals[node_id][key] += (share + (position < rest)) * runs
    for node_id, total in sorted(totals.items()):
        node, cycles = graph.node(node_id), total["compute"] + total["memory"]
        bound: Bound = "memory" if total["memory"] > total["compute"] else "compute"
        yield EstimatedNode(
            id=node_id,
            op=node.op,
            name=node.name,
            partition=number,
            estimated_cycles=cycles,
            estimated_seconds=cycles / timing.clock_hz,
            macs=total["macs"],
            memory_bytes=total["bytes"],
            bound=bound if cycles else None,
            fused=tuple(sorted(fused[node_id])),
        )


def _partition(
    number: int,
    graph: Graph,
    model: AcceleratorModel,
    rows: list[EstimatedNode],
    timing: Timing,
    runs: int,
) -> EstimatedPartition:
    sizes = [
        sum(model.operands[i].expected_size * model.operands[i].dtype.itemsize for i in edge)
        for edge in (model.inputs, model.outputs)
    ]
    launch = math.ceil(timing.launch_cycles) * runs
    inward, outward = (math.ceil(size * timing.transfer_cycles_per_byte) * runs for size in sizes)
    memory = footprint(model)
    return EstimatedPartition(
        id=number,
        subgraph=graph.index,
        estimated_cycles=launch + inward + sum(row.estimated_cycles for row in rows) + outward,
        runs=runs,
        launch_cycles=launch,
        input_cycles=inward,
        output_cycles=outward,
        transfer_bytes=sum(sizes),
        working_bytes=memory.working_bytes,
        constant_bytes=memory.constant_bytes,
    )
