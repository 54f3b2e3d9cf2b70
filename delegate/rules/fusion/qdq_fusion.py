"""Rewrites float steps between DEQUANTIZEs and a QUANTIZE as steps on the integers themselves.

At most one of them computes anything. The rest move or clamp values, which gives the same before
rounding as after, so the whole rounds once, as the QUANTIZE did.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from delegate.graph.value import Value, constant, relabelled
from delegate.ir.model import Operation
from delegate.ir.tensors import Array, Operand, Quantization, TensorType
from delegate.kernels.clamp import ACTIVATIONS, Bounds, working_bounds
from delegate.kernels.working import FLOAT, centred_range
from delegate.ops import padding, rearranging, shapes
from delegate.ops.activations import Rectifier
from delegate.ops.elementwise import Extreme, Maximum
from delegate.ops.joining import Concatenation
from delegate.ops.layers import Weighted
from delegate.ops.matmul import BatchMatMul
from delegate.ops.quantization import Dequantize, Quantize
from delegate.ops.splitting import Split, SplitV, Unpack
from delegate.ops.transformer import Norm
from delegate.ops.unary import Cast
from delegate.rules.simplifications.layers import with_activation

_ONE_SCALE = ("qint8", "quint8", "qint16", "quint16")
_NOT_DEQUANTIZED = "it has a float input that is not dequantized from a varying tensor"
_BIAS_ERROR = 2.0**-21
"""A few roundings to float32, by which a bias may miss a whole number of its sum's units."""


class _NotIntegerError(Exception):
    """Its message says what stands in the way."""


def on_integers(
    steps: Sequence[Operation[Value]], stored: Sequence[TensorType]
) -> tuple[Operation[Value], ...] | str:
    """The new steps, or why none keep the meaning. Constants came from the `stored` types."""
    try:
        with np.errstate(all="ignore"):
            rewritten = _Fusion(steps, stored).steps
    except _NotIntegerError as error:
        return str(error)
    return _refusal(rewritten) or tuple(rewritten)


def in_parts(
    dequantize: Operation[Value], split: Operation[Value], quantizes: Sequence[Operation[Value]]
) -> tuple[Operation[Value], ...] | None:
    """A split of the integers. `quantizes` has the step that reads each of its outputs."""
    (x,) = filter(None, dequantize.inputs)
    if not isinstance(split.definition, Split | SplitV | Unpack) or x.type.kind not in _ONE_SCALE:
        return None
    parts = []
    rescaling = []
    for real, step in zip(split.outputs, quantizes, strict=True):
        parts.append(step.outputs[0] if _alike(x, step.outputs[0]) else _like(real, x))
        if parts[-1] is not step.outputs[0]:
            rescaling.append(replace(step, inputs=(parts[-1],)))
    return replace(split, inputs=(x, *split.inputs[1:]), outputs=tuple(parts)), *rescaling


def keeping_scale(
    steps: Sequence[Operation[Value]], x: Value
) -> tuple[Operation[Value], ...] | None:
    """Steps that only move the stored values of `x`, with its quantization carried through.

    A decomposition may go through float32 for an op that has no kernel on plain integers.
    """
    values = {x.key: x}
    result = []
    for step in steps:
        given = step.inputs[0]
        out = step.outputs[0]
        if given is None or given.key not in values:
            return None
        if isinstance(step.definition, Cast) and out.type.dtype in (FLOAT, x.type.dtype):
            values[out.key] = values[given.key]
        elif isinstance(step.definition, padding.Pad):  # it pads with 0, not with the zero point
            return None
        elif _moves(step):
            inputs = (values[given.key], *step.inputs[1:])
            values[out.key] = _like(out, x)
            result.append(replace(step, inputs=inputs, outputs=(values[out.key],)))
        else:
            return None
    if not result or out.type.dtype != x.type.dtype:
        return None
    last = Value(out.key, relabelled(out.operand, x.type.quantization))
    result[-1] = replace(result[-1], outputs=(last,))
    return None if _refusal(result) else tuple(result)


