"""Learns from a device's own answers which types to give a graph."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from delegate.graph.graph import Graph, Model, Step
from delegate.graph.linking import model_of
from delegate.ir.insertion import Purpose
from delegate.ops.layers import Weighted
from delegate.planner import workload
from delegate.planner.placement import Schedule
from delegate.planner.plan import Plan
from delegate.planner.planning import Planning
from delegate.planner.target import Target
from delegate.planner.toolchain.host import host_lowerings
from delegate.planner.writing.conversion import ModelConversion
from delegate.rules.quantization.quantizer import INTEGERS, Precision, Recipe, quantize

_NEARLY_ALL = 0.98
"""A precision that puts this share of the best one's work on the device is as good."""


@dataclass(frozen=True)
class Answer:
    """What a device makes of a graph. A node's id in the plan is its position in the graph."""

    graph: Graph
    plan: Plan
    schedules: Mapping[int, Schedule]
    target: Target
    work: Mapping[int, int]
    """By node id. A conversion that the device takes is none of the model's work."""
    share: float
    """Of that work, on the device."""
    refused: frozenset[Hashable]
    """The ids of the steps that are off the device, or whose results' conversions are."""


def with_stored_rules(target: Target) -> Target:
    """The target as it is once the storable lowerings are in the file."""
    options = replace(target.options, exclude=frozenset(), require_full=False)
    return replace(target, options=options, stores_rules=True)


def ask(graph: Graph, target: Target) -> Answer:
    """Limits on partitions are left out, so that each refusal shows."""
    free = with_stored_rules(target)
    free = replace(
        free,
        info=replace(free.info, prefix_only=False, max_partitions=None),
        options=replace(free.options, max_partitions=None, min_partition_nodes=1),
    )
    planning = Planning(model_of(graph), free)
    schedules = planning.schedules()
    plan = planning.report(schedules)
    work = workload.work_in_a_run(schedules, 0)
    for node_id, step in enumerate(graph.steps):
        if step.is_inserted_for(Purpose.CONVERSION) and plan.nodes[node_id].placement == "device":
            del work[node_id]
    off = [n for n in plan.nodes if n.placement in workload.OFF_DEVICE and not n.subgraph]
    refused = frozenset(_responsible(graph, graph.steps[node.id]).id for node in off)
    delegated = workload.total(work, (node.id for node in plan.nodes if node.placement == "device"))
    share = delegated / (sum(work.values()) or 1)
    return Answer(graph, plan, schedules, free, work, share, refused)


def _responsible(graph: Graph, step: Step) -> Step:
    """For an inserted conversion, the step whose result it converts."""
    if step.inserted and step.reads:
        return graph.writer(step.reads[0]) or step
    return step


def precisions_for(target: Target) -> list[Precision]:
    """From the smallest, and the device's own kind first."""
    integers: list[Precision] = ["int8", "uint8"]
    floats: list[Precision] = ["dynamic range", "float16"]
    if target.info.signedness == "unsigned":
        integers.reverse()
    if target.info.float_precision == "float16":
        floats.reverse()
    return [*integers, "int16", *floats, "float32"]


def choose(
    graph: Graph, target: Target, precisions: Sequence[Precision] = ()
) -> tuple[Recipe, Answer]:
    """The first precision, of these or of all, that puts about as much on the device as any."""
    tried = []
    for precision in precisions or precisions_for(target):
        plain = Recipe(precision, per_channel=precision != "uint8")
        recipe, answer = _with_per_tensor_layers(graph, target, plain)
        tried.append((recipe, answer))
        if answer.share >= _NEARLY_ALL:
            break
    best = max(answer.share for _, answer in tried)
    recipe, answer = next(pair for pair in tried if pair[1].share >= _NEARLY_ALL * best)
    if answer.refused and recipe.precision in INTEGERS:
        return _with_float_islands(graph, target, recipe, answer)
    return recipe, answer


def _with_per_tensor_layers(graph: Graph, target: Target, recipe: Recipe) -> tuple[Recipe, Answer]:
    """Gives one scale to the weights of each layer that the device refuses with several."""
    answer = ask(quantize(graph, recipe), target)
    layers = {step.id for step in graph.steps if isinstance(step.definition, Weighted)}
    refused = answer.refused & layers
    if not (refused and recipe.per_channel and recipe.precision not in ("float16", "float32")):
        return recipe, answer
    other = ask(quantize(graph, replace(recipe, per_tensor=refused)), target)
    mended = refused - other.refused
    return (replace(recipe, per_tensor=mended), other) if mended else (recipe, answer)


def _with_float_islands(
    graph: Graph, target: Target, recipe: Recipe, answer: Answer
) -> tuple[Recipe, Answer]:
    """Leaves in float the operations that the device refuses in integers and takes in float."""
    raised = answer.refused
    for _ in range(2):
        trial = replace(recipe, raised=dict.fromkeys(raised, "float32"))
        other = ask(quantize(graph, trial), target)
        if not (kept := raised - other.refused):
            break
        if kept == raised:
            return (trial, other) if len(other.refused) < len(answer.refused) else (recipe, answer)
        raised = kept
    return recipe, answer


def with_lowerings(model: Model, target: Target) -> tuple[Model, Plan]:
    """A legal model with the lowerings that the device needs and its toolchain lacks, and those
    that its host needs. Also a plan that has only those."""
    planning = Planning(model, with_stored_rules(target))
    schedules = {}
    for index, schedule in planning.schedules().items():
        lacking = {
            node_id: fragment
            for node_id, fragment in schedule.fragments.items()
            if not all(map(target.allows, fragment.lowerings))
        }
        lacking |= host_lowerings(schedule, target)
        schedules[index] = replace(schedule, fragments=lacking)
    if any(schedule.fragments for schedule in schedules.values()):
        model = ModelConversion(planning, schedules, is_native=True).whole()
    return model, planning.report(schedules)
