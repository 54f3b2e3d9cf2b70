"""Writes small ONNX graphs, and runs them on ONNX Runtime with its optimizations off."""

import numpy as np
from onnx import helper, numpy_helper

from tests.support.onnx_models import runtime


class OnnxGraph:
    """Tensors are names. An input of a node that is not a name becomes an initializer."""

    def __init__(self, opset=21):
        self.nodes, self._inputs, self._constants, self._opset = [], [], [], opset

    def input(self, name, shape, dtype="float32"):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def op(self, op, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
        given = [x or "" if isinstance(x, str | None) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, given, names, **attributes))
        return names[0] if outputs == 1 else names

    def build(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "graph", self._inputs, results, self._constants)
        opsets = [helper.make_opsetid("", self._opset)]
        opsets += [helper.make_opsetid(d, 1) for d in {node.domain for node in self.nodes} if d]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def _constant(self, values):
        name = f"c{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name


def run_onnxruntime(model, inputs):
    return runtime(model).run(None, inputs)


def operations(plan):
    return [operation.op for partition in plan.partitions for operation in partition.operations]
