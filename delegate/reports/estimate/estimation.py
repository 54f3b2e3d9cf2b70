"""Asks a device what a model's partitions cost, and folds the answers back onto source nodes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from delegate.device.client.checked import malformed
from delegate.device.protocol import Cost, Timing, Verdict
from delegate.errors import ConfigError, DeviceError, ResultCode
from delegate.formats import ModelSource
from delegate.host.control_flow import CallOnce
from delegate.host.custom import CustomOps
from delegate.ir.dims import is_static
from delegate.ir.graph import Graph, Node
from delegate.ir.model import AcceleratorModel
from delegate.passes.host_ops import callees_of
from delegate.planner.demands import require_kernels
from delegate.planner.linker import LoweredPartition, side_by_side
from delegate.planner.placement import Schedule
from delegate.planner.plan import PlannedNode
from delegate.planner.target import Target
from delegate.reports.estimate.figures import Bound, Estimate, EstimatedNode, EstimatedPartition
from delegate.reports.source import load_uncompiled
from delegate.runtime.storage import footprint
from delegate.session.delegate import Delegate
from delegate.session.interface import ShapesByName
from delegate.session.planning import Planning
from delegate.text import counted, printable

_LARGEST_FIGURE = 1e38
"""Far above any real cost, and low enough that sums and products of figures stay finite."""
_OFF_DEVICE = {"cpu": "on the CPU", "host": "on the host", "unsupported": "with no kernel"}
_FUSED_AWAY = ("DequantizeLinear", "QuantizeLinear")
"""Fused with the op between them, these only state its scales, and the cost is that op's."""


def estimate(
    model: ModelSource,
    delegate: Delegate,
    *,
    signature: str | None = None,
    input_shapes: ShapesByName | None = None,
    custom_ops: CustomOps | None = None,
) -> Estimate:
    """What one run of the model would cost the delegate's device. Nothing is prepared or run."""
    if not isinstance(delegate, Delegate):
        raise ConfigError(f"estimate needs a Delegate, not a {type(delegate).__name__}")
    target = delegate._link.target
    planning = Planning(load_uncompiled(model, custom_ops), target, signature, input_shapes)
    return estimate_planned(planning, target, planning.schedules())


def estimate_planned(
    planning: Planning, target: Target | None, schedules: Mapping[int, Schedule]
) -> Estimate:
    if target is None:
        return Estimate(device="cpu", notes=("only a device has cost figures",))
    reached = reached_graphs(schedules, planning.signature.graph)
    off_device = {
        schedules[index].inference.graph.node(node_id): placement
        for index in sorted(reached)
        for node_id, (placement, _) in schedules[index].placements.items()
        if placement in _OFF_DEVICE
    }
    uncounted = tuple(node.id for node in off_device)

    def none(why: str) -> Estimate:
        return Estimate(device=target.info.name, uncounted_nodes=uncounted, notes=(why,))

    if target.info.timing is None:
        return none("it gives no cost figures, which a profile holds in its [cost] table")
    timing = _checked_timing(target.info.timing)
    planned = (
        (schedules[index].inference.graph, lowered)
        for index in sorted(schedules)
        for lowered in schedules[index].partitions
    )
    parts = [
        (i, graph, lowered) for i, (graph, lowered) in enumerate(planned) if graph.index in reached
    ]
    if not parts:
        require_kernels(planning.model.name, planning.inferences.values())
        return none("no node of this model runs on it")
    answers = list(map(_checked_cost, _ask(target, [lowered.model for *_, lowered in parts])))
    if missing := answers.count(None):
        return none(f"it gave no cost for {missing:,} of {counted(len(answers), 'operation')}")

    costs = filter(None, answers)
    nodes: list[EstimatedNode] = []
    partitions = []
    for number, graph, lowered in parts:
        rows = list(_node_rows(number, graph, lowered, costs, timing))
        partitions.append(_partition(number, graph, lowered.model, rows, timing))
        nodes += rows
    cycles = sum(partition.estimated_cycles for partition in partitions)
    return Estimate(
        device=target.info.name,
        estimated_cycles=cycles,
        estimated_seconds=cycles / timing.clock_hz,
        clock_hz=timing.clock_hz,
        macs=sum(node.macs for node in nodes),
        memory_bytes=sum(node.memory_bytes for node in nodes),
        nodes=tuple(nodes),
        partitions=tuple(partitions),
        uncounted_nodes=uncounted,
        notes=(*_notes(planning, reached, off_device), *_lacking_macs(parts, nodes)),
    )


