"""A source op that is defined by the ops that it decomposes into, as ONNX's and NNEF's are."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from delegate.errors import UnsupportedError
from delegate.graph.builder import Builder
from delegate.graph.fragment import Fragment
from delegate.graph.value import Value
from delegate.ir.tensors import Array, Operand, TensorType
from delegate.ops.base import Op

Decompose = Callable[..., Value | Sequence[Value]]
"""Takes a Builder, and a Value or None for each input. Gives the node's outputs."""


@dataclass(frozen=True)
class Decomposed:
    outputs: list[Operand]
    fragment: Fragment | None
    """The operations that write the outputs that are not constant."""
    dequantized: list[TensorType]
    """The types of the constants that were dequantized on the way."""
    constants: dict[Hashable, Array]
    """Those that were computed and are the same at every shape, by key."""


class Decomposition(Op):
    """Its types, its folding and its kernels all follow from `decompose`. No device sees it.

    Shape inference calls that function at each set of shapes. It raises OpError for operands that
    are wrong, and UnsupportedError for those that it cannot handle.
    """

    source_name: str
    decompose: Decompose

    @property
    def op_name(self) -> str:
        return self.source_name

    def apply(
        self, emit: Builder, is_wanted: Callable[[Operand], bool], *, operations: bool
    ) -> Decomposed:
        """A constant output is computed only if it `is_wanted`."""
        returned = self.decompose(emit, *emit.inputs)
        results = [returned] if isinstance(returned, Value) else list(returned)
        if len(results) < len(emit.outputs):
            raise UnsupportedError(f"only the first {len(results)} of its outputs are supported")
        results = emit.distinct(results[: len(emit.outputs)])
        fragment = emit.finish(results) if operations else None
        used = [x for x in results if is_wanted(x.operand)]
        if fragment:
            used += (x for step in fragment.steps for x in step.reads)
        constants = {x.key: data for x in used if (data := x.data) is not None and x.stable}
        pairs = zip(results, emit.outputs, strict=True)
        outputs = [replace(x.operand, name=out.operand.name) for x, out in pairs]
        return Decomposed(outputs, fragment, emit.dequantized, constants)
