"""Turns a float graph into one with the given type for each operation."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ir.insertion import Insertion, Purpose
from delegate.ir.tensors import Operand, TensorType
from delegate.ops.layers import Conv2D, DepthwiseConv2D, FullyConnected, Weighted
from delegate.ops.logic import Relation
from delegate.ops.matmul import BatchMatMul
from delegate.ops.quantization import Dequantize
from delegate.ops.transformer import Norm
from delegate.rules import litert_operands
from delegate.rules.lowerings.signedness import converted_operand
from delegate.rules.quantization.clamps import limits_on, only_clamp_of
from delegate.rules.quantization.expansions import Expansions, expanded
from delegate.rules.quantization.islands import with_islands_in_float16
from delegate.rules.quantization.layer_inputs import is_layer
from delegate.rules.quantization.ranges import WIDE_HEADROOM, Range, quantization_for
from delegate.rules.quantization.residuals import residual_weights, with_residual
from delegate.rules.quantization.rounding import RoundedLayer
from delegate.rules.quantization.schemes import (
    INTEGERS,
    LITERT,
    NARROW,
    WIDE,
    Precision,
    Scheme,
    WeightType,
    is_float32,
)
from delegate.rules.quantization.weights import (
    quantize_layer,
    quantize_weights,
    quantized,
    weight_type,
)

_LEAST_COMPRESSED = 1024
"""Smaller weights stay float32 where the activations do."""
_DEPTHWISE_HEADROOM = 1.1
"""A chip may drop the lowest bits of a 16-bit depthwise sum, so its input needs all the others."""
_NO_CHANGE = np.zeros((), np.float32)
_FLOAT = TensorType(np.dtype(np.float32), ())


class WeightForm(NamedTuple):
    """All that decides how a layer's weights are rounded."""

    kind: WeightType
    has_one_scale: bool
    in_pairs: bool


@dataclass(frozen=True)
class Recipe:
    """Which precision each operation gets, and which range each tensor."""

    precision: Precision
    scheme: Scheme = LITERT
    wide: Precision = "int16"
    """What an operation gets that needs more than 8 bits."""
    weights: WeightType | None = None
    """By default, the first type that the scheme has for a layer's activations."""
    float_io: bool = False
    signed_factors: bool = False
    """Whether a product of unsigned 16-bit matrices gets its second one signed, as weights are."""
    casts_islands: bool = False
    """Whether a lone float operation among integer ones gets its result cast to float16."""
    raised: Mapping[Hashable, Precision] = field(default_factory=dict)
    """By the id of its step, the precision that an operation gets instead of the default."""
    per_tensor: frozenset[Hashable] = frozenset()
    """The ids of the layers whose weights have one scale, where the others' have several."""
    other_weights: Mapping[Hashable, WeightType] = field(default_factory=dict)
    """By the id of a layer, the type that its weights get instead of the default."""
    ranges: Mapping[Hashable, Range] = field(default_factory=dict)
    """A tensor that has none gets -1 to 1, which is enough to ask a device about it."""
    wide_ranges: Mapping[Hashable, Range] = field(default_factory=dict)
    """For 16 bits, where they differ."""
    layers: Mapping[Hashable, RoundedLayer] = field(default_factory=dict)
    """By the id of its step. Any other layer's weights are rounded to the nearest."""
    wide_layers: Mapping[Hashable, RoundedLayer] = field(default_factory=dict)
    """For 16 bits, where they differ."""
    expansions: Expansions = field(default_factory=dict)
    """For the steps that have no 16-bit kernel of their own."""
    residuals: frozenset[Hashable] = frozenset()
    """The ids of the 16-bit layers that get a second layer for their weights' rounding errors."""
    narrow_inputs: frozenset[Hashable] = frozenset()
    """The keys of the inputs that keep the default precision, though their readers do not."""

    @property
    def per_channel(self) -> bool:
        """Whether weights have a scale for each channel by default. Unsigned ones never do."""
        return (self.weights or self.scheme.weight_types(self.precision)[0]) != "uint8"

    def precision_of(self, step: Step) -> Precision:
        wanted = self.raised.get(step.id, self.precision)
        if wanted not in INTEGERS or (wanted in WIDE and step.id in self.expansions):
            return wanted
        return wanted if self.scheme.can_take(step, wanted) else "float32"

    def weight_type_of(self, layer: Step) -> WeightType:
        allowed = self.scheme.weight_types(self.precision_of(layer))
        wanted = self.other_weights.get(layer.id, self.weights)
        if wanted == "int4" and not is_layer(layer):
            return allowed[0]
        return wanted if wanted and wanted in allowed else allowed[0]

    def weight_form_of(self, layer: Step) -> WeightForm:
        kind = self.weight_type_of(layer)
        has_rows = isinstance(layer.definition, Conv2D | FullyConnected)
        multiplies_bytes = kind == "int8" and self.precision_of(layer) in NARROW
        in_pairs = self.scheme.adds_in_pairs and has_rows and multiplies_bytes
        return WeightForm(kind, layer.id in self.per_tensor, in_pairs)

    def with_weights(
        self, layers: frozenset[Hashable], kind: WeightType, has_one_scale: bool = False
    ) -> "Recipe":
        return replace(
            self,
            other_weights={**self.other_weights, **dict.fromkeys(layers, kind)},
            per_tensor=self.per_tensor | layers if has_one_scale else self.per_tensor,
        )

    def has_the_precisions_of(self, other: "Recipe") -> bool:
        own = self.raised, self.residuals, self.narrow_inputs
        return own == (other.raised, other.residuals, other.narrow_inputs)

    def nearest_weights(self, layer: Step) -> Operand:
        """Each rounded on its own."""
        assert isinstance(layer.definition, Weighted)
        weights = layer.reads[1]
        form = self.weight_form_of(layer)
        axis = None if form.has_one_scale else layer.definition.channel_axis % weights.rank
        return quantize_weights(weights.operand, axis, form.kind, in_pairs=form.in_pairs)

    def rounded_layer(self, layer: Step) -> RoundedLayer:
        """As it was tuned, unless the layer's precision now needs another type of weights."""
        rounded = self.layers.get(layer.id)
        if self.precision_of(layer) in WIDE:
            rounded = self.wide_layers.get(layer.id, rounded)
        if rounded and weight_type(rounded.weights) == self.weight_type_of(layer):
            return rounded
        return RoundedLayer(self.nearest_weights(layer), _NO_CHANGE)


