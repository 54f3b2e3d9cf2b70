"""Compiles one ONNX file with an execution provider, and gives a verdict on each of its nodes.

The provider sees the graph only after ONNX Runtime has optimized it. A node that is gone by then,
as a folded one is, counts as taken, unless it became part of another op that is left to the CPU.

Nodes that the provider is known to compute wrongly are kept from it, and stay in the compiled file
for the CPU. Where that cannot be done, as in a nested graph or before opset 11, no file is given.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping

from accelerator_server.backends.onnxruntime.faults import KnownFaults, faulty_groups
from accelerator_server.backends.onnxruntime.screening import screened
from accelerator_server.backends.onnxruntime.stand_ins import PREFIX, StandIns
from accelerator_server.backends.onnxruntime.tags import NodeTags
from accelerator_server.backends.onnxruntime.worker import (
    CONVERSIONS,
    NodeAssignment,
    ProviderSetup,
    UnassignedNode,
)
from accelerator_server.backends.worker_process import WorkerProcess
from delegate.device.protocol import MISCOMPUTED, Compilation, Reason, Verdict
from delegate.errors import DeviceError, ResultCode
from delegate.formats.onnx.editing import with_first_nodes
from delegate.formats.onnx.order import in_running_order
from delegate.runtime.budget import Abandoned
from delegate.text import printable


class ProviderJob:
    def __init__(
        self,
        content: bytes,
        provider: ProviderSetup,
        known_faults: KnownFaults,
        worker: WorkerProcess,
        abandoned: Abandoned,
    ) -> None:
        self._provider, self._worker, self._abandoned = provider, worker, abandoned
        self._source = screened(content)
        self._faulty = list(faulty_groups(content, known_faults))
        self._tags = NodeTags(self._source)
        self._stand_ins = StandIns(self._source, self._tags.nodes, self._faulty)
        self._model = self._stand_ins.model

    def compile(self) -> Compilation:
        assignment = self._ask(self._model.SerializeToString(), with_context=True)
        if isinstance(assignment, str):
            at_fault = self._first_node_where(lambda answer: isinstance(answer, str))
            message = self._tags.with_own_names(assignment)
            raise DeviceError(ResultCode.OP_FAILED, message, operations=at_fault)
        reasons = self._left_nodes(assignment)
        reasons |= self._faults(reasons, has_context=bool(assignment.context))
        if assignment.context:
            compiled = self._tags.restored(self._stand_ins.put_back(assignment.context))
        else:
            compiled = self._tags.restored(self._source.SerializeToString())
        is_sound = all(reason.code != MISCOMPUTED for reason in reasons.values())
        return Compilation(
            verdicts=[
                Verdict([reasons[node_id]] if node_id in reasons else [])
                for node_id in range(len(self._tags.nodes))
            ],
            content=compiled if is_sound else b"",
            file_bytes=len(compiled),
            arguments=self._provider.portable_options(),
        )

    def _faults(self, left: Mapping[int, Reason], *, has_context: bool) -> dict[int, Reason]:
        """Only a file with a context keeps the provider from taking a group when it is loaded."""
        shown = {node.name for node in self._model.graph.node}
        code = "runtime" if has_context else MISCOMPUTED
        reasons: dict[int, Reason] = {}
        for group in self._faulty:
            if group in self._stand_ins.groups:
                unshared = [i for i in group.sources if self._tags.nodes[i].name not in shown]
                reasons |= dict.fromkeys([*unshared, *group.own], Reason(code, group.reason))
            elif group.own[0] not in left:
                reasons[group.own[0]] = Reason(MISCOMPUTED, group.reason)
        return reasons

    def _ask(self, content: bytes, *, with_context: bool = False) -> NodeAssignment | str:
        """A failure or a crash gives its message."""
        answer: NodeAssignment | str = self._worker.attempt(
            "assignment", content, with_context, abandoned=self._abandoned
        )
        return answer

    def _first_node_where(self, is_found: Callable[[NodeAssignment | str], bool]) -> list[int]:
        """The node that ends the shortest start of the main graph with such an answer, if any."""
        nodes = in_running_order(self._model.graph)
        count = len(nodes)

        def has_it(kept: int) -> bool:
            return is_found(self._ask(with_first_nodes(self._model, kept)))

        shortest = bisect_left(range(count + 1), True, key=has_it)
        return self._tags.ids_in(nodes[shortest - 1].name) if 0 < shortest <= count else []

    def _left_nodes(self, assignment: NodeAssignment) -> dict[int, Reason]:
        tags = self._tags
        names = (*assignment.taken, *(node.name for node in assignment.left))
        withheld = (group.own for group in self._stand_ins.groups)
        gone = set(range(len(tags.nodes))).difference(*map(tags.ids_in, names), *withheld)
        left: dict[int, Reason] = {}
        untagged = []
        for node in assignment.left:
            if node.name.startswith(PREFIX):
                continue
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
