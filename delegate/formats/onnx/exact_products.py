"""Rewrites an ONNX model so that ONNX Runtime's integer products are exact on any processor.

On x86 without VNNI, ONNX Runtime multiplies uint8 by int8 with an instruction that saturates the
sum of each two products at 16 bits. Operands of one type take other kernels, which are exact. So
we add 128 to the int8 operand and to its zero point, which leaves their difference as it was.

ONNX Runtime's `session.x64quantprecision` does this too, but only for constant weights, and only
with all its optimizations on.
"""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    helper,
    inliner,
    numpy_helper,
    shape_inference,
)


class _Multiplicand(NamedTuple):
    """The positions, among a node's inputs, of an 8-bit tensor and of its zero point."""

    values: int
    zero_point: int


_FACTORS = {
    "ConvInteger": (_Multiplicand(0, 2), _Multiplicand(1, 3)),
    "MatMulInteger": (_Multiplicand(0, 2), _Multiplicand(1, 3)),
    "MatMulIntegerToFloat": (_Multiplicand(0, 4), _Multiplicand(1, 5)),
    "QAttention": (_Multiplicand(0, 6), _Multiplicand(1, 7)),
    "QGemm": (_Multiplicand(0, 2), _Multiplicand(3, 5)),
    "QLinearConv": (_Multiplicand(0, 2), _Multiplicand(3, 5)),
    "QLinearMatMul": (_Multiplicand(0, 2), _Multiplicand(3, 5)),
    "DynamicQuantizeLSTM": (_Multiplicand(1, 9), _Multiplicand(2, 11)),
    "DynamicQuantizeMatMul": (_Multiplicand(1, 3),),
}
_DOMAINS = ("", "ai.onnx", "com.microsoft")
_SHIFT = 128


def with_exact_products(model: ModelProto) -> ModelProto:
    """A model with the same meaning and the same tensors. The argument is not changed."""
    in_functions = any(_has_product(function.node) for function in model.functions)
    if not in_functions and not _has_product(model.graph.node):
        return model
    if in_functions:  # a function's types depend on its caller
        model = inliner.inline_local_functions(model)
    exact = ModelProto()
    exact.CopyFrom(model)
    _rewrite(exact.graph, shape_inference.infer_shapes(model).graph, {})
    return exact


def _subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _is_product(node: NodeProto) -> bool:
    return node.domain in _DOMAINS and node.op_type in (*_FACTORS, "MatMulNBits")


def _has_product(nodes: Iterable[NodeProto]) -> bool:
    return any(
        _is_product(node) or any(_has_product(graph.node) for graph in _subgraphs(node))
        for node in nodes
    )


def _rewrite(graph: GraphProto, inferred: GraphProto, outer_types: Mapping[str, int]) -> None:
    """`inferred` is a copy of `graph` that declares the types of its tensors."""
    types = dict(outer_types)
    for info in (*inferred.input, *inferred.value_info, *inferred.output):
        if info.type.tensor_type.elem_type:
            types[info.name] = info.type.tensor_type.elem_type
    types.update((tensor.name, tensor.data_type) for tensor in inferred.initializer)

    nodes: list[NodeProto] = []
    for node, inferred_node in zip(graph.node, inferred.node, strict=True):
        for inner, inferred_inner in zip(_subgraphs(node), _subgraphs(inferred_node), strict=True):
            _rewrite(inner, inferred_inner, types)
        if _is_product(node) and node.op_type == "MatMulNBits":
            _keep_activations_in_float(node)
        elif _is_product(node):
            for factor in _factors_to_shift(node, types):
                nodes += _make_unsigned(node, factor)
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _keep_activations_in_float(node: NodeProto) -> None:
    """`accuracy_level` lets the runtime round them to int8, on the processors where that pays."""
    for attribute in node.attribute:
        if attribute.name == "accuracy_level":
            attribute.i = 0


def _input(node: NodeProto, position: int) -> str:
    return node.input[position] if position < len(node.input) else ""


def _factors_to_shift(node: NodeProto, types: Mapping[str, int]) -> list[_Multiplicand]:
    """The int8 operands, if the node multiplies them by uint8."""
    factors = _FACTORS[node.op_type]
    # Inference knows no op of ONNX Runtime's own, so a zero point may be all that has a type.
    signed = [
        factor
        for factor in factors
        if any(types.get(_input(node, position)) == TensorProto.INT8 for position in factor)
    ]
    makes_uint8_itself = node.op_type.startswith("DynamicQuantize")
    return signed if makes_uint8_itself or len(signed) < len(factors) else []


def _make_unsigned(node: NodeProto, factor: _Multiplicand) -> list[NodeProto]:
    """Points the node at uint8 copies of the factor's inputs. Returns the nodes that make them."""
    added: list[NodeProto] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        name = f"unsigned_{uuid.uuid4().hex}"
        added.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    while len(node.input) <= factor.zero_point:
        node.input.append("")
    shift = add("Constant", value=numpy_helper.from_array(np.array(_SHIFT, np.int32)))
    for position in factor:
        if node.input[position]:
            shifted = add("Add", add("Cast", node.input[position], to=TensorProto.INT32), shift)
        else:  # a zero point that is left out is 0
            shifted = shift
        node.input[position] = add("Cast", shifted, to=TensorProto.UINT8)
    return added
