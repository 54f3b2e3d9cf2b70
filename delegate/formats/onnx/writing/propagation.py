"""Puts a group around each op that only moves dequantized int8 values.

ONNX Runtime would add these groups itself. On x86 it then makes their zero points unsigned but not
their `output_dtype`, and fails to load the file.
"""

from collections import defaultdict

import numpy as np

from delegate.formats.onnx.writing.emitter import DraftGraph, DraftNode, DraftTensor

_MOVING_OPS = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")


def propagate_int8(draft: DraftGraph) -> None:
    """The values stay as they are. Nested graphs are changed too."""
    readers = defaultdict(set)
    for node in draft.nodes:
        for x in node.inputs:
            readers[x].add(node.op)
    outputs = {x for x, _ in draft.outputs}
    dequantizers: dict[DraftTensor | None, DraftNode] = {}
    nodes = []
    for node in draft.nodes:
        for value in node.attributes.values():
            if isinstance(value, DraftGraph):
                propagate_int8(value)
        result = node.outputs[0]
        is_grouped = readers[result] == {"QuantizeLinear"} and result not in outputs
        if node.op in _MOVING_OPS and node.inputs[0] in dequantizers and not is_grouped:
            nodes += _as_a_group(node, dequantizers[node.inputs[0]])
        else:
            nodes.append(node)
        if _dequantizes_int8(nodes[-1]):
            dequantizers[result] = nodes[-1]
    draft.nodes = nodes


def _dequantizes_int8(node: DraftNode) -> bool:
    if node.op != "DequantizeLinear" or "axis" in node.attributes:
        return False
    return node.inputs[0] is not None and node.inputs[0].dtype == np.int8


def _as_a_group(node: DraftNode, dequantizer: DraftNode) -> list[DraftNode]:
    result, *others = node.outputs
    moved, stored = DraftTensor(result.dtype), DraftTensor(np.dtype(np.int8))
    parameters = dequantizer.inputs[1:]
    return [
        DraftNode(node.op, node.inputs, [moved, *others], node.attributes, node.origins),
        DraftNode("QuantizeLinear", [moved, *parameters], [stored], {}, node.origins),
        DraftNode("DequantizeLinear", [stored, *parameters], [result], {}, node.origins),
    ]
