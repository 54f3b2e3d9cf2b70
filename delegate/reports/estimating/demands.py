"""What a model asks of a chip, by its compiler or else by the costs in its verdicts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from delegate.device.client import checked
from delegate.device.protocol import Compilation, Cost, Timing
from delegate.graph.graph import Graph
from delegate.graph.host.base import callees_of
from delegate.graph.host.control_flow import CallOnce
from delegate.ir.model import AcceleratorModel
from delegate.planner.linker import LoweredPartition
from delegate.planner.placement import Schedule
from delegate.planner.target import Target
from delegate.planner.toolchain.compiling import CompiledModel
from delegate.reports.estimating.answers import checked_cost, checked_operator_cost
from delegate.reports.estimating.host import host_sram
from delegate.text import counted

_NO_OPERATIONS = AcceleratorModel((), (), (), ())


class NoCostsError(Exception):
    """The device gave none for some operations."""


class Charge(NamedTuple):
    """The cost of one operation, and the nodes that it works for."""

    nodes: Sequence[int]
    cost: Cost
    multiplies: bool = False


class CostedPartition(NamedTuple):
    number: int
    """Its position in the plan."""
    graph: Graph
    model: AcceleratorModel
    charges: list[Charge]


@dataclass(frozen=True, kw_only=True)
class Demands:
    partitions: Sequence[CostedPartition]
    sram_bytes: int
    min_sram_bytes: int | None
    sram_is_cache: bool
    flash_bytes: int
    constants_in_sram: bool = False
    dram_bytes: int | None = None
    file_bytes: int | None = None
    unfit_nodes: frozenset[int]


def numbered_partitions(
    schedules: Mapping[int, Schedule],
) -> Iterator[tuple[int, Graph, LoweredPartition]]:
    planned = (
        (schedules[index].inference.graph, lowered)
        for index in sorted(schedules)
        for lowered in schedules[index].partitions
    )
    for number, (graph, lowered) in enumerate(planned):
        yield number, graph, lowered


def by_verdicts(
    target: Target,
    timing: Timing,
    schedules: Mapping[int, Schedule],
    graphs: Iterable[int],
    sram: int | None,
) -> Demands:
    """Asks about each partition of those graphs."""
    graphs = sorted(graphs)
    options = target.compile_options | ({"sram_bytes": sram} if sram else {})
    partitions = []
    missing = operations = 0
    for number, graph, lowered in numbered_partitions(schedules):
        if graph.index not in graphs:
            continue
        verdicts = checked.verdicts(target.device, lowered.model, **options)
        costs = list(map(checked_cost, verdicts))
        missing += costs.count(None)
        operations += len(costs)
        rows = zip(lowered.op_map, costs, lowered.model.operations, strict=True)
        charges = [
            Charge(origin.nodes, cost, operation.definition.multiplies)
            for origin, cost, operation in rows
            if cost
        ]
        partitions.append(CostedPartition(number, graph, lowered.model, charges))
    if missing:
        raise NoCostsError(f"it gave no cost for {missing:,} of {counted(operations, 'operation')}")

    needs = list(_sram_needs([schedules[index] for index in graphs], partitions, timing))
    least, used = max(need.least for need in needs), max(need.used for need in needs)
    too_large = (need for need in needs if sram and need.least > sram)
    return Demands(
        partitions=partitions,
        sram_bytes=used,
        min_sram_bytes=least,
        sram_is_cache=bool(used and not least),
        flash_bytes=sum(each.cost.flash_bytes for part in partitions for each in part.charges),
        unfit_nodes=frozenset(node_id for need in too_large for node_id in need.nodes),
    )


class _SramNeed(NamedTuple):
    """What is in SRAM while some nodes run, in bytes."""

    nodes: Sequence[int]
    least: int
    used: int
    """For the cycles that were estimated."""


def _sram_needs(
    schedules: Iterable[Schedule], partitions: Sequence[CostedPartition], timing: Timing
) -> Iterator[_SramNeed]:
    waiting = iter(partitions)
    for schedule in schedules:
        for node_id, host_bytes in host_sram(schedule):
            shared = host_bytes if timing.shares_sram else 0
            if node_id is not None:
                yield _SramNeed([node_id], shared, shared)
                continue
            for nodes, cost, _ in next(waiting).charges:
                yield _SramNeed(nodes, shared + cost.min_sram_bytes, shared + cost.sram_bytes)


def by_compiler(
    compiled: CompiledModel, graphs: Iterable[int], sram: int | None, smallest: Compilation | None
) -> Demands:
    """For those graphs of the compiled model's file. `smallest` is needed under a limit."""
    chosen = compiled.compilation
    unfit: frozenset[int] = frozenset()
    if sram:
        assert smallest
        room = max(sram - smallest.flash_bytes, 1) if smallest.constants_in_sram else sram
        chosen = compiled.compile(sram_bytes=room)
        if _all_sram(chosen) > sram and _all_sram(smallest) < _all_sram(chosen):
            chosen = smallest
        if _all_sram(chosen) > sram:
            unfit = _above(room, chosen)
    return Demands(
        partitions=_charged(compiled.schedules, set(graphs), chosen),
        sram_bytes=chosen.sram_bytes,
        min_sram_bytes=smallest.sram_bytes if smallest else None,
        sram_is_cache=chosen.sram_is_cache,
        flash_bytes=chosen.flash_bytes,
        constants_in_sram=chosen.constants_in_sram,
        dram_bytes=chosen.dram_bytes,
        file_bytes=chosen.file_bytes,
        unfit_nodes=unfit,
    )


