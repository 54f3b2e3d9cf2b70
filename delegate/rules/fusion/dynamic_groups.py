"""Finds the products that ONNX Runtime's dynamic quantizer writes, for a device with QD8."""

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
    finder = _ProductFinder(inference, live)
    for node in live:
        if node.id not in inference.unsupported and (group := finder.group_at(node)):
            yield group


class _ProductFinder:
    """Matches ONNX's own nodes, so it goes by the file's names for ops."""

    def __init__(self, inference: ShapeInference, live: Sequence[Node]) -> None:
        self._inference = inference
        self._writers = {index: node for node in live for index in node.operation.outputs}
        self._readers: dict[int, list[Node | None]] = {i: [None] for i in inference.graph.outputs}
        """None stands for the graph's caller."""
        for node in live:
            for index in node.operation.reads:
                self._readers.setdefault(index, []).append(node)

    def group_at(self, node: Node) -> FusedGroup | None:
        """The group whose matrix product is this node, if there is one."""
        inputs = (*node.operation.inputs, *[None] * 5)  # optional inputs may be left off
        if node.op == "DynamicQuantizeMatMul":
            return self._layer(node.operation.reads[0], inputs[1:5], [node], ())
        quantizer = None if inputs[0] is None else self._writers.get(inputs[0])
        if quantizer is None or quantizer.op != "DynamicQuantizeLinear":
            return None
        scale_and_zero_point = quantizer.operation.outputs[1:]
        if node.op == "MatMulIntegerToFloat" and (inputs[2], inputs[4]) == scale_and_zero_point:
            operands = inputs[1], inputs[3], inputs[5], inputs[6]
            return self._layer(quantizer.operation.reads[0], operands, [node], (quantizer,))
        if node.op == "MatMulInteger" and inputs[2:3] == scale_and_zero_point[1:]:
            return self._rescaled_product(quantizer, node, inputs[1], inputs[3])
        return None

    def _rescaled_product(
        self, quantizer: Node, matmul: Node, weights: int | None, zero_points: int | None
    ) -> FusedGroup | None:
        """Matches Cast(MatMulInteger(...)) * (the input's scale * the weights' scales)."""
        cast = self._only_reader(matmul, "Cast")
        product = cast and self._only_reader(cast, "Mul")
        if cast is None or product is None:
            return None
        others = [i for i in product.operation.reads if i not in cast.operation.outputs]
        factor = self._writers.get(others[0]) if others else None
        if factor is None or factor.op != "Mul" or not self._only_reader(factor, "Mul"):
            return None
        input_scale = quantizer.operation.outputs[1]
        scales = [i for i in factor.operation.reads if i != input_scale]
        if len(scales) != 1:
            return None
        operands = weights, scales[0], zero_points
        own = matmul, cast, factor, product
        return self._layer(quantizer.operation.reads[0], operands, own, (quantizer,))

    def _only_reader(self, node: Node, op: str) -> Node | None:
        """The one reader of the node's first output, if it has that op."""
        reader, *others = self._readers.get(node.operation.outputs[0], [None])
        return reader if reader and reader.op == op and not others else None

    def _layer(
        self, x: int, operands: Sequence[int | None], own: Sequence[Node], sources: tuple[Node, ...]
    ) -> FusedGroup | None:
        """`operands` are the weights, their scales and zero points, and a bias."""
        given = [None if index is None else self._inference.constant(index) for index in operands]
        stored, scales, points, bias = (*given, None, None)[:4]
        if not (stored and scales) or any(each and each.data is None for each in given):
            return None
        weights = _weights(stored.value, scales.value, points.value if points else 0)
        if weights is None:
            return None
        tensors = self._inference.tensors
        y = own[-1].operation.outputs[0]
        inputs = (
            Value(x, tensors[x]),
            Value(("dynamic", own[0].id), weights),
            bias and constant(bias.value, bias.dtype),
        )
        step = Operation(FullyConnected(keep_dims=True), inputs, (Value(y, tensors[y]),))
        return fused_group((step,), own, sources)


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
