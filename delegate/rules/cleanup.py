"""Folds neighbouring operations into one, and drops those that do nothing."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from delegate.graph.network import Control, Network, Traced
from delegate.graph.value import Value, constant, reshape_target
from delegate.ir import dims
from delegate.ir.model import Operation
from delegate.ir.tensors import Array, Operand
from delegate.kernels.clamp import ACTIVATIONS
from delegate.ops import activations, elementwise, shapes, unary
from delegate.ops.base import Op
from delegate.ops.layers import FullyConnected, Weighted
from delegate.ops.quantization import Quantize
from delegate.ops.rearranging import Transpose

_Step = Operation[Value]


def tidied(network: Network, *, exact: bool) -> Network:
    """If `exact`, nothing is folded that could change a bit of a result."""
    network = _without_copies(_without_repeats(network), every_view=not exact)
    network = _without_dead(network)
    while not exact and (folded := _folded(network)):
        network = _without_dead(_without_copies(folded, every_view=True))
    return _without_dead(network if exact else _flattening_in_place(network))


def _without_repeats(network: Network) -> Network:
    """Makes each inserted conversion once, and skips one that undoes the one before it."""
    steps: dict[Hashable, Traced] = {}
    for nodes, step in network:
        out = step.outputs[0]
        if step.inserted and step.reads and (before := steps.get(step.reads[0].key)):
            x = before[1].reads[0] if before[1].inserted and before[1].reads else None
            if x and x.type == out.type and _is_round_trip(before[1], step):
                step = Operation(shapes.Squeeze(axes=()), (x,), (out,))
        owners, first = steps.get(out.key, (nodes, step))
        steps[out.key] = owners | nodes, first
    return network.with_steps(steps.values())


def _flattening_in_place(network: Network) -> Network:
    """Where an image is transposed only to be flattened for a dense layer, the weights are
    instead."""
    readers, steps = (
        network.readers(),
        {step.outputs[0].key: (nodes, step) for nodes, step in network},
    )

    def only_writer(x: Value, kind: type[Op]) -> Traced | None:
        found = steps.get(x.key) if len(readers[x.key]) == 1 else None
        return found if found and isinstance(found[1].definition, kind) else None

    for nodes, dense in list(steps.values()):
        if not isinstance(dense.definition, FullyConnected) or dense.definition.shuffled:
            continue
        rows, weights = dense.reads[:2]
        flat = only_writer(rows, shapes.Reshape)
        if not (flat and (moved := only_writer(flat[1].reads[0], Transpose))):
            continue
        (x, order), sizes = moved[1].reads, moved[1].outputs[0].shape[1:]
        if (
            weights.data is None
            or order.data is None
            or order.data[0]
            or not flat[1].reads[1].is_constant
        ):
            continue
        if dims.product(sizes) == weights.shape[1] == rows.shape[-1]:
            columns = weights.data.reshape(-1, *dims.static(sizes)).transpose(
                np.argsort(order.data)
            )
            new = Value(
                object(), replace(weights.operand, data=columns.reshape(weights.data.shape))
            )
            steps[rows.key] = flat[0] | moved[0], replace(flat[1], inputs=(x, flat[1].reads[1]))
            steps[dense.outputs[0].key] = (
                nodes,
                replace(dense, inputs=(rows, new, *dense.inputs[2:])),
            )
    return network.with_steps(steps.values())


def _without_dead(network: Network) -> Network:
    needed, steps = {x.key for x in network.outputs}, []
    for nodes, step in reversed(list(network)):
        if isinstance(step.definition, Control) or any(x.key in needed for x in step.outputs):
            steps.append((nodes, step))
            needed.update(x.key for x in step.reads)
    return network.with_steps(reversed(steps))


def _is_copy(step: _Step, *, every_view: bool) -> bool:
    if step.definition == shapes.Squeeze(axes=()):
        return True
    keeps_order = isinstance(step.definition, Transpose) and step.reads[1].values == [
        *range(step.reads[0].rank)
    ]
    is_view = isinstance(step.definition, shapes.View | Quantize | unary.Cast) or keeps_order
    return every_view and is_view and step.reads[0].type == step.outputs[0].type


def _without_copies(network: Network, *, every_view: bool) -> Network:
    """A copy's nodes pass to the operation that wrote its input."""
    steps: list[Traced] = []
    writers: dict[Hashable, int] = {}
    same: dict[Hashable, Value] = {}
    renamed: dict[Hashable, Value] = {}
    edges = {x.key for x in network.outputs}
    for nodes, step in network:
        step = replace(step, inputs=tuple(x and same.get(x.key, x) for x in step.inputs))
        if _is_copy(step, every_view=every_view):
            x, out = step.reads[0], step.outputs[0]
            if out.key not in edges or (x.key in writers and x.key not in edges):
                same[out.key] = x
                if out.key in edges:  # the input takes its place, and its name
                    edges.add(x.key)
                    renamed[x.key] = out
                if (at := writers.get(x.key)) is not None:
                    steps[at] = steps[at][0] | nodes, steps[at][1]
                continue
        writers.update((x.key, len(steps)) for x in step.outputs)
        steps.append((nodes, step))
    return network.with_steps(steps).substituted(renamed)


