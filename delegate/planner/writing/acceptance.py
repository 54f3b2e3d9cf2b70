"""Learns from a device's own answers which types to give a graph."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from delegate.graph.graph import Graph, Model, Step
from delegate.graph.linking import model_of
from delegate.ir.insertion import Purpose
from delegate.ops.layers import Weighted
from delegate.ops.matmul import BatchMatMul
from delegate.planner import workload
from delegate.planner.placement import Schedule
from delegate.planner.plan import Plan
from delegate.planner.planning import Planning
from delegate.planner.target import Target
from delegate.planner.toolchain.host import host_lowerings
from delegate.planner.writing.conversion import ModelConversion
from delegate.rules.quantization.quantizer import Recipe, quantize
from delegate.rules.quantization.schemes import INTEGERS, LITERT, QDQ, Precision, Scheme, WeightType
from delegate.rules.registry import LEGALIZE

_NEARLY_ALL = 0.98
"""A precision that puts this share of the best one's work on the device is as good."""
_MOST = 0.5
_RETYPING = frozenset(["signedness", LEGALIZE])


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


def wide_precision(
    graph: Graph, target: Target, scheme: Scheme, wanted: Precision | None = None
) -> Precision:
    """The 16-bit type that puts the most on the device. Among equals, `wanted` goes first, then
    the one that the device says it has, then the scheme's first."""
    candidates = list(scheme.wide_precisions)
    if len(candidates) == 1:
        return candidates[0]
    if "signed" in (target.info.signedness, target.info.signedness16):
        candidates.sort(key=lambda name: name != "int16")
    candidates.sort(key=lambda name: name != wanted)
    recipes = (Recipe(name, scheme) for name in candidates)
    trials = (_with_weights_that_it_takes(graph, target, recipe) for recipe in recipes)
    recipe, answer = _best_taken((recipe, as_it_stands(answer)) for recipe, answer in trials)
    return recipe.precision if answer.share >= _MOST else wanted or "int16"


def as_it_stands(answer: Answer) -> Answer:
    """Leaves out of the share what the device takes only in other types."""
    nodes = (node for node in answer.plan.nodes if _RETYPING.intersection(node.lowering or ()))
    converted = workload.total(answer.work, (node.id for node in nodes))
    return replace(answer, share=answer.share - converted / (sum(answer.work.values()) or 1))


def precisions_for(target: Target, wide: Precision = "int16") -> list[Precision]:
    """From the smallest, and the device's own kind first."""
    integers: list[Precision] = ["int8", "uint8"]
    floats: list[Precision] = ["dynamic range", "float16"]
    signedness = target.info.signedness
    if signedness == "unsigned" or (signedness == "any" and wide == "uint16"):
        integers.reverse()
    if target.info.float_precision == "float16":
        floats.reverse()
    return [*integers, wide, *floats, "float32"]


def choose(
    graph: Graph,
    target: Target,
    precisions: Sequence[Precision] = (),
    *,
    scheme: Scheme = LITERT,
    wide: Precision | None = None,
    weights: WeightType | None = None,
) -> tuple[Recipe, Answer]:
    """The first precision, of these or of all, that puts about as much on the device as any.

    A layer gets other `weights` if the device takes it only so.
    """
    wide = wide or wide_precision(graph, target, scheme)
    signed_factors = wide == "uint16" and _takes_signed_factors(graph, target, scheme)
    casts_islands = scheme is QDQ and target.float_precision == "float16"
    common = Recipe(
        "float32", scheme, wide, weights, signed_factors=signed_factors, casts_islands=casts_islands
    )
    recipes = (replace(common, precision=p) for p in precisions or precisions_for(target, wide))
    tried = (_with_weights_that_it_takes(graph, target, recipe) for recipe in recipes)
    if scheme is QDQ:  # its chips are far slower in float, so a few such ops do not rule it out
        return _best_taken(
            _with_float_islands(graph, target, recipe, answer)
            if answer.share >= _MOST
            else (recipe, answer)
            for recipe, answer in tried
        )
    return _with_float_islands(graph, target, *_best_taken(tried))


