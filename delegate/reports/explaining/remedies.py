"""Says what the model's author can do about each kind of reason."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from delegate.device.protocol import Reason
from delegate.reports.explaining.causes import Cause, cause_of, without_context
from delegate.reports.explaining.findings import Advice


class _Remedy(NamedTuple):
    codes: str
    """Those of the reasons that it is for, with spaces between. Empty for any reason."""
    pattern: str
    """What the message must hold."""
    action: str
    """It may quote the pattern's groups."""


_NUMBER = r"-?\d(?:[\d,.]*\d)?(?:e[-+]?\d+)?"
_QUANTITY = r"(?P<quantity>[a-z][a-z \d]*?)"
_ABOVE = rf"(?:^|: ){_QUANTITY} {_NUMBER} is above .*? limit of (?P<limit>{_NUMBER})"
_BELOW = rf"(?:^|: ){_QUANTITY} {_NUMBER} is below .*? limit of (?P<limit>{_NUMBER})"
_ONLY = rf"does not take {_QUANTITY} \S+, only (?P<allowed>.+?)(?:, given |, except |;|$)"
_FOUND_TYPE = r"(?:has no|take [\w ]*?type) "

_REPLACE = "replace it with ops that the device has, or move it out of the model"
_QUANTIZE = "quantize it: run `delegate fit` on the float model, with calibration data"
_SET_SCALE = "run `delegate fit` on this file, which sets the scale that is needed"
_USE_FLOATS = "start from the float model, whose activations are not quantized"
_STATIC = "give the inputs fixed shapes with --shape, and keep later shapes independent of data"
_LAST_RESORT = "change it to meet that limit, or replace it with ops that the device takes"

