"""Drops the operations that change nothing, and merges reshapes."""

from collections.abc import Sequence

from delegate.graph.builder import Builder
from delegate.graph.value import Value, reshape_target
from delegate.ops.base import Op
from delegate.ops.quantization import Quantize
from delegate.ops.shapes import Reshape, Squeeze, View
from delegate.ops.unary import Cast
from delegate.rules.registry import When, rule


@rule(When.TIDYING, Squeeze)
def drop_copy(emit: Builder[Squeeze], x: Value) -> Value | None:
    return x if emit.source.axes == () else None


@rule(When.TIDYING, Cast, Quantize)
def undo_round_trip(emit: Builder, between: Value) -> Value | None:
    """Of inserted conversions: to another float type and back, or to the other signedness."""
    first_op, first = emit.match.writer(between, Op)
    if not (emit.inserted and first.inserted) or type(first_op) is not type(emit.source):
        return None
    x = first.reads[0]
    if x.type != emit.outputs[0].type:
        return None
    if isinstance(first_op, Cast):
        return x if between.dtype.kind == "f" else None
    if not x.operand.is_quantized:
        return None
    old, new = x.operand.quantization, between.operand.quantization
    return x if old.scale == new.scale and abs(old.zero_point - new.zero_point) == 128 else None


@rule(When.FOLDING, View, Quantize, Cast)
def drop_change_to_the_same_type(emit: Builder, x: Value, *parameters: Value) -> Value | None:
    return x if x.type == emit.outputs[0].type else None


@rule(When.FOLDING, View)
def merge_reshapes(emit: Builder, between: Value, *parameters: Value) -> Sequence[Value] | None:
    _, first = emit.match.private_writer(between, View)
    x, out = first.reads[0], emit.outputs[0]
    target = reshape_target(out.shape)
    if target is None or x.type.quantization != out.type.quantization:
        return None
    return emit.in_place(Reshape(), x, target)
