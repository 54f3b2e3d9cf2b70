"""Equalization: rescales the channels between two layers so that they fill one range.

One scale for a tensor wastes steps on its quiet channels. A channel can be multiplied in the layer
or the norm that writes it, and divided in the layers that read it, which leaves the float result as
it was. The factors pass through pools, sums, ReLUs, gates and concatenations.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ir.tensors import Array, Operand
from delegate.ops.layers import Conv2D, DepthwiseConv2D, FullyConnected
from delegate.rules.quantization.layer_inputs import is_layer
from delegate.rules.quantization.regions import Region, can_scale_outputs, region_around
from delegate.rules.quantization.statistics import Statistics

_MOST_FACTOR = 32
_WEIGHTS, _BIAS = 1, 2
"""Positions among a layer's inputs."""


def equalized(
    graph: Graph,
    statistics: Mapping[Hashable, Statistics],
    strength: float,
    *,
    per_channel: bool,
) -> "Equalized":
    """`strength` is from 0, for no change, to 1, for equal ranges."""
    constants = _Constants()
    uses = Counter(step.reads[_WEIGHTS].key for step in graph.steps if is_layer(step))
    updated = dict(statistics)
    applied: dict[Hashable, Array] = {}
    seen: set[Hashable] = set()

    def rescale(region: Region, factors: Array) -> None:
        constants.rescale(region, factors)
        for key in region.keys:
            updated[key] = updated[key].scaled(factors)
            applied[key] = applied.get(key, np.float32(1)) * factors

    for layer in graph.steps:
        if not can_scale_outputs(layer) or layer.outputs[0].key in seen:
            continue
        region = region_around(graph, layer.outputs[0])
        seen.update(region.keys)
        channels = layer.outputs[0].shape[-1]
        sinks = [*region.sinks, *(step for join in region.joins for step in join.onward.sinks)]
        if not any(map(is_layer, sinks)) or any(
            statistics[key].lows.shape[1] != channels for key in region.keys
        ):
            continue
        layers = filter(is_layer, (*region.sources, *sinks))
        if any(uses[step.reads[_WEIGHTS].key] > 1 for step in layers):
            continue  # as the steps of a recurrent layer do, which would each get a copy
        factors = _factors([statistics[key] for key in region.keys], strength)
        factors = factors * _gain_beside_other_parts(region, statistics) ** strength
        if not (per_channel or region.joins) and all(map(is_layer, (*region.sources, *sinks))):
            # Weights with one scale need it even more than activations do.
            factors = _balanced(factors, region, constants)
            factors = _within_relu6(factors, region.sources, statistics)
        elif any(isinstance(step.definition, Conv2D | FullyConnected) for step in sinks):
            factors = factors**0.5  # these share a weight's scale among the channels
        rescale(region, factors.astype(np.float32))
        for join in region.joins:
            of_the_whole = np.ones(join.whole.operand.expected_shape[-1], np.float32)
            of_the_whole[join.channels] = factors
            rescale(join.onward, of_the_whole)
    return Equalized(graph.with_steps(map(constants.applied_to, graph.steps)), updated, applied)


class Equalized(NamedTuple):
    graph: Graph
    statistics: Mapping[Hashable, Statistics]
    factors: Mapping[Hashable, Array]
    """By key, what each channel of a tensor is now multiplied by."""


class _Constants:
    """The layers' weights and biases, as they have been rescaled so far."""

    def __init__(self) -> None:
        self._changed: dict[tuple[Hashable, int], Array] = {}
        """By the step's id and the input's position."""

    def get(self, step: Step, position: int) -> Array:
        return self._changed.get((step.id, position), step.reads[position].operand.value)

    def rescale(self, region: Region, factors: Array) -> None:
        """Multiplies each channel where it is written, and divides it where it is read."""
        for step in region.sources:
            weights = self.get(step, _WEIGHTS)
            by_output = factors
            if is_layer(step):
                by_output = _along(factors, _output_axis(step), weights.ndim)
            self._changed[step.id, _WEIGHTS] = weights * by_output
            if len(step.reads) > _BIAS:
                self._changed[step.id, _BIAS] = self.get(step, _BIAS) * factors
        for step in region.sinks:
            weights = self.get(step, _WEIGHTS)
            if not is_layer(step):
                self._changed[step.id, _WEIGHTS] = weights / factors
                continue
            by_input = np.repeat(factors, weights.shape[-1] // len(factors))
            self._changed[step.id, _WEIGHTS] = weights / by_input

    def applied_to(self, step: Step) -> Step:
        inputs = list(step.inputs)
        for position, x in enumerate(inputs):
            data = self._changed.get((step.id, position))
            if x and data is not None:
                inputs[position] = Value(object(), Operand.constant(data, None, x.operand.name))
        return replace(step, inputs=tuple(inputs))


def _output_axis(step: Step) -> int:
    return 3 if isinstance(step.definition, DepthwiseConv2D) else 0


def _along(values: Array, axis: int, rank: int) -> Array:
    return values.reshape([-1 if each == axis else 1 for each in range(rank)])


def _factors(statistics: list[Statistics], strength: float) -> Array:
    """No channel is raised past its tensor's range, so a RELU6 clips nothing that was seen."""
    room = np.full(statistics[0].lows.shape[1], float(_MOST_FACTOR))
    for seen in statistics:
        for ends in (seen.highs.max(0).clip(0), -seen.lows.min(0).clip(max=0)):
            if ends.max() > 0:
                room = np.minimum(room, ends.max() / ends.clip(ends.max() / _MOST_FACTOR))
    return np.asarray(room**strength)


def _gain_beside_other_parts(region: Region, statistics: Mapping[Hashable, Statistics]) -> float:
    """The parts of a concatenation share one scale, so a quiet one has room to grow."""
    if any(step.attributes.get("activation") == "RELU6" for step in region.sources):
        return 1

    def peak(x: Value) -> float:
        return max(float(statistics[x.key].highs.max()), -float(statistics[x.key].lows.min()))

    gains = (peak(join.whole) / peak(join.part) for join in region.joins if peak(join.part))
    return min(gains, default=1)


def _balanced(factors: Array, region: Region, constants: _Constants) -> Array:
    """The factors that also even out the weights on both sides."""

    def sizes(step: Step, axis: int) -> Array:
        weights = constants.get(step, _WEIGHTS)
        peaks = np.abs(np.moveaxis(weights, axis, 0)).reshape(len(factors), -1).max(1)
        return np.asarray(np.maximum(peaks / (peaks.max() or 1), 1 / _MOST_FACTOR**2))

    before = np.max([sizes(step, _output_axis(step)) for step in region.sources], 0)
    after = np.max([sizes(step, -1) for step in region.sinks], 0)
    return np.asarray(np.cbrt(factors * after / before))


def _within_relu6(
    factors: Array, sources: list[Step], statistics: Mapping[Hashable, Statistics]
) -> Array:
    """Raises no channel past a RELU6's limit, and leaves alone those that already reach it."""
    if not any(step.attributes["activation"] == "RELU6" for step in sources):
        return factors
    peaks = np.max([statistics[step.outputs[0].key].highs.max(0) for step in sources], 0)
    return np.where(peaks < 5.99, np.minimum(factors, 6 / peaks.clip(1e-6)), 1)