def reached_graphs(schedules: Mapping[int, Schedule], entry: int) -> set[int]:
    """The graphs that a run may execute, once the session has been initialized."""
    reached, pending = {entry}, [entry]
    while pending:
        for node in schedules[pending.pop()].assembler.nodes:
            if not isinstance(node.operation.definition, CallOnce):
                # A branch that its constant condition rules out has no schedule.
                fresh = {c.index for c in callees_of(node) if c.index in schedules} - reached
                reached |= fresh
                pending += fresh
    return reached


def some_nodes(nodes: Sequence[Node | PlannedNode | EstimatedNode]) -> str:
    """Such as "2 GRU, 1 Tanh (nodes 3, 7, 8)"."""
    ops = [f"{n:,} {printable(op)}" for op, n in Counter(x.op for x in nodes).most_common()]
    ids = [str(node.id) for node in nodes]
    kinds, numbers = (", ".join(words[:5] + ["..."] * (len(words) > 5)) for words in (ops, ids))
    return f"{kinds} (node{'s' * (len(nodes) > 1)} {numbers})"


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


def _notes(planning: Planning, reached: set[int], off_device: Mapping[Node, str]) -> Iterator[str]:
    for placement, where in _OFF_DEVICE.items():
        if nodes := [node for node, own in off_device.items() if own == placement]:
            yield f"it leaves out {counted(len(nodes), 'node')} {where}: {some_nodes(nodes)}"
    if len(reached) > 1:
        yield "each loop body and each branch is counted once, however often it runs"
    if left_out := len(planning.inferences) - len(reached):
        yield f"other signatures and initializers are left out: {counted(left_out, 'subgraph')}"
    tensors = (tensor for index in reached for tensor in planning.inferences[index].tensors)
    if not all(is_static(tensor.shape) for tensor in tensors):
        yield "dynamic dims are taken as the file stores them, or else as small as will do"


def _ask(target: Target, models: Sequence[AcceleratorModel]) -> list[Verdict]:
    """One query, unless partitions that each fit the device's memory do not fit it together."""
    try:
        return list(target.verdicts(side_by_side(models)))
    except DeviceError as error:
        if error.code != ResultCode.OUT_OF_MEMORY or len(models) == 1:
            raise
    middle = len(models) // 2
    return _ask(target, models[:middle]) + _ask(target, models[middle:])


def _checked_timing(timing: object) -> Timing:
    if not isinstance(timing, Timing):
        raise malformed(f"its timing is a {type(timing).__name__}, not a Timing")
    figures = _figures(timing)
    if figures["clock_hz"] < 1:
        raise malformed(f"clock_hz is {timing.clock_hz}, which is below 1")
    return Timing(**figures)


def _checked_cost(verdict: Verdict) -> Cost | None:
    cost: object = verdict.cost
    if not verdict.accepted:
        raise malformed("it refuses an operation that it accepted while the model was planned")
    if cost is None:
        return None
    if not isinstance(cost, Cost):
        raise malformed(f"a cost is a {type(cost).__name__}, not a Cost")
    figures = _figures(cost)
    return Cost(
        compute_cycles=figures["compute_cycles"],
        memory_cycles=figures["memory_cycles"],
        macs=int(cost.macs),
        memory_bytes=int(cost.memory_bytes),
    )


def _figures(record: Cost | Timing) -> dict[str, float]:
    """The fields as Python's own floats, whatever kind of number the device gave."""
    for name, value in vars(record).items():
        if not isinstance(value, int | float | np.integer | np.floating):
            raise malformed(f"{name} is a {type(value).__name__}, not a number")
        if not 0 <= value <= _LARGEST_FIGURE:
            raise malformed(f"{name} is not a number from 0 to {_LARGEST_FIGURE:g}")
    return {name: float(value) for name, value in vars(record).items()}


def _node_rows(
    number: int, graph: Graph, lowered: LoweredPartition, costs: Iterator[Cost], timing: Timing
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
                totals[node_id][key] += share + (position < rest)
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
    number: int, graph: Graph, model: AcceleratorModel, rows: list[EstimatedNode], timing: Timing
) -> EstimatedPartition:
    sizes = [
        sum(model.operands[i].expected_size * model.operands[i].dtype.itemsize for i in edge)
        for edge in (model.inputs, model.outputs)
    ]
    launch = math.ceil(timing.launch_cycles)
    inward, outward = (math.ceil(size * timing.transfer_cycles_per_byte) for size in sizes)
    memory = footprint(model)
    return EstimatedPartition(
        id=number,
        subgraph=graph.index,
        estimated_cycles=launch + inward + sum(row.estimated_cycles for row in rows) + outward,
        launch_cycles=launch,
        input_cycles=inward,
        output_cycles=outward,
        transfer_bytes=sum(sizes),
        working_bytes=memory.working_bytes,
        constant_bytes=memory.constant_bytes,
    )
