"""Turns a float graph into one with the given type for each operation."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ir.insertion import Insertion, Purpose
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.ops.convolutions import TransposeConv
from delegate.ops.layers import Conv2D, DepthwiseConv2D, FullyConnected, Weighted
from delegate.ops.quantization import Dequantize, Quantize
from delegate.rules import litert_operands
from delegate.rules.quantization.ranges import Range, quantization_for
from delegate.rules.quantization.weights import quantize_layer, quantize_weights, quantized

Precision = Literal["int8", "uint8", "int16", "dynamic range", "float16", "float32"]
INTEGERS = ("int8", "uint8", "int16")
_LEAST_COMPRESSED = 1024
"""Smaller weights stay float32 where the activations do."""
_FLOAT = TensorType(np.dtype(np.float32), ())


@dataclass(frozen=True)
class Recipe:
    """Which precision each operation gets, and which range each tensor."""

    precision: Precision
    per_channel: bool = True
    float_io: bool = False
    raised: Mapping[Hashable, Precision] = field(default_factory=dict)
    """By the id of its step, the precision that an operation gets instead of the default."""
    per_tensor: frozenset[Hashable] = frozenset()
    """The ids of the layers whose weights have one scale, where the others' have several."""
    ranges: Mapping[Hashable, Range] = field(default_factory=dict)
    """A tensor that has none gets -1 to 1, which is enough to ask a device about it."""
    means: Mapping[Hashable, Array] = field(default_factory=dict)
    """Of each channel of the tensors whose readers get a corrected bias."""

    def precision_of(self, step: Step) -> Precision:
        wanted = self.raised.get(step.id, self.precision)
        return wanted if wanted not in INTEGERS or can_take(step, wanted) else "float32"


def is_float32(x: Value | None) -> bool:
    return x is not None and x.type.kind == "float32"


def can_take(step: Step, precision: str) -> bool:
    """Whether LiteRT has the operation in that integer type."""
    if not any(is_float32(x) and not x.is_constant for x in step.reads):
        return False
    if isinstance(step.definition, Weighted) and not all(x.is_constant for x in step.reads[1:3]):
        return False
    is_plain = not step.definition.reads_stored_values and step.op not in (
        "DETECTION_POSTPROCESS",
        "QUANTIZE",
        "ONE_HOT",
    )
    return is_plain and litert_operands.takes(step.op, f"q{precision}")


def quantize(graph: Graph, recipe: Recipe) -> Graph:
    """Each step keeps its id, and each tensor its key."""
    return _Quantizer(graph, recipe).run()


