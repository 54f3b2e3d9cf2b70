"""Cross-layer equalization: rescales the channels between two layers so that they fill one range.

One scale for a tensor wastes steps on its quiet channels. A channel can be multiplied in the layer
that writes it and divided in those that read it, which leaves the float result as it was.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from delegate.graph.network import Network
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.tensors import Array, Operand
from delegate.ops.layers import Weighted
from delegate.rules.quantization.statistics import Statistics

_Step = Operation[Value]
_LINEAR = ("PAD", "MAX_POOL_2D", "AVERAGE_POOL_2D", "MEAN", "RELU", "RESHAPE", "SQUEEZE", "ADD")
"""These commute with a positive factor for each channel, if they leave the channels last."""
_MOST_FACTOR = 32


def equalized(
    network: Network,
    statistics: Mapping[Hashable, Statistics],
    strength: float,
    *,
    per_channel: bool,
) -> tuple[Network, dict[Hashable, Statistics]]:
    """`strength` is from 0, for no change, to 1, for equal ranges."""
    readers = network.readers()
    writers = {x.key: step for _, step in network for x in step.outputs}
    constants: dict[tuple[Hashable, int], Array] = {}
    updated, seen = dict(statistics), set[Hashable]()

    def held(step: _Step, position: int) -> Array:
        return constants.get((step.outputs[0].key, position), step.reads[position].operand.value)

    for _, first in network:
        if not _is_layer(first) or first.outputs[0].key in seen:
            continue
        tensors, sources, sinks = _region(first.outputs[0], writers, readers)
        seen.update(tensors)
        if not sinks or any(
            statistics[k].lows.shape[1] != first.outputs[0].shape[-1] for k in tensors
        ):
            continue
        factors = _factors([statistics[key] for key in tensors], strength)
        if not per_channel:  # weights with one scale need it even more than activations do
            factors = _balanced(
                factors, [(s, held(s, 1)) for s in sources], [(s, held(s, 1)) for s in sinks]
            )
            if any(step.attributes["activation"] == "RELU6" for step in sources):
                tops = np.max([statistics[s.outputs[0].key].highs.max(0) for s in sources], 0)
                factors = np.where(tops < 5.99, np.minimum(factors, 6 / tops.clip(1e-6)), 1)
        elif any(step.op != "DEPTHWISE_CONV_2D" for step in sinks):
            factors = factors**0.5  # these share a weight's scale among the channels
        factors = factors.astype(np.float32)
        for step in sources:
            key, weights = step.outputs[0].key, held(step, 1)
            constants[key, 1] = weights * _along(factors, _output_axis(step), weights.ndim)
            if len(step.reads) > 2:
                constants[key, 2] = held(step, 2) * factors
        for step in sinks:
            weights = held(step, 1)
            constants[step.outputs[0].key, 1] = weights / np.repeat(
                factors, weights.shape[-1] // len(factors)
            )
        updated.update((key, statistics[key].scaled(factors)) for key in tensors)

    def rewritten(step: _Step) -> _Step:
        key, inputs = step.outputs[0].key, list(step.inputs)
        for position, x in enumerate(inputs):
            if x and (data := constants.get((key, position))) is not None:
                inputs[position] = Value(object(), Operand.constant(data, None, x.operand.name))
        return replace(step, inputs=tuple(inputs))

    return network.with_steps((nodes, rewritten(step)) for nodes, step in network), updated


def _output_axis(step: _Step) -> int:
    assert isinstance(step.definition, Weighted)
    return step.definition.channel_axis % step.reads[1].rank


def _along(values: Array, axis: int, rank: int) -> Array:
    return values.reshape([-1 if each == axis else 1 for each in range(rank)])


def _is_layer(step: _Step) -> bool:
    if step.op not in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
        return False
    return step.reads[0].type.kind == "float32" and all(x.is_constant for x in step.reads[1:])


def _is_linear(step: _Step) -> bool:
    if step.op not in _LINEAR or step.attributes.get("activation", "NONE") not in ("NONE", "RELU"):
        return False
    x, out = step.reads[0], step.outputs[0]
    if step.op == "MEAN" and x.rank - 1 in [axis % x.rank for axis in step.reads[1].values or [-1]]:
        return False
    data = step.reads if step.op == "ADD" else [x]
    return all(not y.is_constant and y.shape[-1:] == out.shape[-1:] for y in data)


def _region(
    start: Value, writers: Mapping[Hashable, _Step], readers: Mapping[Hashable, list[_Step | None]]
) -> tuple[list[Hashable], list[_Step], list[_Step]]:
    """The tensors that must be scaled together, the layers that write them, and those that read
    them. There are no readers if anything else is in the way."""
    tensors, sources, sinks = [start.key], list[_Step](), list[_Step]()
    for key in tensors:
        writer = writers.get(key)
        for step, writes in ((writer, True), *((reader, False) for reader in readers.get(key, ()))):
            if step and _is_linear(step):
                linked = (*step.reads[: 1 + (step.op == "ADD")], *step.outputs)
                tensors += dict.fromkeys(x.key for x in linked if x.key not in tensors)
            elif not (step and _is_layer(step)):
                return tensors, [], []
            elif writes and step.attributes["activation"] != "RELU_N1_TO_1":
                sources.append(step)
            elif not writes and (
                step.op == "DEPTHWISE_CONV_2D" or step.reads[1].shape[-1] == start.shape[-1]
            ):
                sinks.append(step)
            else:
                return tensors, [], []
    return tensors, sources, sinks


def _factors(statistics: list[Statistics], strength: float) -> Array:
    """No channel is raised past its tensor's range, so a RELU6 clips nothing that was seen."""
    room = np.full(statistics[0].lows.shape[1], float(_MOST_FACTOR))
    for seen in statistics:
        for ends in (seen.highs.max(0).clip(0), -seen.lows.min(0).clip(max=0)):
            if ends.max() > 0:
                room = np.minimum(room, ends.max() / ends.clip(ends.max() / _MOST_FACTOR))
    return np.asarray(room**strength)


def _balanced(
    factors: Array, sources: list[tuple[_Step, Array]], sinks: list[tuple[_Step, Array]]
) -> Array:
    """The factors that also even out the weights on both sides."""

    def sizes(weights: Array, axis: int) -> Array:
        peaks = np.abs(np.moveaxis(weights, axis, 0)).reshape(len(factors), -1).max(1)
        return np.asarray(np.maximum(peaks / (peaks.max() or 1), 1 / _MOST_FACTOR**2))

    before = np.max([sizes(w, _output_axis(step)) for step, w in sources], 0)
    after = np.max([sizes(w, -1) for _, w in sinks], 0)
    return np.asarray(np.cbrt(factors * after / before))
