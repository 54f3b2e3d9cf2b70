"""Finds whether TFLite Micro runs a whole file, which operators are at fault, and its arena."""

import copy
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from accelerator_server.backends.tflite_micro.trials import MicroTrials, indices
from accelerator_server.backends.tflite_micro.worker import ARENA_SIZES
from delegate.errors import DeviceError, ModelError, ResultCode
from delegate.formats.tflite.editing import op_name
from delegate.formats.tflite.flatbuffer import pack, unpack
from delegate.formats.tflite.schema import VERSION, Table, schema
from delegate.ir.tensors import Array
from delegate.text import printable

_NEED_THEIR_FILE = ("WHILE", "IF", "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
_FAILED_NODE = re.compile(r"Node (?P<name>\S+) \(number (?P<position>\d+)\) failed")
_ARENA_ALIGNMENT = 16
_LOOP_SECONDS = 5
"""How long a file with a loop may run. On made-up inputs, it may never end."""


@dataclass(frozen=True)
class _FileOperator:
    number: int
    """Its place among the operators of all graphs."""
    graph: int
    position: int
    name: str


def measure(content: bytes, trials: MicroTrials) -> tuple[int, int]:
    """The number of a file's operators, and the least arena that it runs in."""
    model = _checked(content)
    operators = list(_operators(model))
    used = trials.attempt(content)
    if isinstance(used, str):
        _try_each(model, operators, trials)
        raise _failure(used, _named_in(used, operators))
    has_loop = any(operator.name == "WHILE" for operator in operators)
    inputs = trials.run(content, _LOOP_SECONDS if has_loop else math.inf)
    if isinstance(inputs, str):
        # What runs alone has failed on a value that the made-up inputs led to, such as an index.
        _try_each(model, operators, trials)
        named = _named_in(inputs, operators)
        if any(operator.name in _NEED_THEIR_FILE for operator in named):
            raise _failure(inputs, named)
        return len(operators), _least_arena(content, None, used, trials)
    # One run need not reach every branch.
    _try_each(model, [operator for operator in operators if operator.graph], trials)
    enough_to_load = _least_arena(content, None, used, trials)
    return len(operators), _least_arena(content, inputs, enough_to_load, trials)


def _checked(content: bytes) -> Table:
    """The runtime trusts a file's offsets and indices."""
    try:
        model = unpack(content)
    except ModelError as error:
        raise DeviceError(ResultCode.BAD_DATA, str(error)) from None
    if not model.subgraphs:
        raise DeviceError(ResultCode.BAD_DATA, "the file holds no graph")
    for number, graph in enumerate(model.subgraphs):
        tensors, operators = graph.tensors or [], graph.operators or []
        edges = indices(graph.inputs) + indices(graph.outputs)
        operands = [index for operator in operators for index in _tensors_of(operator)]
        references = [
            ("a tensor", edges + operands, tensors),
            ("a buffer", [tensor.buffer for tensor in tensors], model.buffers),
            ("an operator code", [each.opcodeIndex for each in operators], model.operatorCodes),
        ]
        for noun, used, known in references:
            if not all(0 <= index < len(known or []) for index in used):
                message = f"subgraph {number} refers to {noun} that the file lacks"
                raise DeviceError(ResultCode.BAD_DATA, message)
    return model


def _tensors_of(operator: Table) -> list[int]:
    listed = indices(operator.inputs) + indices(operator.outputs) + indices(operator.intermediates)
    return [index for index in dict.fromkeys(listed) if index != -1]


def _operators(model: Table) -> Iterator[_FileOperator]:
    number = 0
    for index, graph in enumerate(model.subgraphs):
        for position, operator in enumerate(graph.operators or []):
            yield _FileOperator(number, index, position, op_name(model, operator))
            number += 1


def _named_in(problem: str, operators: Sequence[_FileOperator]) -> list[_FileOperator]:
    """The runtime names the innermost node first, and does not say which graph it is in."""
    if not (node := _FAILED_NODE.search(problem)):
        return []
    wanted = node["name"], int(node["position"])
    return [operator for operator in operators if (operator.name, operator.position) == wanted]


def _try_each(model: Table, operators: Sequence[_FileOperator], trials: MicroTrials) -> None:
    """Raises if any fails in a file of its own. The runtime itself stops at the first, and names
    none when it crashes or lacks a kernel."""
    problems = {}
    for operator in operators:
        if operator.name in _NEED_THEIR_FILE:
            continue
        if problem := trials.objection(_alone(model, operator)):
            problems[operator] = problem
    for first, problem in problems.items():
        raise _failure(f"{first.name}: {without_node(problem)}", list(problems))


def without_node(problem: str) -> str:
    """For a file that was made to try an operator, where its number would mislead."""
    return re.sub(rf"; {_FAILED_NODE.pattern}[^;]*", "", problem)


def _failure(problem: str, operators: Sequence[_FileOperator]) -> DeviceError:
    numbers = [operator.number for operator in operators]
    return DeviceError(ResultCode.OP_FAILED, printable(problem), operations=numbers)


def _alone(model: Table, which: _FileOperator) -> bytes:
    """A file of one operator. What others compute for it are its inputs."""
    source = model.subgraphs[which.graph]
    operator = copy.copy(source.operators[which.position])
    kept = _tensors_of(operator)
    renumbered = {-1: -1} | {old: new for new, old in enumerate(kept)}
    for field in ("inputs", "outputs", "intermediates"):
        setattr(operator, field, [renumbered[old] for old in indices(getattr(operator, field))])
    tensors = [copy.copy(source.tensors[old]) for old in kept]
    buffers = [model.buffers[tensor.buffer] for tensor in tensors]
    for index, tensor in enumerate(tensors):
        tensor.buffer = index + 1

    def is_given(index: int) -> bool:
        data = buffers[index].data
        return not tensors[index].isVariable and (data is None or not len(data))

    graph = schema.SubGraphT(tensors=tensors, operators=[operator], outputs=operator.outputs)
    graph.inputs = [i for i in dict.fromkeys(operator.inputs) if i != -1 and is_given(i)]
    alone = schema.ModelT(version=VERSION, subgraphs=[graph], buffers=[schema.BufferT(), *buffers])
    alone.operatorCodes = [model.operatorCodes[operator.opcodeIndex]]
    operator.opcodeIndex = 0
    return pack(alone)


def _least_arena(
    content: bytes, inputs: Sequence[Array] | None, start: int, trials: MicroTrials
) -> int:
    """The runtime reports what it keeps, but may need more while it prepares and plans."""

    def is_enough(blocks: int) -> bool:
        size = blocks * _ARENA_ALIGNMENT
        return size >= ARENA_SIZES[-1] or not isinstance(trials.attempt(content, inputs, size), str)

    return _ARENA_ALIGNMENT * _least(is_enough, math.ceil(start / _ARENA_ALIGNMENT))


def _least(is_enough: Callable[[int], bool], start: int) -> int:
    """The first number from `start` that is enough. It is mostly close to `start`."""
    too_few, enough = start - 1, start
    while not is_enough(enough):
        too_few, enough = enough, enough + 2 * (enough - too_few)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if is_enough(middle):
            enough = middle
        else:
            too_few = middle
    return enough
