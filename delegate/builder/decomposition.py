"""A source op that is not one op of the vocabulary, and the ops that it expands to."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace

from delegate.builder.builder import Emit, Emitted, Tensor
from delegate.errors import UnsupportedError
from delegate.ir.graph import Graph, Node
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.ops.base import MOST_TRACED, Op
from delegate.runtime.budget import expected_bytes

Decompose = Callable[..., Tensor | Sequence[Tensor]]
"""Takes an `Emit`, and a Tensor or None for each input. Gives the node's outputs."""


class Decomposition(Op):
    """Its types, its folding and its kernels all follow from its decomposition. No device sees it.

    The decomposition runs in each analysis, at that analysis's shapes. It raises OpError for operands
    that are wrong, and UnsupportedError for those that it cannot handle.
    """

    source_name: str
    decompose: Decompose

    @property
    def op_name(self) -> str:
        return self.source_name


@dataclass(frozen=True, slots=True)
class Part:
    """One emitted op. Operands come with their keys; that of a graph's tensor is its index."""

    op: Op
    inputs: tuple[tuple[Hashable, Operand] | None, ...]
    outputs: tuple[tuple[Hashable, Operand], ...]


def expand(
    graph: Graph,
    node: Node,
    inputs: Sequence[Operand | None],
    env: ShapeEnv,
    pure: Collection[int],
    spend: Callable[[int], None],
    *,
    fold: bool,
    most_bytes: float,
) -> tuple[list[Operand], list[Part], list[TensorType]]:
    """The node's outputs, the ops that write those that vary, and `Emit.dequantized`.

    `pure` holds the tensors that are the same at every shape. Without `fold`, large constants
    that depend on shapes are not computed, and no ops are given. Nor is an output of more than
    `most_bytes`.
    """
    operation, decomposition = node.operation, node.operation.definition
    assert isinstance(decomposition, Decomposition)
    declared = [graph.tensors[index] for index in operation.outputs]
    emit = Emit(node.id, env, [o.type for o in declared], graph.derived.get(node.id, {}), spend)
    given = [
        None if index is None or known is None else emit.tensor(index, known, stable=index in pure)
        for index, known in zip(operation.inputs, inputs, strict=True)
    ]
    returned = decomposition.decompose(emit, *given)
    results = [returned] if isinstance(returned, Tensor) else list(returned)
    if len(results) < len(declared):
        raise UnsupportedError(f"only the first {len(results)} of its outputs are supported")
    del results[len(declared) :]

    indices: dict[Hashable, int] = {}
    for position, (index, x) in enumerate(zip(operation.outputs, results, strict=True)):
        if not x.is_constant:
            if isinstance(x.key, int) or x.key in indices:
                results[position] = x = emit.copy(x)
            indices[x.key] = index
    kept: dict[Hashable, Array] = {}

    def settled(x: Tensor) -> Operand:
        if (data := x.data) is not None and x.stable:
            kept[x.key] = data
        return x.known

    def is_wanted(x: Operand) -> bool:
        return x.expected_size <= MOST_TRACED or (
            (fold or is_pure) and expected_bytes([x]) <= most_bytes
        )

    is_pure = all(index in pure for index in operation.reads)
    outputs = [
        replace(settled(x) if is_wanted(x.known) else x.known, name=operand.name)
        for x, operand in zip(results, declared, strict=True)
    ]

    def varying(x: Tensor) -> tuple[Hashable, Operand]:
        return indices.get(x.key, x.key), Operand(x.type)

    def read(x: Tensor) -> tuple[Hashable, Operand]:
        return (x.key, settled(x)) if x.is_constant else varying(x)

    parts = [
        Part(step.op, tuple(x and read(x) for x in step.inputs), tuple(map(varying, step.outputs)))
        for step in (_needed(emit.emitted, set(indices)) if fold else ())
    ]
    if fold:
        graph.derived[node.id] = kept
    emit.close()
    return outputs, parts, emit.dequantized


def _needed(emitted: Sequence[Emitted], keys: set[Hashable]) -> list[Emitted]:
    needed = []
    for step in reversed(emitted):
        if any(x.key in keys for x in step.outputs):
            needed.append(step)
            keys.update(x.key for x in step.inputs if x)
    return needed[::-1]
