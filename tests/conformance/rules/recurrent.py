"""Recurrent operations. Ours give the state after the output, and always give it."""

import numpy as np

from delegate.ir.tensors import Operand, Quantization, TensorType
from tests.conformance.rules.tensors import ACTIVATIONS


def rnn(emit, *inputs):
    *tensors, activation = inputs
    out, state = emit("RNN", *tensors, activation=ACTIVATIONS[activation])
    return [state, out]


def sequence_rnn(emit, *inputs):
    *tensors, activation, time_major = inputs
    attributes = {"activation": ACTIVATIONS[activation], "time_major": bool(time_major)}
    return emit("UNIDIRECTIONAL_SEQUENCE_RNN", *tensors, **attributes)[: len(emit.declared)]


def bidirectional_rnn(emit, *inputs):
    *tensors, activation, time_major, merge = inputs
    attributes = {"activation": ACTIVATIONS[activation], "time_major": time_major}
    results = emit("BIDIRECTIONAL_SEQUENCE_RNN", *tensors, merge_outputs=merge, **attributes)
    return results[: len(emit.declared)]


def svdf(emit, *inputs):
    *tensors, rank, activation = inputs
    attributes = {"rank": rank, "activation": ACTIVATIONS[activation], "shift_after": True}
    out, state = emit("SVDF", *tensors, **attributes)
    return [state, out]


def _cell(activation, cell_clip, projection_clip):
    clips = {"cell_clip": cell_clip, "projection_clip": projection_clip}
    return {"activation": ACTIVATIONS[activation], **clips}


def lstm(emit, *inputs):
    """The first output is a scratch buffer."""
    out, state, cell = emit("LSTM", *inputs[:20], *inputs[23:], **_cell(*inputs[20:23]))
    return [None, state, cell, out]


def sequence_lstm(emit, *inputs):
    attributes = {**_cell(*inputs[20:23]), "time_major": inputs[23]}
    results = emit("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs[:20], *inputs[24:], **attributes)
    return results[: len(emit.declared)]


def bidirectional_lstm(emit, *inputs):
    attributes = {**_cell(*inputs[48:51]), "merge_outputs": inputs[51], "time_major": inputs[52]}
    results = emit("BIDIRECTIONAL_SEQUENCE_LSTM", *inputs[:48], *inputs[53:], **attributes)
    return results[: len(emit.declared)]


def quantized_lstm(emit, *inputs):
    tensors, norms = list(inputs[:24]), inputs[20:24]
    cell_clip, projection_clip, *scales, hidden_zero_point, hidden_scale = inputs[24:]
    if tensors[16] is None:  # Android passes the stored hidden value on, whatever its scale
        scale = tensors[18].quantization.scale / hidden_scale
        identity = np.eye(tensors[4].shape[0], dtype=np.int8)
        tensors[16] = Operand.constant(identity, Quantization((scale,), (0,)))
    out, state, cell = emit(
        "LSTM",
        *tensors,
        cell_clip=cell_clip,
        projection_clip=projection_clip,
        gate_scales=tuple(scale for scale, norm in zip(scales, norms, strict=True) if norm),
        hidden_scale=hidden_scale,
        hidden_zero_point=hidden_zero_point,
    )
    return [state, cell, out]


def _fixed_point(fraction_bits):
    return [TensorType(np.dtype(np.int16), (), Quantization((2.0**-fraction_bits,), (0,)))]


def quantized_16bit_lstm(emit, x, *inputs):
    """The gates' sums have 12 fraction bits, and their values 15."""
    *parameters, cell, previous = inputs
    both = emit("CONCATENATION", x, previous, axis=1)

    def gate(index, function):
        weights, recurrent, bias = parameters[index::4]
        # Android puts the recurrent weights first, although it puts the input first in `both`.
        weights = emit("CONCATENATION", recurrent, weights, axis=1)
        sums = emit("FULLY_CONNECTED", both, weights, bias, to=_fixed_point(12))
        return emit(function, sums, to=_fixed_point(15))

    admit, keep, update, show = map(gate, range(4), ("LOGISTIC", "LOGISTIC", "TANH", "LOGISTIC"))
    added = emit("MUL", admit, update, to=[cell.type])
    cell = emit("ADD", emit("MUL", cell, keep), added, to=emit.declared[:1])
    return [cell, emit("MUL", show, emit("TANH", cell, to=_fixed_point(15)), to=emit.declared[1:])]


RULES = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": bidirectional_lstm,
    "BIDIRECTIONAL_SEQUENCE_RNN": bidirectional_rnn,
    "LSTM": lstm,
    "QUANTIZED_16BIT_LSTM": quantized_16bit_lstm,
    "QUANTIZED_LSTM": quantized_lstm,
    "RNN": rnn,
    "SVDF": svdf,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": sequence_lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": sequence_rnn,
}
