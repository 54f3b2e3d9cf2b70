"""Lets TFLite Micro's recurrent kernels take and give their state, as our ops do.

Those kernels update variable tensors in place. The runtime lets a variable be an input and an
output of its graph as well, so the state is set before each run, and read after it.
"""

from accelerator_server.backends.tflite_micro.trials import indices
from delegate.formats.tflite.flatbuffer import pack, unpack
from delegate.formats.tflite.operators.recurrent import STATE_INPUTS
from delegate.graph.graph import Graph
from delegate.graph.value import Value
from delegate.ir.model import Operation


def writes_state_in_place(step: Operation[Value]) -> bool:
    """Whether the op is recurrent, with state that is no constant and so can be written to."""
    state = [step.inputs[position] for position in STATE_INPUTS.get(step.op, ())]
    return bool(state) and all(x and not x.is_constant for x in state)


def with_state_exposed(content: bytes, graph: Graph) -> bytes:
    """`content` is the graph's file, in which nothing writes the outputs that are new state."""
    if not any(step.op in STATE_INPUTS for step in graph.steps):
        return content
    model = unpack(content)
    table = model.subgraphs[0]
    variables = {}
    for step, operator in zip(graph.steps, table.operators, strict=True):
        if positions := STATE_INPUTS.get(step.op):
            for position, new in zip(positions, step.outputs[-len(positions) :], strict=True):
                variables[new.key] = int(operator.inputs[position])
    for index in variables.values():
        table.tensors[index].isVariable = True
    outputs = zip(graph.output_values, indices(table.outputs), strict=True)
    table.outputs = [variables.get(value.key, index) for value, index in outputs]
    model.signatureDefs = None
    return pack(model)
