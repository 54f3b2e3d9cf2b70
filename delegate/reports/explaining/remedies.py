"""Says what the model's author can do about a reason, from its code and fields."""

from collections.abc import Callable, Iterable, Mapping

from delegate.device.protocol import UNKNOWN, Reason, Scalar
from delegate.reports.explaining.causes import (
    FIXED_SCALE,
    SEVERAL_READERS,
    Cause,
    cause_of,
    refused_op,
)
from delegate.reports.explaining.findings import Advice
from delegate.text import listed, number

QUANTIZE = "quantize it: run `delegate fit` on the float model, with calibration data"
_REPLACE = "replace it with ops that the device has, or move it out of the model"
_SET_SCALE = "run `delegate fit` on this file, which sets the scale that is needed"
_USE_FLOATS = "start from the float model, whose activations are not quantized"
_BUILT_IN_OPS = "write it with built-in ops, or move it out of the model"
_OTHER_FORM = "export it in another form, or replace it"
_LAST_RESORT = "change it to meet that limit, or replace it with ops that the device takes"

_FIXED_REMEDIES = {
    "signedness": "export it in the device's own 8-bit type, or in float if it has that",
    "broadcast": "expand its inputs to the same shape before it",
    "unknown_shape": "mend that earlier node first",
    "dynamic_shape": (
        "give the inputs fixed shapes with --shape, and keep later shapes independent of data"
    ),
    "memory": "use smaller inputs or fewer channels, or split it into parts",
    "device_failed": "replace it, or report it to the vendor with what `delegate shrink` writes",
    "excluded": "take it out of --exclude",
    "no_kernel": _OTHER_FORM,
    "tflite": _OTHER_FORM,
    "onnx": _OTHER_FORM,
    "runtime": _OTHER_FORM,
}
"""By code, for the reasons whose fields make no difference."""


def advice_on(
    reasons: Iterable[Reason], nodes_by_cause: Mapping[Cause, Iterable[int]]
) -> tuple[Advice, ...]:
    return tuple(
        Advice(
            message=reason.message,
            nodes=tuple(sorted(nodes_by_cause[cause_of(reason)])),
            action=remedy(reason),
        )
        for reason in reasons
    )


def remedy(reason: Reason) -> str:
    """A short command, in which "it" is the node."""
    if reason.found == UNKNOWN and reason.code != "no_lowering":
        return "make that a constant, or fix the shapes with --shape"
    if reason.code in _FIXED_REMEDIES:
        return _FIXED_REMEDIES[reason.code]
    for_code = _REMEDIES.get(reason.code)
    specific = for_code(reason) if for_code else None
    return specific or _for_any_limit(reason) or _LAST_RESORT


def _for_op(reason: Reason) -> str:
    if refused_op(reason) in ("QUANTIZE", "DEQUANTIZE"):
        return "give its input and output one type and scale"
    return _REPLACE


def _for_type(reason: Reason) -> str:
    if reason.same_as:
        return "give those tensors the same type"
    if reason.quantity == "signedness" and reason.allowed:
        return f"quantize it to {_choices(reason)} integers"
    if conversion := _type_conversion(reason):
        return conversion
    if reason.quantity and reason.allowed:
        return f"change its {reason.quantity} to {_choices(reason)}, or move it out of the model"
    return "compute it in a type that the device takes, or move it out of the model"


def _type_conversion(reason: Reason) -> str | None:
    """The usual way from the type that was found to one that is allowed, if there is one."""
    found = str(reason.found)
    allowed = {_element_type(str(kind)) for kind in reason.allowed}
    takes_8_bits = not allowed.isdisjoint({"int8", "uint8"})
    if found in ("float16", "float64") and (not allowed or "float32" in allowed):
        return "compute it in float32"
    if found.startswith("float") and takes_8_bits:
        return QUANTIZE
    if found in ("int64", "uint64") and "int32" in allowed:
        return "compute it in int32"
    if found.endswith("/channel"):
        return "quantize that tensor with a single scale"
    if _element_type(found) in ("int16", "uint16") and (takes_8_bits or not allowed):
        return "quantize it to 8 bits, not 16"
    if found.startswith("q") and allowed and all(kind.startswith("float") for kind in allowed):
        return _USE_FLOATS
    if reason.quantity.endswith("source type") and found == "int8" and not allowed:
        return "quantize the model to uint8, not int8"
    return None


def _element_type(kind: str) -> str:
    return kind.removeprefix("q").removesuffix("/channel")


def _for_missing_lowering(reason: Reason) -> str:
    if refused_op(reason):  # the device ruled the lowering out
        return _REPLACE
    if reason.quantity == "hybrid":
        return "leave out --hybrid"
    if reason.quantity == "activation type":
        return QUANTIZE
    # The message is a lowering rule's, and not a device's.
    return _SET_SCALE if "`delegate fit`" in reason.message else _REPLACE


