"""A model as one network that is ready to quantize, and the files that are made from such
networks."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from delegate.errors import UnsupportedError
from delegate.formats.tflite.writer import EntryPoint, write
from delegate.graph.graph import OriginalNode
from delegate.graph.network import Network, Traced
from delegate.graph.value import Value, constant
from delegate.ir.model import Operation
from delegate.ir.tensors import Operand
from delegate.kernels.linear import is_signed_in_disguise
from delegate.ops.elementwise import Mul
from delegate.ops.layers import Weighted
from delegate.ops.reduction import Mean
from delegate.planner.interface import find_signature
from delegate.planner.planning import Planning
from delegate.planner.writing.conversion import ModelConversion
from delegate.planner.writing.legalize import Legalizer
from delegate.rules.legalizations.types import REQUANTIZED, WIDENED
from delegate.rules.quantization.quantizer import is_float32
from delegate.rules.quantization.weights import dequantized


class Fittable:
    """`network` has float32 weights and activations, unless the model `is_quantized` already."""

    def __init__(self, planning: Planning, *, channels_last: bool = False) -> None:
        model = planning.model
        if len({signature.graph for signature in model.signatures.values()} | {0}) > 1:
            raise UnsupportedError(f"{model.name} has several entry points, and fit takes one")
        tensors = planning.inferences[0].tensors
        self.is_quantized = any(x.is_quantized and x.data is None for x in tensors)
        self.conversion = ModelConversion(
            planning, channels_last=channels_last, exact=self.is_quantized
        )
        network = self.conversion.network(graph := model.graphs[0])
        varying = (x for _, s in network for x in (*s.reads, *s.outputs) if not x.is_constant)
        self.is_quantized |= any(x.operand.is_quantized for x in varying)
        legalizer = Legalizer(from_tflite=bool(model.tflite), folds=True)
        if not self.is_quantized:
            network = _in_float(network)
        (network,) = self.conversion.legalized([network], legalizer)
        self.network = network if self.is_quantized else _without_casts(_in_float(network))
        key = next(iter(model.signatures), None)
        signature = find_signature(model, key)
        self._key = key or "serving_default"
        self._inputs = {name: graph.inputs.index(i) for name, i in signature.inputs.items()}
        self._outputs = {name: graph.outputs.index(i) for name, i in signature.outputs.items()}

    def file(self, network: Network) -> bytes:
        """With the source's signature, metadata and op map."""
        entry = EntryPoint(network, self._inputs, self._outputs)
        return b"".join(self.conversion.pieces(network, {self._key: entry}))


def trial_file(network: Network) -> bytes:
    """Its op map gives each operation its position in the network, as the id of its only node."""
    numbered = network.with_steps((frozenset([i]), step) for i, (_, step) in enumerate(network))
    return b"".join(write(numbered, {}, _numbers))


def _numbers(ids: Iterable[int]) -> Sequence[OriginalNode]:
    return [OriginalNode(i, "", "") for i in ids]


def _in_float(network: Network) -> Network:
    """With compressed weights expanded, and with forms of ops that quantize better."""
    values: dict[Hashable, Value] = {}
    steps: list[Traced] = []
    for nodes, step in network:
        inputs = [x and values.get(x.key, x) for x in step.inputs]
        if step.op == "DEQUANTIZE" and (x := step.reads[0]).is_constant:
            values[step.outputs[0].key] = _expanded(x)
            continue
        if (
            isinstance(step.definition, Weighted)
            and step.reads[1].is_constant
            and step.reads[1].operand.is_quantized
        ):
            inputs[1] = _expanded(step.reads[1])
        steps.append((nodes, _better(replace(step, inputs=tuple(inputs)))))
    return network.with_steps(steps).substituted(values)


def _expanded(x: Value) -> Value:
    stored = x.operand
    if is_signed_in_disguise(stored.type):
        stored = Operand.constant(stored.value.view(np.int8), stored.type.quantization)
    data = dequantized(stored) if stored.type.quantization else stored.value.astype(np.float32)
    return Value(object(), Operand.constant(data, None, x.operand.name))


