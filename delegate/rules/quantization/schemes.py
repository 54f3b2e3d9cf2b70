"""The integer types that a file format allows an operation, and what it demands of them."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Literal

import numpy as np

from delegate.graph.graph import Step
from delegate.graph.value import Value
from delegate.ir.tensors import DType, Operand, Quantization, TensorType
from delegate.ops.base import Op
from delegate.ops.layers import Weighted
from delegate.ops.quantization import Quantize
from delegate.rules import litert_operands

Precision = Literal["int8", "uint8", "int16", "uint16", "dynamic range", "float16", "float32"]
WeightType = Literal["int8", "uint8", "int4"]
NARROW = ("int8", "uint8")
WIDE = ("int16", "uint16")
INTEGERS = (*NARROW, *WIDE)
_NEVER_IN_INTEGERS = ("DETECTION_POSTPROCESS", "QUANTIZE", "ONE_HOT")
_ANY_QUANTIZATION = Quantization((1.0,), (0,))


def is_float32(x: Value | None) -> bool:
    return x is not None and x.type.kind == "float32"


class Scheme(ABC):
    wide_precisions: tuple[Precision, ...]
    wide_bias: DType
    """The type of a layer's bias beside 16-bit activations."""
    conversion: Op
    """The op that gives a tensor an integer type."""
    adds_in_pairs: bool
    """Whether a runtime adds each two neighbouring products of bytes in 16 bits, and saturates.
    ONNX Runtime does on x86 processors without VNNI."""
    fuses_activations: bool
    """If not, an activation is a node of its own, unless its tensor's range does the clamping."""

    def can_take(self, step: Step, precision: str) -> bool:
        """Whether the format has the float operation in that integer type."""
        if not any(map(is_float32, step.reads)) or all(x.is_constant for x in step.reads):
            return False
        op = step.definition
        if isinstance(op, Weighted) and not all(x.is_constant for x in step.reads[1:3]):
            return False
        if op.reads_stored_values or step.op in _NEVER_IN_INTEGERS:
            return False
        return self._has_kernel(step, precision)

    @abstractmethod
    def _has_kernel(self, step: Step, precision: str) -> bool: ...

    @abstractmethod
    def integer_op(self, step: Step) -> Op:
        """What the step's op becomes on integers."""

    @abstractmethod
    def weight_types(self, precision: str) -> tuple[WeightType, ...]:
        """For a layer with such activations, the most accurate first."""

    @abstractmethod
    def fixed_quantization(self, op: str, dtype: DType) -> Quantization | None:
        """That of the op's output, if it is not calibration's to choose."""


class _LiteRtScheme(Scheme):
    """LiteRT's kernels and its quantization specification."""

    wide_precisions = ("int16",)
    wide_bias = np.dtype(np.int64)
    conversion = Quantize()
    adds_in_pairs = False
    fuses_activations = True

    def _has_kernel(self, step: Step, precision: str) -> bool:
        return litert_operands.takes(step.op, f"q{precision}")

    def integer_op(self, step: Step) -> Op:
        return step.definition

    def weight_types(self, precision: str) -> tuple[WeightType, ...]:
        if precision not in INTEGERS:
            return ("int8",)
        return ("uint8",) if precision == "uint8" else ("int8", "int4")

    def fixed_quantization(self, op: str, dtype: DType) -> Quantization | None:
        return litert_operands.fixed_quantization(op, dtype)


class _QdqScheme(Scheme):
    """ONNX's groups: a float op between DequantizeLinear and QuantizeLinear, which rounds once."""

    wide_precisions = ("uint16", "int16")
    wide_bias = np.dtype(np.int32)
    conversion = Quantize(round_even=True)
    adds_in_pairs = True
    fuses_activations = False

    def _has_kernel(self, step: Step, precision: str) -> bool:
        """Any op can be written so. One is, if our reader fuses that group again."""
        if not isinstance(step.definition, Op) or not is_float32(step.outputs[0]):
            return False
        if isinstance(step.definition, Weighted):
            return litert_operands.takes(step.op, "qint8")

        def in_integers(x: Value) -> Operand:
            if not is_float32(x):
                return x.operand
            return Operand(TensorType(np.dtype(precision), x.shape, _ANY_QUANTIZATION))

        inputs = [x and in_integers(x) for x in step.inputs]
        return not self.integer_op(step).refusal(inputs, list(map(in_integers, step.outputs)))

    def integer_op(self, step: Step) -> Op:
        op = step.definition
        only_copies = op.moves_data or len(step.outputs) > 1 or step.op == "CONCATENATION"
        return op if only_copies else replace(op, round_even=True)

    def weight_types(self, precision: str) -> tuple[WeightType, ...]:
        return ("int8", "uint8", "int4") if precision in INTEGERS else ("int8",)

    def fixed_quantization(self, op: str, dtype: DType) -> Quantization | None:
        """ONNX prescribes none. But chips compute these curves over their whole range."""
        if op not in ("LOGISTIC", "SOFTMAX", "TANH"):
            return None
        if dtype != np.uint16:
            return litert_operands.fixed_quantization(op, dtype)
        if op == "TANH":
            return Quantization((2.0**-15,), (2**15,))
        return Quantization((2.0**-16,), (0,))


LITERT: Scheme = _LiteRtScheme()
QDQ: Scheme = _QdqScheme()