def quantize(graph: Graph, recipe: Recipe) -> Graph:
    """Each tensor keeps its key, and each step its id unless it is expanded."""
    wide = {}
    parts: dict[Hashable, Precision] = {}
    for step in graph.steps:
        if step.id in recipe.expansions and (precision := recipe.precision_of(step)) in WIDE:
            wide[step.id] = recipe.expansions[step.id]
            parts.update((part.id, precision) for part in wide[step.id])
    recipe = replace(recipe, raised={**recipe.raised, **parts})
    typed = _Quantizer(*_with_residuals(expanded(graph, wide), recipe)).run()
    return with_islands_in_float16(typed) if recipe.casts_islands else typed


def _with_residuals(graph: Graph, recipe: Recipe) -> tuple[Graph, Recipe]:
    if not recipe.residuals:
        return graph, recipe
    raised, ranges, layers = dict(recipe.raised), dict(recipe.wide_ranges), dict(recipe.wide_layers)
    other_weights = dict(recipe.other_weights)
    shared_residuals = cache(residual_weights)
    steps: list[Step] = []
    for step in graph.steps:
        if step.id not in recipe.residuals or recipe.precision_of(step) not in WIDE:
            steps.append(step)
            continue
        new = with_residual(step)
        rounded = recipe.rounded_layer(step).weights
        layers[step.id] = RoundedLayer(rounded, _NO_CHANGE)
        missing = shared_residuals(step.reads[1].operand, rounded)
        layers[new.residual.id] = RoundedLayer(missing, _NO_CHANGE)
        raised[new.residual.id] = raised[new.total.id] = recipe.precision_of(step)
        other_weights[new.residual.id] = weight_type(missing)
        # What the activation cuts off may saturate.
        for term in new.total.reads:
            ranges[term.key] = ranges.get(step.outputs[0].key, (-1, 1))
        steps += (new.first, new.residual, new.total)
    changed = replace(
        recipe, raised=raised, wide_ranges=ranges, wide_layers=layers, other_weights=other_weights
    )
    return graph.with_steps(steps), changed


