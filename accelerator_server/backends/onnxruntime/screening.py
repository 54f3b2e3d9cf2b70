"""Refuses a client's ONNX file that would have the server read or load anything else."""

from onnx import ModelProto, NodeProto, TensorProto

from delegate.errors import ModelError
from delegate.formats.onnx.editing import parsed, parts_of
from delegate.formats.onnx.tensors import text
from delegate.graph.host.custom import already_compiled
from delegate.text import quoted


def screened(content: bytes) -> ModelProto:
    """Only the result may go to ONNX Runtime, which could know fields that were not looked at.

    No library of custom ops is ever loaded, so a node that needs one fails as any unknown op does.
    """
    model = parsed(content)
    model.DiscardUnknownFields()
    for tensor in parts_of(model, TensorProto):
        if tensor.data_location == TensorProto.EXTERNAL or tensor.external_data:
            raise ModelError(
                f"the tensor {quoted(text(tensor.name))} has its data in another file, and a"
                " device reads none; put the data in the model's own file"
            )
    for node in parts_of(model, NodeProto):
        if node.op_type == "EPContext":  # it holds a path, or code for the provider to load
            raise ModelError(already_compiled(node.op_type))
    return model
