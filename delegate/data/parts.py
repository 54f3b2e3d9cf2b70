"""Finds the parts of a model's outputs: the tensors that its graph has joined into each.

A detector joins boxes, which go up to 640, with scores, which go up to 1. An error that is pooled
over both says nothing about the scores. So each element gets the number of its part, and those
numbers are moved as the graph moves the data, from each concatenation to the outputs.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache

import numpy as np

from delegate.graph.graph import Node
from delegate.graph.shape_inference import ShapeInference
from delegate.graph.value import Value
from delegate.ir.dims import is_static, static
from delegate.ir.model import Operation
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.planner.shaping import at_shapes
from delegate.runtime import evaluate

_JOINING = ("CONCATENATION", "PACK")
_SPLITTING = ("SPLIT", "SPLIT_V", "UNPACK")
_RETYPING = ("QUANTIZE", "DEQUANTIZE", "CAST")
_GIVING_PROBABILITIES = ("LOGISTIC", "SOFTMAX")
_GIVING_FEATURES = ("MEAN", "AVERAGE_POOL_2D", "L2_NORMALIZATION")
_LEAST_FEATURES = 16
_MOST_PARTS = 256
"""A tensor with more, such as the steps of a long sequence, is told apart by its channels."""
_SHAPES_KEPT = 8

_Step = Operation[Value]


class Meaning(Enum):
    """What the graph tells of a part's values."""

    AMOUNTS = auto()
    """Nothing: each channel may have a unit of its own."""
    PROBABILITIES = auto()
    FEATURES = auto()
    """One vector, as a pool or a normalization gives. Its small elements count for little."""
    RANKING = auto()
    """Indices of the highest values, which near ties put in any order."""


@dataclass(frozen=True)
class PartSource:
    """Where a part comes from."""

    key: Hashable
    """The same at any shapes of the inputs."""
    node: Node | None
    """The node that computes it. None for an input or a constant."""
    meaning: Meaning = Meaning.AMOUNTS

    @property
    def is_probability(self) -> bool:
        return self.meaning is Meaning.PROBABILITIES


@dataclass(frozen=True)
class _Rearrangement:
    """A reshape or a transpose."""

    shape: tuple[int, ...]
    """That of its input."""
    order: tuple[int, ...] | None
    """The input's axes as a transpose orders them."""

    def undo(self, x: Array) -> Array:
        return x.reshape(self.shape) if self.order is None else x.transpose(np.argsort(self.order))


@dataclass(frozen=True)
class Part:
    source: PartSource
    box: tuple[slice, ...] | None = None
    """The smallest block of the tensor that holds it. None if it is the whole tensor."""
    mask: Array | None = None
    """Its elements in that block. None if it fills the block."""
    rearrangements: tuple[_Rearrangement, ...] = ()
    """From the first reshape on, for a whole tensor. A reshape may scatter a channel."""

    def before_reshape(self, x: Array) -> Array:
        for each in reversed(self.rearrangements):
            x = each.undo(x)
        return x


@dataclass(frozen=True)
class _PartMap:
    sources: tuple[PartSource, ...]
    numbers: Array | None = None
    """For each element, the position of its source. None if there is one source."""
    rearrangements: tuple[_Rearrangement, ...] = ()


class OutputParts:
    """The parts of a graph's outputs, and of the tensors that they are put together from."""

    def __init__(self, inference: ShapeInference) -> None:
        self._graph = inference.graph
        tracer = _Tracer(inference)
        self._symbolic = tracer.trace()
        self._depends_on_shapes = tracer.met_dynamic_join
        self._traced = lru_cache(_SHAPES_KEPT)(self._trace_at)

    def at(self, shapes: Mapping[int, tuple[int, ...]]) -> Mapping[int, Sequence[Part]]:
        """By tensor, for a run whose inputs have these shapes."""
        if not self._depends_on_shapes:
            return self._symbolic
        return self._traced(tuple(shapes.items()))

    def _trace_at(self, shapes: tuple[tuple[int, tuple[int, ...]], ...]) -> dict[int, list[Part]]:
        return _Tracer(at_shapes(self._graph, dict(shapes))).trace()


class _Tracer:
    def __init__(self, inference: ShapeInference) -> None:
        self._inference = inference
        self._labels: dict[Hashable, _PartMap] = {}
        self.met_dynamic_join = False

    def trace(self) -> dict[int, list[Part]]:
        for node, position, step in reversed(list(self._last_steps())):
            results = self._results(node, position, step)
            self._labels.update(zip((y.key for y in step.outputs), results, strict=True))
        found = {key: _parts(own) for key, own in self._labels.items() if isinstance(key, int)}
        for index in self._inference.graph.outputs:
            found.setdefault(index, [Part(PartSource(index, None))])
        return found

    def _last_steps(self) -> Iterator[tuple[Node, int, _Step]]:
        """From the outputs backwards, as far as each first operation that mixes elements."""
        wanted: set[Hashable] = set(self._inference.graph.outputs)
        for node in reversed(self._inference.graph.nodes):
            if node.id in self._inference.folded or wanted.isdisjoint(node.operation.outputs):
                continue
            steps = self._inference.fragment(node).steps
            for position, step in reversed(list(enumerate(steps))):
                if any(y.key in wanted for y in step.outputs):
                    wanted.update(x.key for x in _data_inputs(step))
                    yield node, position, step

    def _results(self, node: Node, position: int, step: _Step) -> list[_PartMap]:
        own = PartSource((node.id, position), node, _meaning(step))
        given = [self._labels_of(x) for x in _data_inputs(step)]
        results = None
        if step.op in _JOINING:
            results = self._joined(step, own, given)
        elif _moves(step):
            results = _moved(step, given[0])
        elif step.op in _RETYPING:
            results = given[:1]
        elif given and own.meaning is Meaning.AMOUNTS:
            results = [_combined(step, own, given)]
        return results or [_PartMap((own,))] * len(step.outputs)

    def _labels_of(self, x: Value) -> _PartMap:
        return self._labels.get(x.key) or _PartMap((PartSource(None, None),))

    def _joined(
        self, step: _Step, own: PartSource, given: Sequence[_PartMap]
    ) -> list[_PartMap] | None:
        if not all(is_static(x.shape) for x in step.reads):
            self.met_dynamic_join = True
            return None
        sources: list[PartSource] = []
        arrays = []
        for position, (x, labels) in enumerate(zip(step.reads, given, strict=True)):
            numbers = 0 if labels.numbers is None else labels.numbers
            arrays.append(np.full(static(x.shape), len(sources) + numbers, np.float32))
            sources += (replace(s, key=(own.key, position, s.key)) for s in labels.sources)
        if len(sources) > _MOST_PARTS:
            return None
        (numbers,) = _evaluated(step, list(map(Operand.constant, arrays)))
        return [_PartMap(tuple(sources), numbers)]


