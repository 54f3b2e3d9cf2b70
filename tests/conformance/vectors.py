"""A vector's operands as arrays and types, and Android's rule for comparing a result."""

import numpy as np

from delegate.ir.tensors import Quantization, TensorType, format_shape

_DTYPES = {
    "BOOL": "bool",
    "BOOL8": "bool",
    "INT32": "int32",
    "UINT32": "uint32",
    "FLOAT16": "float16",
    "FLOAT32": "float32",
    "QUANT8_ASYMM": "uint8",
    "QUANT8_ASYMM_SIGNED": "int8",
    "QUANT8_SYMM": "int8",
    "QUANT8_SYMM_PER_CHANNEL": "int8",
    "QUANT16_ASYMM": "uint16",
    "QUANT16_SYMM": "int16",
}
# Absolute, then relative.
_FLOAT32 = (1e-5, 5 * 2**-23)
_FLOAT16 = (5 * 2**-10, 5 * 2**-10)
_INTEGER = (1, 0)
_EXACT = (0, 0)


class CaseError(Exception):
    """Why a case fails."""


def type_of(operand):
    """An int32 tensor gets no scale, since a bias's scale is implied by its op."""
    name = operand["type"].removeprefix("TENSOR_")
    if name not in _DTYPES:
        raise CaseError(f"the type {operand['type']} has no mapping")
    quantization = None
    if scales := operand.get("channel_scales"):
        quantization = Quantization(_float32(scales), (0,) * len(scales), operand["channel_axis"])
    elif name.startswith("QUANT") and operand.get("scale"):
        quantization = Quantization(_float32([operand["scale"]]), (operand.get("zero_point", 0),))
    return TensorType(np.dtype(_DTYPES[name]), tuple(operand["shape"]), quantization)


def array_of(operand):
    with np.errstate(over="ignore"):  # float16 variants share their numbers with float32 ones
        return np.array(operand["data"], type_of(operand).dtype).reshape(operand["shape"])


def mismatch(result, operand, relaxed):
    """How a result differs from an output operand, or None if it is within tolerance."""
    wanted = array_of({"data": [], **operand})
    if (result.dtype, result.shape) != (wanted.dtype, wanted.shape):
        return (
            f"is {result.dtype}{format_shape(result.shape)},"
            f" not {wanted.dtype}{format_shape(wanted.shape)}"
        )
    absolute, relative = _tolerance(wanted.dtype, relaxed)
    close = np.isclose(
        result.astype(float), wanted.astype(float), relative, absolute, equal_nan=True
    )
    if close.all():
        return None
    wrong = np.flatnonzero(~close)
    return (
        f"is wrong in {wrong.size} of {result.size} elements:"
        f" element {wrong[0]} is {result.flat[wrong[0]]!s}, not {wanted.flat[wrong[0]]!s}"
    )


def _tolerance(dtype, relaxed):
    if dtype.kind == "f":
        return _FLOAT16 if relaxed or dtype == np.float16 else _FLOAT32
    return _EXACT if dtype.kind == "b" else _INTEGER


def _float32(scales):
    return tuple(np.array(scales, np.float32).tolist())