def _for_fusion(reason: Reason) -> str:
    obstacle = cause_of(reason).detail
    if obstacle == SEVERAL_READERS:
        return "quantize its result once, before anything reads it"
    if obstacle == FIXED_SCALE:
        return _SET_SCALE
    return "quantize all its inputs and its result, as `delegate fit` does"


def _for_unsupported(reason: Reason) -> str | None:
    if refused_op(reason):  # a device chose this code for a reason of its own
        return None
    # The message is a file reader's, and not a device's.
    is_custom = reason.code == "custom" or "custom op" in reason.message
    return _BUILT_IN_OPS if is_custom else _OTHER_FORM


def _for_constant(reason: Reason) -> str | None:
    operand = reason.quantity.removesuffix(" constant")
    if _needs(reason, False):
        return f"compute its {operand} at run time"
    if not _needs(reason, True):
        return None
    if refused_op(reason) == "DEQUANTIZE":
        return _USE_FLOATS
    return f"store its {operand} in the file as a constant, with no op in between"


def _for_operand(reason: Reason) -> str | None:
    operand = reason.quantity.removesuffix(" present")
    if _needs(reason, False):
        return f"build it without its {operand}"
    if not _needs(reason, True):
        return None
    return "give it a bias of zeros" if operand == "bias" else f"build it with its {operand}"


def _for_attribute(reason: Reason) -> str | None:
    quantity = reason.quantity
    setting = _flag_setting(reason)
    if setting and quantity == "keep dims":
        return f"export it with {setting}, and reshape its result"
    if setting and quantity in ("half pixel centers", "align corners"):
        return f"resize with {setting}, and check the accuracy, since values change"
    if quantity == "input padded" and _needs(reason, False):
        return "pad in an op of its own before it"
    if quantity.endswith("axis mask") and reason.allowed == (0,):
        return "slice at the same rank, and reshape the result"
    if quantity == "axis":
        return "transpose its input, so that it works along another axis"
    return None


def _for_quantization(reason: Reason) -> str | None:
    return "give those tensors one scale and zero point" if reason.same_as else None


def _for_rank(reason: Reason) -> str | None:
    if (most := _exceeded_maximum(reason)) is not None:
        return f"merge or drop axes, down to a rank of {number(most)}"
    if reason.minimum is not None:
        return f"add axes of length 1, up to a rank of {number(reason.minimum)}"
    return "add axes of length 1, so that the ranks are equal" if reason.same_as else None


def _for_size(reason: Reason) -> str | None:
    if reason.quantity.endswith(("batch", "rows")) and reason.allowed == (1,):
        return "run it on one sample or row at a time"
    if reason.quantity and (most := _exceeded_maximum(reason)) is not None:
        return f"bring its {reason.quantity} down to {number(most)}, or split it into parts"
    return None


_REMEDIES: dict[str, Callable[[Reason], str | None]] = {
    "op": _for_op,
    "dtype": _for_type,
    "no_lowering": _for_missing_lowering,
    "fusion": _for_fusion,
    "custom": _for_unsupported,
    "unsupported": _for_unsupported,
    "constant": _for_constant,
    "operand": _for_operand,
    "attribute": _for_attribute,
    "quantization": _for_quantization,
    "rank": _for_rank,
    "size": _for_size,
}
"""By code. One that returns None leaves the reason to `_for_any_limit`."""


def _for_any_limit(reason: Reason) -> str | None:
    if not (quantity := reason.quantity):
        return None
    if (most := _exceeded_maximum(reason)) is not None:
        return f"bring its {quantity} down to {number(most)} or less"
    if reason.minimum is not None:
        return f"bring its {quantity} up to {number(reason.minimum)} or more"
    if reason.multiple_of is not None:
        return f"change its {quantity} to a multiple of {number(reason.multiple_of)}"
    if setting := _flag_setting(reason):
        return f"export it with {setting}"
    if reason.allowed:
        return f"change its {quantity} to {_choices(reason)}"
    return "make the two equal" if reason.same_as else None


def _exceeded_maximum(reason: Reason) -> float | None:
    """The maximum, unless the reason gives a range and the value found is below that."""
    found = reason.found
    least = reason.minimum
    is_too_small = least is not None and isinstance(found, int | float) and found < least
    return None if is_too_small else reason.maximum


def _needs(reason: Reason, flag: bool) -> bool:
    """Whether the quantity is a flag that must have this value."""
    return bool(reason.quantity) and len(reason.allowed) == 1 and reason.allowed[0] is flag


def _flag_setting(reason: Reason) -> str | None:
    """Such as "keep dims off", if the quantity is a flag."""
    if _needs(reason, True):
        return f"{reason.quantity} on"
    return f"{reason.quantity} off" if _needs(reason, False) else None


def _choices(reason: Reason) -> str:
    return listed(map(_shown, reason.allowed), "or")


def _shown(value: Scalar) -> str:
    return value if isinstance(value, str) else number(value)