class _Quantizer:
    def __init__(self, graph: Graph, recipe: Recipe) -> None:
        self._graph = graph
        self._recipe, self._scheme = recipe, recipe.scheme
        self._precisions = {step.id: recipe.precision_of(step) for step in graph.steps}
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
        wanted = {self._precisions[step.id] for step in graph.readers(x)}
        stays_float = recipe.float_io or position >= len(graph.arguments) or graph.is_output(x)
        if stays_float or not is_float32(x) or not wanted or not wanted.issubset(INTEGERS):
            return self._written(x, _FLOAT)
        if x.key in recipe.narrow_inputs and recipe.precision not in wanted:
            return self._written(x, self._covering([x], recipe.precision))
        widest = max(sorted(wanted), key=lambda name: name in WIDE)
        precision = recipe.precision if x.key in recipe.narrow_inputs else widest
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
        fixed: dict[Hashable, TensorType] = {}  # the scheme prescribes their quantization
        for step in self._graph.steps:
            precision = self._precisions[step.id]
            if precision not in INTEGERS:
                continue
            floats = [x for x in (*step.reads, *step.outputs) if is_float32(x)]
            tensors.update(((x.key, precision), x) for x in floats)
            dtype = np.dtype(precision)
            if prescribed := self._scheme.fixed_quantization(step.op, dtype):
                fixed[step.outputs[0].key, precision] = TensorType(dtype, (), prescribed)
            elif litert_operands.keeps_quantization(step) or self._is_left_to_the_range(step):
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

    def _is_left_to_the_range(self, step: Step) -> bool:
        """Whether it is a clamp that does nothing once its input's range ends at its limits."""
        return (
            not self._scheme.fuses_activations and only_clamp_of(self._graph, step.reads[0]) is step
        )

    def _join(self, one: Hashable, other: Hashable) -> None:
        self._parents[self._root(one)] = self._root(other)

    def _covering(self, tensors: list[Value], precision: str) -> TensorType:
        """The integer type whose range covers those of all the tensors."""
        lows, highs = zip(*(self._range(x, precision) for x in tensors), strict=True)
        dtype = np.dtype(precision)
        return TensorType(dtype, (), quantization_for((min(lows), max(highs)), dtype))

    def _range(self, x: Value, precision: str) -> Range:
        if precision in WIDE and x.key in self._recipe.wide_ranges:
            low, high = self._recipe.wide_ranges[x.key]
            if precision == "uint16" and self._is_for_depthwise_layers(x):
                low, high = (end * _DEPTHWISE_HEADROOM / WIDE_HEADROOM for end in (low, high))
            return self._within_its_limits(x, precision, (low, high))
        if x.data is None:
            span = self._recipe.ranges.get(x.key, (-1, 1))
            return self._within_its_limits(x, precision, span)
        usual = x.data[np.abs(x.data) < 1e30]  # the rest stand for an infinity, and saturate
        if precision in WIDE:  # a constant needs no headroom
            usual = usual / WIDE_HEADROOM
        return float(usual.min(initial=0)), float(usual.max(initial=0))

    def _is_for_depthwise_layers(self, x: Value) -> bool:
        readers = self._graph.readers(x)
        return any(readers) and all(isinstance(s.definition, DepthwiseConv2D) for s in readers)

    def _within_its_limits(self, x: Value, precision: str, span: Range) -> Range:
        """Leaves no headroom past the limits, so that rounding does the clamping."""
        if self._scheme.fuses_activations:
            return span
        headroom = WIDE_HEADROOM if precision in WIDE else 1
        low, high = limits_on(self._graph, x)
        return max(span[0], low / headroom), min(span[1], high / headroom)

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
                op = Dequantize() if kind == _FLOAT else self._scheme.conversion
                why = Insertion(Purpose.CONVERSION, (source.dtype, kind.dtype))
                self._steps.append(Step(op, (source,), (forms[kind],), why, origins=nodes))
        return forms[kind]

    def _add(self, step: Step) -> None:
        op = step.definition
        precision = self._precisions[step.id]
        if isinstance(op, Relation) and any(self._is_coarse(x, precision) for x in step.reads):
            precision = "float32"
        inputs = list(step.inputs)
        is_integer = precision in INTEGERS
        kinds = [self._type(y, precision) for y in step.outputs]
        if is_integer and (q := self._scheme.fixed_quantization(step.op, np.dtype(precision))):
            kinds[0] = replace(kinds[0], quantization=q)
        weights_and_bias = (1, 2) if is_integer and isinstance(op, Weighted) else ()
        for position, x in enumerate(step.inputs):
            if x and position not in weights_and_bias:
                inputs[position] = self._read(
                    step.origins, x, self._read_as(step, position, precision)
                )
        if isinstance(op, Weighted) and is_integer:
            inputs[1:3] = self._layer(step, self._type(step.reads[0], precision), kinds[0])
        elif precision in ("float16", "dynamic range"):
            inputs = [x and self._compressed(step, i, x, precision) for i, x in enumerate(inputs)]
        outputs = tuple(self._written(y, kind) for y, kind in zip(step.outputs, kinds, strict=True))
        op = self._scheme.integer_op(step) if is_integer else op
        self._steps.append(replace(step, definition=op, inputs=tuple(inputs), outputs=outputs))

    def _read_as(self, step: Step, position: int, precision: str) -> TensorType:
        x = step.inputs[position]
        assert x
        op, is_a_wide_factor = step.definition, precision == "uint16" and position == 1
        if is_a_wide_factor and isinstance(op, BatchMatMul) and self._recipe.signed_factors:
            return self._covering([x], "int16")
        if is_a_wide_factor and isinstance(op, Norm):  # symmetric, as a layer's weights are
            return converted_operand(Operand(self._covering([x], "int16")), {"qint16"}).type
        return self._type(x, precision)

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
        rounded = self._recipe.rounded_layer(step)
        weights, bias = rounded.weights, bias + rounded.bias_change
        bias_type = self._scheme.wide_bias if x.dtype.itemsize == 2 else np.dtype(np.int32)
        weights, stored_bias = quantize_layer(weights, bias, bias_type, x, out.quantization)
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
