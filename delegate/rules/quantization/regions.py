"""Finds the tensors whose channels can only be rescaled together, and the layers around them."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from delegate.graph.graph import Graph, Step
from delegate.graph.value import Value
from delegate.ir.dims import is_static
from delegate.ops.elementwise import Add, Mul
from delegate.ops.joining import Concatenation
from delegate.ops.layers import DepthwiseConv2D
from delegate.ops.reduction import Mean
from delegate.ops.transformer import Norm
from delegate.rules.quantization.layer_inputs import is_layer

_LINEAR = (
    "PAD",
    "MAX_POOL_2D",
    "AVERAGE_POOL_2D",
    "MEAN",
    "RELU",
    "RESHAPE",
    "SQUEEZE",
    "RESIZE_BILINEAR",
    "RESIZE_NEAREST_NEIGHBOR",
)
"""These commute with a positive factor for each channel, if they leave the channels last."""
_CURVES = ("LOGISTIC", "TANH", "RELU_0_TO_1", "GELU", "HARD_SWISH")


@dataclass(frozen=True)
class Region:
    keys: list[Hashable]
    sources: list[Step] = field(default_factory=list)
    """The layers, the norms, and the products and sums with a constant, that write its tensors."""
    sinks: list[Step] = field(default_factory=list)
    """The layers, and the products with a constant, that read them."""
    joins: list["Join"] = field(default_factory=list)


@dataclass(frozen=True)
class Join:
    """A concatenation along the channels, of which a region's tensor is one part."""

    part: Value
    whole: Value
    channels: slice
    """The part's, in the whole."""
    onward: Region
    """From the whole to the layers that read it."""


def _carriers(graph: Graph, step: Step) -> list[Value]:
    """The inputs whose factors the step's output gets. There are none if it is not linear."""
    if not step.outputs or step.attributes.get("activation", "NONE") not in ("NONE", "RELU"):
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


def region_around(graph: Graph, start: Value) -> Region:
    """The region around `start`. It has no sources or sinks if any op in it cannot be rescaled."""
    tensors = [start]
    sources: dict[Hashable, Step] = {}
    sinks: list[Step] = []
    joins: list[Join] = []
    is_blocked = False
    for x in tensors:
        writer = graph.writer(x)
        if writer is None or graph.is_output(x):
            is_blocked = True
            break
        for step in (writer, *graph.readers(x)):
            carriers = _carriers(graph, step)
            if step is writer and can_scale_outputs(step):
                sources[step.id] = step
            elif carriers and (step is writer or x in carriers):
                tensors += [
                    y for y in dict.fromkeys((*carriers, *step.outputs)) if y not in tensors
                ]
                if _has_a_constant(step):
                    sources[step.id] = step
            elif step is not writer and _can_scale_inputs(step, start):
                sinks.append(step)
            elif step is not writer and (join := _join(graph, step, x)):
                joins.append(join)
            else:
                is_blocked = True
    keys = [x.key for x in tensors]
    return Region(keys) if is_blocked else Region(keys, list(sources.values()), sinks, joins)


def _join(graph: Graph, step: Step, part: Value) -> Join | None:
    """None unless the step is one, and only layers compute with its result."""
    op = step.definition
    if not (isinstance(op, Concatenation) and is_static(step.outputs[0].shape[-1:])):
        return None
    (whole,) = step.outputs
    if op.axis % whole.rank != whole.rank - 1 or step.reads.count(part) > 1:
        return None
    tensors, sinks = [whole], []
    for x in tensors:
        if graph.is_output(x):
            return None
        for reader in graph.readers(x):
            if reader.op in _LINEAR and _carriers(graph, reader):
                tensors.append(reader.outputs[0])
            elif is_layer(reader) and _can_scale_inputs(reader, whole):
                sinks.append(reader)
            else:
                return None
    sizes = [x.operand.expected_shape[-1] for x in step.reads]
    position = step.reads.index(part)
    channels = slice(sum(sizes[:position]), sum(sizes[: position + 1]))
    return Join(part, whole, channels, Region([x.key for x in tensors], sinks=sinks))


def can_scale_outputs(step: Step) -> bool:
    if isinstance(step.definition, Norm):
        has_a_scale = any(step.inputs[1:2])
        channels = step.outputs[0].shape[-1:]
        return has_a_scale and all(x.is_constant and x.shape == channels for x in step.reads[1:])
    if isinstance(step.definition, Mul):
        return _has_a_constant(step) and step.attributes["activation"] in ("NONE", "RELU")
    return is_layer(step) and step.attributes["activation"] != "RELU_N1_TO_1"


def _can_scale_inputs(step: Step, x: Value) -> bool:
    if not is_layer(step):
        return isinstance(step.definition, Mul) and _has_a_constant(step)
    return isinstance(step.definition, DepthwiseConv2D) or step.reads[1].shape[-1] == x.shape[-1]
