"""Turns an ONNX graph, and the graphs nested in its nodes, into Graphs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import numpy as np
from onnx import GraphProto, NodeProto

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.onnx import variables
from delegate.formats.onnx.control import CONTROL_FLOW
from delegate.formats.onnx.nodes import (
    MAX_NESTING,
    Library,
    attribute_value,
    checked_schema,
    decomposition_for,
    domain_of,
)
from delegate.formats.onnx.order import in_running_order
from delegate.formats.onnx.provenance import provenance
from delegate.formats.onnx.tensors import declared_type, text
from delegate.graph.decomposition import Decomposition
from delegate.graph.graph import Graph, Node, OriginalNode, describe
from delegate.graph.host.control_flow import Body
from delegate.graph.host.custom import COMPILERS, Custom, CustomOps, already_compiled, with_options
from delegate.ir.model import Operation
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.ops.base import Op, UnknownOp
from delegate.text import printable, quoted

_PLACEHOLDER = TensorType(np.dtype(np.float32), ())


@dataclass
class _OnnxFile:
    library: Library
    custom_ops: CustomOps
    weights: Mapping[int, Array]
    """The bytes of the main graph's large initializers, by position."""
    originals: Mapping[str, tuple[OriginalNode, ...]]
    """By the name of a node's first output."""
    graphs: list[Graph] = field(default_factory=list)
    graph_count: int = 0
    node_count: int = 0
    unnamed: Iterator[str] = field(default_factory=lambda: (f"d{n}" for n in count()))
    """Names for the dims that have none."""


def import_graphs(
    proto: GraphProto,
    library: Library,
    custom_ops: CustomOps,
    weights: Mapping[int, Array],
    originals: Mapping[str, tuple[OriginalNode, ...]],
) -> tuple[Graph, ...]:
    """The main graph first."""
    file = _OnnxFile(library, custom_ops, weights, originals)
    _Scope(proto, file, None).graph()
    return tuple(sorted(file.graphs, key=lambda graph: graph.index))