def _folded(network: Network) -> Network | None:
    """One sweep that merges operations into the one before, if they alone read it."""
    readers, steps, writers = network.readers(), list[Traced | None](), dict[Hashable, int]()
    changed = False
    for nodes, step in network:
        for x in step.reads:
            first = steps[writers[x.key]] if x.key in writers and len(readers[x.key]) == 1 else None
            if first and (merged := _merged(first[1], step)):
                steps[writers[x.key]], changed = None, True
                nodes, step = nodes | first[0], merged
                break
        if len(step.outputs) == 1:
            writers[step.outputs[0].key] = len(steps)
        steps.append((nodes, step))
    return network.with_steps(filter(None, steps)) if changed else None


def _merged(first: _Step, second: _Step) -> _Step | None:
    a, b, (between,), out = first.definition, second.definition, first.outputs, second.outputs[0]
    if isinstance(a, Control) or isinstance(b, Control) or len(second.outputs) > 1:
        return None
    x, is_data = first.reads[0], second.reads[0].key == between.key
    if isinstance(a, shapes.View) and isinstance(b, shapes.View) and is_data:
        is_alike = x.type.quantization == out.type.quantization
        target = reshape_target(out.shape) if is_alike else None
        return target and Operation(shapes.Reshape(), (x, target), (out,))
    if isinstance(a, Transpose) and isinstance(b, Transpose) and is_data:
        one, other = first.reads[1].data, second.reads[1].data
        if one is None or other is None:
            return None
        return Operation(a, (x, constant(one[other] % x.rank, np.int32)), (out,))
    if not (a.fuses_activation and vars(a)["activation"] == "NONE"):
        return None
    if (
        isinstance(b, activations.Rectifier)
        and b.name in ACTIVATIONS
        and _clamps_alike(between, out)
    ):
        return replace(first, definition=replace(a, activation=b.name), outputs=(out,))  # type: ignore[call-arg]
    if (
        isinstance(a, Weighted)
        and isinstance(b, elementwise.Arithmetic)
        and x.type.kind == "float32"
    ):
        return _with_affine(first, second)
    return None


def _clamps_alike(x: Value, out: Value) -> bool:
    return x.type == out.type and (x.type.kind == "float32" or x.operand.is_quantized)


def _is_round_trip(first: _Step, second: _Step) -> bool:
    """To float16 and back, or to the other signedness and back."""
    x, between = first.reads[0], first.outputs[0]
    if first.op == second.op == "CAST":
        return between.dtype.kind == "f"
    if first.op == second.op == "QUANTIZE" and x.operand.is_quantized:
        old, new = x.operand.quantization, between.operand.quantization
        return old.scale == new.scale and abs(old.zero_point - new.zero_point) == 128
    return False


def _with_affine(layer: _Step, step: _Step) -> _Step | None:
    """A layer that also does a multiplication or an addition by channel, as a batch norm is."""
    op, (between,) = layer.definition, layer.outputs
    assert isinstance(op, Weighted)
    x, weights, bias, *rest = (*layer.inputs, None)[: max(len(layer.inputs), 3)]
    is_first = step.reads[0].key == between.key
    values = _by_channel(step.reads[1 if is_first else 0], between)
    if values is None or not weights or (bias and not bias.is_constant):
        return None
    shift = bias.operand.value if bias else np.zeros_like(values)
    if step.op == "ADD" or (step.op == "SUB" and is_first):
        shift = shift + (values if step.op == "ADD" else -values)
    elif weights.data is None or weights.type.kind != "float32":
        return None
    elif step.op == "MUL" or (step.op == "DIV" and is_first and values.all()):
        factors = values if step.op == "MUL" else 1 / values
        along = [
            -1 if axis == op.channel_axis % weights.rank else 1 for axis in range(weights.rank)
        ]
        weights, shift = _new(weights.data * factors.reshape(along), weights), shift * factors
    else:
        return None
    fused = replace(op, activation=step.attributes["activation"])
    return Operation(fused, (x, weights, _new(shift, bias), *rest), step.outputs)


def _by_channel(c: Value, beside: Value) -> Array | None:
    if c.data is None or c.rank > beside.rank or not np.isfinite(c.data).all():
        return None
    if not isinstance(channels := beside.shape[-1], int) or dims.product(c.shape[:-1]) != 1:
        return None
    return np.broadcast_to(c.data.ravel(), channels) if c.data.size in (1, channels) else None


def _new(data: Array, like: Value | None) -> Value:
    return Value(object(), Operand.constant(data, None, like.operand.name if like else ""))
