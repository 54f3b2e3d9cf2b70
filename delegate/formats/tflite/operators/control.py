"""Rows for control flow and resource variables."""

from collections.abc import Sequence

from delegate.errors import ModelError
from delegate.formats.tflite.source import Row, Source
from delegate.host import calls, resources
from delegate.ir.graph import Graph
from delegate.ir.tensors import DType
from delegate.ops import Op, shapes


def _types(s: Source, indices: Sequence[int | None]) -> list[DType]:
    if None in indices:
        raise ModelError("an input is omitted")
    return [s.tensors[index].dtype for index in indices if index is not None]


def _callee(s: Source, number: int, takes: Sequence[DType], gives: Sequence[object]) -> Graph:
    graph = s.graph(number)
    for verb, indices, wanted in (
        ("takes", graph.arguments, takes),
        ("gives", graph.results, gives),
    ):
        if (found := [graph.tensors[index].dtype for index in indices]) != list(wanted):
            listed, needed = (", ".join(map(str, types[:24])) for types in (found, wanted))
            raise ModelError(f"subgraph {number} {verb} ({listed}), not ({needed})")
    return graph


def _counts(s: Source, inputs: int, outputs: int) -> None:
    if (len(_types(s, s.inputs)), len(s.outputs)) != (inputs, outputs):
        raise ModelError(
            f"it has {len(s.inputs)} inputs and {len(s.outputs)} outputs, not"
            f" {inputs} and {outputs}"
        )


def _while(s: Source) -> Op:
    carried = _types(s, s.inputs)
    if _types(s, s.outputs) != carried:
        raise ModelError("its outputs differ from its inputs in number or type")
    return calls.While(
        condition=_callee(s, s.options.condSubgraphIndex, carried, ["bool"]),
        body=_callee(s, s.options.bodySubgraphIndex, carried, carried),
    )


def _if(s: Source) -> Op:
    given, wanted = _types(s, s.inputs), _types(s, s.outputs)
    if given[:1] != ["bool"]:
        raise ModelError("its first input must be a bool")
    return calls.If(
        then=_callee(s, s.options.thenSubgraphIndex, given[1:], wanted),
        otherwise=_callee(s, s.options.elseSubgraphIndex, given[1:], wanted),
    )


def _call_once(s: Source) -> Op:
    _counts(s, 0, 0)
    return calls.CallOnce(graph=_callee(s, s.options.initSubgraphIndex, [], []))


def _composite(s: Source) -> Op:
    given, wanted = _types(s, s.inputs), _types(s, s.outputs)
    return calls.Call(graph=_callee(s, s.options.decompositionSubgraphIndex, given, wanted))


def _var_handle(s: Source) -> Op:
    _counts(s, 0, 1)
    name = (s.options.container or b"", s.options.sharedName or b"")
    variable = s.resources.setdefault(name, resources.Variable(len(s.resources)))
    s.handles[s.outputs[0]] = variable
    return resources.VarHandle(number=variable.number)


def _read_variable(s: Source) -> Op:
    _counts(s, 1, 1)
    variable = s.handles.get(s.inputs[0])
    candidates = (variable,) if variable else s.resources.values()  # a view: more may follow
    return resources.ReadVariable(declared=s.output().shape, candidates=candidates)


def _assign_variable(s: Source) -> Op:
    _counts(s, 2, 0)
    if (variable := s.handles.get(s.inputs[0])) and (value := s.input(1)):
        variable.rank = max(variable.rank, value.rank)
    return resources.AssignVariable()


def _densify(s: Source) -> Op:
    """A sparse constant is made dense as it is read, which leaves nothing to do."""
    if (x := s.input(0)) is None or x.data is None:
        raise ModelError("its input must be a constant")
    s.inputs[1:] = [s.constant(x.data.shape)]
    return shapes.Reshape()


ROWS = {
    "ASSIGN_VARIABLE": Row(None, _assign_variable),
    "CALL_ONCE": Row("CallOnceOptions", _call_once),
    "DENSIFY": Row(None, _densify),
    "IF": Row("IfOptions", _if),
    "READ_VARIABLE": Row(None, _read_variable),
    "STABLEHLO_COMPOSITE": Row("StableHLOCompositeOptions", _composite),
    "VAR_HANDLE": Row("VarHandleOptions", _var_handle),
    "WHILE": Row("WhileOptions", _while),
}
