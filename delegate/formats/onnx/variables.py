"""Variables in an ONNX file, which has none: two ops of our own that read and write one.

Each takes the variable's first value, an initializer whose name is also the variable's.
"""

from collections.abc import Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.onnx.nodes import Library
from delegate.formats.onnx.order import tensors_read_by
from delegate.formats.onnx.tensors import text
from delegate.graph.host.state import Recall, Update
from delegate.ir.tensors import Array, Operand
from delegate.ops.base import Op
from delegate.text import counted, printable

DOMAIN = "npu_delegate"
_VERSION = 1
_READ, _WRITE = "ReadVariable", "WriteVariable"


def variable_access(node: NodeProto, library: Library, inputs: Sequence[Operand]) -> Op:
    """The op for a node of our domain. Its first input, a constant, becomes attributes."""
    op, version = text(node.op_type), library.opsets.get(DOMAIN)
    if version != _VERSION or op not in (_READ, _WRITE):
        raise UnsupportedError(f"version {version} of {DOMAIN}.{printable(op)} is not known")
    access, count = (Recall, 1) if op == _READ else (Update, 2)
    is_whole = len(inputs) == len(node.input) == count and len(node.output) == 1
    if not is_whole or inputs[0].data is None:
        raise ModelError(f"it needs one output and {counted(count, 'input')}, the first a constant")
    return access(variable=inputs[0].name, initial=inputs[0].data)


def make_variables(model: ModelProto, first_values: Mapping[str, Array]) -> None:
    """Turns the model's last inputs and outputs, one of each for each entry, into variables."""
    graph, count = model.graph, len(first_values)
    olds = [info.name for info in graph.input[-count:]]
    news = [info.name for info in graph.output[-count:]]
    del graph.input[-count:], graph.output[-count:]
    needed = _needed_tensors(graph, dict(zip(olds, news, strict=True)))

    reads, writes = [], []
    for (name, first), old, new in zip(first_values.items(), olds, news, strict=True):
        if old not in needed:  # it is only written, so no output can tell
            continue
        variable, written = f"self.{name}", f"self.{name}:next"
        graph.initializer.append(numpy_helper.from_array(first, variable))
        reads.append(helper.make_node(_READ, [variable], [old], f"read {name}", domain=DOMAIN))
        writes.append(
            helper.make_node(_WRITE, [variable, new], [written], f"write {name}", domain=DOMAIN)
        )
        element = helper.np_dtype_to_tensor_dtype(first.dtype)
        for tensor in (old, written):
            graph.value_info.append(helper.make_tensor_value_info(tensor, element, first.shape))

    kept = [node for node in graph.node if not needed.isdisjoint(node.output)]
    del graph.node[:]
    graph.node.extend([*reads, *kept, *writes])
    model.opset_import.append(helper.make_opsetid(DOMAIN, _VERSION))


def _needed_tensors(graph: GraphProto, new_values: Mapping[str, str]) -> set[str]:
    """Those that an output depends on, in this run or, through a variable, in a later one."""
    writers: dict[str, NodeProto] = {name: node for node in graph.node for name in node.output}
    needed, waiting = set(), [info.name for info in graph.output]
    while waiting:
        name = waiting.pop()
        if name and name not in needed:
            needed.add(name)
            if name in new_values:
                waiting.append(new_values[name])
            elif name in writers:
                waiting += tensors_read_by(writers[name])
    return needed
