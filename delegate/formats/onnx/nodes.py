"""Finds the decomposition for one node: its op's converter, or the body of its function."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, defs, helper

from delegate.errors import ModelError, OpError, UnsupportedError
from delegate.formats.onnx import converters as converters
from delegate.formats.onnx.registry import OnnxConverter, find_converter
from delegate.formats.onnx.tensors import TensorProtoReader, text
from delegate.graph.builder import Builder
from delegate.graph.decomposition import Decompose
from delegate.graph.host.control_flow import is_true
from delegate.graph.value import Value
from delegate.ir.tensors import widened
from delegate.text import counted, printable, quoted

FIRST_OPSET = 7
MAX_NESTING = 16
_MOST_UNROLLED = 256
MAX_EXPANDED_NODES = 200_000
_ON_SMALL_TYPES = ("Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "GatherBlockQuantized")


@dataclass(frozen=True)
class Library:
    """What gives a node its meaning."""

    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], FunctionProto]
    reader: TensorProtoReader
    depth: int = 0
    expanded: Iterator[int] = field(default_factory=count)
    """Counts nodes as they are made, for graphs that a function gets as attributes."""


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def check_expansion(graph: GraphProto, library: Library) -> None:
    """Counts the nodes that the model's own functions would expand to, without making them."""

    @cache
    def size(key: tuple[str, str, str], depth: int) -> int:
        _check_depth(depth)
        body = list(_with_nested(library.functions[key].node))
        return len(body) + called(body, depth + 1)

    def called(nodes: Iterable[NodeProto], depth: int) -> int:
        keys = ((domain_of(node.domain), text(node.op_type), node.overload) for node in nodes)
        return sum(size(key, depth) for key in keys if key in library.functions)

    if library.functions:
        _check_count(called(_with_nested(graph.node), 0))


def _with_nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_nested(attribute.g.node)


def _check_depth(depth: int) -> None:
    if depth >= MAX_NESTING:
        raise ModelError(f"functions are nested more than {MAX_NESTING} deep")


def _check_count(nodes: int) -> None:
    if nodes > MAX_EXPANDED_NODES:
        raise ModelError(f"functions expand to more than {MAX_EXPANDED_NODES:,} nodes")


def decomposition_for(node: NodeProto, library: Library) -> Decompose:
    """The decomposition gives a tensor for each output that the node does not omit."""
    domain, op = domain_of(node.domain), text(node.op_type)
    if function := library.functions.get((domain, op, node.overload)):
        return _inlined(function, node, function.attribute_proto, library)
    schema = checked_schema(node, library)
    opset = library.opsets.get(domain, 1)
    if converter := find_converter(domain, op, opset):
        decompose = _converted(converter, node, opset, library.reader, has_schema=bool(schema))
        return decompose if op in _ON_SMALL_TYPES else _widening(decompose, node, schema)
    if not domain and op == "Loop":
        raise UnsupportedError("a Loop inside a function is not supported")
    if schema and (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
        return _by_definition(schema, node, library)
    of = f" of the domain {printable(domain)}" if domain else ""
    raise UnsupportedError(f"there is no converter for {printable(op)}{of}")


def checked_schema(node: NodeProto, library: Library) -> defs.OpSchema | None:
    """The op's schema, if it has one, once the node is seen to follow it."""
    domain, op = domain_of(node.domain), text(node.op_type)
    opset = library.opsets.get(domain, 1)
    if not domain and not 0 < opset <= defs.onnx_opset_version():
        raise UnsupportedError(f"opset {opset} is not one that onnx {onnx.__version__} knows")
    if (schema := _schema(op, opset, domain)) is None:
        if domain or find_converter(domain, op, opset):
            return None
        raise UnsupportedError(f"opset {opset} has no {printable(op)}")
    if not domain and opset < FIRST_OPSET:
        later = _schema(op, FIRST_OPSET, domain)
        if later and later.since_version != schema.since_version:
            raise UnsupportedError(f"{op} is supported from opset {FIRST_OPSET}, not at {opset}")
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise ModelError(f"it cannot have {counted(len(node.input), 'input')}")
    if not schema.min_output <= len(node.output) <= schema.max_output:
        raise ModelError(f"it cannot have {counted(len(node.output), 'output')}")
    for position, name in enumerate(node.input):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]  # the last may repeat
        if not name and formal.option != defs.OpSchema.FormalParameterOption.Optional:
            raise ModelError(f"its input {formal.name} is missing")
    known = schema.attributes
    for attribute in node.attribute:
        if (name := text(attribute.name)) not in known:
            raise UnsupportedError(f"the attribute {quoted(name)} is not supported")
        wanted: Any = known[name].type
        if attribute.type != int(wanted):
            raise ModelError(f"the attribute {name} must be of type {wanted.name}")
    given = {attribute.name for attribute in node.attribute}
    if missing := [name for name, formal in known.items() if formal.required and name not in given]:
        raise ModelError(f"the attribute {missing[0]} is missing")
    return schema