# The first that matches is given.
_REMEDIES = (
    _Remedy("", r"is not known in advance", "make that a constant, or fix the shapes with --shape"),
    _Remedy("op", r"has no (DE)?QUANTIZE$", "give its input and output one type and scale"),
    _Remedy("op", "", _REPLACE),
    # Types
    _Remedy("dtype", rf"{_FOUND_TYPE}float\d+.*only.*int8", _QUANTIZE),
    _Remedy("dtype", rf"{_FOUND_TYPE}float64", "compute it in float32"),
    _Remedy("dtype", rf"{_FOUND_TYPE}u?int64.*only.*\bint32", "compute it in int32"),
    _Remedy("dtype", rf"{_FOUND_TYPE}\w+/channel", "quantize that tensor with a single scale"),
    _Remedy("dtype", rf"{_FOUND_TYPE}q?u?int16(?:$|.*only.*int8)", "quantize it to 8 bits, not 16"),
    _Remedy("dtype", rf"{_FOUND_TYPE}q\w+, only float(?!.*int)", _USE_FLOATS),
    _Remedy("dtype", r"source type int8$", "quantize the model to uint8, not int8"),
    _Remedy("dtype", r"needs them equal", "give those tensors the same type"),
    _Remedy("dtype", r"takes (?P<sign>\w+) 8-bit", r"quantize it to \g<sign> integers"),
    _Remedy("dtype", _ONLY, r"change its \g<quantity> to \g<allowed>, or move it out of the model"),
    _Remedy("dtype", "", "compute it in a type that the device takes, or move it out of the model"),
    _Remedy(
        "signedness", "", "export it in the device's own 8-bit type, or in float if it has that"
    ),
    # Lowerings
    _Remedy("no_lowering", r"float input with quantized weights", _QUANTIZE),
    _Remedy("no_lowering", r'hybrid="', "leave out --hybrid"),
    _Remedy("no_lowering", r"`delegate fit`", _SET_SCALE),
    _Remedy("no_lowering", "", _REPLACE),
    _Remedy("fusion", r"several readers", "quantize its result once, before anything reads it"),
    _Remedy("fusion", r"must have", _SET_SCALE),
    _Remedy("fusion", "", "quantize all its inputs and its result, as `delegate fit` does"),
    # Operands and attributes
    _Remedy("constant", r"DEQUANTIZE only with input constant", _USE_FLOATS),
    _Remedy(
        "constant", r"only with (?P<what>.+?) not constant", r"compute its \g<what> at run time"
    ),
    _Remedy(
        "constant",
        r"only with (?P<what>.+?) constant",
        r"store its \g<what> in the file as a constant, with no op in between",
    ),
    _Remedy("operand", r"only with bias present", "give it a bias of zeros"),
    _Remedy("operand", r"only with (?P<what>.+?) not present", r"build it without its \g<what>"),
    _Remedy("operand", r"only with (?P<what>.+?) present", r"build it with its \g<what>"),
    _Remedy(
        "attribute",
        r"only with (?P<setting>keep dims \w+)",
        r"export it with \g<setting>, and reshape its result",
    ),
    _Remedy(
        "attribute",
        r"only with (?P<setting>(?:half pixel centers|align corners) \w+)",
        r"resize with \g<setting>, and check the accuracy, since values change",
    ),
    _Remedy("attribute", r"only with input not padded", "pad in an op of its own before it"),
    _Remedy(
        "attribute", r"axis mask \S+, only 0", "slice at the same rank, and reshape the result"
    ),
    _Remedy("attribute", r"take axis ", "transpose its input, so that it works along another axis"),
    _Remedy("broadcast", "", "expand its inputs to the same shape before it"),
    _Remedy("quantization", r"needs them equal", "give those tensors one scale and zero point"),
    # Shapes
    _Remedy("rank", _ABOVE, r"merge or drop axes, down to a rank of \g<limit>"),
    _Remedy("rank", _BELOW, r"add axes of length 1, up to a rank of \g<limit>"),
    _Remedy("rank", r"equal", "add axes of length 1, so that the ranks are equal"),
    _Remedy("size", r"(?:batch|rows) \S+, only 1\b", "run it on one sample or row at a time"),
    _Remedy("size", _ABOVE, r"bring its \g<quantity> down to \g<limit>, or split it into parts"),
    _Remedy("unknown_shape", "", "mend that earlier node first"),
    _Remedy("dynamic_shape", "", _STATIC),
    _Remedy("memory", "", "use smaller inputs or fewer channels, or split it into parts"),
    # Not the device's doing
    _Remedy("excluded", "", "take it out of --exclude"),
    _Remedy("custom", "", "write it with built-in ops, or move it out of the model"),
    _Remedy("unsupported", r"custom op", "write it with built-in ops, or move it out of the model"),
    _Remedy("unsupported no_kernel tflite runtime", "", "export it in another form, or replace it"),
    # Any other rule of a profile
    _Remedy("", _ABOVE, r"bring its \g<quantity> down to \g<limit> or less"),
    _Remedy("", _BELOW, r"bring its \g<quantity> up to \g<limit> or more"),
    _Remedy("", _ONLY, r"change its \g<quantity> to \g<allowed>"),
    _Remedy("", r"only with (?P<setting>[^,;]+)", r"export it with \g<setting>"),
    _Remedy("", r"needs them equal", "make the two equal"),
)
_MOST_CHARACTERS = 500


def advice_on(
    reasons: Iterable[Reason], holders: Mapping[Cause, Iterable[int]]
) -> tuple[Advice, ...]:
    """`holders` has the nodes that each cause holds back."""
    return tuple(
        Advice(
            message=reason.message,
            nodes=tuple(sorted(holders[cause_of(reason)])),
            action=remedy(reason),
        )
        for reason in reasons
    )


def remedy(reason: Reason) -> str:
    """A short command, in which "it" is the node."""
    message = without_context(reason)[:_MOST_CHARACTERS]
    for codes, pattern, action in _REMEDIES:
        if codes and reason.code not in codes.split():
            continue
        if found := re.search(pattern, message):
            return found.expand(action)
    return _LAST_RESORT
