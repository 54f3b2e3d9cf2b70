"""Converters for the LSTM family, RNN and SVDF."""

from typing import Any

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.tflite.registry import builtin
from delegate.formats.tflite.source import Source
from delegate.ir.tensors import Operand, Quantization
from delegate.ops import Op, lstm, recurrent

_INTERMEDIATES = 5
"""The integer LSTM's: the sums of the four gates, and the hidden value."""


STATE_INPUTS = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": (35, 36, 37, 38),
    "BIDIRECTIONAL_SEQUENCE_RNN": (4, 8),
    "LSTM": (18, 19),
    "RNN": (4,),
    "SVDF": (4,),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (18, 19),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (4,),
}
"""The variable tensors that each operator writes to. Our op has their new values as more
outputs."""


def _stateful(op: type[Op], options: str) -> None:
    def more(source: Source) -> dict[str, Any]:
        if getattr(source.options, "kernelType", None):
            raise UnsupportedError("only the FULL kernel of LSTM is supported, not BASIC")
        x = source.input(0)
        is_integer = x is not None and x.is_quantized
        scales = _integer_attributes(source) if is_integer and hasattr(op, "gate_scales") else {}
        for position in STATE_INPUTS[op.name]:
            source.update(position)
        return scales

    builtin(op, options, more)


def _integer_attributes(source: Source) -> dict[str, Any]:
    if len(source.intermediates) != _INTERMEDIATES:
        raise UnsupportedError(
            f"an integer LSTM needs the {_INTERMEDIATES} intermediate tensors of the kernel with"
            f" 16-bit gates, but has {len(source.intermediates)}"
        )
    *gates, hidden = source.intermediates
    normalized = [gate for position, gate in enumerate(gates, 20) if source.input(position)]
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


_stateful(lstm.BidirectionalLstm, "BidirectionalSequenceLSTMOptions")
_stateful(lstm.Lstm, "LSTMOptions")
_stateful(lstm.SequenceLstm, "UnidirectionalSequenceLSTMOptions")
_stateful(recurrent.BidirectionalRnn, "BidirectionalSequenceRNNOptions")
_stateful(recurrent.Rnn, "RNNOptions")
_stateful(recurrent.SequenceRnn, "SequenceRNNOptions")
_stateful(recurrent.Svdf, "SVDFOptions")