def attribute_value(attribute: AttributeProto, reader: TensorProtoReader) -> Any:
    """Strings are text, lists are tuples, and tensors are arrays."""
    match attribute.type:
        case AttributeProto.TENSOR:
            return reader.read(attribute.t)
        case AttributeProto.SPARSE_TENSOR:
            return reader.read_sparse(attribute.sparse_tensor)
        case AttributeProto.STRING:
            return text(attribute.s)
        case AttributeProto.STRINGS:
            return tuple(map(text, attribute.strings))
        case AttributeProto.INTS | AttributeProto.FLOATS:
            return (*attribute.ints, *attribute.floats)
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.FLOAT:
            return attribute.f
    raise UnsupportedError(
        f"the attribute {quoted(attribute.name)} has a type that is not supported"
    )


@cache
def _schema(op: str, opset: int, domain: str) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op, min(opset, 2**31 - 1), domain)
    except (defs.SchemaError, TypeError):
        return None


def _converted(
    converter: OnnxConverter,
    node: NodeProto,
    opset: int,
    reader: TensorProtoReader,
    *,
    has_schema: bool,
) -> Decompose:
    parameters = converter.signature.parameters
    wanted = [position for position, name in enumerate(node.output) if name]
    given = _without_trailing_gaps(node.input)
    takes_the_rest = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    keywords = {}
    for attribute in node.attribute:
        if (name := text(attribute.name)) not in parameters and not takes_the_rest:
            raise UnsupportedError(f"the attribute {quoted(name)} is not supported")
        keywords[name] = attribute_value(attribute, reader)
    context = {"opset": opset, "outputs": _without_trailing_gaps(node.output)}
    keywords |= {name: value for name, value in context.items() if name in parameters}
    try:
        converter.signature.bind(None, *node.input[:given], **keywords)
    except TypeError as error:
        raise UnsupportedError(f"this form of it is not supported: {error}") from None

    def decompose(emit: Builder, *inputs: Value | None) -> list[Value]:
        try:
            results = converter.decompose(emit, *inputs[:given], **keywords)
        except (TypeError, AttributeError) as error:
            if has_schema:
                raise
            # No schema has checked which inputs and attributes it has.
            raise UnsupportedError(f"this form of it is not supported: {error}") from None
        except (IndexError, ValueError, ArithmeticError) as error:
            # Decompositions index shapes and attributes freely, and a file may make those any
            # length.
            types = ", ".join(str(x.type) if x else "none" for x in inputs[:8])
            raise OpError(f"its attributes do not fit its inputs ({types}): {error}") from None
        listed = [results] if isinstance(results, Value) else results
        return [listed[position] for position in wanted if position < len(listed)]

    return decompose


def _widening(decompose: Decompose, node: NodeProto, schema: defs.OpSchema | None) -> Decompose:
    """Computes on small types in wider ones, and rounds each output that is to have such a type."""
    input_types = [formal.type_str for formal in schema.inputs] if schema else ["T"]
    output_types = [formal.type_str for formal in schema.outputs] if schema else ["T"]

    def type_at(types: Sequence[str], position: int) -> str:
        """The schema's type variable, such as "T". The last input or output may repeat."""
        return types[min(position, len(types) - 1)]

    written = [type_at(output_types, i) for i, name in enumerate(node.output) if name]

    def wide(emit: Builder, *inputs: Value | None) -> Any:
        small = {
            type_at(input_types, i): x.dtype
            for i, x in enumerate(inputs)
            if x and widened(x.dtype) != x.dtype
        }
        if not small:
            return decompose(emit, *inputs)
        results: Any = decompose(emit, *(x and emit.cast(x, widened(x.dtype)) for x in inputs))
        return [
            emit.cast(y, small.get(kind, y.dtype))
            for y, kind in zip(results, written, strict=False)
        ]

    return wide


