"""Equalization: rescales the channels between two layers so that they fill one range.

One scale for a tensor wastes steps on its quiet channels. A channel can be multiplied in the layer
or the norm that writes it, and divided in the layers that read it, which leaves the float result as
it was. The factors pass through pools, sums, ReLUs and gates.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ir.tensors import Array, Operand
from delegate.ops.elementwise import Add, Mul
from delegate.ops.layers import Conv2D, DepthwiseConv2D, FullyConnected
from delegate.ops.reduction import Mean
from delegate.rules.quantization.layer_inputs import is_layer
from delegate.rules.quantization.statistics import Statistics

_LINEAR = ("PAD", "MAX_POOL_2D", "AVERAGE_POOL_2D", "MEAN", "RELU", "RESHAPE", "SQUEEZE")
"""These commute with a positive factor for each channel, if they leave the channels last."""
_CURVES = ("LOGISTIC", "TANH", "RELU_0_TO_1", "GELU", "HARD_SWISH")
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
    for layer in graph.steps:
        if not _can_scale_outputs(layer) or layer.outputs[0].key in seen:
            continue
        region = _region(graph, layer.outputs[0])
        seen.update(region.keys)
        channels = layer.outputs[0].shape[-1]
        if not any(map(is_layer, region.sinks)) or any(
            statistics[key].lows.shape[1] != channels for key in region.keys
        ):
            continue
        layers = filter(is_layer, (*region.sources, *region.sinks))
        if any(uses[step.reads[_WEIGHTS].key] > 1 for step in layers):
            continue  # as the steps of a recurrent layer do, which would each get a copy
        factors = _factors([statistics[key] for key in region.keys], strength)
        if not per_channel and all(map(is_layer, (*region.sources, *region.sinks))):
            # Weights with one scale need it even more than activations do.
            factors = _balanced(factors, region, constants)
            factors = _within_relu6(factors, region.sources, statistics)
        elif any(isinstance(step.definition, Conv2D | FullyConnected) for step in region.sinks):
            factors = factors**0.5  # these share a weight's scale among the channels
        factors = factors.astype(np.float32)
        constants.rescale(region, factors)
        updated.update((key, statistics[key].scaled(factors)) for key in region.keys)
        applied.update(dict.fromkeys(region.keys, factors))
    return Equalized(graph.with_steps(map(constants.applied_to, graph.steps)), updated, applied)


class Equalized(NamedTuple):
    graph: Graph
    statistics: Mapping[Hashable, Statistics]
    factors: Mapping[Hashable, Array]
    """By key, what each channel of a tensor is now multiplied by."""


class _Region(NamedTuple):
    """Tensors that must be scaled together."""

    keys: list[Hashable]
    sources: list[Step]
    """The layers, and the products and sums with a constant, that write them."""
    sinks: list[Step]
    """The layers, and the products with a constant, that read them."""


class _Constants:
    """The layers' weights and biases, as they have been rescaled so far."""

    def __init__(self) -> None:
        self._changed: dict[tuple[Hashable, int], Array] = {}
        """By the step's id and the input's position."""

    def get(self, step: Step, position: int) -> Array:
        return self._changed.get((step.id, position), step.reads[position].operand.value)

    def rescale(self, region: _Region, factors: Array) -> None:
        """Multiplies each channel where it is written, and divides it where it is read."""
        for step in region.sources:
            weights = self.get(step, _WEIGHTS)
            if not is_layer(step):
                self._changed[step.id, _WEIGHTS] = weights * factors
                continue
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


