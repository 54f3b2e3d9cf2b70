"""Several nodes that can run as one. The graph is left as it is: a group is one more way to run
it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from delegate.graph.fragment import Fragment
from delegate.graph.graph import Node
from delegate.graph.value import Value
from delegate.ir.model import Operation


@dataclass(frozen=True, eq=False)
class FusedGroup:
    node: Node
    """Stands for the group, with the id of its first own node and the group's operands."""
    own: tuple[Node, ...]
    """The nodes that it replaces. It runs in the place of the last one listed."""
    sources: tuple[Node, ...]
    """The nodes that dequantize its inputs, which others may read too."""
    fragment: Fragment

    @property
    def is_integer(self) -> bool:
        return any(x.operand.is_quantized for step in self.fragment.steps for x in step.outputs)

    @property
    def members(self) -> tuple[Node, ...]:
        return (*self.sources, *self.own)


def fused_group(
    steps: tuple[Operation[Value], ...] | None, own: Sequence[Node], sources: tuple[Node, ...] = ()
) -> FusedGroup | None:
    if not steps:
        return None
    first = min(own, key=lambda node: node.id)
    reads = tuple(x.key for step in steps for x in step.inputs if x and isinstance(x.key, int))
    writes = tuple(x.key for step in steps for x in step.outputs if isinstance(x.key, int))
    operation = replace(
        first.operation, inputs=tuple(i for i in reads if i not in writes), outputs=writes
    )
    fragment = Fragment(frozenset(node.id for node in (*sources, *own)), steps)
    return FusedGroup(replace(first, operation=operation), tuple(own), sources, fragment)