def _without_trailing_gaps(names: Sequence[str]) -> int:
    return max((position + 1 for position, name in enumerate(names) if name), default=0)


def _by_definition(schema: Any, node: NodeProto, library: Library) -> Decompose:
    """The function by which the standard defines an op. It may depend on the inputs' types."""
    opset = library.opsets.get(schema.domain, 1)
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.name]
    # Copied, since a reference to any part of the parsed file would keep all of it in memory.
    node = NodeProto.FromString(node.SerializeToString())
    library = replace(library, functions={})

    def version(versions: Sequence[int]) -> int:
        return max((v for v in versions if v <= opset), default=min(versions))

    if schema.has_function:
        body = schema.get_function_with_opset_version(version(schema.function_opset_versions))
        return _inlined(FunctionProto.FromString(body), node, defaults, library)

    @cache
    def for_types(*types: bytes) -> Decompose:
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                version(schema.context_dependent_function_opset_versions),
                node.SerializeToString(),
                list(types),
            )
        except onnx.shape_inference.InferenceError as error:
            raise OpError(printable(str(error))) from None
        if not (function := FunctionProto.FromString(body)).node:
            raise UnsupportedError(f"{schema.name} has no definition for these inputs")
        return _inlined(function, node, defaults, library)

    def decompose(emit: Builder, *inputs: Value | None) -> Any:
        return for_types(*(_type_proto(x).SerializeToString() for x in inputs))(emit, *inputs)

    return decompose


