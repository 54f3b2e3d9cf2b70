"""Runs an op in another type or quantization, where LiteRT has no kernel for its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.insertion import Purpose
from delegate.ir.model import Operation
from delegate.ir.tensors import Quantization, TensorType
from delegate.ops import elementwise, layers, logic, unary
from delegate.ops.base import Op
from delegate.ops.quantization import Bitcast, Dequantize, Quantize
from delegate.ops.transformer import Norm
from delegate.rules import litert_operands
from delegate.rules.registry import legalizes

_WIDER = {"float16": "float32", "uint32": "int64"} | dict.fromkeys(
    ("bool", "int8", "uint8", "int16", "uint16"), "int32"
)
_INT16 = np.dtype(np.int16)
_ON_BITS = (elementwise.BitwiseXor, unary.Cast, Bitcast)


def _quantized(emit: Builder) -> list[Value]:
    return [x for x in (*emit.inputs, *emit.outputs) if x and x.operand.is_quantized]


@legalizes(Op, exact=False)
def with_litert_rounding(emit: Builder, *inputs: Value | None) -> Sequence[Value] | None:
    """TFLite has no rounding to even, so a tie may differ by a step."""
    if not emit.source.round_even:
        return None
    plain = replace(emit.source, round_even=False)
    return emit.several(plain, *inputs, like=[y.type for y in emit.outputs])


@legalizes(Op)
def narrow_parameters(emit: Builder, *inputs: Value | None) -> Sequence[Value] | None:
    """A bound past int32 means "to the end", and still does once it is clamped."""
    wide = litert_operands.wide_parameters(Operation(emit.source, inputs, emit.outputs))
    if not wide:
        return None

    def narrowed(x: Value) -> Value:
        x = emit(elementwise.Maximum(), x, x.like(1 - 2**31))
        return emit.cast(emit(elementwise.Minimum(), x, x.like(2**31 - 1)), np.int32)

    given = (narrowed(x) if x and i in wide else x for i, x in enumerate(inputs))
    return emit.several(emit.source, *given, like=[y.type for y in emit.outputs])


@legalizes(Op)
def widened(emit: Builder, *inputs: Value | None) -> Sequence[Value] | None:
    """Narrow integers wrap around as they are cast back, just as they would have."""
    given = [x for x in inputs if x]
    data = given[1:] if isinstance(emit.source, logic.SelectV2) else given
    kind = next((x.type.kind for x in (*data, *emit.outputs) if x.type.kind in _WIDER), None)
    if kind is None or isinstance(emit.source, _ON_BITS):
        return None

    def wide(x: Value) -> Value:
        if x.type.kind != kind or x not in data:
            return x
        if x.is_constant and kind == "float16" and x.operand.expected_size > 1024:
            return emit.insert(Purpose.FLOAT16_WEIGHTS, Dequantize(), x)[0]
        if x.is_constant:
            return emit.cast(x, _WIDER[kind])
        return emit.insert(
            Purpose.WIDER_TYPE, unary.Cast(), x, like=TensorType(np.dtype(_WIDER[kind]), ())
        )[0]

    keeps_type = not isinstance(emit.source, logic.Relation)
    types = [_WIDER[kind] if y.type.kind == kind and keeps_type else y.type for y in emit.outputs]
    results = emit.several(emit.source, *(x and wide(x) for x in inputs), like=types)
    return [
        x
        if x.dtype == y.dtype
        else emit.insert(Purpose.WIDER_TYPE, unary.Cast(), x, like=y.type)[0]
        for x, y in zip(results, emit.outputs, strict=True)
    ]


def _requantized(emit: Builder, x: Value, kind: TensorType) -> Value:
    if (x.dtype, x.type.quantization) == (kind.dtype, kind.quantization):
        return x
    if x.is_constant:
        return emit(Quantize(), x, like=kind)
    return emit.insert(Purpose.KERNEL_QUANTIZATION, Quantize(), x, like=kind)[0]


def _in_types(
    emit: Builder, inputs: Callable[[Value], TensorType], outputs: Callable[[Value], TensorType]
) -> list[Value]:
    """The op on its quantized operands in other types."""
    given = [
        _requantized(emit, x, inputs(x))
        if x and x.type.kind in ("qint8", "quint8", "qint16")
        else x
        for x in emit.inputs
    ]
    types = [outputs(y) if y.operand.is_quantized else y.type for y in emit.outputs]
    pairs = zip(emit.several(emit.source, *given, like=types), emit.outputs, strict=True)
    return [_requantized(emit, x, y.type) for x, y in pairs]


@legalizes(Op, exact=False)
def with_the_fixed_output(emit: Builder, *inputs: Value | None) -> Sequence[Value] | None:
    out = emit.outputs[0]
    if not out.operand.is_quantized:
        return None
    fixed = litert_operands.fixed_quantization(emit.source.name, out.dtype)
    if not fixed or fixed == out.type.quantization:
        return None
    if fixed.scale <= 1.01 * out.operand.quantization.scale:
        return _in_types(emit, lambda x: x.type, lambda y: replace(y.type, quantization=fixed))
    # The output's steps are finer than the prescribed ones. Those of 16 bits are finer still.
    wide = litert_operands.fixed_quantization(emit.source.name, _INT16)
    if out.dtype.itemsize > 1 or not litert_operands.takes(emit.source.name, "qint16"):
        return None
    return _in_types(emit, _in_16_bits, lambda y: TensorType(_INT16, (), wide))


def _in_16_bits(x: Value) -> TensorType:
    """A type that holds each value of an 8-bit tensor exactly."""
    return TensorType(_INT16, (), Quantization((x.operand.quantization.scale / 128,), (0,)))


@legalizes(Op, exact=False)
def quantized_alike(emit: Builder, *inputs: Value | None) -> Sequence[Value] | None:
    """A move gives the same whether it is rounded before or after. An average does not."""
    op = emit.source
    quantized = _quantized(emit)
    step = Operation(op, inputs, emit.outputs)
    is_alike = len({x.type.quantization for x in quantized}) < 2
    if is_alike or not litert_operands.keeps_quantization(step):
        return None
    out = quantized[-1].type
    if op.moves_data or op.all_inputs_are_data:
        return _in_types(emit, lambda x: out, lambda y: out)
    if quantized[0].operand.quantization.scale > quantized[-1].operand.quantization.scale:
        return None
    return _in_types(emit, lambda x: x.type, lambda y: quantized[0].type)


@legalizes(Op, exact=False)
def signed(emit: Builder, *inputs: Value | None) -> Sequence[Value] | None:
    def as_int8(x: Value) -> TensorType:
        if x.dtype != np.uint8:
            return x.type
        old = x.operand.quantization
        return TensorType(np.dtype(np.int8), (), Quantization(old.scales, (old.zero_point - 128,)))

    has_unsigned = any(x.type.kind == "quint8" for x in _quantized(emit))
    is_conversion = isinstance(emit.source, Quantize | Dequantize)
    return _in_types(emit, as_int8, as_int8) if has_unsigned and not is_conversion else None


@legalizes(Op, exact=False)
def in_float(emit: Builder, *inputs: Value | None) -> Sequence[Value] | None:
    op = emit.source
    if not _quantized(emit) or op.reads_stored_values or isinstance(op, Quantize | Dequantize):
        return None

    def real(position: int, x: Value) -> Value:
        if isinstance(op, layers.Weighted) and position == 2 and x.dtype.kind != "f":
            image, weights = (y.operand.quantization for y in inputs[:2] if y)
            return emit.constant(
                x.need("a bias") * np.multiply(weights.scales, image.scale), "float32"
            )
        is_scaled_bias = isinstance(op, Norm) and x.dtype == np.int32
        return emit(Dequantize(), x) if x.operand.is_quantized or is_scaled_bias else x

    types = ["float32" if y.operand.is_quantized else y.type for y in emit.outputs]
    results = emit.several(op, *(x and real(i, x) for i, x in enumerate(inputs)), like=types)
    pairs = zip(results, emit.outputs, strict=True)
    return [emit(Quantize(), x, like=y.type) if y.operand.is_quantized else x for x, y in pairs]
