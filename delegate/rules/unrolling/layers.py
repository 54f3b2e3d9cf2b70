"""Unrolls the recurrent ops: ONNX's, and TFLite's with float or quantized weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from delegate.errors import UnsupportedError
from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.tensors import Array, Operand
from delegate.kernels.recurrence import real_values
from delegate.ops import lstm, sequences
from delegate.ops.joining import Pack
from delegate.ops.logic import Less
from delegate.ops.rearranging import Reverse
from delegate.ops.recurrent_base import Direction, Recurrent
from delegate.ops.splitting import Unpack
from delegate.rules.legalizations.recurrent import FUNCTIONS
from delegate.rules.unrolling.cells import (
    GateFunction,
    UnrolledCell,
    UnrolledGru,
    UnrolledLstm,
    dense,
)
from delegate.rules.unrolling.unroller import Unroller, role_of

_ONNX_GATES = ("input", "output", "forget")


@dataclass(frozen=True)
class _Pass:
    """One direction of a layer."""

    cell: UnrolledCell
    x: Value
    state: Sequence[Value]
    time_axis: int | None
    """None for an op that takes one frame."""
    backward: bool
    lengths: Value | None = None


def frames_of(step: Step) -> dims.Dim:
    axis = _time_axis(step)
    return 1 if axis is None else step.reads[0].shape[axis]


def unroll_layer(unroller: Unroller, graph: Graph, step: Step) -> Sequence[Value]:
    """Gives the step's outputs."""
    op = step.definition
    if not all(dims.is_static(x.shape) for x in step.reads):
        raise UnsupportedError("its shapes are not fixed; give --shape")
    if isinstance(op, sequences.Sequential):
        x, lengths = step.reads[0], step.inputs[5]
        state = [state for state in step.inputs[6 : 6 + op.states] if state]
        only = _Pass(_onnx_cell(op, step), x, state, 0, op.backward, lengths)
        return _unroll_pass(unroller, graph, only)

    assert isinstance(op, Recurrent)
    outputs, states = list[Value](), list[Value]()
    for way in op.directions([x and x.operand for x in step.inputs]):
        if len(way.sequences) > 1:
            raise UnsupportedError("it has an auxiliary input")
        x, *state = (step.inputs[i] for i in (*way.sequences, *way.state))  # type: ignore[assignment]
        one = _Pass(_tflite_cell(op, step, way), x, state, _time_axis(step), way.backward)
        y, *last = _unroll_pass(unroller, graph, one)
        outputs.append(y)
        states += last
    if len(outputs) > op.output_count:
        outputs = list(unroller.once(lambda emit, *both: [emit.concat(both, -1)], *outputs))
    return [*outputs, *states]


def _time_axis(step: Step) -> int | None:
    op = step.definition
    if not isinstance(op, Recurrent) or op.is_time_major:
        return 0
    return None if op.input_rank == 2 else 1


def _unroll_pass(unroller: Unroller, graph: Graph, layer: _Pass) -> list[Value]:
    """The output of every frame, and the last state."""
    x, is_reversed = _before_reversal(graph, layer)
    frames = list(unroller.once(partial(_fed_frames, layer), x))
    if is_reversed:
        frames.reverse()
    batch = frames[0].shape[0]
    state = [_reshaped(unroller, each, (batch, -1)) for each in layer.state]
    first_state = state
    if layer.lengths:
        masks = unroller.once(partial(_masks, len(frames)), layer.lengths)
        given = [[*pair] for pair in zip(masks, frames, strict=True)]
        body = unroller.body(partial(_masked_step, layer.cell), *given[0], *state)
    else:
        given = [[fed] for fed in frames]
        body = unroller.body(layer.cell.step, *given[0], *state)
    unroller.need_room(len(frames) * len(body.graph.steps))

    rows = {}
    for time in sorted(range(len(frames)), reverse=layer.backward):
        results = unroller.call(body, [*given[time], *state])
        rows[time], state = results[0], results[-len(state) :]
    for first, last in zip(first_state, state, strict=True):
        unroller.first_values[first.key] = role_of(last.key)
    if layer.lengths:  # the last state of an empty sequence is 0
        state = [unroller.once(lambda _, a, b: [a * b], last, masks[0])[0] for last in state]

    y = rows[0]
    if (axis := layer.time_axis) is not None:
        ordered = (rows[time] for time in range(len(frames)))
        (y,) = unroller.once(lambda emit, *parts: [emit(Pack(axis=axis), *parts)], *ordered)
    pairs = zip(state, layer.state, strict=True)
    return [y, *(_reshaped(unroller, last, first.shape) for last, first in pairs)]


def _before_reversal(graph: Graph, layer: _Pass) -> tuple[Value, bool]:
    """Frames are read one by one, so a sequence need not be reversed first."""
    writer = graph.writer(layer.x)
    is_reversal = writer and isinstance(writer.definition, Reverse)
    if writer and is_reversal and writer.reads[1].values == [layer.time_axis]:
        return writer.reads[0], True
    return layer.x, False


def _reshaped(unroller: Unroller, x: Value, shape: dims.Shape) -> Value:
    if x.rank == len(shape) and x.shape[0] == shape[0] and shape[1:] in ((-1,), x.shape[1:]):
        return x
    return unroller.once(lambda emit, x: [emit.reshape(x, shape)], x)[0]


