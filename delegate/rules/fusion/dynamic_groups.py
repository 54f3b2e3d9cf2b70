"""Finds the products that ONNX Runtime's dynamic quantizer spells out, for a device with QD8."""

from collections.abc import Iterator, Sequence

import numpy as np

from delegate.graph.graph import Node
from delegate.graph.shape_inference import ShapeInference
from delegate.graph.value import Value, constant
from delegate.ir.model import Operation
from delegate.ir.tensors import Array, Operand, Quantization
from delegate.ops.layers import FullyConnected
from delegate.rules.fusion.groups import FusedGroup, fused_group


def find_dynamic_groups(inference: ShapeInference, live: Sequence[Node]) -> Iterator[FusedGroup]:
    """Each group is a FULLY_CONNECTED of a float input and int8 weights."""
    tensors = inference.tensors
    writers = {index: node for node in live for index in node.operation.outputs}
    readers: dict[int, list[Node | None]] = {index: [None] for index in inference.graph.outputs}
    for node in live:
        for index in node.operation.reads:
            readers.setdefault(index, []).append(node)

    def after(node: Node | None, op: str) -> Node | None:
        only, *others = readers.get(node.operation.outputs[0], [None]) if node else [None]
        return only if only and only.op == op and not others else None

    def layer(
        x: int, operands: Sequence[int | None], own: Sequence[Node], sources: tuple[Node, ...]
    ) -> Iterator[FusedGroup]:
        """`operands` are the weights, their scales and zero points, and a bias."""
        given = [None if index is None else inference.constant(index) for index in operands]
        stored, scales, points, bias = (*given, None, None)[:4]
        if not (stored and scales) or any(c and c.data is None for c in given):
            return
        if weights := _weights(stored.value, scales.value, points.value if points else 0):
            y = own[-1].operation.outputs[0]
            inputs = (
                Value(x, tensors[x]),
                Value(("dynamic", own[0].id), weights),
                bias and constant(bias.value, bias.dtype),
            )
            step = Operation(FullyConnected(keep_dims=True), inputs, (Value(y, tensors[y]),))
            yield from filter(None, [fused_group((step,), own, sources)])

    for node in (n for n in live if n.id not in inference.unsupported):
        inputs = (*node.operation.inputs, *[None] * 5)
        first = writers.get(inputs[0]) if inputs[0] is not None else None
        if node.op == "DynamicQuantizeMatMul":
            yield from layer(node.operation.reads[0], inputs[1:5], [node], ())
        elif not (first and first.op == "DynamicQuantizeLinear"):
            continue
        elif (
            node.op == "MatMulIntegerToFloat"
            and (inputs[2], inputs[4]) == first.operation.outputs[1:]
        ):
            operands = inputs[1], inputs[3], inputs[5], inputs[6]
            yield from layer(first.operation.reads[0], operands, [node], (first,))
        elif node.op == "MatMulInteger" and inputs[2:3] == first.operation.outputs[2:]:
            if not ((cast := after(node, "Cast")) and (product := after(cast, "Mul"))):
                continue
            factors = (
                writers.get(i) for i in product.operation.reads if i not in cast.operation.outputs
            )
            if (factor := next(factors, None)) and factor.op == "Mul" and after(factor, "Mul"):
                rest = [i for i in factor.operation.reads if i != first.operation.outputs[1]]
                if len(rest) == 1:
                    own = node, cast, factor, product
                    yield from layer(
                        first.operation.reads[0], (inputs[1], rest[0], inputs[3]), own, (first,)
                    )


def _weights(stored: Array, scales: Array, points: Array | int) -> Operand | None:
    """As [outputs, depth] in int8, if they are symmetric."""
    centred = stored.astype(np.int16) - points
    is_valid = (
        scales.dtype == np.float32 and scales.size in (1, stored.shape[-1]) and (scales > 0).all()
    )
    if stored.ndim != 2 or not is_valid or centred.min() < -128 or centred.max() > 127:
        return None
    listed = tuple(scales.ravel().tolist())
    quantization = Quantization(listed, (0,) * len(listed), 0 if len(listed) > 1 else None)
    return Operand.constant(np.ascontiguousarray(centred.T, np.int8), quantization)
