"""Puts 8-bit and 16-bit tensors that have one scale into the only signedness that a device has.

If a device has only one of int8 and uint8, each 8-bit tensor with one scale is sent in that type,
with its stored values and zero point moved by 128. The host converts a partition's inputs and
outputs. Per-channel weights stay signed, so a chip that takes them beside uint8 activations is
described by `signedness = "unsigned"`, with int8 left in its `dtypes`.

- AVERAGE_POOL_2D (unless its window is odd and unpadded), L2_NORMALIZATION, a CONCATENATION that
  rescales: Marked: up to 1 step off.
- RESIZE_BILINEAR: int8 places samples in fixed point, and uint8 in float. If the places are equal,
  as for a factor of 2, 4 or 8, marked: up to 1 step off. Otherwise on the CPU.
- BITCAST, CAST, WHERE; an EMBEDDING_LOOKUP that dequantizes a table whose uint8 zero point is 0: on
  the CPU: they work on stored values.
- Those with a kernel for one type only, such as BATCH_MATMUL and integer LSTMs: on the CPU.
- All others: exact.

16-bit tensors move by 32,768, if a device has only one of int16 and uint16. A chip that needs a
zero point of 0 in int16 takes only the uint16 tensors whose zero point is 32,768, and refuses the
rest by the zero point that it is sent. SOFTMAX in int16 has one fixed output quantization.
"""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from delegate.device.protocol import DeviceInfo
from delegate.graph.value import Value
from delegate.ir.layout import OTHER_SIGNEDNESS, flipped
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import Operand, Quantization, TensorType
from delegate.kernels.linear import is_signed_in_disguise
from delegate.kernels.resize import Sampling
from delegate.ops.indexing import EmbeddingLookup
from delegate.ops.joining import Concatenation
from delegate.ops.normalization import L2Normalization
from delegate.ops.pooling import AveragePool2D
from delegate.ops.resize import ResizeBilinear

_LACKING = {"signed": "quint", "unsigned": "qint"}
_LONGEST_COMPARED = 2**16


def lacking_kinds(info: DeviceInfo) -> frozenset[str]:
    traits = {8: info.signedness, 16: info.signedness16}
    return frozenset(f"{_LACKING[only]}{bits}" for bits, only in traits.items() if only != "any")


def converted(model: AcceleratorModel, lacking: Set[str]) -> AcceleratorModel:
    return replace(model, operands=tuple(converted_operand(o, lacking) for o in model.operands))


def is_affected(step: Operation[Value], lacking: Set[str]) -> bool:
    return any(x and x.type.kind in lacking for x in (*step.inputs, *step.outputs))


def taken(step: Operation[Value], lacking: Set[str]) -> str:
    """In words, what the device has in place of the first type that an affected step loses."""
    dtype = next(x.dtype for x in (*step.reads, *step.outputs) if x.type.kind in lacking)
    return f"{'signed' if dtype.kind == 'u' else 'unsigned'} {8 * dtype.itemsize}-bit tensors"


def obstacle(step: Operation[Value], lacking: Set[str]) -> str | None:
    """Why an affected step cannot be done in the other type, if it cannot."""
    if step.definition.reads_stored_values:
        return f"{step.op} works on stored values, which a conversion would change"
    if isinstance(step.definition, ResizeBilinear) and not _has_the_same_samples(
        step.definition, step
    ):
        return "at these sizes, RESIZE_BILINEAR samples int8 and uint8 images in different places"
    inputs = [x and converted_operand(x.operand, lacking) for x in step.inputs]
    if isinstance(step.definition, EmbeddingLookup) and not step.outputs[0].operand.is_quantized:
        tables = (x.type for x in (step.inputs[0], inputs[0]) if x)
        if any(map(is_signed_in_disguise, tables)):
            return "a uint8 table with a zero point of 0 is read as int8, so it cannot be converted"
    return step.definition.refusal(
        inputs, [converted_operand(x.operand, lacking) for x in step.outputs]
    )


def difference(step: Operation[Value]) -> str | None:
    """How an affected step's results differ in the other type, if they do."""
    op = step.definition
    out = step.outputs[0].type
    if op.round_even:
        return None
    if isinstance(op, AveragePool2D):
        differs = op.padding != "VALID" or op.size[0] * op.size[1] % 2 == 0  # else there is no tie
    elif isinstance(op, Concatenation):
        differs = any(x and x.type.quantization != out.quantization for x in step.inputs)
    else:
        differs = isinstance(op, L2Normalization | ResizeBilinear)
    return f"int8 and uint8 {op.op_name} round differently, by up to 1 step" if differs else None


def _has_the_same_samples(op: ResizeBilinear, step: Operation[Value]) -> bool:
    """int8 samples are placed in fixed point, and drift across the image unless that is exact."""
    if op.round_even:
        return True
    image = step.inputs[0]
    grid = Sampling(op.align_corners, op.half_pixel_centers)
    assert image
    for old, new in zip(image.type.shape[1:3], step.outputs[0].type.shape[1:3], strict=True):
        if not (isinstance(old, int) and isinstance(new, int) and 0 < new <= _LONGEST_COMPARED):
            return False
        signed, unsigned = (
            low.position * low.weight + high.position * high.weight
            for low, high in (grid.fixed_point(old, new), grid.linear(old, new))
        )
        if (signed != unsigned).any():
            return False
    return True


def converted_operand(operand: Operand, lacking: Set[str]) -> Operand:
    if operand.type.kind not in lacking:
        return operand
    old = operand.quantization
    other = OTHER_SIGNEDNESS[operand.dtype.name]
    shift = np.iinfo(other).min - np.iinfo(operand.dtype).min
    quantization = Quantization(
        old.scales, (old.zero_point + shift,), source_type=old.source_type or operand.dtype.name
    )
    return replace(
        operand,
        type=TensorType(other, operand.shape, quantization),
        data=None if operand.data is None else flipped(operand.data),
    )
