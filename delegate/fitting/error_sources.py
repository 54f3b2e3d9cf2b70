"""Lists the places where quantizing a graph adds noise, and what it takes to be rid of each."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from delegate.fitting.rerunning import rounded_to
from delegate.fitting.tuning import Tuned, with_rounded_weights
from delegate.graph.graph import Graph, Step
from delegate.graph.host.base import HostOp
from delegate.graph.value import Value, constant
from delegate.ir.tensors import TensorType
from delegate.ops.layers import Weighted
from delegate.rules.litert_operands import only_moves
from delegate.rules.quantization.quantizer import quantize
from delegate.rules.quantization.schemes import INTEGERS, is_float32

Kind = Literal["activations", "weights"]


@dataclass(frozen=True, eq=False)
class ErrorSource:
    """One tensor as one step reads it, or one step's constants."""

    position: int
    """Of the step that reads it. For an output of the graph, the number of steps."""
    kind: Kind
    origins: frozenset[int]
    """The source nodes to name for it."""
    steps: frozenset[Hashable]
    """The ids of those that must all be wider to remove it."""
    inputs: frozenset[Hashable] = frozenset()
    """The keys of the graph's inputs that must be too."""
    tensor: Hashable = None
    rounded_to: TensorType | None = None
    stand_in: Step | None = None
    """For constants, the step in float with them rounded."""
    needs_float: bool = False
    """Whether it stays in 8 bits beside 16-bit activations, as a layer's weights do."""


def error_sources(tuned: Tuned) -> list[ErrorSource]:
    """Those of the graph as its recipe has it, in the order of the steps."""
    graph, recipe = tuned.graph, tuned.recipe
    quantized = quantize(graph, recipe)
    types = {x.key: x.type for x in quantized.values if x.operand.is_quantized}
    stored = {step.id: step for step in quantized.steps}
    sources = []
    for position, step in enumerate(graph.steps):
        if isinstance(step.definition, HostOp):
            continue
        is_integer = recipe.precision_of(step) in INTEGERS
        if is_integer and (constants := _constants(tuned, position, stored.get(step.id))):
            sources.append(constants)
        if is_integer and only_moves(step):
            continue
        read_as = zip(step.inputs, stored.get(step.id, step).inputs, strict=False)
        kinds = {x.key: y.type for x, y in read_as if x and y and y.operand.is_quantized}
        for x in {x.key: x for x in step.reads if is_float32(x) and not x.is_constant}.values():
            if kind := _coarsest(kinds.get(x.key), types.get(x.key)):
                sources.append(_activations(graph, position, step, x, kind))
    for x in graph.output_values:
        if is_float32(x) and x.key in types:
            sources.append(_activations(graph, len(graph.steps), None, x, types[x.key]))
    return sources


def _coarsest(*kinds: TensorType | None) -> TensorType | None:
    known = [(kind.quantization.scale, kind) for kind in kinds if kind and kind.quantization]
    return max(known, key=lambda pair: pair[0])[1] if known else None


def _constants(tuned: Tuned, position: int, stored: Step | None) -> ErrorSource | None:
    step = tuned.graph.steps[position]
    is_layer = isinstance(step.definition, Weighted)
    if is_layer:
        stand_in = with_rounded_weights(step, tuned.recipe)
    elif stored and any(is_float32(x) and x.is_constant for x in step.reads):
        pairs = zip(step.inputs, stored.inputs, strict=True)
        stand_in = replace(step, inputs=tuple(_as_stored(x, y) for x, y in pairs))
    else:
        return None
    return ErrorSource(
        position,
        "weights",
        step.origins,
        frozenset([step.id]),
        stand_in=stand_in,
        needs_float=is_layer,
    )


def _as_stored(x: Value | None, stored: Value | None) -> Value | None:
    if x and stored and is_float32(x) and x.data is not None and stored.operand.is_quantized:
        return constant(rounded_to(x.data, stored.type), "float32")
    return x


def _activations(
    graph: Graph, position: int, reader: Step | None, x: Value, kind: TensorType
) -> ErrorSource:
    writers = list(_writers(graph, x))
    tensors = (x, *(y for step in writers if only_moves(step) for y in step.reads))
    inputs = {y.key for y in tensors} & {y.key for y in graph.input_values if is_float32(y)}
    computing = [step for step in writers if not only_moves(step)]
    named: Sequence[Step | None] = computing or writers or (reader,)
    return ErrorSource(
        position,
        "activations",
        frozenset().union(*(step.origins for step in named if step)),
        frozenset(step.id for step in (*writers, reader) if step),
        frozenset(inputs),
        tensor=x.key,
        rounded_to=kind,
    )


def _writers(graph: Graph, x: Value) -> Iterator[Step]:
    """Its writer, and through those that only move values, the steps that compute them."""
    tensors = {x.key: x}
    pending = [x]
    while pending:
        if step := graph.writer(pending.pop()):
            yield step
            if only_moves(step):
                new = [y for y in step.reads if is_float32(y) and y.key not in tensors]
                tensors.update((y.key, y) for y in new)
                pending += new