def _carriers(graph: Graph, step: Step) -> list[Value]:
    """The inputs whose factors the step's output gets. There are none if it is not linear."""
    if step.attributes.get("activation", "NONE") not in ("NONE", "RELU"):
        return []
    carriers = []
    if isinstance(step.definition, Mul):
        carriers = [x for x in step.reads if not _is_gate(graph, x)]
        if not carriers:  # a gate on the whole of a channel, beside one on each value
            carriers = [x for x in step.reads if x.shape == step.outputs[0].shape]
        carriers = carriers if len(carriers) == 1 else []
    elif isinstance(step.definition, Add):
        carriers = step.reads[:1] if _has_a_constant(step) else step.reads
    elif step.op in _LINEAR and not _averages_channels(step):
        carriers = step.reads[:1]
    channels = step.outputs[0].shape[-1:]
    return carriers if all(not x.is_constant and x.shape[-1:] == channels for x in carriers) else []


def _averages_channels(step: Step) -> bool:
    if not isinstance(step.definition, Mean):
        return False
    rank = step.reads[0].rank
    return rank - 1 in [axis % rank for axis in step.reads[1].values or [-1]]


def _is_gate(graph: Graph, x: Value) -> bool:
    """Whether it is the result of a curve, through which no factor passes, or x times one."""
    writer = graph.writer(x)
    if writer is None or writer.op in _CURVES:
        return writer is not None
    if writer.attributes.get("activation") == "RELU_N1_TO_1":
        return True
    if _has_a_constant(writer):
        return _is_gate(graph, writer.reads[0])
    sources = map(graph.writer, writer.reads)
    return isinstance(writer.definition, Mul) and any(s and s.op in _CURVES for s in sources)


def _has_a_constant(step: Step) -> bool:
    """Whether it is x + c or x * c, in floats."""
    if not isinstance(step.definition, Add | Mul) or step.reads[0].type.kind != "float32":
        return False
    x, other = step.reads
    return other.is_constant and not x.is_constant and x.shape == step.outputs[0].shape != ()


def _region(graph: Graph, start: Value) -> _Region:
    """The region around `start`. It has no sources or sinks if any op in it cannot be rescaled."""
    tensors = [start]
    sources: dict[Hashable, Step] = {}
    sinks: list[Step] = []
    is_blocked = False
    for x in tensors:
        writer = graph.writer(x)
        if writer is None or graph.is_output(x):
            is_blocked = True
            break
        for step in (writer, *graph.readers(x)):
            carriers = _carriers(graph, step)
            if step is writer and _can_scale_outputs(step):
                sources[step.id] = step
            elif carriers and (step is writer or x in carriers):
                tensors += [
                    y for y in dict.fromkeys((*carriers, *step.outputs)) if y not in tensors
                ]
                if _has_a_constant(step):
                    sources[step.id] = step
            elif step is not writer and _can_scale_inputs(step, start):
                sinks.append(step)
            else:
                is_blocked = True
    keys = [x.key for x in tensors]
    return _Region(keys, [], []) if is_blocked else _Region(keys, list(sources.values()), sinks)


def _can_scale_outputs(step: Step) -> bool:
    if isinstance(step.definition, Mul):
        return _has_a_constant(step) and step.attributes["activation"] in ("NONE", "RELU")
    return is_layer(step) and step.attributes["activation"] != "RELU_N1_TO_1"


def _can_scale_inputs(step: Step, x: Value) -> bool:
    if not is_layer(step):
        return isinstance(step.definition, Mul) and _has_a_constant(step)
    return isinstance(step.definition, DepthwiseConv2D) or step.reads[1].shape[-1] == x.shape[-1]


def _factors(statistics: list[Statistics], strength: float) -> Array:
    """No channel is raised past its tensor's range, so a RELU6 clips nothing that was seen."""
    room = np.full(statistics[0].lows.shape[1], float(_MOST_FACTOR))
    for seen in statistics:
        for ends in (seen.highs.max(0).clip(0), -seen.lows.min(0).clip(max=0)):
            if ends.max() > 0:
                room = np.minimum(room, ends.max() / ends.clip(ends.max() / _MOST_FACTOR))
    return np.asarray(room**strength)


def _balanced(factors: Array, region: _Region, constants: _Constants) -> Array:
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
