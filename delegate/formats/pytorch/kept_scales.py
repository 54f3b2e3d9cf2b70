"""Adds the roundings that PyTorch's older quantization flow leaves unsaid.

It has no fake quantizer after a pool, a ReLU or a reshape, since their integer kernels keep their
input's scale. In ONNX, such an op is an integer one only if a QuantizeLinear follows.
"""

from onnx import ModelProto, NodeProto, helper

_KEEP_THE_SCALE = {
    *("AveragePool", "Clip", "DepthToSpace", "Flatten", "Gather", "GlobalAveragePool", "Identity"),
    *("MaxPool", "Pad", "ReduceMax", "ReduceMean", "Relu", "Reshape", "Resize", "Slice", "Split"),
    *("Squeeze", "Transpose", "Unsqueeze"),
}


def round_where_scales_are_kept(model: ModelProto) -> None:
    graph = model.graph
    computed = {x.name for x in graph.input} - {x.name for x in graph.initializer}
    read_as_floats = {x.name for x in graph.output}
    read_as_floats.update(x for n in graph.node if n.op_type != "QuantizeLinear" for x in n.input)
    scales: dict[str, list[str]] = {}
    """The names of the scale and the zero point of each activation that has been rounded."""
    nodes: list[NodeProto] = []
    for node in graph.node:
        nodes.append(node)
        if computed.isdisjoint(node.input):
            continue
        computed.update(node.output)
        if node.op_type == "DequantizeLinear":
            scales[node.output[0]] = list(node.input[1:])
        elif node.op_type in _KEEP_THE_SCALE and (scale := scales.get(node.input[0])):
            floats = len(node.output) if node.op_type == "Split" else 1
            for position, name in enumerate(node.output[:floats]):
                if name in read_as_floats:
                    nodes += _rounded_output(node, position, scale)
                    scales[name] = scale
    graph.ClearField("node")
    graph.node.extend(nodes)


def _rounded_output(node: NodeProto, position: int, scale: list[str]) -> list[NodeProto]:
    """The output's name passes to the result of the rounding."""
    name = node.output[position]
    node.output[position], stored = f"{name}.unrounded", f"{name}.stored"
    pair = [
        helper.make_node("QuantizeLinear", [node.output[position], *scale], [stored], stored),
        helper.make_node("DequantizeLinear", [stored, *scale], [name], f"{name}.rounded"),
    ]
    for added in pair:  # reports then name the same module
        added.metadata_props.extend(node.metadata_props)
    return pair
