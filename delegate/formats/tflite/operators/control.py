"""Converters for control flow and resource variables."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from flatbuffers import flexbuffers

from delegate.errors import ModelError
from delegate.formats.tflite.registry import converts
from delegate.formats.tflite.schema import Table, schema
from delegate.formats.tflite.source import Source
from delegate.formats.tflite.tensors import text
from delegate.graph.composites import DefinedComposite, is_plain
from delegate.graph.host import control_flow, resources
from delegate.graph.host.control_flow import Body
from delegate.ir.tensors import Array, DType
from delegate.ops import Op, shapes

_MOST_ATTRIBUTE_BYTES = 4096
_OPERATORS: dict[type[Op], str] = {
    control_flow.While: "WHILE",
    control_flow.If: "IF",
    control_flow.CallOnce: "CALL_ONCE",
    resources.VarHandle: "VAR_HANDLE",
    resources.ReadVariable: "READ_VARIABLE",
    resources.AssignVariable: "ASSIGN_VARIABLE",
}


def operator_name(op: Op) -> str | None:
    """TFLite's name for a host op, if it has the op."""
    if isinstance(op, control_flow.If):  # there, both branches take all inputs but the condition
        arguments = tuple(range(1, len(op.then.graph.arguments) + 1))
        if not op.then.captures == op.otherwise.captures == arguments:
            return None
    return _OPERATORS.get(type(op))


def host_options(op: Op) -> Table:
    """The options of a host op that TFLite has, or None if it takes none."""
    if isinstance(op, control_flow.While):
        return schema.WhileOptionsT(op.condition.graph.index, op.body.graph.index)
    if isinstance(op, control_flow.If):
        return schema.IfOptionsT(op.then.graph.index, op.otherwise.graph.index)
    if isinstance(op, control_flow.CallOnce):
        return schema.CallOnceOptionsT(op.body.graph.index)
    if isinstance(op, resources.VarHandle):
        return schema.VarHandleOptionsT("", op.label or f"variable_{op.number}")
    return None


def _types(s: Source, indices: Sequence[int | None]) -> list[DType]:
    if None in indices:
        raise ModelError("an input is omitted")
    return [s.tensors[index].dtype for index in indices if index is not None]


def _callee(
    s: Source,
    number: int,
    takes: Sequence[DType],
    gives: Sequence[object],
    first: int | None = None,
) -> Body:
    """It gets the operator's inputs from `first` on, or else a loop's values."""
    graph = s.graph(number)
    for verb, indices, wanted in (
        ("takes", graph.arguments, takes),
        ("gives", graph.results, gives),
    ):
        if (found := [graph.tensors[index].dtype for index in indices]) != list(wanted):
            listed, needed = (", ".join(map(str, types[:24])) for types in (found, wanted))
            raise ModelError(f"subgraph {number} {verb} ({listed}), not ({needed})")
    return Body(graph, () if first is None else tuple(range(first, len(s.inputs))))


def _counts(s: Source, inputs: int, outputs: int) -> None:
    if (len(_types(s, s.inputs)), len(s.outputs)) != (inputs, outputs):
        raise ModelError(
            f"it has {len(s.inputs)} inputs and {len(s.outputs)} outputs, not"
            f" {inputs} and {outputs}"
        )


@converts("WHILE", "WhileOptions")
def _while(s: Source) -> Op:
    carried = _types(s, s.inputs)
    if _types(s, s.outputs) != carried:
        raise ModelError("its outputs differ from its inputs in number or type")
    return control_flow.While(
        carried=len(carried),
        condition=_callee(s, s.options.condSubgraphIndex, carried, ["bool"]),
        body=_callee(s, s.options.bodySubgraphIndex, carried, carried),
    )


@converts("IF", "IfOptions")
def _if(s: Source) -> Op:
    given, wanted = _types(s, s.inputs), _types(s, s.outputs)
    if given[:1] != ["bool"]:
        raise ModelError("its first input must be a bool")
    return control_flow.If(
        then=_callee(s, s.options.thenSubgraphIndex, given[1:], wanted, 1),
        otherwise=_callee(s, s.options.elseSubgraphIndex, given[1:], wanted, 1),
    )


@converts("CALL_ONCE", "CallOnceOptions")
def _call_once(s: Source) -> Op:
    _counts(s, 0, 0)
    return control_flow.CallOnce(body=_callee(s, s.options.initSubgraphIndex, [], []))


@converts("STABLEHLO_COMPOSITE", "StableHLOCompositeOptions")
def _composite(s: Source) -> Op:
    given, wanted = _types(s, s.inputs), _types(s, s.outputs)
    body = _callee(s, s.options.decompositionSubgraphIndex, given, wanted, 0)
    if not is_plain(body.graph) or (options := _as_json(s.options.compositeAttributes)) is None:
        return control_flow.Call(body=body)
    name, version = text(s.options.name), s.options.version
    return DefinedComposite(composite=name, version=version, options=options, graph=body.graph)


def _as_json(attributes: Array | None) -> str | None:
    """None unless they are a small flexbuffer map of plain values."""
    if attributes is None or not len(attributes):
        return "{}"
    with suppress(Exception):  # the decoder trusts its input, and fails in many ways
        given = flexbuffers.GetRoot(bytes(attributes[:_MOST_ATTRIBUTE_BYTES])).AsMap
        pairs = ((key.AsKey, given[key.AsKey]) for key in islice(given.Keys, len(attributes)))
        plain = {key: x.Value if not (x.IsVector or x.IsMap) else None for key, x in pairs}
        if None not in plain.values() and len(attributes) <= _MOST_ATTRIBUTE_BYTES:
            return json.dumps(plain)
    return None


@converts("VAR_HANDLE", "VarHandleOptions")
def _var_handle(s: Source) -> Op:
    _counts(s, 0, 1)
    name = (s.options.container or b"", s.options.sharedName or b"")
    variable = s.resources.setdefault(name, resources.Variable(len(s.resources)))
    s.handles[s.outputs[0]] = variable
    return resources.VarHandle(number=variable.number)


@converts("READ_VARIABLE")
def _read_variable(s: Source) -> Op:
    _counts(s, 1, 1)
    variable = s.handles.get(s.inputs[0])
    candidates = (variable,) if variable else s.resources.values()  # a view: more may follow
    return resources.ReadVariable(declared=s.output().shape, candidates=candidates)


@converts("ASSIGN_VARIABLE")
def _assign_variable(s: Source) -> Op:
    _counts(s, 2, 0)
    if (variable := s.handles.get(s.inputs[0])) and (value := s.input(1)):
        variable.rank = max(variable.rank, value.rank)
    return resources.AssignVariable()


@converts("DENSIFY")
def _densify(s: Source) -> Op:
    """A sparse constant is made dense as it is read, which leaves nothing to do."""
    if (x := s.input(0)) is None or x.data is None:
        raise ModelError("its input must be a constant")
    s.inputs[1:] = [s.constant(x.data.shape)]
    return shapes.Reshape()
