"""Makes sure that what LiteRT offers is the file that we have parsed, laid out as we think."""

from collections.abc import Iterator
from dataclasses import dataclass

from delegate.errors import ModelError
from delegate.formats.tflite.flatbuffer import start_of, unpack
from delegate.formats.tflite.schema import OPERATORS, TENSOR_TYPES, Table, schema
from delegate.formats.tflite.tensors import ints
from delegate.litert import abi
from delegate.litert.native import NodeFacts, Offer


@dataclass(frozen=True)
class _Anchor:
    """A tensor's field that LiteRT points into its copy of the file, and at what offset."""

    graph: int
    tensor: int
    field: str
    offset: int


class FileIdentity:
    """A well-formed TFLite file in LiteRT's terms, before any import has changed its operands."""

    def __init__(self, content: bytes, name: str) -> None:
        self._content = content
        self._name = name
        model = unpack(content)
        codes = [max(c.builtinCode, c.deprecatedBuiltinCode) for c in model.operatorCodes or []]
        self.tensors = [graph.tensors or [] for graph in model.subgraphs]
        self.nodes = [
            [
                NodeFacts(codes[op.opcodeIndex], tuple(ints(op.inputs)), tuple(ints(op.outputs)))
                for op in graph.operators or []
            ]
            for graph in model.subgraphs
        ]
        self.variables = [
            [index for index, tensor in enumerate(tensors) if tensor.isVariable]
            for tensors in self.tensors
        ]
        self._anchor = next(_anchors(content, model), None)

    def recognize(self, offer: Offer) -> tuple[int, frozenset[int]]:
        """Which subgraph is offered, and the positions of its nodes that no delegate has yet."""
        index = offer.position(len(self.nodes))
        if index is None:
            raise self._mismatch("it has another number of subgraphs")
        nodes = offer.nodes()
        own = {i: node for i, node in nodes.items() if node.code != schema.BuiltinOperator.DELEGATE}
        if len(own) == len(nodes) != len(self.nodes[index]):
            count = len(self.nodes[index])
            raise self._mismatch(f"its subgraph {index} has {len(nodes)} nodes, not {count}")
        for difference in self._differences(offer, index, own):
            raise self._mismatch(f"in its subgraph {index}, {difference}")
        anchor = self._anchor
        if anchor and anchor.graph == index:
            where = anchor.tensor, anchor.field, anchor.offset
            if not offer.is_loaded_from(self._content, *where):
                raise self._mismatch("its weights, options or names differ")
        return index, frozenset(own)

    def _differences(self, offer: Offer, graph: int, nodes: dict[int, NodeFacts]) -> Iterator[str]:
        for index, node in nodes.items():
            if self.nodes[graph][index : index + 1] != [node]:
                op = OPERATORS.get(node.code, "an unknown op")
                yield f"node {index} is {op} from tensors {node.inputs} to {node.outputs}"
        if offer.tensor_count < len(self.tensors[graph]):  # LiteRT's kernels add some of their own
            yield f"there are {offer.tensor_count} tensors, not {len(self.tensors[graph])}"
        for index, stored in enumerate(self.tensors[graph]):
            tensor = offer.tensor(index)
            wanted = TENSOR_TYPES.get(stored.type, "").lower()
            if tensor.type != (wanted if wanted in abi.TYPES else None):
                yield f"tensor {index} is of type {tensor.type}, not {wanted}"
            if tensor.is_variable != bool(stored.isVariable):
                yield f"tensor {index} is {'a' if tensor.is_variable else 'no'} variable"
            if tensor.shape not in (None, shape := tuple(ints(stored.shape))):
                yield f"tensor {index} has the shape {tensor.shape}, not {shape}"

    def _mismatch(self, difference: str) -> ModelError:
        return ModelError(
            f"the interpreter has another model than the plug-in's ({self._name}): {difference};"
            " give both the same file"
        )


def _anchors(content: bytes, model: Table) -> Iterator[_Anchor]:
    """Options are parsed into a struct for each op. Comparing the file itself covers them all."""
    for number, graph in enumerate(model.subgraphs):
        for index, tensor in enumerate(graph.tensors or ()):
            if tensor.name:
                yield _Anchor(number, index, "name", start_of(content, tensor, "name"))
            elif tensor.buffer:
                buffer = model.buffers[tensor.buffer]
                if buffer.data is not None and buffer.data.size:
                    yield _Anchor(number, index, "data", start_of(content, buffer, "data"))
