"""Tells which reasons have one cause, from their codes and fields. Wording plays no part."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from delegate.device.protocol import Reason

_ONE_CAUSE_EACH = frozenset(
    {
        "prefix_only",
        "max_partitions",
        "min_partition_nodes",
        "dynamic_shape",
        "unknown_shape",
        "signedness",
        "memory",
    }
)
"""Codes whose reasons differ only in the node or partition that they point at."""

SEVERAL_READERS = "several readers"
FIXED_SCALE = "must have"
"""Phrases by which the fusion pass, which is ours, tells two of its obstacles from the rest."""


class Cause(NamedTuple):
    code: str
    detail: str
    """Tells apart the causes that share a code. It is only compared, and never shown."""


def cause_of(reason: Reason) -> Cause:
    if reason.code in _ONE_CAUSE_EACH:
        return Cause(reason.code, "")
    if reason.quantity and reason.code != "op":
        return Cause(reason.code, _limit(reason))
    if op := refused_op(reason):
        return Cause(reason.code, op)
    message = without_context(reason).message
    if reason.code == "fusion":
        phrases = (phrase for phrase in (SEVERAL_READERS, FIXED_SCALE) if phrase in message)
        return Cause(reason.code, next(phrases, message))
    return Cause(reason.code, message)


def _limit(reason: Reason) -> str:
    """Two limits on one quantity are two things to fix. Two values past one limit are one."""
    bounds = (reason.allowed, reason.minimum, reason.maximum, reason.multiple_of, reason.same_as)
    limit = f"{reason.quantity} {bounds}"
    if reason.code == "dtype" and not reason.same_as:  # each type has a remedy of its own
        return f"{limit} {reason.found}"
    if isinstance(reason.found, bool):  # a flag means something else on each op
        return f"{limit} {refused_op(reason)}"
    return limit


def refused_op(reason: Reason) -> str:
    """The op that the device refused. It is empty if the reason is the planner's own."""
    return reason.context.op if reason.context else ""


def without_context(reason: Reason) -> Reason:
    """The reason as it was first given, without the planner's note on how the op came about."""
    if reason.context is None:
        return reason
    context = replace(reason.context, lowering=(), as_integer_op=False)
    return replace(reason, message=context.message, context=context)


def is_about_a_group(reason: Reason) -> bool:
    """Whether it says why a node does not run in integers with its quantize and dequantize."""
    return reason.code == "fusion" or bool(reason.context and reason.context.as_integer_op)


def real_reasons(reasons: Sequence[Reason]) -> list[Reason]:
    """The reasons of a node that its user can act on, without those that follow from them."""
    own = [reason for reason in reasons if not (reason.context and reason.context.lowering)]
    own = list(filter(is_about_a_group, own)) or own
    codes = {reason.code for reason in own}
    if "no_lowering" in codes:  # the op would be lowered, but for that
        return [reason for reason in own if reason.code not in ("op", "dtype")]
    if "op" in codes:
        return [reason for reason in own if reason.code != "dtype"]
    on_types = [reason for reason in own if reason.code == "dtype"]
    return [reason for reason in own if reason not in on_types[1:]] or list(reasons)
