"""Turns a float graph into one with the given type for each operation."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

import numpy as np

from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ir.insertion import Insertion, Purpose
from delegate.ir.tensors import Operand, TensorType
from delegate.ops.layers import Conv2D, DepthwiseConv2D, FullyConnected, Weighted
from delegate.ops.logic import Relation
from delegate.ops.quantization import Dequantize, Quantize
from delegate.rules import litert_operands
from delegate.rules.quantization.expansions import Expansions, expanded
from delegate.rules.quantization.ranges import WIDE_HEADROOM, Range, quantization_for
from delegate.rules.quantization.residuals import residual_weights, with_residual
from delegate.rules.quantization.rounding import RoundedLayer
from delegate.rules.quantization.weights import quantize_layer, quantize_weights, quantized

Precision = Literal["int8", "uint8", "int16", "dynamic range", "float16", "float32"]
INTEGERS = ("int8", "uint8", "int16")
_NEVER_IN_INTEGERS = ("DETECTION_POSTPROCESS", "QUANTIZE", "ONE_HOT")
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
    wide_ranges: Mapping[Hashable, Range] = field(default_factory=dict)
    """For 16 bits, where they differ."""
    layers: Mapping[Hashable, RoundedLayer] = field(default_factory=dict)
    """By the id of its step. Any other layer's weights are rounded to the nearest."""
    expansions: Expansions = field(default_factory=dict)
    """For the steps that have no 16-bit kernel of their own."""
    residuals: frozenset[Hashable] = frozenset()
    """The ids of the 16-bit layers that get a second layer for their weights' rounding errors."""
    narrow_inputs: frozenset[Hashable] = frozenset()
    """The keys of the inputs that keep the default precision, though their readers do not."""

    def precision_of(self, step: Step) -> Precision:
        wanted = self.raised.get(step.id, self.precision)
        if wanted not in INTEGERS or (wanted == "int16" and step.id in self.expansions):
            return wanted
        return wanted if can_take(step, wanted) else "float32"

    def has_the_precisions_of(self, other: "Recipe") -> bool:
        own = self.raised, self.residuals, self.narrow_inputs
        return own == (other.raised, other.residuals, other.narrow_inputs)

    def nearest_weights(self, layer: Step) -> Operand:
        """Each rounded on its own."""
        assert isinstance(layer.definition, Weighted)
        weights = layer.reads[1]
        is_per_channel = self.per_channel and layer.id not in self.per_tensor
        axis = layer.definition.channel_axis % weights.rank if is_per_channel else None
        return quantize_weights(weights.operand, axis, unsigned=self.precision_of(layer) == "uint8")


def is_float32(x: Value | None) -> bool:
    return x is not None and x.type.kind == "float32"


def can_take(step: Step, precision: str) -> bool:
    """Whether LiteRT has the operation in that integer type."""
    if not any(map(is_float32, step.reads)) or all(x.is_constant for x in step.reads):
        return False
    if isinstance(step.definition, Weighted) and not all(x.is_constant for x in step.reads[1:3]):
        return False
    if step.definition.reads_stored_values or step.op in _NEVER_IN_INTEGERS:
        return False
    return litert_operands.takes(step.op, f"q{precision}")


def quantize(graph: Graph, recipe: Recipe) -> Graph:
    """Each tensor keeps its key, and each step its id unless it is expanded."""
    wide = {
        step.id: recipe.expansions[step.id]
        for step in graph.steps
        if step.id in recipe.expansions and recipe.precision_of(step) == "int16"
    }
    parts: dict[Hashable, Precision] = {new.id: "int16" for own in wide.values() for new in own}
    recipe = replace(recipe, raised={**recipe.raised, **parts})
    return _Quantizer(*_with_residuals(expanded(graph, wide), recipe)).run()


