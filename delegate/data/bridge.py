"""Lets a fitted or exported model stand in for its original: on the same samples, with outputs that
can be compared."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from delegate.data.feeds import Feed, adapted, real_values
from delegate.errors import ConfigError
from delegate.graph.graph import ChannelsLast
from delegate.ir.layout import inverse, own_order
from delegate.ir.tensors import Array
from delegate.planner.interface import TensorInfo
from delegate.planner.planning import Planning


@dataclass(frozen=True)
class Interface:
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    channels_last: ChannelsLast
    """By position in `inputs` and `outputs`."""

    @classmethod
    def of(cls, planning: Planning) -> "Interface":
        signature, recorded = planning.signature, planning.model.channels_last
        graph = planning.model.graphs[signature.graph]

        def positions(
            tensors: Sequence[int], moved: Sequence[int], named: Sequence[int]
        ) -> tuple[int, ...]:
            indices = {index for position, index in enumerate(tensors) if position in moved}
            return tuple(position for position, index in enumerate(named) if index in indices)

        layout = ChannelsLast(
            positions(graph.arguments, recorded.inputs, list(signature.inputs.values())),
            positions(graph.results, recorded.outputs, list(signature.outputs.values())),
        )
        return cls(*planning.interface(), layout if signature.graph == 0 else ChannelsLast())


@dataclass(frozen=True)
class _Pair:
    original: TensorInfo
    own: TensorInfo
    axes: tuple[int, ...] | None
    """The original's axes in the model's order. None if that is their own order."""


class Bridge:
    """Tensors pair up by name if the two models have the same names, and else by position."""

    def __init__(self, original: Interface, model: Interface) -> None:
        if (len(original.inputs), len(original.outputs)) != (len(model.inputs), len(model.outputs)):
            raise ConfigError("the model and its original must have the same inputs and outputs")
        moved, moved_before = model.channels_last, original.channels_last
        self._inputs = _pairs(original.inputs, model.inputs, moved_before.inputs, moved.inputs)
        self._outputs = _pairs(original.outputs, model.outputs, moved_before.outputs, moved.outputs)

    def own_input(self, position: int) -> TensorInfo:
        """The model's input for one of the original's."""
        return self._inputs[position].own

    def own_output(self, position: int) -> TensorInfo:
        return self._outputs[position].own

    def real_inputs(self, sample: Feed) -> Feed:
        """One of the original's samples in the model's layout, before it is quantized."""
        given = {}
        for pair in self._inputs:
            x = sample[pair.original.name]
            is_requantized = pair.original.quantization not in (None, pair.own.quantization)
            x = real_values(x, pair.original) if is_requantized else x
            given[pair.own.name] = np.ascontiguousarray(x.transpose(pair.axes)) if pair.axes else x
        return given

    def inputs(self, sample: Feed) -> Feed:
        """One of the original's samples, as the model takes it."""
        return adapted(self.real_inputs(sample), [pair.own for pair in self._inputs])

    def outputs(self, results: Feed) -> list[Array]:
        """The model's outputs, dequantized, in the original's order and layout."""
        arrays = []
        for pair in self._outputs:
            x = results[pair.own.name]
            # Wider integers are indices, and stay so. Narrow ones are amounts, such as pixels.
            if pair.own.quantization or (x.dtype.kind in "iu" and x.itemsize <= 2):
                x = real_values(x, pair.own)
            arrays.append(x.transpose(inverse(pair.axes)) if pair.axes else x)
        return arrays


def _pairs(
    originals: Sequence[TensorInfo],
    own: Sequence[TensorInfo],
    moved_before: Sequence[int],
    moved: Sequence[int],
) -> list[_Pair]:
    positions = {info.name: position for position, info in enumerate(own)}
    by_name = positions.keys() == {info.name for info in originals}
    pairs = []
    for position, original in enumerate(originals):
        match = positions[original.name] if by_name else position
        axes = _axes(original, own[match], position in moved_before, match in moved)
        pairs.append(_Pair(original, own[match], axes))
    return pairs


def _axes(
    original: TensorInfo, own: TensorInfo, was_last: bool, is_last: bool
) -> tuple[int, ...] | None:
    """The transpose from the original's layout to the model's, or None to leave a tensor as it is.

    The files' record comes first. Another tool's file has none, and then the shapes tell. If no
    layout fits, running or comparing the tensor reports its shape.
    """
    rank = len(original.shape)
    if rank < 3 or len(own.shape) != rank:
        return None
    unmoved, to_last = own_order(rank), (0, *range(2, rank), 1)
    to_first = inverse(to_last)
    recorded = unmoved
    if is_last != was_last:
        recorded = to_last if is_last else to_first
    for axes in (recorded, unmoved, to_last, to_first):
        pairs = zip((original.shape[axis] for axis in axes), own.shape, strict=True)
        if all(a == b or isinstance(a, str) or isinstance(b, str) for a, b in pairs):
            return None if axes == unmoved else axes
    return None