class _Fusion:
    def __init__(self, steps: Sequence[Operation[Value]], stored: Sequence[TensorType]) -> None:
        *body, last = steps
        self._stored = stored
        (self._result,) = last.outputs
        self._values: dict[Hashable, Value] = {}
        self._rounded: set[Hashable] = set()
        """The values that are past the one rounding."""
        self.steps: list[Operation[Value]] = []
        computing = _computing_step(body)
        _need(self._result.type.kind in _ONE_SCALE, "its result needs 8 or 16 bits and one scale")
        for step in body:
            if isinstance(step.definition, Dequantize):
                self._skip_dequantize(step)
            elif not _is_float(step.outputs[0]):
                self._keep(step)
            elif step is computing:
                self._compute(step)
            elif _moves(step):
                x = self._operand(step.inputs[0], self._result, None)
                self._emit(replace(step, inputs=(x, *step.inputs[1:])), x)
            else:
                self._clamp(step, requantize=computing is None)
        self._finish(self._integer(last.inputs[0]))

    def _skip_dequantize(self, step: Operation[Value]) -> None:
        (x,) = step.reads
        _need(x.type.kind in _ONE_SCALE, "its input needs 8 or 16 bits and one scale")
        _need(step.outputs[0].type.dtype == FLOAT, "its scales are not float32")
        self._values[step.outputs[0].key] = x

    def _keep(self, step: Operation[Value]) -> None:
        """Keeps a step whose result is not a float, such as one that computes a shape."""
        reads_floats = any(map(_is_float, step.inputs))
        _need(
            isinstance(step.definition, shapes.ShapeOf) or not reads_floats,
            f"its {step.op} needs the float values",
        )
        inputs = tuple(x and self._values.get(x.key, x) for x in step.inputs)
        self.steps.append(replace(step, inputs=inputs))

    def _integer(self, x: Value | None) -> Value:
        _need(x is not None and x.key in self._values, _NOT_DEQUANTIZED)
        assert x
        return self._values[x.key]

    def _emit(self, step: Operation[Value], like: Value) -> Value:
        _need(len(step.outputs) == 1, f"its {step.op} has several outputs")
        (out,) = step.outputs
        self._values[out.key] = result = _like(out, like)
        if like is self._result or like.key in self._rounded:
            self._rounded.add(result.key)
        self.steps.append(replace(step, outputs=(result,)))
        return result

    def _compute(self, step: Operation[Value]) -> None:
        op = step.definition
        inputs = list(step.inputs)
        if isinstance(op, Weighted):
            x, weights, bias, *rest = (*inputs, None)[: max(len(inputs), 3)]
            x = self._integer(x)
            weights = self._operand(weights, x, op.channel_axis)
            inputs = [x, weights, bias and _bias(bias, x, weights, self._result), *rest]
        elif isinstance(op, Norm):
            x, scale, bias = (*inputs, None, None)[:3]
            x = self._integer(x)
            scale = scale and self._operand(scale, x, None)
            inputs = [x, scale, bias and self._shift(bias, x, scale)]
        else:
            varying = [self._values[x.key] for x in inputs if x and x.key in self._values]
            _need(bool(varying), _NOT_DEQUANTIZED)
            for i, x in enumerate(inputs):
                if x and _is_float(x):
                    is_columns = isinstance(op, BatchMatMul) and i == 1 and not op.transpose_b
                    axis = x.operand.rank - 1 if is_columns else None
                    inputs[i] = self._operand(x, varying[0], axis)
        only_copies = isinstance(op, Concatenation) and all(
            x and _alike(x, self._result) for x in inputs
        )
        op = replace(op, round_even=not only_copies)
        self._emit(replace(step, definition=op, inputs=tuple(inputs)), self._result)

    def _operand(self, x: Value | None, beside: Value, axis: int | None) -> Value:
        """A float input as integers. Those of a constant may have a scale along `axis`."""
        if x is None or x.operand.data is None:
            return self._integer(x)
        for stored in self._stored:
            if recovered := _recovered(x.operand, stored, axis, beside.type.dtype):
                return Value((x.key, recovered.dtype, recovered.type.quantization), recovered)
        scales = "one scale" if axis is None else "one scale, or one for each output channel"
        raise _NotIntegerError(f"its constant input needs 8 or 16 bits and {scales}")

    def _shift(self, bias: Value, x: Value, scale: Value | None) -> Value:
        """A norm's bias, which quantizers store as a layer's or else as any other constant."""
        try:
            return self._operand(bias, x, None)
        except _NotIntegerError:
            if scale is None or bias.rank != 1:
                raise
            return _bias(bias, x, scale, self._result)

    def _clamp(self, step: Operation[Value], *, requantize: bool) -> None:
        x = self._integer(step.inputs[0])
        if requantize:
            x = self._requantized(x)
        _need(x.key in self._rounded, f"nothing is quantized after its {step.op}")
        low, high = _rounded_limits(_limits(step), x.operand)
        if (low, high) == centred_range(x.type) or self._absorbed(x, _limits(step)):
            self._values[step.outputs[0].key] = x
        elif isinstance(step.definition, Rectifier):
            self._emit(
                replace(step, definition=replace(step.definition, round_even=True), inputs=(x,)), x
            )
        else:
            quantization = x.operand.quantization
            level = (low if _limits(step)[1] == np.inf else high) + quantization.zero_point
            bound = constant(np.full([1] * x.operand.rank, level), x.type.dtype, quantization)
            self._emit(replace(step, inputs=(x, bound)), x)

    def _absorbed(self, x: Value, limits: Bounds) -> bool:
        """Makes a clamp the fused activation of the op that rounds, if that is the same."""
        name = next((name for name, own in ACTIVATIONS.items() if own == limits), None)
        if name is None or working_bounds(limits, x.operand) != _rounded_limits(limits, x.operand):
            return False
        for position, step in reversed(list(enumerate(self.steps))):
            op = step.definition
            if fused := with_activation(op, name):
                self.steps[position] = replace(step, definition=fused)
                return True
            if not isinstance(op, shapes.View | rearranging.Transpose):
                break
        return False

    def _requantized(self, x: Value) -> Value:
        if _alike(x, self._result):
            self._rounded.add(x.key)
            return x
        out = Value((self._result.key, "requantized"), x.operand)
        return self._emit(Operation(Quantize(round_even=True), (x,), (out,)), self._result)

    def _finish(self, x: Value) -> None:
        """Has the last step write the result."""
        x = self._requantized(x)
        if self.steps and self.steps[-1].outputs[0].key == x.key:
            self.steps[-1] = replace(self.steps[-1], outputs=(self._result,))
        else:
            self.steps.append(Operation(Quantize(round_even=True), (x,), (self._result,)))


