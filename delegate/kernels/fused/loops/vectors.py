"""A Numba type for 16 floats that stay in registers. Numba's own vectorizer keeps sums in memory.

LLVM maps it to whatever vectors the processor has. No function here checks an index.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

LANES = 16
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INDICES = ir.VectorType(ir.IntType(32), LANES)
_FLOAT_BYTES = 4


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


_VECTOR = VectorType()


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, _FLOATS)


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _FLOATS.as_pointer())


@intrinsic
def zeros(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return ir.Constant(_FLOATS, None)

    return _VECTOR(), generate


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """array[index : index + LANES]"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, array, *arguments), align=_FLOAT_BYTES)

    return _VECTOR(array, types.uint64), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """array[index : index + LANES] = vector"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, *arguments[:2])
        builder.store(arguments[2], address, align=_FLOAT_BYTES)

    return types.void(array, types.uint64, _VECTOR), generate


@intrinsic
def add_product(typing: Any, sums: Any, factor: Any, vector: Any) -> Any:
    """sums + factor * vector, rounded once or twice. The factor is a float or a vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, factors, values = arguments
        if factor != _VECTOR:
            unset = ir.Constant(_FLOATS, ir.Undefined)
            first = builder.insert_element(unset, factors, ir.IntType(32)(0))
            factors = builder.shuffle_vector(first, unset, ir.Constant(_INDICES, None))
        product = builder.fmul(factors, values, flags=["contract"])
        return builder.fadd(total, product, flags=["contract"])

    return _VECTOR(_VECTOR, _VECTOR if factor == _VECTOR else types.float32, _VECTOR), generate
