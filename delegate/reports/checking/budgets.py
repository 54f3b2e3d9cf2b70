"""Checks a plan against budgets of cycles and memory. A figure that is incomplete fails."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from delegate.errors import ConfigError, ModelError, UnsupportedError
from delegate.ir import dims
from delegate.planner.placement import Schedule
from delegate.planner.plan import Plan
from delegate.planner.planning import Planning
from delegate.planner.toolchain.compiling import CompilerFailedError, compiled_model
from delegate.planner.toolchain.files import FORMAT_NAMES
from delegate.planner.workload import OFF_DEVICE
from delegate.reports.estimating.estimation import estimate_cycles
from delegate.reports.naming import some_nodes
from delegate.text import counted, quoted

_NOT_COMPILED = "no budget can be met, as the model does not compile"


@dataclass(frozen=True)
class Budgets:
    code: str
    is_met: bool
    message: str


def memory_budget(
    planning: Planning, schedules: Mapping[int, Schedule], plan: Plan, most: int
) -> Budgets:
    if not plan.partitions:
        raise ConfigError("the memory budget cannot be checked: no node runs on a device")
    needs = [partition.working_bytes for partition in plan.partitions]
    peak = max(needs)
    found = f"partition {needs.index(peak)} needs {counted(peak, 'byte')} of working memory"
    has_batch = any(isinstance(d, str) for n in plan.nodes for s in n.output_shapes for d in s)
    notes = ["the model has dynamic dims, and larger inputs need more"] if has_batch else []
    holes = list(_open_shapes(planning, plan))
    assert planning.target
    info = planning.target.info
    try:
        if compiled := compiled_model(planning, schedules):
            peak = compiled.compile(least_sram=True).working_bytes
            if not peak:
                problem = f"{info.compiler} gives no figure for working memory"
                raise ConfigError(f"the memory budget cannot be checked: {problem}")
            found = f"{info.compiler} needs at least {counted(peak, 'byte')} of working memory"
        elif info.timing and info.timing.stands_in_for:
            holes.append(f"only {info.timing.stands_in_for} can tell, and it is not installed")
    except CompilerFailedError:
        return Budgets("max_memory", False, _NOT_COMPILED)
    except (ModelError, UnsupportedError) as error:
        holes.append(
            f"no {FORMAT_NAMES[info.file_format]} file can be written for {info.compiler}: {error}"
        )
    return _judged("max_memory", found, peak, most, holes, notes)


def cycle_budget(
    planning: Planning,
    schedules: Mapping[int, Schedule],
    plan: Plan,
    most: int,
    accepted: Collection[int],
) -> Budgets:
    """`accepted` has the nodes that a plan file already shows off the device."""
    try:
        cost = estimate_cycles(planning, schedules)
    except CompilerFailedError:
        return Budgets("max_cycles", False, _NOT_COMPILED)
    if (cycles := cost.total_cycles) is None:
        raise ConfigError(f"the cycle budget cannot be checked: {cost.summary()}")
    holes = [
        f"{plan.nodes[loop.node].title()} is a loop of unknown length, whose body is counted once"
        for loop in cost.loops
        if loop.trips is None
    ]
    holes += (*cost.obstacles, *_open_shapes(planning, plan))
    uncounted = (plan.nodes[i] for i in cost.uncounted_nodes if i not in accepted)
    on_cpu = [node for node in uncounted if node.placement in OFF_DEVICE]
    if on_cpu and not cost.host:
        holes.insert(0, f"the CPU's time is not known, and it runs {some_nodes(on_cpu)}")
    unknown = [node for node in on_cpu if node.placement == "unsupported"]
    if unknown and cost.host:
        holes.insert(0, f"there is no kernel, and so no time, for {some_nodes(unknown)}")
    found = f"a run takes an estimated {counted(cycles, 'cycle')}"
    found += f", {cost.host_cycles:,} of them on the host" if cost.host_cycles else ""
    return _judged("max_cycles", found, cycles, most, holes, cost.notes)


def _judged(
    code: str, found: str, figure: int, most: int, holes: list[str], notes: Collection[str]
) -> Budgets:
    if figure <= most and holes:
        problem = f"the budget of {most:,} cannot be vouched for: {'; '.join(holes)}"
        return Budgets(code, False, f"{problem}. Apart from that, {found}")
    side = "within" if figure <= most else "above"
    return Budgets(
        code, figure <= most, "; ".join([f"{found}, {side} the budget of {most:,}", *notes])
    )


def _open_shapes(planning: Planning, plan: Plan) -> Iterator[str]:
    """A figure is for one sample, so an open batch axis is no hole. Any other open axis is."""
    entry = planning.inferences[planning.signature.graph]
    for tensor in (entry.tensors[index] for index in entry.graph.arguments):
        if not dims.is_static(tensor.shape[1:] or tensor.shape):
            yield f"the input {quoted(tensor.name)} is {tensor.type}; give its size with --shape"
    for inference in planning.inferences.values():
        delegated = (n for n in inference.graph.nodes if plan.nodes[n.id].placement == "device")
        operands = (i for n in delegated for i in (*n.operation.reads, *n.operation.outputs))
        origins = (inference.origin(inference.tensors[index].shape) for index in operands)
        if origin := next(filter(None, origins), None):
            yield f"the shapes after {origin} depend on data"
