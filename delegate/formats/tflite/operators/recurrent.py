"""Rows for the LSTM family, RNN and SVDF."""

from collections.abc import Callable
from typing import Any, cast

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.tflite.schema import schema
from delegate.formats.tflite.source import Row, Source
from delegate.ir.tensors import Operand, Quantization
from delegate.kernels.recurrence import CellActivation
from delegate.ops import Op, lstm, recurrent

_CURVES = {
    schema.ActivationFunctionType.TANH: "TANH",
    schema.ActivationFunctionType.SIGN_BIT: "SIGN_BIT",
}
_ATTRIBUTES = {
    "asymmetricQuantizeInputs": "asymmetric_inputs",
    "cellClip": "cell_clip",
    "mergeOutputs": "merge_outputs",
    "projClip": "projection_clip",
    "timeMajor": "time_major",
}
_INTERMEDIATES = 5
"""The integer LSTM's: the sums of the four gates, and the hidden value."""


def _activation(s: Source) -> CellActivation:
    return cast(CellActivation, _CURVES.get(s.options.fusedActivationFunction) or s.activation)


def _attributes(s: Source) -> dict[str, Any]:
    given = _ATTRIBUTES.keys() & vars(s.options).keys()
    named = {_ATTRIBUTES[field]: getattr(s.options, field) for field in given}
    return {"activation": _activation(s), **named}


def _is_integer(s: Source) -> bool:
    x = s.input(0)
    return bool(x and x.is_quantized)


def _row(options: str, op: Callable[..., Op], *state: int) -> Row:
    def convert(s: Source) -> Op:
        attributes = _attributes(s)
        for position in state:
            s.update(position)
        return op(**attributes)

    return Row(options, convert)


def _lstm_row(options: str, op: Callable[..., Op]) -> Row:
    def convert(s: Source) -> Op:
        if getattr(s.options, "kernelType", None):
            raise UnsupportedError("only the FULL kernel of LSTM is supported, not BASIC")
        # Diagonal recurrent weights are told by their rank, as in LiteRT, and not by the option.
        attributes = _attributes(s) | (_integer_attributes(s) if _is_integer(s) else {})
        s.update(18)
        s.update(19)
        return op(**attributes)

    return Row(options, convert)


def _integer_attributes(s: Source) -> dict[str, Any]:
    if len(s.intermediates) != _INTERMEDIATES:
        raise UnsupportedError(
            f"an integer LSTM needs the {_INTERMEDIATES} intermediate tensors of the kernel with"
            f" 16-bit gates, but has {len(s.intermediates)}"
        )
    *gates, hidden = s.intermediates
    normalized = [gate for position, gate in enumerate(gates, 20) if s.input(position)]
    return {
        "gate_scales": tuple(_quantization(gate).scale for gate in normalized),
        "hidden_scale": _quantization(hidden).scale,
        "hidden_zero_point": _quantization(hidden).zero_point,
    }


def _quantization(intermediate: Operand) -> Quantization:
    quantization = intermediate.type.quantization
    if quantization is None or quantization.axis is not None:
        raise ModelError("an intermediate tensor must have one scale")
    return quantization


def _svdf(s: Source) -> Op:
    attributes = _attributes(s)
    s.update(4)
    return recurrent.Svdf(rank=s.options.rank, **attributes)


ROWS = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": _row(
        "BidirectionalSequenceLSTMOptions", lstm.BidirectionalLstm, 35, 36, 37, 38
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": _row(
        "BidirectionalSequenceRNNOptions", recurrent.BidirectionalRnn, 4, 8
    ),
    "LSTM": _lstm_row("LSTMOptions", lstm.Lstm),
    "RNN": _row("RNNOptions", recurrent.Rnn, 4),
    "SVDF": Row("SVDFOptions", _svdf),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm_row(
        "UnidirectionalSequenceLSTMOptions", lstm.SequenceLstm
    ),
    "UNIDIRECTIONAL_SEQUENCE_RNN": _row("SequenceRNNOptions", recurrent.SequenceRnn, 4),
}
