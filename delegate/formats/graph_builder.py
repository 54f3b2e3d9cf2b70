"""How the reader of an extension's format builds a model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from delegate import extensions
from delegate.errors import ConfigError, DelegateError, ModelError
from delegate.formats.registry import ModelFile
from delegate.graph.decomposition import Decompose, Decomposition
from delegate.graph.graph import Graph, Model, Node
from delegate.graph.host.custom import CustomOps
from delegate.graph.scopes import module_of
from delegate.ir import dims
from delegate.ir.model import Operation
from delegate.ir.tensors import Operand, TensorType, check_shape
from delegate.ops.base import Op, UnknownOp
from delegate.text import printable, quoted

_PLACEHOLDER = TensorType(np.dtype(np.float32), ())
"""The type of a node's output until shape inference has run its converter."""


class GraphBuilder:
    """Collects a file's inputs, constants, nodes and outputs. Tensors go by their names.

    A tensor must be defined before it is read, so nodes come in the order in which they run.
    """

    def __init__(self) -> None:
        self._tensors: list[Operand] = []
        self._indices: dict[str, int] = {}
        self._nodes: list[Node] = []
        self._inputs: list[int] = []
        self._outputs: list[int] = []

    def input(
        self, name: str, shape: Sequence[int | str], dtype: npt.DTypeLike = "float32"
    ) -> None:
        """Adds an input of the model. A dim that is not known until it runs is given a name."""
        sizes = tuple(dims.symbol(dim) if isinstance(dim, str) else int(dim) for dim in shape)
        self._inputs.append(self._define(Operand(TensorType(np.dtype(dtype), sizes), None, name)))

    def constant(self, name: str, data: npt.ArrayLike) -> None:
        """Adds a copy of an array, such as a layer's weights."""
        array = np.array(data)
        array.flags.writeable = False
        self._define(Operand(TensorType(array.dtype, array.shape), array, name))

    def node(
        self,
        op: str,
        converter: Decompose | None,
        inputs: Sequence[str],
        outputs: Sequence[str],
        *,
        name: str | None = None,
    ) -> None:
        """Adds a node, which reports call by the file's own `op` and `name`.

        `converter` takes a Builder and a Value for each input, and returns the outputs. Without
        one, the node is unsupported. The name defaults to that of the first output.
        """
        if not outputs:
            raise ModelError(f"a {printable(op)} has no output")
        definition: Op
        if converter is None:
            definition = UnknownOp(unknown_name=op, problem=f"{printable(op)} is not supported")
        else:
            definition = Decomposition(source_name=op, decompose=converter)
        reads = tuple(self._find(tensor) for tensor in inputs)
        writes = tuple(self._define(Operand(_PLACEHOLDER, None, tensor)) for tensor in outputs)
        name = name or outputs[0]
        operation = Operation(definition, reads, writes)
        self._nodes.append(Node(len(self._nodes), op, name, operation, module=module_of(name)))

    def output(self, name: str) -> None:
        """Makes a tensor the model's next output."""
        self._outputs.append(self._find(name))

    def finish(self) -> Graph:
        """The graph so far. A reader need not call this."""
        if not self._outputs:
            raise ModelError("it has no outputs")
        written = frozenset(index for node in self._nodes for index in node.operation.outputs)
        return Graph(
            0,
            tuple(self._tensors),
            tuple(self._nodes),
            tuple(self._inputs),
            tuple(self._outputs),
            undeclared=written,
        )

    def _define(self, tensor: Operand) -> int:
        if tensor.name in self._indices:
            raise ModelError(f"the tensor {quoted(tensor.name)} is defined twice")
        if tensor.dtype.kind not in "biufc":
            raise ModelError(f"the tensor {quoted(tensor.name)} does not hold numbers")
        try:
            check_shape(tensor.shape, tensor.dtype)
        except ModelError as error:
            raise ModelError(f"the tensor {quoted(tensor.name)}: {error}") from None
        self._indices[tensor.name] = len(self._tensors)
        self._tensors.append(tensor)
        return self._indices[tensor.name]

    def _find(self, name: str) -> int:
        if name not in self._indices:
            raise ModelError(f"the tensor {quoted(name)} is read before it is defined")
        return self._indices[name]


Reader = Callable[[bytes, GraphBuilder], Any]


def read_with(reader: Reader, format_name: str, file: ModelFile, custom_ops: CustomOps) -> Model:
    """Runs an extension's reader. Whatever it trips over in a file becomes a ModelError."""
    builder = GraphBuilder()
    try:
        reader(file.content(), builder)
    except (DelegateError, MemoryError):
        raise
    except Exception as error:
        owner = extensions.owner(reader) or "npu-delegate"
        problem = f"{type(error).__name__}: {printable(str(error))}"
        raise ModelError(f"{owner} cannot read it as {format_name}: {problem}") from None
    graph = builder.finish()
    op_names = frozenset(node.op for node in graph.nodes)
    if replaced := sorted(op_names.intersection(custom_ops)):
        raise ConfigError(
            f"custom_ops cannot replace {printable(replaced[0])}:"
            f" a {format_name} file does not declare the types of a node's outputs"
        )
    return Model(file.name, (graph,), {}, op_names)
