"""Finds the groups of nodes, from DEQUANTIZEs to a QUANTIZE, that can run as integer operations.

In ONNX, a group of DequantizeLinear nodes, one op and a QuantizeLinear becomes integer operations
that belong to all those nodes. Ops that only move values may come before or after the op, and Relu
or Clip after it. The result is rounded once, with ties to even: the operation has the attribute
`round_even`. A device that declares other rounding uses its own rule for convolutions, matrix
products, ADD, SUB, MUL and DIV, unless they have 16 bits that are unsigned or have a zero point.

The members stand alone if:

- a float tensor inside the group is an output, or has another reader;
- two ops compute, with no QuantizeLinear between them;
- a scale is not a float32 constant, is blocked, or is per axis anywhere but on the weights' output
  channels;
- the bias does not fit int32 in units of the input's scale times the weights', or would have to be
  rounded to units that are coarser than the output's scale;
- the input and the output have different types, and the op has no kernel for that;
- `exclude` names a member, or the device refuses the group. `tried` then lists it as `fusion`.

If the device then refuses the op in float too, its first reason says what kept it from being fused:

- If it is the model, the code is `fusion`, as in "it is not fused into an integer op: its bias is
  not an int32 multiple of ...".
- If it is the device, its own reason follows "as an integer op:".

A DequantizeLinear that several groups read belongs to each. If anything else reads it too, it runs
by itself and belongs to none. QLinearConv and QLinearMatMul with constant scales are integer
operations too, and a MaxPool, Reshape or the like on their results keeps the scale. Integers that
are read with another scale than they were written with pass through a BITCAST, or through the host.
"""

from collections.abc import Iterator, Sequence

from delegate.graph.graph import Node
from delegate.graph.shape_inference import ShapeInference
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ops.quantization import Dequantize, Quantize
from delegate.rules.fusion.groups import FusedGroup, fused_group
from delegate.rules.fusion.qdq_fusion import in_parts, keeping_scale, on_integers
from delegate.rules.fusion.tables import as_table
from delegate.text import quoted

_QUANTIZE = Quantize(round_even=True)
_MOST_OWN_NODES = 6
_MOST_FOLDED_NODES = 4
"""How far above a constant input its DEQUANTIZE is looked for."""


def find_qdq_groups(
    inference: ShapeInference, live: Sequence[Node]
) -> tuple[list[FusedGroup], dict[int, str]]:
    """The groups, and by node id what keeps the nodes that are almost one from being fused."""
    fragments = (fragment for fragment in inference.decomposed.values() if fragment)
    if not any(step.definition == _QUANTIZE for f in fragments for step in f.steps[-1:]):
        return [], {}
    finder = _Finder(inference, live)
    return list(finder.groups()), finder.obstacles


class _Finder:
    def __init__(self, inference: ShapeInference, live: Sequence[Node]) -> None:
        self._inference = inference
        self._live = live
        self.obstacles: dict[int, str] = {}
        self._producers = {
            i: node for node in inference.graph.nodes for i in node.operation.outputs
        }
        self._readers: dict[int, set[Node | None]] = {i: {None} for i in inference.graph.outputs}
        for node in live:
            for index in node.operation.reads:
                self._readers.setdefault(index, set()).add(node)

    def groups(self) -> Iterator[FusedGroup]:
        quantized: dict[object, Value] = {}
        for node in self._live:
            if not (steps := self._steps(node)):
                continue
            if len(node.operation.outputs) > 1:
                group = self._splitting(node, steps)
            elif steps[-1].definition == _QUANTIZE:
                group = self._ending_in(node)
            else:
                x = quantized.get(steps[0].inputs[0] and steps[0].inputs[0].key)
                group = fused_group(x and keeping_scale(steps, x), [node])
            if group:
                yield group
                steps = group.fragment.steps
            written = (x for step in steps for x in step.outputs)
            quantized.update((x.key, x) for x in written if x.operand.is_quantized)

    def _steps(self, node: Node | None) -> tuple[Operation[Value], ...]:
        """The steps that the node decomposes into. Empty for any other node."""
        is_expanded = node and self._inference.decomposed.get(node.id)
        return self._inference.fragment(node).steps if node and is_expanded else ()

    def _ops(self, node: Node | None) -> list[object]:
        fragment = node and self._inference.decomposed.get(node.id)
        return [step.definition for step in fragment.steps] if fragment else []

    def _only_reader(self, index: int) -> Node | None:
        readers = self._readers.get(index, set())
        return next(iter(readers)) if len(readers) == 1 else None

    def _ending_in(self, end: Node) -> FusedGroup | None:
        own: list[Node] = [end]
        sources: dict[Node, None] = {}
        for node in own:
            for index in dict.fromkeys(node.operation.reads):
                tensor = self._inference.tensors[index]
                producer = self._producers.get(index)
                if tensor.dtype.kind != "f":
                    continue
                if tensor.data is not None:
                    sources.update(dict.fromkeys(self._dequantizers(index)))
                elif producer and self._ops(producer) == [Dequantize()]:
                    sources[producer] = None
                elif producer and self._has_one_reader(producer) and len(own) < _MOST_OWN_NODES:
                    own.append(producer)
                else:
                    if not self._only_reader(index):
                        self._blame_readers(index)
                    return None
        own.sort(key=lambda node: node.id)
        members = (*sources, *own)
        steps = [step for node in members for step in self._steps(node)]
        stored = [t for node in members for t in self._inference.dequantized.get(node.id, ())]
        fused = on_integers(steps, stored)
        if isinstance(fused, str):
            fused = as_table(steps) or fused
        if isinstance(fused, str):
            if sources:
                self.obstacles.update((node.id, fused) for node in members)
            return None
        return fused_group(fused, own, tuple(sources))

    def _blame_readers(self, result: int) -> None:
        """Blames the nodes from a DEQUANTIZE to this tensor. With none, they are meant as float."""
        chain = list[int]()
        index = result
        while (node := self._producers.get(index)) and self._ops(node) != [Dequantize()]:
            if not node.operation.reads or len(chain) == _MOST_OWN_NODES:
                return
            chain.append(node.id)
            index = node.operation.reads[0]
        if node:
            name = quoted(self._inference.tensors[result].name)
            why = f"the float result {name} is an output or has several readers"
            self.obstacles.update(dict.fromkeys(chain, why))

    def _has_one_reader(self, node: Node) -> bool:
        first, *others = node.operation.outputs
        return bool(self._ops(node) and not others and self._only_reader(first))

    def _dequantizers(self, index: int) -> Iterator[Node]:
        """The folded node that dequantized a constant, if there is one."""
        for _ in range(_MOST_FOLDED_NODES):
            if (node := self._producers.get(index)) is None or not node.operation.reads:
                return
            if self._inference.dequantized.get(node.id):
                yield node
                return
            index = node.operation.reads[0]

    def _splitting(self, node: Node, steps: Sequence[Operation[Value]]) -> FusedGroup | None:
        source = self._producers.get(node.operation.reads[0])
        ends = [end for index in node.operation.outputs if (end := self._only_reader(index))]
        if not source or self._ops(source) != [Dequantize()] or len(steps) > 1:
            return None
        if [self._ops(end) for end in ends] != [[_QUANTIZE]] * len(steps[0].outputs):
            return None
        fused = in_parts(self._steps(source)[0], steps[0], [self._steps(end)[0] for end in ends])
        return fused_group(fused, [*ends, node], (source,))