def _type_proto(x: Value | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [dim if isinstance(dim, int) else None for dim in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def _inlined(
    function: FunctionProto, call: NodeProto, defaults: Iterable[AttributeProto], library: Library
) -> Decompose:
    _check_depth(library.depth)
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise ModelError("it has more inputs or outputs than its function")
    opsets = {**library.opsets, **opsets_of(function.opset_import)}
    inner = replace(library, opsets=opsets, depth=library.depth + 1)
    attributes = {attribute.name: attribute for attribute in (*defaults, *call.attribute)}
    formals = list(function.input)
    given = {formal for formal, name in zip(formals, call.input, strict=False) if name}
    results = [formal for formal, name in zip(function.output, call.output, strict=False) if name]
    use = _FunctionCall(attributes, omitted=set(formals) - given, library=inner)
    body = use.block(function.node, given, results)
    return lambda emit, *inputs: body(emit, dict(zip(formals, inputs, strict=False)))


_Block = Callable[[Builder, MutableMapping[str, Any]], list[Any]]
"""Emits some nodes, given the tensors in scope, and returns their results."""


@dataclass(frozen=True)
class _FunctionCall:
    """One use of a function: its attributes, and the names of the inputs that it omits."""

    attributes: Mapping[str, AttributeProto]
    omitted: set[str]
    library: Library

    def block(self, nodes: Iterable[NodeProto], known: Set[str], results: list[str]) -> _Block:
        """Prepares nodes that may read the tensors in `known`, and must write `results`."""
        ready = set(known)
        steps = []
        for template in nodes:
            if self.library.functions:
                _check_count(next(self.library.expanded) + 1)
            node = _instantiated(template, self.attributes, self.omitted)
            if unknown := set(node.input) - ready - {""}:
                raise ModelError(
                    f"its function reads {quoted(unknown.pop())}, which nothing writes"
                )
            nested = {("", "If"): self._choice, ("", "Scan"): self._unrolled}
            make = nested.get((domain_of(node.domain), node.op_type))
            step = make(node, ready) if make else self._step(node)
            writes = [name for name in node.output if name]
            steps.append((text(node.op_type), step, writes))
            ready.update(writes)
        if unknown := set(results) - ready:
            raise ModelError(f"its function does not write its output {quoted(unknown.pop())}")

        def run(emit: Builder, outer: MutableMapping[str, Any]) -> list[Any]:
            values = ChainMap({}, outer)
            for op, step, writes in steps:
                if len(given := step(emit, values)) != len(writes):
                    raise UnsupportedError(f"its function needs {len(writes)} outputs of {op}")
                values.update(zip(writes, given, strict=True))
            return [values[name] for name in results]

        return run

    def _step(self, node: NodeProto) -> _Block:
        decompose: Callable[..., Any] = decomposition_for(node, self.library)
        reads = list(node.input)
        return lambda emit, values: decompose(emit, *map(values.get, reads))

    def _unrolled(self, node: NodeProto, ready: Set[str]) -> _Block:
        """A Scan in a function, forwards along the first axis, for a known number of steps."""
        checked_schema(node, self.library)
        if any(each.op_type == "Scan" for each in list(_with_nested([node]))[1:]):
            raise UnsupportedError("a Scan inside a Scan inside a function is not supported")
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if any(any(attribute.ints) for attribute in node.attribute):  # the axes and directions
            raise UnsupportedError("a Scan inside a function must go forwards along axis 0")
        graph = attributes["body"].g
        reads = list(node.input)
        carried = len(reads) - attributes["num_scan_inputs"].i
        formals = [x.name for x in graph.input]
        constants = {tensor.name: self.library.reader.read(tensor) for tensor in graph.initializer}
        body = self.block(
            graph.node, {*ready, *constants, *formals}, [y.name for y in graph.output]
        )

        def run(emit: Builder, values: MutableMapping[str, Any]) -> list[Any]:
            state = [values[name] for name in reads[:carried]]
            scanned = [values[name] for name in reads[carried:]]
            count = scanned[0].shape[0] if scanned and scanned[0].rank else None
            if not isinstance(count, int) or not 0 < count <= _MOST_UNROLLED:
                raise UnsupportedError(
                    f"a Scan inside a function needs from 1 to {_MOST_UNROLLED} steps"
                )
            own = {name: emit.constant(data) for name, data in constants.items()}
            rows = []
            for step in range(count):
                items = [emit.without_axis(emit.slice(x, 0, step, step + 1), 0) for x in scanned]
                arguments = dict(zip(formals, [*state, *items], strict=False))
                results = body(emit, ChainMap(arguments, own, values))
                state = results[:carried]
                rows.append([emit.unsqueeze(y, [0]) for y in results[carried:]])
            return [*state, *(emit.concat(column, 0) for column in zip(*rows, strict=True))]

        return run

    def _choice(self, node: NodeProto, ready: Set[str]) -> _Block:
        """A function is one node, so an If in it must be decided by shapes and constants."""
        checked_schema(node, self.library)
        condition = node.input[0]
        branches = {}
        for attribute in node.attribute:
            graph, reader = attribute.g, self.library.reader
            constants = {tensor.name: reader.read(tensor) for tensor in graph.initializer}
            results = [info.name for info in graph.output]
            block = self.block(graph.node, ready | constants.keys(), results)
            branches[attribute.name == "then_branch"] = block, constants

        def run(emit: Builder, values: MutableMapping[str, Any]) -> list[Any]:
            is_then = is_true(values[condition].need("an If's condition in a function"))
            block, constants = branches[is_then]
            own = {name: emit.constant(data) for name, data in constants.items()}
            return block(emit, ChainMap(own, values))

        return run


def _instantiated(
    template: NodeProto, attributes: Mapping[str, AttributeProto], omitted: set[str]
) -> NodeProto:
    """A node of a function's body, with the caller's attributes and omitted inputs."""
    node = NodeProto()
    node.CopyFrom(template)
    del node.attribute[:]
    for position, name in enumerate(template.input):
        if name in omitted:
            node.input[position] = ""
    for attribute in template.attribute:
        if not attribute.ref_attr_name:
            node.attribute.append(attribute)
        elif attribute.ref_attr_name in attributes:
            node.attribute.append(attributes[attribute.ref_attr_name])
            node.attribute[-1].name = attribute.name
    return node
