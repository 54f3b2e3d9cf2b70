"""Tries lowerings on a device until each node is accepted or has none left; cuts partitions."""

from collections.abc import Iterator, Mapping, Sequence

from delegate.device.protocol import Reason
from delegate.errors import DeviceError, ResultCode
from delegate.graph.fragment import Fragment
from delegate.graph.graph import Node
from delegate.graph.value import Padded
from delegate.ir.insertion import Purpose
from delegate.planner.assembly import Assembler
from delegate.planner.blame import in_source_terms
from delegate.planner.limits import past_the_cut
from delegate.planner.linker import LoweredPartition, side_by_side
from delegate.planner.partitioning import Cutter, Segment
from delegate.planner.reasons import about_operation
from delegate.planner.search import Objection, Search
from delegate.planner.target import Target

Refusals = dict[int, list[Objection]]
"""By node id."""
_BETWEEN_NODES = (
    Purpose.OTHER_RANK,
    Purpose.OTHER_LAYOUT,
    Purpose.OTHER_SCALES,
    Purpose.OTHER_INDEX_TYPE,
)
"""The linker inserts these, so no lowering of a node can do away with them."""


class _DoesNotFitError(Exception):
    pass


class Negotiation:
    """The number of queries depends on the lowerings tried, not on the number of nodes, unless the
    device runs out of memory: then models are halved until they fit."""

    def __init__(
        self, assembler: Assembler, target: Target, barred: Mapping[int, Reason], cutter: Cutter
    ) -> None:
        self._assembler, self._target, self._cut = assembler, target, cutter
        self.reasons = {node_id: [reason] for node_id, reason in barred.items()}
        """Why each node that has no lowering left is not on the device."""
        self.fragments: dict[int, Fragment] = {}
        """The current lowering of each node that still has one."""
        self._running = {node.id for node in assembler.nodes}
        self._apart: dict[int, set[int]] = {}
        """For a node, those whose results only the host can convert for it."""
        self.searches = {
            node.id: Search(assembler.inference, node, assembler.native(node), target)
            for node in (*assembler.nodes, *assembler.deferred)
            if node.id not in barred
        }
        for node_id in self.searches:
            self._follow(node_id)

    def settle(self) -> list[tuple[Segment, LoweredPartition | None]]:
        """The segments in running order. The device has accepted each partition as it is."""
        nodes = self._assembler.nodes
        pending = [node for node in nodes if node.id in self.fragments]
        while True:
            while pending:
                pending = self._retry(self._ask_nodes(pending))
            if (info := self._target.info).prefix_only:
                graph = self._assembler.inference.graph
                for node_id, reason in past_the_cut(nodes, self.fragments, graph, info).items():
                    self.reasons[node_id] = [reason]
                    del self.fragments[node_id]
            refusals: Refusals = {}
            segments = [
                s for whole in self._cut(nodes, self.fragments) for s in self._parted(whole)
            ]
            parted = sum(map(len, self._apart.values()))
            pieces = iter(
                self._fit([segment.nodes for segment in segments if segment.on_device], refusals)
            )
            if refusals or parted < sum(map(len, self._apart.values())):
                pending = self._retry(refusals)
                continue
            result: list[tuple[Segment, LoweredPartition | None]] = []
            for segment in segments:
                result += next(pieces) if segment.on_device else [(segment, None)]
            return result

    def _parted(self, segment: Segment) -> Iterator[Segment]:
        """Ends a partition wherever the host has to convert a tensor."""
        start, inside = 0, set[int]()
        for position, node in enumerate(segment.nodes if segment.on_device else ()):
            if not inside.isdisjoint(self._apart.get(node.id, ())):
                yield Segment(segment.nodes[start:position], True)
                start, inside = position, set()
            inside.add(node.id)
        yield Segment(segment.nodes[start:], segment.on_device)

    def _follow(self, node_id: int) -> None:
        search = self.searches[node_id]
        if search.fragment:
            self.fragments[node_id] = search.fragment
        else:
            self.fragments.pop(node_id, None)
            self.reasons[node_id] = search.reasons

    def _retry(self, refusals: Refusals) -> list[Node]:
        """Moves refused nodes on to their next lowering. Returns those to ask about again."""
        again = []
        for node in self._assembler.nodes:
            if node.id not in refusals:
                continue
            # A refused feeder becomes a constant, which may be all that the device wanted.
            if not any(feeder.id in refusals for feeder in self._assembler.feeders(node)):
                self.searches[node.id].refuse(refusals[node.id])
                self._follow(node.id)
            if node.id in self.fragments:
                again.append(node)
        for node in self._assembler.deferred:
            if node.id in refusals:
                self.searches[node.id].give_up(refusals[node.id])
                self._follow(node.id)
        return again

    def _ask_nodes(self, nodes: Sequence[Node]) -> Refusals:
        lowered = self._build(nodes)
        try:
            return self._ask([lowered], settled=False)
        except _DoesNotFitError as error:
            if len(nodes) == 1:
                return _too_large(lowered, error)
            return self._ask_nodes(nodes[: len(nodes) // 2]) | self._ask_nodes(
                nodes[len(nodes) // 2 :]
            )

    def _fit(
        self, partitions: Sequence[Sequence[Node]], refusals: Refusals
    ) -> list[list[tuple[Segment, LoweredPartition]]]:
        """For each partition, the pieces that it is split into: one, if it fits."""
        lowered = [self._build(nodes) for nodes in partitions]
        try:
            refusals.update(self._ask(lowered) if lowered else {})
        except _DoesNotFitError:
            if len(partitions) == 1:
                return [list(self._split(partitions[0], refusals))]
            half = len(partitions) // 2
            return self._fit(partitions[:half], refusals) + self._fit(partitions[half:], refusals)
        return [
            [(Segment(nodes, True), model)]
            for nodes, model in zip(partitions, lowered, strict=True)
        ]

    def _split(
        self, nodes: Sequence[Node], refusals: Refusals
    ) -> Iterator[tuple[Segment, LoweredPartition]]:
        """Takes the longest prefix that fits, again and again, by doubling and halving."""
        start = 0
        while start < len(nodes):
            fits, fails, best = 0, len(nodes) - start + 1, None
            while fails - fits > 1:
                count = min(2 * fits + 1, (fits + fails) // 2)
                lowered = self._build(nodes[start : start + count])
                try:
                    refusals.update(self._ask([lowered]))
                    fits, best = count, lowered
                except _DoesNotFitError as error:
                    fails = count
                    refusals.update(_too_large(lowered, error) if count == 1 else {})
            if best:
                yield Segment(nodes[start : start + fits], True), best
            start += max(fits, 1)

    def _build(self, nodes: Sequence[Node]) -> LoweredPartition:
        return self._assembler.for_device(nodes, self.fragments, self._target.signedness)

    def _ask(self, parts: Sequence[LoweredPartition], *, settled: bool = True) -> Refusals:
        """One query for all these models, with its verdicts folded back onto source nodes.

        A RESHAPE between two fragments counts only once they have `settled`. If it is refused, the
        one that is padded leaves the device: padding further would spread from node to node.
        If a change of layout, scales or type between two is refused, a partition ends there.
        """
        model = side_by_side([part.model for part in parts])
        op_map = tuple(origin for part in parts for origin in part.op_map)
        try:
            verdicts = self._target.verdicts(model)
        except DeviceError as error:
            if error.code == ResultCode.OUT_OF_MEMORY:
                raise _DoesNotFitError(error.message) from None
            raise in_source_terms(
                error, LoweredPartition(model, op_map, (), ()), self._assembler.inference.graph
            ) from None
        refusals: Refusals = {}
        writers = {
            i: o.nodes for op, o in zip(model.operations, op_map, strict=True) for i in op.outputs
        }
        keys = (key for part in parts for key in part.keys)
        for operation, origin, key, verdict in zip(
            model.operations, op_map, keys, verdicts, strict=True
        ):
            purpose = origin.inserted.purpose if origin.inserted else None
            blamed, reasons = origin.nodes, verdict.reasons
            is_bridge, final = purpose is Purpose.OTHER_RANK, purpose in _BETWEEN_NODES
            if purpose is Purpose.OTHER_SCALES and (wanted := self._target.signedness) != "any":
                reasons = [Reason("signedness", f"stored values change as they are made {wanted}")]
            if reasons and final and not is_bridge:
                makers = {i for i in writers[operation.reads[0]] if i in self._running}
                blamed = tuple(makers.intersection(origin.nodes)) if makers else origin.nodes
                for node_id in origin.nodes if settled and not blamed else ():
                    self._apart.setdefault(node_id, set()).update(makers)
            if is_bridge and not isinstance(key, Padded):
                blamed = writers[operation.reads[0]]
            for reason in reasons if settled or not is_bridge else ():
                reason = about_operation(reason, model, operation, origin.inserted)
                objection = Objection(reason, operation.op, key, final=final)
                for node_id in blamed:
                    refusals.setdefault(node_id, []).append(objection)
        return refusals


def _too_large(lowered: LoweredPartition, error: Exception) -> Refusals:
    return {node_id: [Objection(Reason("memory", str(error)))] for node_id in lowered.nodes}
