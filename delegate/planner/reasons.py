"""Restates a device's reasons and errors in terms of the user's own nodes."""

from collections.abc import Sequence
from dataclasses import replace

from delegate.device.client import failures
from delegate.device.protocol import Reason, ReasonContext
from delegate.errors import DeviceError
from delegate.graph.graph import Graph
from delegate.ir.insertion import Insertion
from delegate.ir.model import AcceleratorModel, Operation
from delegate.planner.linker import LoweredPartition
from delegate.text import printable

_MOST_NAMED = 3


def about_operation(
    reason: Reason,
    model: AcceleratorModel,
    operation: Operation[int],
    inserted: Insertion | None = None,
) -> Reason:
    """The reason, with the operation that it refuses and why that was inserted, if it was."""
    message = reason.message or f"the device refuses {operation.op} and does not say why"
    operands = (model.operands[index] for index in (*operation.reads, *operation.outputs))
    types = dict.fromkeys(operand.type.kind for operand in operands if operand.data is None)
    context = ReasonContext(message=message, op=operation.op, types=tuple(types))
    if inserted:
        message += f" (in the {operation.op} inserted for {inserted})"
    return replace(reason, message=message, context=context)


def after_lowering(reason: Reason, lowerings: Sequence[str]) -> Reason:
    """The reason as one against a node's lowered form, and not against the node itself."""
    return replace(
        reason,
        message=f"lowered by {' + '.join(lowerings)}: {reason.message}",
        context=replace(_context(reason), lowering=tuple(lowerings)),
    )


def as_integer_op(reason: Reason) -> Reason:
    """The reason as one against a node that is fused with its DEQUANTIZE and QUANTIZE."""
    return replace(
        reason,
        message=f"as an integer op: {reason.message}",
        context=replace(_context(reason), as_integer_op=True),
    )


def lowering_ruled_out(reason: Reason, lowering: str) -> Reason:
    """The reason by which a device bars a lowering, as the reason why a node has none."""
    message = f"the lowering {lowering} is ruled out: {reason.message}"
    context = replace(_context(reason), message=message)
    return replace(reason, code="no_lowering", message=message, context=context)


def _context(reason: Reason) -> ReasonContext:
    return reason.context or ReasonContext(message=reason.message)


def name_nodes(graph: Graph, ids: Sequence[int]) -> str:
    named = ", ".join(str(graph.node(node_id)) for node_id in ids[:_MOST_NAMED])
    return named + (f" and {len(ids) - _MOST_NAMED} more" if len(ids) > _MOST_NAMED else "")


def in_source_terms(error: DeviceError, lowered: LoweredPartition, graph: Graph) -> DeviceError:
    """The error with its `nodes`: those of the operations that it names, or else all."""
    operations = [index for index in error.operations if 0 <= index < len(lowered.op_map)]
    culprits = lowered.nodes_of(operations)
    message = printable(error.message)
    if culprits:
        message = f"{name_nodes(graph, culprits)}: {message}"
    # A device's own subclass may take other arguments.
    kind = type(error) if type(error).__module__ == failures.__name__ else DeviceError
    return kind(error.code, message, operations=operations, nodes=culprits or lowered.nodes)
