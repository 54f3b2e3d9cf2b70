"""Recurrent layers and the Fourier transform."""

from typing import Any

import numpy as np

from delegate.errors import UnsupportedError
from delegate.formats.onnx.writing.emitter import DraftTensor, Emitter
from delegate.formats.onnx.writing.forms.registry import writes
from delegate.graph.value import Value
from delegate.ops.sequences import GeneralLstm, Gru, Sequential
from delegate.ops.signal import Dft

_LAYERS = {"GENERAL_RNN": "RNN", "GRU": "GRU", "GENERAL_LSTM": "LSTM"}
_FACTORS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), 0),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), 1),
    **dict.fromkeys(("Affine", "ScaledTanh", "HardSigmoid"), 2),
}
"""How many of alpha and beta each activation takes."""
_ACTIVATIONS = {name.lower(): name for name in _FACTORS}


@writes(*_LAYERS)
def recurrent_layer(
    onnx: Emitter,
    op: Sequential,
    x: Value,
    weights: Value,
    matrix: Value,
    bias: Value,
    matrix_bias: Value,
    lengths: Value | None,
    *rest: Value,
) -> list[DraftTensor]:
    """ONNX's operands have one more axis, for the direction."""
    if not isinstance(size := matrix.shape[1], int):
        raise UnsupportedError(f"ONNX's {_LAYERS[op.name]} needs a known number of units")
    inputs = [
        onnx.real(x),
        onnx.unsqueezed(weights, 0),
        onnx.unsqueezed(matrix, 0),
        _in_one_row(onnx, bias, matrix_bias),
        onnx.cast(lengths, np.int32) if lengths else None,
        *(onnx.unsqueezed(state, 0) for state in rest[: op.states]),
    ]
    for peepholes in rest[op.states :]:
        if peepholes.data is None or peepholes.data.any():
            inputs.append(_in_one_row(onnx, peepholes))
    outputs = [None] * (1 + op.states)
    y, *last = onnx.several(_LAYERS[op.name], inputs, outputs, hidden_size=size, **_attributes(op))
    return [onnx("Squeeze", y, onnx.ints([1])), *(onnx("Squeeze", h, onnx.ints([0])) for h in last)]


def _in_one_row(onnx: Emitter, *parts: Value) -> DraftTensor:
    if all(x.is_constant for x in parts):
        return onnx.constant(
            np.concatenate([x.need("it") for x in parts]).reshape(1, -1), parts[0].dtype
        )
    return onnx("Reshape", onnx("Concat", *parts, axis=0), onnx.ints([1, -1]))


def _attributes(op: Sequential) -> dict[str, Any]:
    if lacking := [name for name in op.activations if name not in _ACTIVATIONS]:
        raise UnsupportedError(f"ONNX's {_LAYERS[op.name]} has no activation {lacking[0]}")
    names = [_ACTIVATIONS[name] for name in op.activations]
    attributes = {
        "direction": "reverse" if op.backward else "forward",
        "activations": names if op.activations != op.usual_activations else None,
        "activation_alpha": [a for n, a in zip(names, op.alphas, strict=True) if _FACTORS[n] > 0],
        "activation_beta": [b for n, b in zip(names, op.betas, strict=True) if _FACTORS[n] > 1],
        "clip": op.clip,
        "linear_before_reset": int(isinstance(op, Gru) and op.linear_before_reset),
        "input_forget": int(isinstance(op, GeneralLstm) and op.coupled),
    }
    return {name: value for name, value in attributes.items() if value}


@writes("DFT")
def fourier(
    onnx: Emitter, op: Dft, x: Value, axis: Value, length: Value | None = None
) -> DraftTensor:
    along = onnx.ints(axis) if not axis.rank else onnx.cast(onnx.scalar(axis), np.int64)
    points = length and onnx.scalar(length)
    return onnx("DFT", x, points, along, inverse=int(op.inverse), onesided=int(op.onesided))
