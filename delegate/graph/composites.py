"""A composite together with its graph, which gives it a shape rule, a kernel and a
decomposition."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from delegate.graph.builder import Builder
from delegate.graph.decomposition import Decomposition
from delegate.graph.graph import Graph
from delegate.graph.host.base import HostOp
from delegate.graph.value import Value
from delegate.ir.dims import Shape
from delegate.ir.model import AcceleratorModel
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Operand, TensorType
from delegate.kernels import plain
from delegate.kernels.context import Kernel, PrepareContext
from delegate.ops.base import Inputs
from delegate.ops.composite import Composite
from delegate.runtime import Program


class DefinedComposite(Composite):
    graph: Graph

    def attributes(self) -> dict[str, Any]:
        return {name: value for name, value in super().attributes().items() if name != "graph"}

    def refusal(self, inputs: Inputs, outputs: Sequence[Operand]) -> str | None:
        return None

    def output_types(self, *inputs: Operand) -> list[TensorType]:
        return [self.graph.tensors[index].type for index in self.graph.outputs]

    def infer(self, env: ShapeEnv, *inputs: Operand) -> list[Shape]:
        tensors = self._inferred(env, inputs)
        return [tensors[index].shape for index in self.graph.outputs]

    def work(self, prep: PrepareContext) -> int:
        sized = [Operand(x.type.with_shape(x.expected_shape)) for x in prep.inputs if x]
        tensors = self._inferred(ShapeEnv(), sized)
        operations = (node.operation for node in self.graph.nodes)
        return sum(o.definition.work(PrepareContext(*o.operands(tensors))) for o in operations)

    def prepare(self, prep: PrepareContext, *inputs: Operand) -> Kernel:
        graph = self.graph
        tensors = self._inferred(ShapeEnv(), [Operand(x.type) for x in inputs])
        operands = [
            replace(x, data=own.data) for x, own in zip(tensors, graph.tensors, strict=True)
        ]
        operations = tuple(node.operation for node in graph.nodes)
        program = Program(
            AcceleratorModel(tuple(operands), operations, graph.inputs, graph.outputs)
        )
        return plain.on_declared(prep, lambda *arrays: program.run(arrays)[0])

    def inlined(self, emit: Builder, inputs: Sequence[Value]) -> list[Value]:
        graph = self.graph
        values = {
            i: Value((graph, i), x, emit, stable=True)
            for i, x in enumerate(graph.tensors)
            if x.data is not None
        }
        values.update(zip(graph.inputs, inputs, strict=True))
        for operation in (node.operation for node in graph.nodes):
            given = (None if index is None else values[index] for index in operation.inputs)
            types = [graph.tensors[index].type for index in operation.outputs]
            results = emit.several(operation.definition, *given, like=types)
            values.update(zip(operation.outputs, results, strict=True))
        return [values[index] for index in graph.outputs]

    def _inferred(self, env: ShapeEnv, inputs: Sequence[Operand]) -> list[Operand]:
        tensors = list(self.graph.tensors)
        for index, given in zip(self.graph.inputs, inputs, strict=True):
            tensors[index] = given
        for operation in (node.operation for node in self.graph.nodes):
            results = operation.definition.results(env, *operation.operands(tensors))
            for index, result in zip(operation.outputs, results, strict=True):
                tensors[index] = result
        return tensors


def is_plain(graph: Graph) -> bool:
    """Whether each node is one op that has a kernel. Any other graph is called on the host."""
    for operation in (node.operation for node in graph.nodes):
        op = operation.definition
        if isinstance(op, HostOp | Decomposition | DefinedComposite) or op.refusal(
            *operation.operands(graph.tensors)
        ):
            return False
    return not graph.variables and bool(graph.nodes and graph.inputs)