def _better(step: Operation[Value]) -> Operation[Value]:
    given = step.attributes
    if step.op == "AVERAGE_POOL_2D" and given["activation"] == "NONE":  # it could not rescale
        x = step.reads[0]
        if (
            given["size"] == x.shape[1:3]
            and step.outputs[0].shape[1:3] == (1, 1)
            and given["padding"] == "VALID"
        ):
            return Operation(Mean(keep_dims=True), (x, constant([1, 2], np.int32)), step.outputs)
    if (
        step.op == "DIV"
        and (c := step.reads[1]).type.kind == "float32"
        and c.data is not None
        and c.data.all()
    ):
        inverse = Value(object(), Operand.constant(np.asarray(1 / c.data)))
        return Operation(
            Mul(activation=given["activation"]), (step.reads[0], inverse), step.outputs
        )
    if "asymmetric_inputs" in given and isinstance(step.definition, Weighted):
        return replace(step, definition=replace(step.definition, asymmetric_inputs=False))  # type: ignore[call-arg]
    return step


def _without_casts(network: Network) -> Network:
    """A float16 model's inputs and outputs become float32."""
    return _without_edges(
        network,
        lambda step: (
            step.inserted == WIDENED and step.op == "CAST" and step.reads[0].dtype.kind == "f"
        ),
    )


def with_integer_edges(network: Network) -> Network:
    """Drops the QUANTIZE of each input and the DEQUANTIZE of each output."""

    def converts(step: Operation[Value]) -> bool:
        is_float32 = "f" in (step.outputs[0].dtype.kind, *(x.dtype.kind for x in step.reads))
        return step.op in ("QUANTIZE", "DEQUANTIZE") and is_float32

    # An output's scale is then free to be the one that its op gives.
    return _without_edges(
        _without_edges(_moving_integers(network), converts),
        lambda s: s.inserted == REQUANTIZED,
        inputs=False,
    )


def _moving_integers(network: Network) -> Network:
    """Has each TRANSPOSE or RESHAPE beside a conversion move the integers, and not the floats."""
    steps, readers = list(network), network.readers()
    places = {step.outputs[0].key: i for i, (_, step) in enumerate(steps) if step.outputs}
    for second, (nodes, step) in enumerate(steps):
        if not step.reads or (first := places.get(step.reads[0].key)) is None:
            continue
        owners, before = steps[first]
        moving = {before.op, step.op} & {"TRANSPOSE", "RESHAPE"}
        converts = before.op == "DEQUANTIZE" or step.op == "QUANTIZE"
        is_plain = all(x.is_constant for x in (*before.reads[1:], *step.reads[1:]))
        if (
            moving
            and converts
            and is_plain
            and is_float32(x := step.reads[0])
            and len(readers[x.key]) == 1
        ):
            given, (result,) = before.reads[0], step.outputs
            kind = (
                result.type.with_shape(given.shape)
                if step.op == "QUANTIZE"
                else given.type.with_shape(result.shape)
            )
            middle = Value(x.key, Operand(kind))
            steps[first] = nodes, replace(step, inputs=(given, *step.inputs[1:]), outputs=(middle,))
            steps[second] = (
                owners,
                replace(before, inputs=(middle, *before.inputs[1:]), outputs=(result,)),
            )
    return network.with_steps(steps)


def _without_edges(
    network: Network, is_conversion: Callable[[Operation[Value]], bool], *, inputs: bool = True
) -> Network:
    readers, given = network.readers(), {x.key for x in network.inputs}
    results = {x.key for x in network.outputs}
    values: dict[Hashable, Value] = {}
    steps: list[Traced] = []
    for nodes, step in network:
        if step.reads and is_conversion(step) and not step.reads[0].is_constant:
            x, y = step.reads[0], step.outputs[0]
            if inputs and x.key in given and len(readers[x.key]) == 1 and y.key not in results:
                values[x.key] = values[y.key] = Value(
                    y.key, replace(y.operand, name=x.operand.name)
                )
                continue
            if readers[y.key] == [None] and x.key not in given | results | values.keys():
                values[x.key] = values[y.key] = Value(
                    x.key, replace(x.operand, name=y.operand.name)
                )
                continue
        steps.append((nodes, step))
    return network.with_steps(steps).substituted(values)