def _fed_frames(layer: _Pass, emit: Builder, x: Value) -> Sequence[Value]:
    """The input's part of each frame's sums, from one product."""
    fed = dense(emit, emit.reshape(x, (-1, x.shape[-1])), layer.cell.weights, layer.cell.bias)
    if layer.time_axis is None or x.shape[layer.time_axis] == 1:
        return [fed]
    (count,) = dims.static([x.shape[layer.time_axis]])
    axis, outer = layer.time_axis, x.shape[:2]
    if outer == (count, 1):  # some chips cannot split the first axis
        axis, outer = 1, (1, count)
    fed = emit.reshape(fed, (*outer, fed.shape[1]))
    return emit.several(Unpack(axis=axis, count=count), fed, like=[fed.type] * count)


def _masks(count: int, emit: Builder, lengths: Value) -> Sequence[Value]:
    """For each frame, a column with 1 for the sequences that reach it and 0 for the rest."""
    times = emit.constant(np.arange(count).reshape(-1, 1, 1), lengths.dtype)
    live = emit.cast(emit(Less(), times, emit.unsqueeze(lengths, [1]), like=bool), np.float32)
    return emit.several(Unpack(count=count), live, like=[live.type] * count)


def _masked_step(
    cell: UnrolledCell, emit: Builder, live: Value, fed: Value, *state: Value
) -> list[Value]:
    """The output, and then the state. Past a sequence's end they are 0 and as they were."""
    new = cell.step(emit, fed, *state)
    kept = [old + live * (after - old) for old, after in zip(state, new, strict=True)]
    return [live * new[0], *kept]


def _constant(x: Operand | Value | None) -> Array:
    operand = x.operand if isinstance(x, Value) else x
    if operand is None or operand.data is None:
        raise UnsupportedError("its weights are not constants")
    return real_values(operand)


def _function(name: str, alpha: float = 0, beta: float = 0) -> GateFunction:
    if name not in FUNCTIONS:
        raise UnsupportedError(f"its activation {name} has no form in ordinary operations")
    return GateFunction(name, alpha, beta)


def _onnx_cell(op: sequences.Sequential, step: Step) -> UnrolledCell:
    weights, recurrent, bias, recurrent_bias = map(_constant, step.inputs[1:5])
    named = zip(op.activations, op.alphas, op.betas, strict=True)
    functions = [replace(_function(*each), clip=op.clip) for each in named]
    size = recurrent.shape[1]
    if isinstance(op, sequences.Gru):
        return UnrolledGru(
            weights=weights,
            bias=bias + np.pad(recurrent_bias[: 2 * size], (0, size)),
            recurrent=recurrent,
            gate=functions[0],
            activation=functions[1],
            candidate_bias=recurrent_bias[2 * size :],
            linear_before_reset=op.linear_before_reset,
        )
    bias = bias + recurrent_bias
    if not isinstance(op, sequences.GeneralLstm):
        return UnrolledCell(
            weights=weights, bias=bias, recurrent=recurrent, activation=functions[0]
        )
    gates = _ONNX_GATES[:2] if op.coupled else _ONNX_GATES
    rows = np.r_[: len(gates) * size, 3 * size : 4 * size]
    peepholes = _constant(step.inputs[8])
    return UnrolledLstm(
        weights=weights[rows],
        bias=bias[rows],
        recurrent=recurrent[rows],
        gates=gates,
        gate=functions[0],
        activation=functions[1],
        output_activation=replace(functions[2], clip=None),
        peepholes=dict(zip(_ONNX_GATES, peepholes, strict=True)) if peepholes.any() else {},
    )


def _tflite_cell(op: Recurrent, step: Step, way: Direction) -> UnrolledCell:
    activation = _function(op.activation.lower())
    if not isinstance(op, lstm.Lstm | lstm.SequenceLstm | lstm.BidirectionalLstm):
        weights, recurrent, bias = map(_constant, step.inputs[way.weights : way.weights + 3])
        return UnrolledCell(weights=weights, bias=bias, recurrent=recurrent, activation=activation)
    stored = op.weights([x and x.operand for x in step.inputs], way)
    if stored.gates[0].norm:
        raise UnsupportedError("it normalizes its gates")
    gates = sorted(stored.gates, key=lambda gate: gate.name == "cell")
    matrices = [_constant(gate.recurrent) for gate in gates]
    return UnrolledLstm(
        weights=np.concatenate([_constant(gate.weights[0]) for gate in gates]),
        bias=np.concatenate([_constant(gate.bias) for gate in gates]),
        recurrent=np.concatenate([np.diag(each) if each.ndim == 1 else each for each in matrices]),
        gates=[gate.name for gate in gates[:-1]],
        gate=GateFunction("sigmoid"),
        activation=activation,
        output_activation=activation,
        peepholes={gate.name: _constant(gate.peephole) for gate in gates if gate.peephole},
        cell_clip=op.cell_clip,
        projection=_constant(stored.projection) if stored.projection else None,
        projection_bias=_constant(stored.projection_bias) if stored.projection_bias else None,
        projection_clip=op.projection_clip,
    )