def _computing_step(steps: Sequence[Operation[Value]]) -> Operation[Value] | None:
    """The step that is to round: the one that computes, or else the first rectifier."""
    in_float = [
        step
        for step in steps
        if _is_float(step.outputs[0]) and not isinstance(step.definition, Dequantize)
    ]
    computing = [step for step in in_float if not _moves(step) and not _clamps(step)]
    names = " and ".join(step.op for step in computing[:2])
    _need(len(computing) <= 1, f"nothing is quantized between its {names}")
    if computing:
        return computing[0]
    return next((step for step in in_float if isinstance(step.definition, Rectifier)), None)


def _refusal(steps: Sequence[Operation[Value]]) -> str | None:
    for step in steps:
        inputs = [x and x.operand for x in step.inputs]
        if problem := step.definition.refusal(inputs, [x.operand for x in step.outputs]):
            return problem
    return None


def _like(real: Value, stored: Value) -> Value:
    """A value of its own for the integers of `real`, so that none takes them for that tensor."""
    kind = stored.type.with_shape(real.type.shape)
    return Value(("integers", real.key), replace(real.operand, type=kind))


def _need(condition: bool, otherwise: str) -> None:
    if not condition:
        raise _NotIntegerError(otherwise)


def _is_float(x: Value | None) -> bool:
    return x is not None and x.type.dtype.kind == "f"


def _alike(a: Value, b: Value) -> bool:
    return (a.type.dtype, a.type.quantization) == (b.type.dtype, b.type.quantization)


def _moves(step: Operation[Value]) -> bool:
    return step.definition.moves_data and not any(map(_is_float, step.inputs[1:]))


