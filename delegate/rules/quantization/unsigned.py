"""Moves the signed tensors of a quantized graph to unsigned types, which hold the same values."""

from dataclasses import replace

import numpy as np

from delegate.graph.graph import Graph, Step
from delegate.graph.host.base import HostOp
from delegate.graph.value import Value
from delegate.ir.insertion import Insertion, Purpose
from delegate.ops.layers import Weighted
from delegate.rules.lowerings.signedness import converted_operand, is_affected
from delegate.rules.quantization.schemes import QDQ

_SIGNED = frozenset(["qint8", "qint16"])


def with_unsigned_tensors(graph: Graph) -> Graph | None:
    """For QDQ groups. The inputs, the outputs and the layers' weights keep their types.

    None if no tensor is signed, or if some operation has no such form.
    """
    if not any(is_affected(step, _SIGNED) for step in graph.steps):
        return None
    steps = [
        _conversion(x, _unsigned(x), graph.readers(x)[0])
        for x in graph.input_values
        if x.type.kind in _SIGNED and graph.readers(x)
    ]
    for step in graph.steps:
        new = _on_unsigned(step) if is_affected(step, _SIGNED) else step
        if new is None:
            return None
        steps.append(new)
        signed_outputs = (y for y in step.outputs if graph.is_output(y) and y.type.kind in _SIGNED)
        steps += (_conversion(_unsigned(y), y, step) for y in signed_outputs)
    return graph.with_steps(steps)


def _unsigned(x: Value) -> Value:
    if x.type.kind not in _SIGNED:
        return x
    return Value(("unsigned", x.key), converted_operand(x.operand, _SIGNED))


def _conversion(x: Value, y: Value, beside: Step) -> Step:
    why = Insertion(Purpose.CONVERSION, (x.dtype, y.dtype))
    return Step(QDQ.conversion, (x,), (y,), why, origins=beside.origins)


def _on_unsigned(step: Step) -> Step | None:
    op = step.definition
    if isinstance(op, HostOp) or op.reads_stored_values:
        return None
    inputs = [x and _unsigned(x) for x in step.inputs]
    if isinstance(op, Weighted):
        inputs[1:] = (x and _with_a_narrow_bias(x) for x in step.inputs[1:])
        if any(x and x.dtype == np.int64 for x in inputs[2:3]):
            return None
    if step.outputs[0].operand.is_quantized:
        op = QDQ.integer_op(step)
    outputs = tuple(map(_unsigned, step.outputs))
    return replace(step, definition=op, inputs=tuple(inputs), outputs=outputs)


def _with_a_narrow_bias(x: Value) -> Value:
    """int16 activations have an int64 bias in TFLite, and uint16 ones can have only int32."""
    if x.data is None or x.dtype != np.int64:
        return x
    narrow = x.data.astype(QDQ.wide_bias)
    if not np.array_equal(narrow, x.data):
        return x
    kind = replace(x.type, dtype=QDQ.wide_bias)
    return Value(("narrow", x.key), replace(x.operand, type=kind, data=narrow))