def _takes_signed_factors(graph: Graph, target: Target, scheme: Scheme) -> bool:
    """A chip's multipliers have one unsigned side, for activations, and one signed. Its toolchain
    may cut a second unsigned factor to 8 bits without a word."""
    products = [step for step in graph.steps if isinstance(step.definition, BatchMatMul)]
    if not products:
        return False
    unsigned, signed = (
        ask(quantize(graph.part(products), Recipe("uint16", scheme, signed_factors=each)), target)
        for each in (False, True)
    )
    return signed.share >= unsigned.share and len(signed.refused) <= len(unsigned.refused)


def _best_taken(trials: Iterator[tuple[Recipe, Answer]]) -> tuple[Recipe, Answer]:
    """No more of them are made than it needs."""
    tried = []
    for recipe, answer in trials:
        tried.append((recipe, answer))
        if answer.share >= _NEARLY_ALL:
            break
    best = max(answer.share for _, answer in tried)
    return next(pair for pair in tried if pair[1].share >= _NEARLY_ALL * best)


def _with_weights_that_it_takes(
    graph: Graph, target: Target, recipe: Recipe
) -> tuple[Recipe, Answer]:
    """Gives each layer that the device refuses the first other form of weights that it takes."""
    answer = ask(quantize(graph, recipe), target)
    layers = {step.id for step in graph.steps if isinstance(step.definition, Weighted)}
    for kind, has_one_scale in _other_forms_of_weights(recipe):
        if not (refused := answer.refused & layers):
            break
        other = ask(quantize(graph, recipe.with_weights(refused, kind, has_one_scale)), target)
        if mended := refused - other.refused:
            recipe, answer = recipe.with_weights(mended, kind, has_one_scale), other
    return recipe, answer


def _other_forms_of_weights(recipe: Recipe) -> list[tuple[WeightType, bool]]:
    """Types, and whether they have one scale."""
    if recipe.precision in ("float16", "float32"):
        return []
    kinds = sorted(recipe.scheme.weight_types(recipe.precision), key=lambda k: k != recipe.weights)
    forms = [(kind, has_one_scale) for kind in kinds for has_one_scale in (False, True)]
    return [form for form in forms if form != ("uint8", False)][1:]


def _with_float_islands(
    graph: Graph, target: Target, recipe: Recipe, answer: Answer
) -> tuple[Recipe, Answer]:
    """Leaves in float the operations that the device refuses in integers and takes in float."""
    raised = answer.refused
    if not raised or recipe.precision not in INTEGERS:
        return recipe, answer
    for _ in range(2):
        trial = replace(recipe, raised=dict.fromkeys(raised, "float32"))
        other = ask(quantize(graph, trial), target)
        if not (kept := raised - other.refused):
            break
        if kept == raised:
            return (trial, other) if len(other.refused) < len(answer.refused) else (recipe, answer)
        raised = kept
    return recipe, answer


def with_lowerings(
    model: Model, target: Target, conversion: type[ModelConversion]
) -> tuple[Model, Plan]:
    """A legal model with the lowerings that the device needs and its toolchain lacks, and those
    that its host needs. Also a plan that has only those."""

    def is_left_to_the_toolchain(lowering: str) -> bool:
        """A provider of ONNX Runtime takes each node as it stands, or not at all."""
        if conversion.format_name == "ONNX" and target.info.lowerings is None:
            return lowering == "signedness"
        return target.allows(lowering)

    planning = Planning(model, with_stored_rules(target))
    schedules = {}
    for index, schedule in planning.schedules().items():
        lacking = {
            node_id: fragment
            for node_id, fragment in schedule.fragments.items()
            if not all(map(is_left_to_the_toolchain, fragment.lowerings))
        }
        lacking |= host_lowerings(schedule, target)
        schedules[index] = replace(schedule, fragments=lacking)
    if any(schedule.fragments for schedule in schedules.values()):
        model = conversion(planning, schedules, is_native=True).whole()
    return model, planning.report(schedules)
