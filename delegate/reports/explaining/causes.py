"""Tells which reasons have one cause, though their tensor names and found values differ."""

import functools
import re
from collections.abc import Sequence

from delegate.device.protocol import Reason

Cause = tuple[str, str]
"""A reason's code, and its message without the particulars."""

_CONTEXT = re.compile(r"\Aas an integer op: | \(in the \w+ inserted for .*\Z")
_PARTICULARS = re.compile(
    r"""
      (?P<limit> (?:limit\ of|at\ most|at\ least|,\ only) \ (?:a\ multiple\ of\ )? -?[\d.,]+ )
    | ".*?"(?![^\s,.:;)])                                   # a name
    | (?<![\w/]) [\w/]+ \[ [^\[\]]* \] (?:\ ?\([^()]*\))?   # a tensor's type
    | (?<=\ ) (?<!\ no\ ) (?!tensors,) [^\s,]+ (?=,\ only\ )  # what was found, before what is taken
    | (?<=\ type\ ) [\w/]+
    | (?<=dims\ ) .{1,200}? (?=\ on\ axis)
    | (?<![\w.-]) -? \d+ (?:[.,]\d+)* (?:e[-+]?\d+)? (?![\w-])
    """,
    re.VERBOSE,
)
_AS_INTEGERS = "as an integer op: "
_MOST_CHARACTERS = 2000
_BY_CODE = ("prefix_only", "max_partitions", "min_partition_nodes", "dynamic_shape", "memory")
"""One cause each, whichever node or partition the message points at."""


def without_context(reason: Reason) -> str:
    """The device's own words, without the planner's on where the operation came from."""
    return _CONTEXT.sub("", reason.message)


@functools.lru_cache(maxsize=1024)
def cause_of(reason: Reason) -> Cause:
    """Limits stay in, since two limits on one quantity are two things to fix."""
    message = without_context(reason)[:_MOST_CHARACTERS]
    if reason.code in _BY_CODE:
        return reason.code, ""
    if reason.code == "unsupported":  # what it quotes is the name of an op or an attribute
        return reason.code, message
    return reason.code, _PARTICULARS.sub(lambda match: match["limit"] or "_", message)


def is_about_a_group(reason: Reason) -> bool:
    """Whether it says why a node does not run in integers with its quantize and dequantize."""
    return reason.code == "fusion" or reason.message.startswith(_AS_INTEGERS)


def real_reasons(reasons: Sequence[Reason]) -> list[Reason]:
    """Those of a node's reasons that its user can act on, without the ones that follow from
    them."""
    own = [r for r in reasons if not r.message.removeprefix(_AS_INTEGERS).startswith("lowered by ")]
    own = list(filter(is_about_a_group, own)) or own
    codes = {reason.code for reason in own}
    if "no_lowering" in codes:  # the op would be lowered, but for that
        return [reason for reason in own if reason.code not in ("op", "dtype")]
    if "op" in codes:
        return [reason for reason in own if reason.code != "dtype"]
    on_types = [reason for reason in own if reason.code == "dtype"]
    return [reason for reason in own if reason not in on_types[1:]] or list(reasons)
