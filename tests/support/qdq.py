"""What a QDQ file holds."""

from collections import Counter

import onnx


def activation_types(content):
    """How many QuantizeLinear nodes of an ONNX file give each type."""
    graph = onnx.load_from_string(content).graph
    types = {each.name: each.data_type for each in graph.initializer}
    quantizers = (node for node in graph.node if node.op_type == "QuantizeLinear")
    return Counter(onnx.helper.tensor_dtype_to_np_dtype(types[n.input[2]]).name for n in quantizers)