def _meaning(step: _Step) -> Meaning:
    if step.op in _GIVING_PROBABILITIES:
        return Meaning.PROBABILITIES
    if step.op == "TOPK_V2":
        return Meaning.RANKING
    is_normalized = step.op == "DIV" and not step.reads[1].is_constant
    is_vector = step.outputs[0].operand.expected_size >= _LEAST_FEATURES if step.outputs else False
    if is_vector and (is_normalized or step.op in _GIVING_FEATURES):
        return Meaning.FEATURES
    return Meaning.AMOUNTS


def _moves(step: _Step) -> bool:
    return step.definition.moves_data or step.op in _SPLITTING


def _data_inputs(step: _Step) -> list[Value]:
    """Those whose elements the operation keeps apart."""
    if step.op in _JOINING or step.definition.all_inputs_are_data:
        return step.reads
    return step.reads[:1] if _moves(step) else []


def _moved(step: _Step, labels: _PartMap) -> list[_PartMap] | None:
    if labels.numbers is None:
        return [replace(labels, rearrangements=_rearranged(step, labels))] * len(step.outputs)
    if not all(x.is_constant for x in step.reads[1:]):
        return None
    parameters = [x and Operand.constant(x.need("a parameter")) for x in step.inputs[1:]]
    if step.op == "PADV2":  # its last input is the value to pad with
        parameters[-1] = Operand.constant(np.zeros((), np.float32))
    arrays = _evaluated(step, [Operand.constant(labels.numbers), *parameters])
    return [replace(labels, numbers=numbers) for numbers in arrays]


def _rearranged(step: _Step, labels: _PartMap) -> tuple[_Rearrangement, ...]:
    x, y = step.reads[0], step.outputs[0]
    if not (is_static(x.shape) and is_static(y.shape)):
        return ()
    if step.op == "TRANSPOSE" and labels.rearrangements and (order := step.reads[1].values):
        own = _Rearrangement(static(x.shape), tuple(axis % x.rank for axis in order))
        return (*labels.rearrangements, own)
    if step.definition.storage != "view":
        return ()
    keeps_axes = [n for n in x.shape if n != 1] == [n for n in y.shape if n != 1]
    if keeps_axes and not labels.rearrangements:
        return ()
    return (*labels.rearrangements, _Rearrangement(static(x.shape), None))


def _combined(step: _Step, own: PartSource, given: Sequence[_PartMap]) -> _PartMap:
    """The labels of an elementwise operation's result."""
    shape = step.outputs[0].shape
    for labels in given:
        if labels.numbers is not None and is_static(shape):
            sources = tuple(replace(source, meaning=Meaning.AMOUNTS) for source in labels.sources)
            return _PartMap(sources, np.broadcast_to(labels.numbers, static(shape)).copy())
    of_probabilities = all(labels.sources[0].is_probability for labels in given)
    source = own
    if step.op == "MUL" and of_probabilities:
        source = replace(own, meaning=Meaning.PROBABILITIES)
    alike = (labels for labels, x in zip(given, step.reads, strict=True) if x.shape == shape)
    return _PartMap((source,), None, next((labels.rearrangements for labels in alike), ()))


def _evaluated(step: _Step, inputs: Sequence[Operand | None]) -> list[Array]:
    """The operation's results, with part numbers in place of its data."""
    op = step.definition
    declared = [Operand(TensorType(np.dtype(np.float32), y.shape)) for y in step.outputs]
    if "activation" in step.attributes:
        op = replace(op, activation="NONE")  # type: ignore[call-arg]
    return evaluate(replace(op, round_even=False), inputs, declared)


def _parts(labels: _PartMap) -> list[Part]:
    if labels.numbers is None:
        return [Part(labels.sources[0], rearrangements=labels.rearrangements)]
    parts = []
    for number, source in enumerate(labels.sources):
        mask = labels.numbers == number
        if mask.all():
            return [Part(source)]
        if mask.any():
            box = tuple(_extent(mask, axis) for axis in range(mask.ndim))
            parts.append(Part(source, box, None if mask[box].all() else mask[box]))
    return parts


def _extent(mask: Array, axis: int) -> slice:
    others = tuple(each for each in range(mask.ndim) if each != axis)
    indices = np.flatnonzero(mask.any(others))
    return slice(int(indices[0]), int(indices[-1]) + 1)
