"""Replaces a case's weights, scales and inputs by made-up ones of the same magnitude."""

import math
from collections.abc import Hashable
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.ops.layers import Weighted
from delegate.reports.shrinking.case import Case
from delegate.rules.quantization.ranges import stored_scale


def is_setting(step: Operation[Value], position: int) -> bool:
    """Whether an input is a constant shape, axis or margin, which belongs to the op."""
    x = step.inputs[position]
    op = step.definition
    if (
        x is None
        or not x.is_constant
        or x.type.kind not in ("int32", "int64")
        or x.type.quantization
    ):
        return False
    return position in (*op.shape_inputs, *op.per_axis_inputs, op.axis_input)


def scrubbed(case: Case, seed: int) -> Case:
    rng = np.random.default_rng(seed)
    changed = dict[Hashable, Value]()
    indices = {
        x.key
        for s in case.steps
        for i, x in enumerate(s.inputs)
        if x and i in s.definition.index_inputs
    }

    def made_up(x: Value, data: Array) -> Array:
        return np.zeros_like(data) if x.key in indices else _like(data, x.type, rng)

    for step in case.steps:
        settings = {x.key for i, x in enumerate(step.inputs) if x and is_setting(step, i)}
        for x in (*step.reads, *step.outputs):
            if x.key not in changed and x.key not in settings:
                changed[x.key] = Value(
                    x.key, Operand(_rounded(x.type), None if x.data is None else made_up(x, x.data))
                )
        if isinstance(step.definition, Weighted) and len(step.inputs) > 2 and step.inputs[2]:
            image, weights, bias = (changed[x.key] for x in step.reads[:3])
            changed[bias.key] = _with_matching_scales(bias, image, weights)
    for x in (*case.graph.input_values, *case.graph.output_values):  # some belong to no step
        data = None if x.data is None else made_up(x, x.data)
        changed.setdefault(x.key, Value(x.key, Operand(_rounded(x.type), data)))
    values = {x.key: made_up(x, case.values[x.key]) for x in case.arguments}
    return Case(case.graph.substituted(changed), values)


def _with_matching_scales(bias: Value, x: Value, weights: Value) -> Value:
    """A quantized bias must have the scale of the input times that of the weights."""
    quantization = bias.type.quantization
    if not (quantization and x.operand.is_quantized):
        return bias
    input_scale = x.operand.quantization.scale
    products = [stored_scale(input_scale * scale) for scale in weights.operand.quantization.scales]
    scales = tuple(islice(cycle(products), len(quantization.scales)))
    kind = replace(bias.type, quantization=replace(quantization, scales=scales))
    return Value(bias.key, Operand(kind, bias.data))


def _rounded(kind: TensorType) -> TensorType:
    """Equal scales stay equal, and the powers of two that some ops demand stay as they are."""
    if (q := kind.quantization) is None:
        return kind
    usual = float(np.median(q.scales)) or 1
    fraction, power = math.frexp(usual)
    scale = usual if fraction == 0.5 else math.ldexp(0.7, power)
    scales = tuple(stored_scale(scale * (1 + channel % 3 / 4)) for channel in range(len(q.scales)))
    limits = np.iinfo(kind.dtype)
    middle = (limits.min + limits.max + 1) // 2
    points = tuple(
        n if n in (limits.min, limits.max, middle) else middle + 5 for n in q.zero_points
    )
    return replace(kind, quantization=replace(q, scales=scales, zero_points=points))


def _like(data: Array, kind: TensorType, rng: np.random.Generator) -> Array:
    """All that it takes from `data` is a power of two, and whether every value is positive."""
    if data.dtype.kind == "b":
        return np.asarray(rng.random(data.shape) < 0.5)
    centre = 128 if kind.kind.startswith("quint8") else 0
    real = np.nan_to_num(
        np.abs(data) if data.dtype.kind == "c" else data.astype(float) - centre, posinf=0, neginf=0
    )
    reach = 2.0 ** min(math.frexp(float(np.abs(real).max(initial=0)))[1], 60)
    low = reach / 8 if (real > 0).all() else -reach
    values = rng.uniform(low, reach, data.shape)
    if data.dtype.kind in "iu":
        limits = np.iinfo(data.dtype)
        lowest = limits.min + 1 if limits.min < 0 else 0
        values = (np.trunc(values) + centre).clip(lowest, limits.max)
    elif data.dtype == np.float16:
        values = values.clip(-6e4, 6e4)
    return np.asarray(values, data.dtype)
