"""Operations that round real values to a grid, and give real values."""

from delegate.errors import OpError
from delegate.formats.nnef.operations.elementwise import aligned, clamp, log2, rounded
from delegate.formats.nnef.operations.registry import operation
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ops import unary
from delegate.ops.elementwise import Pow


def code_range(bits: int, signed: bool = False, symmetric: bool = False) -> tuple[int, int]:
    """The lowest and the highest stored value."""
    fewest_bits = 2 if signed and symmetric else 1
    if not fewest_bits <= bits <= 64:
        raise OpError(f"a quantizer cannot have {bits} bits")
    if not signed:
        return 0, 2**bits - 1
    highest = 2 ** (bits - 1) - 1
    lowest = -highest if symmetric else -highest - 1
    return lowest, highest


@operation("linear_quantize")
@operation("min_max_linear_quantize")
def min_max_linear_quantize(
    emit: Builder, *operands: Value, bits: int, signed: bool = False, symmetric: bool = False
) -> Value:
    x, low, high = aligned(emit, *operands)
    first, last = code_range(bits, signed, symmetric)
    steps = float(last - first)
    codes = rounded(emit, (clamp(emit, x, low, high) - low) / (high - low) * steps)
    return codes / steps * (high - low) + low


@operation("zero_point_linear_quantize")
def zero_point_linear_quantize(
    emit: Builder, *operands: Value, bits: int, signed: bool, symmetric: bool
) -> Value:
    x, zero_point, scale = aligned(emit, *operands)
    zero = emit.cast(zero_point, x.dtype)
    first, last = (x.like(float(code)) for code in code_range(bits, signed, symmetric))
    return (clamp(emit, rounded(emit, x / scale) + zero, first, last) - zero) * scale


@operation("logarithmic_quantize")
def logarithmic_quantize(emit: Builder, x: Value, most: Value, *, bits: int) -> Value:
    top = emit(unary.Ceil(), log2(emit, most))
    power = clamp(emit, log2(emit, emit(unary.Abs(), x)), top - float(code_range(bits)[1]), top)
    size = emit(Pow(), x.like(2), rounded(emit, power))
    sign, size = aligned(emit, emit(unary.Sign(), x), size)
    return sign * size
