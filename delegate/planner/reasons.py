"""Adds what the planner knows to a device's reason, as words for people and as data for reports."""

from collections.abc import Sequence
from dataclasses import replace

from delegate.device.protocol import Reason, ReasonContext
from delegate.ir.insertion import Insertion
from delegate.ir.model import AcceleratorModel, Operation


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