def smallest_compilation(compiled: CompiledModel) -> Compilation:
    """The one that takes the least SRAM. The default one is made beside it."""
    executor = ThreadPoolExecutor(1, "delegate-compile")
    try:
        smallest = executor.submit(compiled.compile, least_sram=True)
        _ = compiled.compilation
        return smallest.result()
    finally:
        executor.shutdown(wait=False)  # Ctrl-C need not wait for a compile


def initializers(schedules: Mapping[int, Schedule], entry: int) -> set[int]:
    """The graphs that only the first run calls."""
    nodes = schedules[entry].inference.graph.nodes
    calls = (node for node in nodes if isinstance(node.operation.definition, CallOnce))
    return {graph.index for node in calls for graph in callees_of(node)} & schedules.keys()


def _all_sram(compilation: Compilation) -> int:
    constants = compilation.flash_bytes if compilation.constants_in_sram else 0
    return compilation.sram_bytes + constants


def _above(limit: int, compilation: Compilation) -> frozenset[int]:
    """The nodes that need more SRAM. If only the gaps between tensors do, those at the peak."""
    needs = [checked_operator_cost(verdict).sram_bytes for verdict in compilation.verdicts]
    threshold = min(limit + 1, max(needs))
    return frozenset(node_id for node_id, need in enumerate(needs) if need >= threshold)


def _charged(
    schedules: Mapping[int, Schedule], graphs: set[int], compilation: Compilation
) -> list[CostedPartition]:
    """The chip may work for a node that is in none of our partitions, such as one that copies a
    variable. That counts for the partition before it."""
    numbered = list(numbered_partitions(schedules))
    partitions = []
    spare_number = len(numbered)
    for index in sorted(graphs):
        graph = schedules[index].inference.graph
        own: list[CostedPartition] = []
        homes: dict[int, CostedPartition] = {}
        for number, _, lowered in (each for each in numbered if each[1].index == index):
            own.append(CostedPartition(number, graph, lowered.model, []))
            homes |= dict.fromkeys(lowered.nodes, own[-1])
        home = own[0] if own else CostedPartition(spare_number, graph, _NO_OPERATIONS, [])
        for node in graph.nodes:
            home = homes.get(node.id, home)
            cost = checked_operator_cost(compilation.verdicts[node.id])
            if node.id in homes or cost.cycles:
                home.charges.append(Charge([node.id], cost))
        if not own and home.charges:
            own.append(home)
            spare_number += 1
        partitions += own
    return partitions