def _with_residuals(graph: Graph, recipe: Recipe) -> tuple[Graph, Recipe]:
    if not recipe.residuals:
        return graph, recipe
    raised, ranges, layers = dict(recipe.raised), dict(recipe.wide_ranges), dict(recipe.layers)
    shared_residuals = cache(residual_weights)
    no_change = np.zeros((), np.float32)
    steps: list[Step] = []
    for step in graph.steps:
        if step.id not in recipe.residuals or recipe.precision_of(step) != "int16":
            steps.append(step)
            continue
        new = with_residual(step)
        rounded = layers[step.id].weights if step.id in layers else recipe.nearest_weights(step)
        layers[step.id] = RoundedLayer(rounded, no_change)
        missing = shared_residuals(step.reads[1].operand, rounded)
        layers[new.residual.id] = RoundedLayer(missing, no_change)
        raised[new.residual.id] = raised[new.total.id] = "int16"
        # What the activation cuts off may saturate.
        for term in new.total.reads:
            ranges[term.key] = ranges.get(step.outputs[0].key, (-1, 1))
        steps += (new.first, new.residual, new.total)
    changed = replace(recipe, raised=raised, wide_ranges=ranges, layers=layers)
    return graph.with_steps(steps), changed


class _Quantizer:
    def __init__(self, graph: Graph, recipe: Recipe) -> None:
        self._graph = graph
        self._recipe = recipe
        self._steps: list[Step] = []
        self._forms: dict[Hashable, dict[TensorType, Value]] = {}
        """Each tensor in the types that it has so far. The first is the one that is written."""
        self._parents: dict[Hashable, Hashable] = {}
        """A union-find forest of the (key, precision) pairs that share one quantization."""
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
        graph = self._graph
        recipe = self._recipe
        wanted = {recipe.precision_of(step) for step in graph.readers(x)}
        stays_float = recipe.float_io or position >= len(graph.arguments) or graph.is_output(x)
        if stays_float or not is_float32(x) or not wanted or not wanted.issubset(INTEGERS):
            return self._written(x, _FLOAT)
        if x.key in recipe.narrow_inputs and recipe.precision not in wanted:
            return self._written(x, self._covering([x], recipe.precision))
        precision = recipe.precision if x.key in recipe.narrow_inputs else min(wanted)
        return self._written(x, self._type(x, precision))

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
        """The type of each set of tensors that must be quantized alike, by the set's root."""
        tensors: dict[tuple[Hashable, str], Value] = {}
        copies: set[Hashable] = set()  # their values come from other tensors of their set
        fixed: dict[Hashable, TensorType] = {}  # LiteRT prescribes their quantization
        for step in self._graph.steps:
            precision = self._recipe.precision_of(step)
            if precision not in INTEGERS:
                continue
            floats = [x for x in (*step.reads, *step.outputs) if is_float32(x)]
            tensors.update(((x.key, precision), x) for x in floats)
            dtype = np.dtype(precision)
            if prescribed := litert_operands.fixed_quantization(step.op, dtype):
                fixed[step.outputs[0].key, precision] = TensorType(dtype, (), prescribed)
            elif litert_operands.keeps_quantization(step):
                copies.update((x.key, precision) for x in step.outputs)
                for x in floats[1:]:
                    self._join((x.key, precision), (floats[0].key, precision))

        sets: dict[Hashable, list[tuple[Hashable, str]]] = {}
        for member in tensors.keys() - copies:
            sets.setdefault(self._root(member), []).append(member)
        types = {}
        for root, members in sets.items():
            first = members[0]
            if first in fixed and all(fixed.get(member) == fixed[first] for member in members):
                types[root] = fixed[first]
            else:
                _, name = first
                types[root] = self._covering([tensors[member] for member in members], name)
        return types

    def _join(self, one: Hashable, other: Hashable) -> None:
        self._parents[self._root(one)] = self._root(other)

    def _covering(self, tensors: list[Value], precision: str) -> TensorType:
        """The integer type whose range covers those of all the tensors."""
        lows, highs = zip(*(self._range(x, precision) for x in tensors), strict=True)
        dtype = np.dtype(precision)
        return TensorType(dtype, (), quantization_for((min(lows), max(highs)), dtype))

    def _range(self, x: Value, precision: str) -> Range:
        if precision == "int16" and x.key in self._recipe.wide_ranges:
            return self._recipe.wide_ranges[x.key]
        if x.data is None:
            return self._recipe.ranges.get(x.key, (-1, 1))
        usual = x.data[np.abs(x.data) < 1e30]  # the rest stand for an infinity, and saturate
        if precision == "int16":  # a constant needs no headroom
            usual = usual / WIDE_HEADROOM
        return float(usual.min(initial=0)), float(usual.max(initial=0))

    def _type(self, x: Value, precision: str) -> TensorType:
        if precision not in INTEGERS or not is_float32(x):
            return _FLOAT
        return self._types[self._root((x.key, precision))]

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
        op = step.definition
        precision = self._recipe.precision_of(step)
        if isinstance(op, Relation) and any(self._is_coarse(x, precision) for x in step.reads):
            precision = "float32"
        inputs = list(step.inputs)
        is_integer = precision in INTEGERS
        kinds = [self._type(y, precision) for y in step.outputs]
        if is_integer and (q := litert_operands.fixed_quantization(step.op, np.dtype(precision))):
            kinds[0] = replace(kinds[0], quantization=q)
        weights_and_bias = (1, 2) if is_integer and isinstance(op, Weighted) else ()
        for position, x in enumerate(step.inputs):
            if x and position not in weights_and_bias:
                inputs[position] = self._read(step.origins, x, self._type(x, precision))
        if isinstance(op, Weighted) and is_integer:
            inputs[1:3] = self._layer(step, self._type(step.reads[0], precision), kinds[0])
        elif precision in ("float16", "dynamic range"):
            inputs = [x and self._compressed(step, i, x, precision) for i, x in enumerate(inputs)]
        outputs = tuple(self._written(y, kind) for y, kind in zip(step.outputs, kinds, strict=True))
        self._steps.append(replace(step, inputs=tuple(inputs), outputs=outputs))

    def _is_coarse(self, x: Value, precision: str) -> bool:
        """LiteRT and TFLite Micro abort on a comparison of a tensor with a scale of 1 or more."""
        quantization = self._type(x, precision).quantization
        return quantization is not None and quantization.scale >= 1

    def _layer(self, step: Step, x: TensorType, out: TensorType) -> list[Value]:
        """The layer's weights and bias in integers. A missing bias becomes zeros."""
        assert isinstance(step.definition, Weighted)
        assert out.quantization
        channels = step.reads[1].operand.expected_shape[step.definition.channel_axis]
        bias = np.zeros(channels, np.float32)
        if len(step.inputs) > 2 and step.inputs[2]:
            bias = step.inputs[2].operand.value
        rounded = self._recipe.layers.get(step.id)
        if rounded and (rounded.weights.dtype == np.uint8) == (x.dtype == np.uint8):
            weights, bias = rounded.weights, bias + rounded.bias_change
        else:
            weights = self._recipe.nearest_weights(step)
        weights, stored_bias = quantize_layer(weights, bias, x, out.quantization)
        return [Value(("weights", weights), weights), Value(object(), stored_bias)]

    def _compressed(self, step: Step, position: int, x: Value, precision: Precision) -> Value:
        """Weights in fewer bits, beside float activations."""
        op = step.definition
        if not (is_float32(x) and x.data is not None and x.data.size >= _LEAST_COMPRESSED):
            return x
        if precision == "dynamic range":
            if position != 1 or not isinstance(op, Conv2D | DepthwiseConv2D | FullyConnected):
                return x
            is_per_channel = self._recipe.per_channel and step.id not in self._recipe.per_tensor
            has_several_scales = is_per_channel or isinstance(op, DepthwiseConv2D)
            axis = op.channel_axis % x.rank if has_several_scales else None
            return Value(object(), quantize_weights(x.operand, axis))
        if np.abs(x.data).max() > np.finfo(np.float16).max:
            return x
        half = Value(object(), Operand.constant(x.data.astype(np.float16), None, x.operand.name))
        real = Value(object(), Operand(x.type))
        why = Insertion(Purpose.FLOAT16_WEIGHTS)
        self._steps.append(Step(Dequantize(), (half,), (real,), why, origins=step.origins))
        return real