class _Scope:
    """One graph, while it is read."""

    def __init__(self, proto: GraphProto, file: _OnnxFile, outer: "_Scope | None") -> None:
        self._proto, self._file, self._outer = proto, file, outer
        self.depth: int = outer.depth + 1 if outer else 0
        if self.depth > MAX_NESTING:
            raise ModelError(f"graphs are nested more than {MAX_NESTING} deep")
        self._index = file.graph_count
        self._first_id = file.node_count
        file.graph_count += 1
        file.node_count += len(proto.node)
        self._declared = {v.name: v.type for v in (*proto.value_info, *proto.output, *proto.input)}
        self.tensors: list[Operand] = []
        self._names: dict[str, int] = {}
        self._inputs: list[int] = []
        self._undeclared: set[int] = set()
        self.problems: dict[int, str] = {}
        """Why a tensor cannot be used."""
        self.captured: list[int] = []
        """The outer graph's tensors that are this one's last inputs."""

    def graph(self) -> Graph:
        proto, reader = self._proto, self._file.library.reader
        arguments = {info.name for info in proto.input} if self._outer else set()
        for position, dense in enumerate(proto.initializer):
            raw = None if self._outer else self._file.weights.get(position)
            if dense.name not in arguments:
                self._constant(dense.name, partial(reader.read, dense, raw))
        for sparse in proto.sparse_initializer:
            self._constant(sparse.values.name, partial(reader.read_sparse, sparse))
        constants = set(self._names)
        self._inputs += [self._variable(i.name) for i in proto.input if i.name not in constants]
        numbered = enumerate(in_running_order(proto), self._first_id)
        nodes = [self._node(node_id, node) for node_id, node in numbered]
        outputs = [self.find(info.name) for info in proto.output]
        used = {i for node in nodes for i in (*node.operation.reads, *node.operation.outputs)}
        for index in (*self._inputs, *outputs):  # there is no node to mark as unsupported for these
            if index in self.problems and index not in used and not self._outer:
                raise UnsupportedError(self.problems[index])
        graph = Graph(
            self._index,
            tuple(self.tensors),
            tuple(nodes),
            tuple(self._inputs),
            tuple(outputs),
            undeclared=frozenset(self._undeclared.union(self._inputs if self._outer else ())),
        )
        self._file.graphs.append(graph)
        return graph

    def _add(self, name: str, tensor: TensorType, data: Array | None = None) -> int:
        if name in self._names:
            raise ModelError(f"the tensor {quoted(name)} is defined twice")
        if name:
            self._names[name] = len(self.tensors)
        self.tensors.append(Operand(tensor, data, text(name)))
        return len(self.tensors) - 1

    def _unusable(self, name: str, error: UnsupportedError) -> int:
        index = self._add(name, _PLACEHOLDER)
        self.problems[index] = f"tensor {quoted(name)}: {error}"
        return index

    def _constant(self, name: str, read: partial[Array]) -> None:
        try:
            data = read()
        except UnsupportedError as error:
            self._unusable(name, error)
        except ModelError as error:
            raise ModelError(f"tensor {quoted(name)}: {error}") from None
        else:
            self._add(name, TensorType(data.dtype, data.shape), data)

    def _variable(self, name: str, *, is_written: bool = False) -> int:
        """An input or a node's output, with whatever type the file declares for it."""
        declared = self._declared.get(name)
        try:
            tensor, ranked = declared_type(declared, self._file.unnamed)
        except UnsupportedError as error:
            return self._unusable(name, error)
        if tensor is None and not is_written and not self._outer:
            raise ModelError(f"the input {quoted(name)} has no type")
        index = self._add(name, tensor or _PLACEHOLDER)
        if is_written and not ranked:
            self._undeclared.add(index)
        return index

    def find(self, name: str) -> int:
        """The tensor of that name, which is captured if it belongs to an outer graph."""
        if name in self._names:
            return self._names[name]
        if self._outer is None:
            raise ModelError(f"the tensor {quoted(name)} is read, but nothing writes it first")
        source = self._outer.find(name)
        operand = self._outer.tensors[source]
        index = self._add(name, operand.type, operand.data)
        if source in self._outer.problems:
            self.problems[index] = self._outer.problems[source]
        if operand.data is None:
            self._inputs.append(index)
            self.captured.append(source)
        return index

    def _node(self, node_id: int, node: NodeProto) -> Node:
        op_name = text(node.op_type)
        name = text(node.name or next(filter(None, node.output), ""))
        is_control = not domain_of(node.domain) and op_name in CONTROL_FLOW
        try:
            reads = [self.find(tensor) if tensor else None for tensor in node.input]
            if is_control and op_name == "Loop":
                reads += [None] * (2 - len(reads))
            bodies = {a.name: self._body(a.g, reads) for a in node.attribute if a.HasField("g")}
            written = [tensor for tensor in node.output if tensor or is_control]
            writes = [self._variable(tensor, is_written=True) for tensor in written]
            try:
                for index in (*reads, *writes):
                    if index in self.problems:
                        raise UnsupportedError(self.problems[index])
                if is_control:
                    checked_schema(node, self._file.library)
                    op = CONTROL_FLOW[op_name](node, bodies, self._file.library)
                elif node.domain == variables.DOMAIN:
                    op = variables.variable_access(
                        node, self._file.library, [self.tensors[i] for i in reads if i is not None]
                    )
                    reads = reads[1:]
                else:
                    op = self._op(node, reads, writes)
            except UnsupportedError as error:
                op = UnknownOp(unknown_name=op_name, problem=str(error))
                self._undeclared.update(self.problems.keys() & writes)
        except ModelError as error:
            raise ModelError(f"{describe(node_id, name, op_name)}: {error}") from None
        operation = Operation(op, tuple(reads), tuple(writes))
        read = Node(node_id, op_name, name, operation, (), *provenance(node, name))
        originals = self._file.originals.get(next(iter(node.output), ""))
        return read.with_originals(originals) if originals else read

    def _body(self, proto: GraphProto, reads: list[int | None]) -> Body:
        """Appends what the graph captures to its caller's inputs."""
        scope = _Scope(proto, self._file, self)
        graph = scope.graph()
        first = len(reads)
        reads += scope.captured
        return Body(graph, tuple(range(first, len(reads))))

    def _op(self, node: NodeProto, reads: Sequence[int | None], writes: Sequence[int]) -> Op:
        op, library = text(node.op_type), self._file.library
        if (function := self._file.custom_ops.get(op)) is None:
            if op in COMPILERS:
                raise UnsupportedError(already_compiled(op))
            return Decomposition(source_name=op, decompose=decomposition_for(node, library))
        for tensor in (self.tensors[index].name for index in writes):
            if declared_type(self._declared.get(tensor), self._file.unnamed)[0] is None:
                raise UnsupportedError(
                    f"the file must declare the type of {quoted(tensor)},"
                    f" which the custom op {printable(op)} writes"
                )
        attributes = {text(a.name): attribute_value(a, library.reader) for a in node.attribute}
        return Custom(
            function=with_options(function, attributes),
            given=tuple(i if i is None else self.tensors[i] for i in reads),
            declared=tuple(self.tensors[index].type for index in writes),
            unranked=tuple(index in self._undeclared for index in writes),
        )
