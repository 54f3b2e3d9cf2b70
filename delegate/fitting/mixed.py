"""Meets an accuracy budget by raising the few operations that cost the most."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from delegate.fitting.measuring import Measurer
from delegate.fitting.tuning import Tuned
from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ir.tensors import Operand, TensorType
from delegate.kernels.context import PrepareContext
from delegate.ops.layers import Weighted
from delegate.ops.quantization import Dequantize, Quantize
from delegate.planner.target import Target
from delegate.planner.writing.acceptance import ask
from delegate.progress import tracked
from delegate.rules.litert_operands import keeps_quantization, only_moves
from delegate.rules.quantization.quantizer import (
    INTEGERS,
    Precision,
    Recipe,
    can_take,
    is_float32,
    quantize,
)
from delegate.rules.quantization.weights import dequantized

_SAMPLES = 12
"""So many held-out samples measure each source of error."""
_OFF_DEVICE = 10
"""How much more work costs on the CPU, with the partitions that it adds."""
_MOST_PRUNED = 12


@dataclass(frozen=True)
class ErrorSource:
    """One source of quantization error, and the operations to widen to remove it."""

    noise: float
    raised: dict[Hashable, Precision]
    """By the id of the step."""
    cost: float


def raise_precision(
    tuned: Tuned, sources: Sequence[ErrorSource], is_met: Callable[[Graph], bool]
) -> Recipe | None:
    """Tries 16 bits on the device first, and float for what that cannot mend.

    None if neither meets the budget.
    """
    graph, recipe = tuned.graph, tuned.recipe
    mean_work = sum(map(_work, graph.steps)) / max(len(graph.steps), 1)
    ranked = sorted(sources, key=lambda source: -source.noise / (source.cost + mean_work))
    in_float = [replace(each, raised=dict.fromkeys(each.raised, "float32")) for each in ranked]

    def applied(chosen: Sequence[ErrorSource]) -> Recipe:
        raised = dict(recipe.raised)
        for source in chosen:
            for step_id, precision in source.raised.items():
                raised[step_id] = "float32" if raised.get(step_id) == "float32" else precision
        return replace(recipe, raised=raised)

    def suffices(chosen: Sequence[ErrorSource]) -> bool:
        return is_met(quantize(graph, applied(chosen)))

    for candidates in (ranked, in_float):
        if not suffices(candidates):
            continue
        mixed = applied(_fewest(candidates, suffices))
        # A model that is all float again is no fit.
        layers = (step for step in graph.steps if step.definition.multiplies)
        if any(mixed.precision_of(step) in INTEGERS for step in layers):
            return mixed
    return None


def _fewest(
    ranked: list[ErrorSource], suffices: Callable[[Sequence[ErrorSource]], bool]
) -> list[ErrorSource]:
    """The shortest start of the list that suffices, less the costly ones that it can do without."""
    fails, passes = 0, len(ranked)
    while passes - fails > 1:
        count = min(2 * fails + 1, (fails + passes) // 2)
        if suffices(ranked[:count]):
            passes = count
        else:
            fails = count
    chosen = ranked[:passes]
    for source in sorted(chosen[:-1], key=lambda each: -each.cost)[:_MOST_PRUNED]:
        rest = [other for other in chosen if other is not source]
        if suffices(rest):
            chosen = rest
    return chosen


def _work(step: Step) -> int:
    operands = [x and x.operand for x in step.inputs], [y.operand for y in step.outputs]
    return step.definition.work(PrepareContext(*operands))


def error_sources(
    tuned: Tuned, held_out: Measurer, target: Target, progress: bool
) -> Iterator[ErrorSource]:
    """The rounding of each tensor and layer, measured alone in a graph that is otherwise float."""
    graph, recipe = tuned.graph, tuned.recipe
    in_int16 = quantize(graph, replace(recipe, precision="int16", raised={}))
    refused_in_int16 = ask(in_int16, target).refused
    refused_in_float = ask(graph, target).refused
    trials = list(_trials(graph, recipe))
    for trial in tracked(trials, "Finding what costs accuracy", len(trials), progress):
        may_be_int16 = trial.is_activation and recipe.precision != "int16"
        is_int16 = may_be_int16 and all(
            can_take(step, "int16") and step.id not in refused_in_int16 for step in trial.steps
        )
        cost = 0
        for step in trial.steps:
            leaves_the_device = not is_int16 and step.id in refused_in_float
            cost += _work(step) * (_OFF_DEVICE if leaves_the_device else 1)
        precision: Precision = "int16" if is_int16 else "float32"
        noise = held_out.measure(trial.graph(), _SAMPLES).noise.share
        yield ErrorSource(noise, {step.id: precision for step in trial.steps}, cost)


@dataclass(frozen=True)
class _Isolation:
    graph: Callable[[], Graph]
    """Makes the float graph with this one source of error."""
    steps: Sequence[Step]
    """Those to widen."""
    is_activation: bool


def _trials(graph: Graph, recipe: Recipe) -> Iterator[_Isolation]:
    quantized = quantize(graph, recipe)
    types = {x.key: x.type for x in quantized.values if x.operand.is_quantized}
    integer = {step.id for step in graph.steps if recipe.precision_of(step) in INTEGERS}
    computed = (y for step in graph.steps if not only_moves(step) for y in step.outputs)
    for x in (*graph.input_values, *computed):
        steps = [step for step in _sharing_its_scale(graph, x) if step.id in integer]
        if is_float32(x) and x.key in types and steps:
            yield _Isolation(partial(_rounded, graph, x, types[x.key]), steps, is_activation=True)
    stored = {step.id: step for step in quantized.steps}
    for step in graph.steps:
        if step.id in integer and isinstance(step.definition, Weighted):
            weights = step.reads[1], stored[step.id].reads[1].operand
            yield _Isolation(
                partial(_with_rounded_weights, graph, *weights), [step], is_activation=False
            )


def _sharing_its_scale(graph: Graph, x: Value) -> list[Step]:
    """The operations that write and read a tensor, through those that only move it."""
    steps, tensors = list(filter(None, [graph.writer(x)])), [x]
    for tensor in tensors:
        for step in graph.readers(tensor):
            steps.append(step)
            if keeps_quantization(step):
                tensors += [y for y in step.outputs if y not in tensors]
    return list({step.id: step for step in steps}.values())


def _with_rounded_weights(graph: Graph, weights: Value, stored: Operand) -> Graph:
    rounded = Value(weights.key, Operand.constant(dequantized(stored)))
    return graph.substituted({weights.key: rounded})


def _rounded(graph: Graph, x: Value, kind: TensorType) -> Graph:
    """With one tensor quantized and dequantized again."""
    stored, rounded = Value(object(), replace(x.operand, type=kind)), Value(object(), x.operand)
    origins = frozenset([0])
    round_trip = [
        Step(Quantize(), (x,), (stored,), origins=origins),
        Step(Dequantize(), (stored,), (rounded,), origins=origins),
    ]

    def as_read(y: Value) -> Value:
        return rounded if y.key == x.key else y

    writer = graph.writer(x)
    steps = [] if writer else list(round_trip)
    for step in graph.steps:
        steps.append(replace(step, inputs=tuple(y and as_read(y) for y in step.inputs)))
        if step is writer:
            steps += round_trip
    return Graph.of(graph.input_values, steps, map(as_read, graph.output_values), graph.variables)
