"""Cross-layer equalization: rescales the channels between two layers so that they fill one range.

One scale for a tensor wastes steps on its quiet channels. A channel can be multiplied in the layer
that writes it and divided in those that read it, which leaves the float result as it was.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ir.tensors import Array, Operand
from delegate.ops.elementwise import Add
from delegate.ops.layers import Conv2D, DepthwiseConv2D, FullyConnected
from delegate.rules.quantization.statistics import Statistics

_LINEAR = ("PAD", "MAX_POOL_2D", "AVERAGE_POOL_2D", "MEAN", "RELU", "RESHAPE", "SQUEEZE", "ADD")
"""These commute with a positive factor for each channel, if they leave the channels last."""
_MOST_FACTOR = 32


def equalized(
    graph: Graph,
    statistics: Mapping[Hashable, Statistics],
    strength: float,
    *,
    per_channel: bool,
) -> tuple[Graph, dict[Hashable, Statistics]]:
    """`strength` is from 0, for no change, to 1, for equal ranges."""
    constants: dict[tuple[Hashable, int], Array] = {}
    updated, seen = dict(statistics), set[Hashable]()

    def current(step: Step, position: int) -> Array:
        return constants.get((step.id, position), step.reads[position].operand.value)

    for first in graph.steps:
        if not _is_layer(first) or first.outputs[0].key in seen:
            continue
        tensors, sources, sinks = _region(graph, first.outputs[0])
        seen.update(tensors)
        if not sinks or any(
            statistics[k].lows.shape[1] != first.outputs[0].shape[-1] for k in tensors
        ):
            continue
        factors = _factors([statistics[key] for key in tensors], strength)
        if not per_channel:  # weights with one scale need it even more than activations do
            factors = _balanced(
                factors, [(s, current(s, 1)) for s in sources], [(s, current(s, 1)) for s in sinks]
            )
            if any(step.attributes["activation"] == "RELU6" for step in sources):
                tops = np.max([statistics[s.outputs[0].key].highs.max(0) for s in sources], 0)
                factors = np.where(tops < 5.99, np.minimum(factors, 6 / tops.clip(1e-6)), 1)
        elif not all(isinstance(step.definition, DepthwiseConv2D) for step in sinks):
            factors = factors**0.5  # these share a weight's scale among the channels
        factors = factors.astype(np.float32)
        for step in sources:
            key, weights = step.id, current(step, 1)
            constants[key, 1] = weights * _along(factors, _output_axis(step), weights.ndim)
            if len(step.reads) > 2:
                constants[key, 2] = current(step, 2) * factors
        for step in sinks:
            weights = current(step, 1)
            constants[step.id, 1] = weights / np.repeat(factors, weights.shape[-1] // len(factors))
        updated.update((key, statistics[key].scaled(factors)) for key in tensors)

    def rewritten(step: Step) -> Step:
        key, inputs = step.id, list(step.inputs)
        for position, x in enumerate(inputs):
            if x and (data := constants.get((key, position))) is not None:
                inputs[position] = Value(object(), Operand.constant(data, None, x.operand.name))
        return replace(step, inputs=tuple(inputs))

    return graph.with_steps(map(rewritten, graph.steps)), updated


def _output_axis(step: Step) -> int:
    return 3 if isinstance(step.definition, DepthwiseConv2D) else 0


def _along(values: Array, axis: int, rank: int) -> Array:
    return values.reshape([-1 if each == axis else 1 for each in range(rank)])


def _is_layer(step: Step) -> bool:
    if not isinstance(step.definition, Conv2D | DepthwiseConv2D | FullyConnected):
        return False
    return step.reads[0].type.kind == "float32" and all(x.is_constant for x in step.reads[1:])


def _is_linear(step: Step) -> bool:
    if step.op not in _LINEAR or step.attributes.get("activation", "NONE") not in ("NONE", "RELU"):
        return False
    x, out = step.reads[0], step.outputs[0]
    if step.op == "MEAN" and x.rank - 1 in [axis % x.rank for axis in step.reads[1].values or [-1]]:
        return False
    return all(not y.is_constant and y.shape[-1:] == out.shape[-1:] for y in _data_inputs(step))


def _data_inputs(step: Step) -> list[Value]:
    return step.reads if isinstance(step.definition, Add) else step.reads[:1]


def _region(graph: Graph, start: Value) -> tuple[list[Hashable], list[Step], list[Step]]:
    """The keys of the tensors that must be scaled together, the layers that write them, and those
    that read them. There are no layers if anything else is in the way."""
    tensors, sources, sinks = [start], list[Step](), list[Step]()
    is_blocked = False
    for x in tensors:
        writer = graph.writer(x)
        if writer is None or graph.is_output(x):
            is_blocked = True
            break
        for step in (writer, *graph.readers(x)):
            if _is_linear(step):
                linked = dict.fromkeys((*_data_inputs(step), *step.outputs))
                tensors += [y for y in linked if y not in tensors]
            elif step is writer and _can_scale_outputs(step):
                sources.append(step)
            elif step is not writer and _can_scale_inputs(step, start):
                sinks.append(step)
            else:
                is_blocked = True
    keys = [x.key for x in tensors]
    return (keys, [], []) if is_blocked else (keys, sources, sinks)


def _can_scale_outputs(step: Step) -> bool:
    return _is_layer(step) and step.attributes["activation"] != "RELU_N1_TO_1"


def _can_scale_inputs(step: Step, x: Value) -> bool:
    if not _is_layer(step):
        return False
    return isinstance(step.definition, DepthwiseConv2D) or step.reads[1].shape[-1] == x.shape[-1]


def _factors(statistics: list[Statistics], strength: float) -> Array:
    """No channel is raised past its tensor's range, so a RELU6 clips nothing that was seen."""
    room = np.full(statistics[0].lows.shape[1], float(_MOST_FACTOR))
    for seen in statistics:
        for ends in (seen.highs.max(0).clip(0), -seen.lows.min(0).clip(max=0)):
            if ends.max() > 0:
                room = np.minimum(room, ends.max() / ends.clip(ends.max() / _MOST_FACTOR))
    return np.asarray(room**strength)


def _balanced(
    factors: Array, sources: list[tuple[Step, Array]], sinks: list[tuple[Step, Array]]
) -> Array:
    """The factors that also even out the weights on both sides."""

    def sizes(weights: Array, axis: int) -> Array:
        peaks = np.abs(np.moveaxis(weights, axis, 0)).reshape(len(factors), -1).max(1)
        return np.asarray(np.maximum(peaks / (peaks.max() or 1), 1 / _MOST_FACTOR**2))

    before = np.max([sizes(w, _output_axis(step)) for step, w in sources], 0)
    after = np.max([sizes(w, -1) for _, w in sinks], 0)
    return np.asarray(np.cbrt(factors * after / before))
