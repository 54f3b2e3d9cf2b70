"""Turns an NNEF folder, graph or archive into a Model."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import nnef
import numpy as np

from delegate.errors import ModelError, OpError, UnsupportedError
from delegate.formats.nnef.container import QUANT, Container, open_container, tensor_file
from delegate.formats.nnef.nodes import DECLARATIONS, Decomposer, Statement, groups, literal
from delegate.formats.nnef.operations import OPERATIONS
from delegate.formats.nnef.parsing import Document, Invocation, flattened, parse
from delegate.formats.nnef.quantization import QuantizationParameters
from delegate.formats.nnef.tensors import ELEMENTS, as_declared, read_tensor
from delegate.graph.decomposition import Decomposition
from delegate.graph.graph import Graph, Model, Node
from delegate.graph.host.custom import Custom, CustomOps, with_options
from delegate.graph.host.state import Recall, Update
from delegate.ir import dims
from delegate.ir.model import Operation
from delegate.ir.tensors import Operand, TensorType, check_shape, format_shape
from delegate.ops.base import Op, UnknownOp
from delegate.text import counted, quoted


def import_nnef(
    content: bytes | None, path: Path | None, name: str, custom_ops: CustomOps
) -> Model:
    """`content` is that of the file at `path`, or None for a folder."""
    container = open_container(content, path)
    document = parse(container.graph_name, container.graph, container.read(QUANT), custom_ops)
    importer = _NnefImporter(container, document, custom_ops)
    graph = importer.graph()
    lacking = None
    if missing := importer.missing:
        lacking = (
            f"it lacks the weights of {counted(len(missing), 'variable')}, starting with the file"
            f" {quoted(missing[0])}; it can be explained, but not run"
        )
    return Model(name, (graph,), {}, document.fragments.union(nnef.StandardOperations), lacking)


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, OpError) as error:
        raise ModelError(f"{subject}: {error}") from None
    except UnsupportedError as error:
        raise UnsupportedError(f"{subject}: {error}") from None


class _NnefImporter:
    def __init__(self, container: Container, document: Document, custom_ops: CustomOps) -> None:
        self._container, self._document, self._custom_ops = container, document, custom_ops
        self.missing: list[str] = []
        self._tensors: list[Operand] = []
        self._indices: dict[str, int] = {}
        self._nodes: list[Node] = []
        self._undeclared: set[int] = set()
        self._files: dict[str, bytes | None] = {}
        self._states: dict[str, Recall] = {}
        self._quantizations = {}
        for name, entry in document.quantizers.items():
            if document.types[name] == "scalar":
                with _about(f"{QUANT}, entry {quoted(name)}"):
                    self._quantizations[name] = QuantizationParameters(entry)
        self._known = OPERATIONS.keys() - custom_ops.keys()
        others = [call for call in document.calls if call.op not in self._known]
        self._floats = {*document.outputs, *(name for call in others for name in call.reads)}
        self._unrounded = {name for call in others for name in call.writes}
        self._decomposer = Decomposer(
            document.types, self._quantizations, self._unrounded, self._floats
        )

    def graph(self) -> Graph:
        document = self._document
        updated = {call.reads[0] for call in document.calls if call.op == "update" and call.reads}
        for call in document.calls:
            if call.op in DECLARATIONS:
                (name,) = call.writes
                with _about(f"{call.op} {quoted(name)}"):
                    self._declare(call, name, name in updated)
        for group in groups(document, self._known):
            with _about(f"{group.op} {quoted(group.writes[0])}"):
                self._add_node(group.op, *self._definition(group), group.writes)
        return Graph(
            0,
            tuple(self._tensors),
            tuple(self._nodes),
            tuple(map(self._index, document.inputs)),
            tuple(map(self._index, document.outputs)),
            undeclared=frozenset(self._undeclared),
        )

    def _declare(self, call: Invocation, name: str, updated: bool) -> None:
        shape = call.attributes["shape"]
        if call.op == "external":  # NNEF has no mark for an unknown dim; converters write these
            shape = [
                dims.symbol(f"{name}_{axis}") if dim in (0, -1) else dim
                for axis, dim in enumerate(shape)
            ]
        elif 0 in shape:
            raise ModelError(f"the shape {format_shape(shape)} must be positive")
        declared = self._type(name).with_shape(shape)
        check_shape(declared.shape, declared.dtype)
        if call.op == "external":
            self._add(Operand(declared, None, name))
            return
        operand = self._variable(name, tensor_file(call.attributes["label"]), declared)
        if updated:
            self._states[name] = Recall(variable=name, initial=operand.value)
            self._add_node(call.op, self._states[name], [], call.writes)
        else:
            self._add(operand)

    def _variable(self, name: str, file: str, declared: TensorType) -> Operand:
        parameters = self._quantizations.get(name)
        if file not in self._files:
            self._files[file] = self._container.read(file)
        with _about(quoted(file)):
            if (content := self._files[file]) is None:
                self.missing.append(file)
                dtype = parameters.dtype if parameters and parameters.is_linear else declared.dtype
                # Ones are safe as divisors, and zeros as indices.
                filler = np.array(1 if declared.dtype.kind == "f" else 0, dtype)
                data = np.broadcast_to(filler, dims.static(declared.shape))
            else:
                data = read_tensor(content, declared)
            if parameters and data.dtype.kind in "iu":
                self._unrounded.discard(name)
                if name not in self._floats:
                    quantized = parameters.stored_as(data.dtype, data.shape)
                    if quantized:
                        return Operand(quantized, data, name)
                data = parameters.decoded(data)
            return Operand(declared, as_declared(data, declared.dtype), name)

    def _definition(self, group: Statement) -> tuple[Op, list[int]]:
        call = group.calls[0]
        if call.op in self._known:
            decompose = partial(self._decomposer.run, group)
            reads = [self._index(name) for name in group.reads]
            return Decomposition(source_name=group.op, decompose=decompose), reads
        if call.op == "update":
            target, value = call.arguments
            if (state := self._states.get(target)) is None:
                raise ModelError("only a variable can be updated")
            return Update(variable=target, initial=state.initial), [self._index(value)]
        reads = [self._index(argument) for argument in flattened(call.arguments)]
        if call.op in self._custom_ops:
            options = json.dumps(call.attributes).encode()
            return Custom(
                function=with_options(self._custom_ops[call.op], options),
                given=tuple(self._tensors[index] for index in reads),
                declared=tuple(map(self._type, call.writes)),
                unranked=(True,) * len(call.writes),
            ), reads
        is_fragment = call.op in self._document.fragments
        problem = "its fragment has no body" if is_fragment else f"{call.op} is not supported"
        problem += "; give a function for it in custom_ops"
        return UnknownOp(unknown_name=call.op, problem=problem), reads

    def _add_node(self, op: str, definition: Op, reads: list[int], writes: Sequence[str]) -> None:
        outputs = tuple(self._add(Operand(self._type(name), None, name)) for name in writes)
        self._undeclared.update(outputs)
        operation = Operation(definition, tuple(reads), outputs)
        self._nodes.append(Node(len(self._nodes), op, writes[0], operation))

    def _type(self, name: str) -> TensorType:
        if (element := self._document.types.get(name)) not in ELEMENTS:
            raise UnsupportedError(f"tensors of the type {element} are not supported")
        return TensorType(ELEMENTS[self._document.types[name]], ())

    def _add(self, operand: Operand) -> int:
        self._indices[operand.name] = len(self._tensors)
        self._tensors.append(operand)
        return len(self._tensors) - 1

    def _index(self, argument: str | float) -> int:
        if not isinstance(argument, str):
            return self._add(Operand.constant(literal(argument)))
        if argument not in self._indices:
            raise ModelError(f"no operation gives the tensor {quoted(argument)}")
        return self._indices[argument]