class _Quantizer:
    def __init__(self, graph: Graph, recipe: Recipe) -> None:
        self._graph, self._recipe = graph, recipe
        self._steps: list[Step] = []
        self._forms: dict[Hashable, dict[TensorType, Value]] = {}
        """Each tensor in the types that it has so far. The first is the one that is written."""
        self._parents: dict[Hashable, Hashable] = {}
        self._types = self._shared_types()

    def run(self) -> Graph:
        graph = self._graph
        inputs = [self._input(position, x) for position, x in enumerate(graph.input_values)]
        for step in graph.steps:
            self._add(step)
        outputs = [self._output(position, x) for position, x in enumerate(graph.output_values)]
        return Graph.of(inputs, self._steps, outputs, graph.variables)

    def _input(self, position: int, x: Value) -> Value:
        """An input is in integers if all its readers are. A variable stays in float."""
        graph, recipe = self._graph, self._recipe
        wanted = {recipe.precision_of(step) for step in graph.readers(x)}
        stays_float = recipe.float_io or position >= len(graph.arguments) or graph.is_output(x)
        if stays_float or not wanted or not wanted.issubset(INTEGERS):
            return self._written(x, _FLOAT)
        return self._written(x, self._type(x, min(wanted)))

    def _output(self, position: int, x: Value) -> Value:
        y = next(iter(self._forms[x.key].values())) if x.key in self._forms else x
        stays_float = self._recipe.float_io or position >= len(self._graph.results)
        if stays_float and (writer := self._graph.writer(x)):
            y = self._read(writer.origins, x, _FLOAT)
        return Value(y.key, replace(y.operand, name=x.operand.name))

    def _root(self, key: Hashable) -> Hashable:
        while self._parents.get(key, key) != key:
            key = self._parents[key]
        return key

    def _shared_types(self) -> dict[Hashable, TensorType]:
        """Tensors that an op moves between share one quantization, which must cover them all."""
        passed: set[Hashable] = set()
        fixed: dict[Hashable, TensorType] = {}
        members: dict[tuple[Hashable, str], Value] = {}
        for step in self._graph.steps:
            if (precision := self._recipe.precision_of(step)) not in INTEGERS:
                continue
            real = [x for x in (*step.reads, *step.outputs) if is_float32(x)]
            members.update(((x.key, precision), x) for x in real)
            if q := litert_operands.fixed_quantization(step.op, np.dtype(precision)):
                fixed[step.outputs[0].key, precision] = TensorType(np.dtype(precision), (), q)
            elif litert_operands.keeps_quantization(step):
                passed.update((x.key, precision) for x in step.outputs)
                for x in real[1:]:
                    self._parents[self._root((x.key, precision))] = self._root(
                        (real[0].key, precision)
                    )
        sources: dict[Hashable, list[tuple[Hashable, str]]] = {}
        for member in members.keys() - passed:
            sources.setdefault(self._root(member), []).append(member)
        types = {}
        for root, listed in sources.items():
            dtype, spans = np.dtype(listed[0][1]), [self._range(members[m]) for m in listed]
            q = quantization_for((min(a for a, _ in spans), max(b for _, b in spans)), dtype)
            is_fixed = all(m in fixed for m in listed) and len({fixed[m] for m in listed}) == 1
            types[root] = fixed[listed[0]] if is_fixed else TensorType(dtype, (), q)
        return types

    def _range(self, x: Value) -> Range:
        if x.data is None:
            return self._recipe.ranges.get(x.key, (-1, 1))
        usual = x.data[np.abs(x.data) < 1e30]  # the rest stand for an infinity, and saturate
        return float(usual.min(initial=0)), float(usual.max(initial=0))

    def _type(self, x: Value, precision: str) -> TensorType:
        return self._types[self._root((x.key, precision))] if is_float32(x) else _FLOAT

    def _written(self, x: Value, kind: TensorType) -> Value:
        y = Value(x.key, replace(x.operand, type=kind.with_shape(x.shape))) if is_float32(x) else x
        self._forms[x.key] = {kind: y}
        return y

    def _read(self, nodes: frozenset[int], x: Value, kind: TensorType) -> Value:
        """`x` in that type, after a conversion if it is written in another."""
        if not is_float32(x):
            return x
        forms = self._forms.setdefault(x.key, {_FLOAT: x})
        if kind not in forms:
            source = next(iter(forms.values()))
            if x.data is not None:
                forms[kind] = Value((x.key, kind), quantized(x.data, kind, x.operand.name))
            else:
                operand = replace(x.operand, type=kind.with_shape(x.shape), name="")
                forms[kind] = Value((x.key, kind), operand)
                op = Dequantize() if kind == _FLOAT else Quantize()
                why = Insertion(Purpose.CONVERSION, (source.dtype, kind.dtype))
                self._steps.append(Step(op, (source,), (forms[kind],), why, origins=nodes))
        return forms[kind]

    def _add(self, step: Step) -> None:
        nodes = step.origins
        op, precision, inputs = step.definition, self._recipe.precision_of(step), list(step.inputs)
        is_integer = precision in INTEGERS
        kinds = [self._type(y, precision) if is_integer else _FLOAT for y in step.outputs]
        if is_integer and (q := litert_operands.fixed_quantization(step.op, np.dtype(precision))):
            kinds[0] = replace(kinds[0], quantization=q)
        for position, x in enumerate(step.inputs):
            if x and not (is_integer and isinstance(op, Weighted) and position in (1, 2)):
                inputs[position] = self._read(
                    nodes, x, self._type(x, precision) if is_integer else _FLOAT
                )
        if isinstance(op, Weighted) and is_integer:
            inputs[1:3] = self._layer(step, op, self._type(step.reads[0], precision), kinds[0])
        elif precision in ("float16", "dynamic range"):
            inputs = [
                x and self._compressed(nodes, step, i, x, precision) for i, x in enumerate(inputs)
            ]
        outputs = tuple(self._written(y, kind) for y, kind in zip(step.outputs, kinds, strict=True))
        self._steps.append(replace(step, inputs=tuple(inputs), outputs=outputs))

    def _layer(self, step: Step, op: Weighted, x: TensorType, out: TensorType) -> list[Value]:
        weights, bias = step.reads[1], (*step.inputs, None)[2]
        axis, recipe = op.channel_axis % weights.rank, self._recipe
        means = recipe.means.get(step.reads[0].key) if not isinstance(op, TransposeConv) else None
        if (
            means is not None
            and not isinstance(op, DepthwiseConv2D)
            and weights.shape[-1] != len(means)
        ):
            means = None
        assert out.quantization
        operands = quantize_layer(
            weights.operand,
            bias.operand.value
            if bias
            else np.zeros(weights.operand.expected_shape[axis], np.float32),
            x,
            out.quantization,
            axis,
            per_channel=recipe.per_channel and step.id not in recipe.per_tensor,
            means=means,
        )
        return [Value(object(), operand) for operand in operands]

    def _compressed(
        self, nodes: frozenset[int], step: Step, position: int, x: Value, precision: Precision
    ) -> Value:
        """Weights in fewer bits, beside float activations."""
        op = step.definition
        if not (is_float32(x) and x.data is not None and x.data.size >= _LEAST_COMPRESSED):
            return x
        if precision == "dynamic range":
            if position != 1 or not isinstance(op, Conv2D | DepthwiseConv2D | FullyConnected):
                return x
            is_shared = not self._recipe.per_channel or step.id in self._recipe.per_tensor
            axis = (
                None
                if is_shared and not isinstance(op, DepthwiseConv2D)
                else op.channel_axis % x.rank
            )
            return Value(object(), quantize_weights(x.operand, axis))
        if np.abs(x.data).max() > np.finfo(np.float16).max:
            return x
        half = Value(object(), Operand.constant(x.data.astype(np.float16), None, x.operand.name))
        real = Value(object(), Operand(x.type))
        why = Insertion(Purpose.FLOAT16_WEIGHTS)
        self._steps.append(Step(Dequantize(), (half,), (real,), why, origins=nodes))
        return real
