"""Changes the types of a graph's inputs and outputs, by dropping or adding conversions there."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ir.insertion import Insertion, Purpose
from delegate.ir.tensors import Operand, TensorType
from delegate.ops.base import Op
from delegate.ops.quantization import Dequantize, Quantize
from delegate.ops.unary import Cast
from delegate.rules.quantization.schemes import Scheme
from delegate.rules.registry import When
from delegate.rules.rewriter import rewritten


def with_float32_edges(graph: Graph) -> Graph:
    """For a float16 model, once it is legal."""

    def widens(step: Step) -> bool:
        is_cast = isinstance(step.definition, Cast) and step.reads[0].dtype.kind == "f"
        return is_cast and step.is_inserted_for(Purpose.WIDER_TYPE)

    return _without_conversions(graph, widens, at_inputs=True)


def with_integer_edges(graph: Graph) -> Graph:
    """Drops the QUANTIZE of each input and the DEQUANTIZE of each output."""

    def converts_floats(step: Step) -> bool:
        has_floats = any(x.dtype.kind == "f" for x in (*step.reads, *step.outputs))
        return isinstance(step.definition, Quantize | Dequantize) and has_floats

    def requantizes(step: Step) -> bool:
        return step.is_inserted_for(Purpose.KERNEL_QUANTIZATION)

    graph = rewritten(graph, When.INTEGER_EDGES)
    graph = _without_conversions(graph, converts_floats, at_inputs=True)
    # An output's scale is then free to be the one that its op gives.
    return _without_conversions(graph, requantizes, at_inputs=False)


def with_real_edges(graph: Graph, scheme: Scheme) -> Graph:
    """Gives each quantized input a QUANTIZE, and each quantized output a DEQUANTIZE."""

    def real(x: Value) -> Value:
        kind = TensorType(np.dtype(np.float32), x.shape)
        return Value(("real", x.key), Operand(kind, name=x.operand.name))

    def conversion(op: Op, x: Value, y: Value, beside: Step) -> Step:
        why = Insertion(Purpose.CONVERSION, (x.dtype, y.dtype))
        return Step(op, (x,), (y,), why, origins=beside.origins)

    inputs, outputs = list(graph.input_values), list(graph.output_values)
    before, after, inner = [], [], {}
    for position, x in enumerate(inputs[: len(graph.arguments)]):
        if x.operand.is_quantized and graph.readers(x) and not graph.is_output(x):
            inputs[position], inner[x.key] = real(x), _inner(x)
            before.append(conversion(scheme.conversion, real(x), x, graph.readers(x)[0]))
    for position, y in enumerate(outputs[: len(graph.results)]):
        if y.operand.is_quantized and (writer := graph.writer(y)):
            outputs[position] = real(y)
            if y.key not in inner:
                after.append(conversion(Dequantize(), y, real(y), writer))
            inner[y.key] = _inner(y)
    steps = [*before, *graph.steps, *after]
    return Graph.of(inputs, steps, outputs, graph.variables).substituted(inner)


def _inner(x: Value) -> Value:
    """A former input or output gives up its name."""
    return Value(x.key, replace(x.operand, name=f"{x.operand.name}_quantized"))


def _without_conversions(
    graph: Graph, is_conversion: Callable[[Step], bool], *, at_inputs: bool
) -> Graph:
    inputs = {x.key for x in graph.input_values}
    outputs = {x.key for x in graph.output_values}
    edges: dict[Hashable, Value] = {}
    kept = []
    for step in graph.steps:
        if not is_conversion(step) or step.reads[0].is_constant:
            kept.append(step)
            continue
        x = step.reads[0]
        y = step.outputs[0]
        is_only_use_of_input = x.key in inputs and len(graph.readers(x)) == 1
        is_only_an_output = (
            y.key in outputs and not graph.readers(y) and outputs.isdisjoint([x.key])
        )
        if at_inputs and is_only_use_of_input and outputs.isdisjoint([x.key, y.key]):
            edges[x.key] = edges[y.key] = Value(y.key, replace(y.operand, name=x.operand.name))
        elif is_only_an_output and x.key not in inputs and x.key not in edges:
            edges[x.key] = edges[y.key] = Value(x.key, replace(x.operand, name=y.operand.name))
        else:
            kept.append(step)
    return graph.with_steps(kept).substituted(edges)
