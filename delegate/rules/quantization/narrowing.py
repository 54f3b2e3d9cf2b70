"""Narrows a graph's int64 tensors to int32, by which chips and small runtimes index."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from delegate.graph.graph import Graph, Step
from delegate.graph.host.base import HostOp
from delegate.graph.value import Value, constant
from delegate.ops.sorting import ArgExtreme
from delegate.ops.unary import Cast

_INT32 = np.iinfo(np.int32)


def with_int32_indices(graph: Graph, *, keeps_inputs: bool = False) -> Graph:
    """A tensor stays wide if an output, or a constant that does not fit, is computed with it.

    Inputs are narrowed too. With `keeps_inputs`, a CAST does that.
    """
    wide = {x.key for x in graph.output_values}
    wide.update(x.key for x in graph.input_values[len(graph.arguments) :])
    kept = {step.id for step in graph.steps if _wide_operands(step) and not _can_narrow(step)}
    pending = [step for step in graph.steps if step.id in kept or _touches(step, wide)]
    while pending:
        step = pending.pop()
        kept.add(step.id)
        for x in _wide_operands(step):
            if not x.is_constant:
                wide.add(x.key)
                pending += (other for other in _users(graph, x) if other.id not in kept)
    inputs = [x if x.key in wide else _narrowed_value(x) for x in graph.input_values]
    steps = [step if step.id in kept else _narrowed(step) for step in graph.steps]
    narrow = _without_idle_casts(Graph.of(inputs, steps, graph.output_values, graph.variables))
    return _with_inputs_like(graph, narrow) if keeps_inputs else narrow


def _with_inputs_like(source: Graph, narrow: Graph) -> Graph:
    inputs, casts = [], []
    for given, x in zip(source.input_values, narrow.input_values, strict=True):
        inputs.append(x if given.type == x.type else Value(("given", x.key), given.operand))
        if inputs[-1] is not x and (readers := narrow.readers(x)):
            unnamed = Value(x.key, replace(x.operand, name=""))
            casts.append(Step(Cast(), (inputs[-1],), (unnamed,), origins=readers[0].origins))
    return Graph.of(inputs, [*casts, *narrow.steps], narrow.output_values, narrow.variables)


def _wide_operands(step: Step) -> list[Value]:
    return [x for x in (*step.reads, *step.outputs) if x.type.kind == "int64"]


def _touches(step: Step, keys: set[Hashable]) -> bool:
    return any(x.key in keys for x in _wide_operands(step))


def _users(graph: Graph, x: Value) -> Iterator[Step]:
    yield from filter(None, [graph.writer(x)])
    yield from graph.readers(x)


def _can_narrow(step: Step) -> bool:
    if isinstance(step.definition, HostOp):
        return False
    for x in _wide_operands(step):
        if x.data is not None and ((x.data < _INT32.min) | (x.data > _INT32.max)).any():
            return False
    narrow = _narrowed(step)
    inputs = [x and x.operand for x in narrow.inputs]
    return not narrow.definition.refusal(inputs, [y.operand for y in narrow.outputs])


def _narrowed(step: Step) -> Step:
    if not _wide_operands(step):
        return step
    op = step.definition
    if isinstance(op, ArgExtreme):
        op = replace(op, output_type="int32")
    return replace(
        step,
        definition=op,
        inputs=tuple(x and _narrowed_value(x) for x in step.inputs),
        outputs=tuple(map(_narrowed_value, step.outputs)),
    )


def _narrowed_value(x: Value) -> Value:
    if x.type.kind != "int64":
        return x
    if x.data is not None:
        return constant(x.data, np.int32)
    return Value(x.key, replace(x.operand, type=replace(x.type, dtype=np.dtype(np.int32))))


def _without_idle_casts(graph: Graph) -> Graph:
    """Those that went between the two widths."""
    sources: dict[Hashable, Value] = {}
    steps = []
    for step in graph.steps:
        is_idle = isinstance(step.definition, Cast) and step.reads[0].type == step.outputs[0].type
        if is_idle and not graph.is_output(step.outputs[0]):
            sources[step.outputs[0].key] = sources.get(step.reads[0].key, step.reads[0])
        else:
            steps.append(step)
    return graph.with_steps(steps).substituted(sources) if sources else graph
