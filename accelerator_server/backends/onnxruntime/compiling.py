"""Compiles one ONNX file with an execution provider, and gives a verdict on each of its nodes.

The provider sees the graph only after ONNX Runtime has optimized it. A node that is gone by then,
as a folded one is, counts as taken, unless it became part of another op that is left to the CPU.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

from accelerator_server.backends.onnxruntime.screening import screened
from accelerator_server.backends.onnxruntime.tags import NodeTags
from accelerator_server.backends.onnxruntime.worker import (
    CONVERSIONS,
    NodeAssignment,
    ProviderSetup,
    UnassignedNode,
)
from accelerator_server.backends.worker_process import WorkerProcess
from delegate.device.protocol import MISCOMPUTED, Compilation, Reason, Verdict
from delegate.errors import DelegateError, DeviceError, ModelError, ResultCode
from delegate.formats import load_model
from delegate.formats.onnx.editing import with_first_nodes
from delegate.graph.host.base import HostOp
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.planner.assembly import Assembler
from delegate.planner.planning import Planning
from delegate.runtime.budget import Abandoned
from delegate.text import printable

KnownFaults = Callable[[Operation[Value]], Sequence[Reason]]


class ProviderJob:
    def __init__(
        self, content: bytes, provider: ProviderSetup, worker: WorkerProcess, abandoned: Abandoned
    ) -> None:
        self._provider, self._worker, self._abandoned = provider, worker, abandoned
        self._model = screened(content)
        self._tags = NodeTags(self._model)

    def compile(self, known_faults: KnownFaults) -> Compilation:
        """No file is given that has a node with a known fault on the provider, since ONNX Runtime
        cannot be made to keep one node on the CPU."""
        content = self._model.SerializeToString()
        faults = _nodes_with_faults(self._tags.restored(content), known_faults)
        assignment = self._ask(content, with_context=True)
        if isinstance(assignment, str):
            at_fault = self._first_node_where(lambda answer: isinstance(answer, str))
            message = self._tags.with_own_names(assignment)
            raise DeviceError(ResultCode.OP_FAILED, message, operations=at_fault)
        left = self._left_nodes(assignment)
        reasons = faults | left
        compiled = self._tags.restored(assignment.context or content)
        return Compilation(
            verdicts=[
                Verdict([reasons[node_id]] if node_id in reasons else [])
                for node_id in range(len(self._tags.nodes))
            ],
            content=compiled if faults.keys() <= left.keys() else b"",
            file_bytes=len(compiled),
            arguments=self._provider.portable_options(),
        )

    def _ask(self, content: bytes, *, with_context: bool = False) -> NodeAssignment | str:
        """A failure or a crash gives its message."""
        answer: NodeAssignment | str = self._worker.attempt(
            "assignment", content, with_context, abandoned=self._abandoned
        )
        return answer

    def _first_node_where(self, is_found: Callable[[NodeAssignment | str], bool]) -> list[int]:
        """The node that ends the shortest start of the main graph with such an answer, if any."""
        count = len(self._model.graph.node)

        def has_it(kept: int) -> bool:
            return is_found(self._ask(with_first_nodes(self._model, kept)))

        shortest = bisect_left(range(count + 1), True, key=has_it)
        return [shortest - 1] if 0 < shortest <= count else []

    def _left_nodes(self, assignment: NodeAssignment) -> dict[int, Reason]:
        tags = self._tags
        names = (*assignment.taken, *(node.name for node in assignment.left))
        gone = set(range(len(tags.nodes))).difference(*map(tags.ids_in, names))
        left: dict[int, Reason] = {}
        untagged = []
        for node in assignment.left:
            ids = tags.ids_in(node.name)
            if not ids:
                untagged.append(node)
            for node_id in ids:
                left[node_id] = self._reason(node)
                if node.op != tags.nodes[node_id].op_type:
                    left |= dict.fromkeys(self._merged_with(node_id, gone), left[node_id])
        if left:
            untagged = [node for node in untagged if node.op not in CONVERSIONS]
        for node in {node.op: node for node in untagged}.values():
            left = dict.fromkeys(self._sources_of(node, gone), self._reason(node)) | left
        return left

    def _reason(self, node: UnassignedNode) -> Reason:
        refusal = self._tags.with_own_names(node.refusal(self._provider.name))
        return Reason("compiler", printable(refusal))

    def _merged_with(self, node_id: int, gone: set[int]) -> Iterator[int]:
        """The nodes that are gone, and are joined to this one directly or through each other."""
        nodes = self._tags.nodes
        candidates = {i for i in gone if nodes[i].op_type not in (*CONVERSIONS, "Constant")}
        merged = [nodes[node_id]]
        for node in merged:
            reads, writes = set(node.input) - {""}, set(node.output) - {""}
            for other in sorted(candidates):
                if reads.intersection(nodes[other].output) or writes.intersection(
                    nodes[other].input
                ):
                    candidates.remove(other)
                    merged.append(nodes[other])
                    yield other

    def _sources_of(self, made: UnassignedNode, gone: set[int]) -> list[int]:
        """For a node without a tag, such as one from a function's body: the first node that makes
        ONNX Runtime leave such a one, and the others of that op which are gone."""

        def leaves_one(answer: NodeAssignment | str) -> bool:
            left = () if isinstance(answer, str) else answer.left
            return any(node.op == made.op and not self._tags.ids_in(node.name) for node in left)

        nodes = self._tags.nodes
        found = self._first_node_where(leaves_one)
        if not found:
            raise DeviceError(ResultCode.OP_FAILED, self._reason(made).message)
        return found + [i for i in gone if nodes[i].op_type == nodes[found[0]].op_type]


def _nodes_with_faults(content: bytes, known_faults: KnownFaults) -> dict[int, Reason]:
    """By id. A QDQ group counts as the integer op that it stands for, under that op's id."""
    try:
        inferences = Planning(load_model(content), None).inferences
    except DelegateError as error:
        raise ModelError(str(error).removeprefix("the model: ")) from None
    faults: dict[int, Reason] = {}
    for inference in inferences.values():
        assembler = Assembler(inference)
        for node in assembler.nodes:
            if node.id in inference.unsupported or node.id in inference.untyped:
                continue
            if isinstance(node.operation.definition, HostOp):
                continue
            for step in assembler.native(node).steps:
                for fault in known_faults(step):
                    faults.setdefault(node.id, Reason(MISCOMPUTED, fault.message))
    return faults