def _clamps(step: Operation[Value]) -> bool:
    if not isinstance(step.definition, Extreme):
        return isinstance(step.definition, Rectifier)
    x, bound = filter(None, step.inputs)
    data = bound.operand.data
    is_number = data is not None and data.size == 1 and bool(np.isfinite(data).all())
    return is_number and bound.operand.rank <= x.operand.rank


def _limits(step: Operation[Value]) -> Bounds:
    if isinstance(step.definition, Rectifier):
        return step.definition.limits
    _, bound = filter(None, step.inputs)
    level = bound.operand.value.item()
    return (level, np.inf) if isinstance(step.definition, Maximum) else (-np.inf, level)


def _rounded_limits(limits: Bounds, x: Operand) -> Bounds:
    """Real limits as the QUANTIZE would round them."""
    with np.errstate(over="ignore"):
        steps = np.rint(np.array(limits, FLOAT) / np.float32(x.quantization.scale))
    low, high = np.clip(steps, *centred_range(x.type)).tolist()
    return int(low), int(high)


def _recovered(
    real: Operand, stored: TensorType, axis: int | None, beside: np.dtype[np.generic]
) -> Operand | None:
    """The integers that give exactly these values with the scales of `stored`, if there are any.

    A decomposition has transposed or regrouped the constant by now. Working back from its values
    needs no record of that, and fails by itself for scales along any axis but the output channels.
    """
    quantization = stored.quantization
    dtype = stored.dtype
    if quantization is None or dtype.itemsize > 2:
        return None
    shape = [1] * real.rank
    count = len(quantization.scales)
    if count == 1:
        axis = None
    elif axis is None or real.shape[axis] != count:
        return None
    else:
        shape[axis] = count
    scales = np.array(quantization.scales, FLOAT).reshape(shape)
    zero_points = np.array(quantization.zero_points, FLOAT).reshape(shape)
    limits = np.iinfo(dtype)
    steps = np.rint(real.value / scales).clip(limits.min - zero_points, limits.max - zero_points)
    if not np.array_equal(steps * scales, real.value):
        return None
    source_type = quantization.source_type if quantization.source_type == "int4" else ""
    if (
        dtype.itemsize == 1 and not source_type
    ):  # kernels take weights in their input's signedness, or else signed
        is_unsigned = beside == np.uint8 or (beside == np.uint16 and dtype == np.uint8)
        wanted = np.dtype(np.uint8 if is_unsigned and axis is None else np.int8)
        zero_points = zero_points + (np.iinfo(wanted).min - limits.min)
        dtype = wanted
    data: Array = np.asarray(steps + zero_points, dtype, order="C")
    points = tuple(map(int, zero_points.ravel()))
    recovered = Quantization(quantization.scales, points, axis, source_type)
    return Operand.constant(data, recovered, real.name)


def _bias(bias: Value, x: Value, weights: Value, out: Value) -> Value:
    _need(bias.is_constant, "its bias is not a constant")
    stored = integer_bias(bias.operand.value, x.operand, weights.operand, out.operand.quantization)
    _need(
        stored is not None,
        "its bias is not an int32 multiple of the input's scale times the weights';"
        " quantize the bias with that scale",
    )
    assert stored
    return constant(stored.value, np.int32, stored.quantization)


def integer_bias(real: Array, x: Operand, weights: Operand, out: Quantization) -> Operand | None:
    """A bias in units of the sums that it is added to, if int32 holds it well enough.

    It is rounded only where a unit is no coarser than a step of the result.
    """
    scales = x.quantization.scale * np.array(weights.quantization.scales)
    with np.errstate(all="ignore"):
        exact = np.nan_to_num(real.ravel() / scales, nan=np.inf).clip(-(2**32), 2**32)
    # Beside 16 bits a bias may be at int32's limit, and float32 rounds that up past it.
    units = np.rint(exact).clip(1 - 2**31, 2**31 - 1)
    error = abs(exact - units)
    is_near = (error <= abs(exact) * _BIAS_ERROR) | ((scales <= out.scale) & (error <= 0.5))
    if not is_near.all():
        return None
    axis = 0 if len(scales) > 1 else None
    quantization = Quantization(tuple(scales.tolist()), (0,) * len(scales), axis)
    return Operand.constant(units.astype(np.int32), quantization)
