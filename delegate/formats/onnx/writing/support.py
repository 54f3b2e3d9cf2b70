"""Which of our operations an ONNX file can hold as they are."""

from delegate.errors import UnsupportedError
from delegate.formats.onnx.writing.emitter import DraftGraph, DraftTensor, Emitter
from delegate.formats.onnx.writing.layout import with_transposes
from delegate.formats.onnx.writing.operations import write_operation
from delegate.graph.host.base import HostOp
from delegate.graph.host.control_flow import CallOnce, If, While
from delegate.graph.value import Value
from delegate.ir.insertion import Purpose
from delegate.ir.model import Operation
from delegate.rules.legalize import Legalizer
from delegate.rules.registry import When

NO_STATE = "ONNX keeps no state between runs; make the state an input and an output"


def obstacle(step: Operation[Value], *, native: bool = False) -> str | None:
    """Why the operation cannot be written as it is, which is found by writing it."""
    if isinstance(op := step.definition, HostOp):
        return _host_obstacle(op)
    if step.is_inserted_for(Purpose.LATE_PREPARATION):
        return None
    try:
        for each in with_transposes(step):
            given = {x.key: DraftTensor(x.dtype) for x in each.reads if not x.is_constant}
            write_operation(Emitter(DraftGraph(), given, {}, each.outputs), each)
    except UnsupportedError as error:
        return str(error)
    return None


def _host_obstacle(op: HostOp) -> str | None:
    if isinstance(op, If | While):
        return None
    if isinstance(op, CallOnce) or op.reason.code == "state":
        return NO_STATE
    if op.callees:
        return "its graphs have shapes that we cannot describe in an ONNX file"
    return "it is computed by a function of yours, which a file cannot hold"


LEGALIZER = Legalizer(obstacle, native=True, own_rules=When.FOR_ONNX)
"""It is `native` because ONNX needs none of the changes of type that LiteRT does."""
