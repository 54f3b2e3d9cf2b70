"""Finds the nodes of an ONNX file that a provider is known to compute wrongly."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from delegate.device.protocol import Reason
from delegate.errors import DelegateError, ModelError
from delegate.formats import load_model
from delegate.graph.graph import Node
from delegate.graph.host.base import HostOp
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.tensors import Operand
from delegate.planner.assembly import Assembler
from delegate.planner.planning import Planning

KnownFaults = Callable[[Operation[Value]], Sequence[Reason]]


@dataclass(frozen=True, eq=False)
class FaultyGroup:
    """One node, or the QDQ group that stands for one integer op. Nodes go by their ids."""

    reason: str
    own: tuple[int, ...]
    """In running order."""
    sources: tuple[int, ...]
    """The nodes that dequantize its inputs, which others may read too."""
    outputs: Sequence[Operand]


def faulty_groups(content: bytes, known_faults: KnownFaults) -> Iterator[FaultyGroup]:
    try:
        inferences = Planning(load_model(content), None).inferences
    except DelegateError as error:
        raise ModelError(str(error).removeprefix("the model: ")) from None
    for inference in inferences.values():
        assembler = Assembler(inference)
        for node in assembler.nodes:
            faults = [fault for step in _own_steps(assembler, node) for fault in known_faults(step)]
            if not faults:
                continue
            group = assembler.groups.get(node.id)
            yield FaultyGroup(
                faults[0].message,
                own=tuple(sorted(each.id for each in group.own)) if group else (node.id,),
                sources=tuple(sorted({each.id for each in group.sources})) if group else (),
                outputs=[inference.tensors[index] for index in node.operation.outputs],
            )


def _own_steps(assembler: Assembler, node: Node) -> Sequence[Operation[Value]]:
    """Without those that only our reader needs for the op, such as a PAD before a convolution."""
    inference = assembler.inference
    is_unknown = node.id in inference.unsupported or node.id in inference.untyped
    if is_unknown or isinstance(node.operation.definition, HostOp):
        return ()
    steps, own_ops = assembler.native(node).steps, inference.own_ops(node)
    return [step for step in steps if step.op in own_ops] or steps
