"""Tries lowerings on a device until each node is accepted or has none left; cuts partitions."""

from collections.abc import Iterator, Mapping, Sequence

from delegate.device.protocol import Reason, Verdict
from delegate.errors import DeviceError, ResultCode
from delegate.graph.fragment import Fragment
from delegate.graph.graph import Node
from delegate.graph.value import Padded
from delegate.ir.insertion import Purpose
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Operand
from delegate.planner.assembly import Assembler
from delegate.planner.linker import LoweredPartition, Origin, side_by_side
from delegate.planner.partitioning import Cutter, Segment, past_the_cut
from delegate.planner.reasons import about_operation, in_source_terms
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
    """The device ran out of memory on a query."""


class Negotiation:
    """The number of queries depends on the lowerings tried, not on the number of nodes, unless the
    device runs out of memory: then models are halved until they fit."""

    def __init__(
        self, assembler: Assembler, target: Target, barred: Mapping[int, Reason], cutter: Cutter
    ) -> None:
        self._assembler = assembler
        self._target = target
        self._cut = cutter
        self.reasons = {node_id: [reason] for node_id, reason in barred.items()}
        """Why each node that has no lowering left is not on the device."""
        self.fragments: dict[int, Fragment] = {}
        """The current lowering of each node that still has one."""
        self._running = {node.id for node in assembler.nodes}
        self._split_from: dict[int, set[int]] = {}
        """By node id, the producers that must be in an earlier partition, because the device
        refuses to convert their results for that node."""
        self.searches = {
            node.id: Search(assembler.inference, node, assembler.native(node), target)
            for node in (*assembler.nodes, *assembler.deferred)
            if node.id not in barred
        }
        for node_id in self.searches:
            self._take_current_lowering(node_id)

    def settle(self) -> list[tuple[Segment, LoweredPartition | None]]:
        """The segments in running order. The device has accepted each partition as it is."""
        pending = [node for node in self._assembler.nodes if node.id in self.fragments]
        while True:
            while pending:
                pending = self._retry(self._ask_nodes(pending))
            if self._target.info.prefix_only:
                self._keep_only_the_prefix()
            segments = self._segments()
            partitions = [segment.nodes for segment in segments if segment.on_device]
            splits_before = self._count_splits()
            refusals: Refusals = {}
            pieces = iter(self._fit_in_memory(partitions, refusals))
            if not refusals and self._count_splits() == splits_before:
                break
            pending = self._retry(refusals)

        result: list[tuple[Segment, LoweredPartition | None]] = []
        for segment in segments:
            result += next(pieces) if segment.on_device else [(segment, None)]
        return result

    def _keep_only_the_prefix(self) -> None:
        graph = self._assembler.inference.graph
        given_up = past_the_cut(self._assembler.nodes, self.fragments, graph, self._target.info)
        for node_id, reason in given_up.items():
            self.reasons[node_id] = [reason]
            del self.fragments[node_id]

    def _count_splits(self) -> int:
        return sum(map(len, self._split_from.values()))

    def _segments(self) -> list[Segment]:
        segments: list[Segment] = []
        for segment in self._cut(self._assembler.nodes, self.fragments):
            if segment.on_device:
                segments += self._split_at_conversions(segment.nodes)
            else:
                segments.append(segment)
        return segments

    def _split_at_conversions(self, nodes: Sequence[Node]) -> Iterator[Segment]:
        """Ends a partition wherever the host has to convert a tensor."""
        start = 0
        inside: set[int] = set()
        for position, node in enumerate(nodes):
            if not inside.isdisjoint(self._split_from.get(node.id, ())):
                yield Segment(nodes[start:position], on_device=True)
                start = position
                inside.clear()
            inside.add(node.id)
        yield Segment(nodes[start:], on_device=True)

    def _take_current_lowering(self, node_id: int) -> None:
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
                self._take_current_lowering(node.id)
            if node.id in self.fragments:
                again.append(node)
        for node in self._assembler.deferred:
            if node.id in refusals:
                self.searches[node.id].give_up(refusals[node.id])
                self._take_current_lowering(node.id)
        return again

    def _ask_nodes(self, nodes: Sequence[Node]) -> Refusals:
        lowered = self._build(nodes)
        try:
            return self._ask([lowered], settled=False)
        except _DoesNotFitError as error:
            if len(nodes) == 1:
                return _too_large(lowered, error)
            half = len(nodes) // 2
            return self._ask_nodes(nodes[:half]) | self._ask_nodes(nodes[half:])

    def _fit_in_memory(
        self, partitions: Sequence[Sequence[Node]], refusals: Refusals
    ) -> list[list[tuple[Segment, LoweredPartition]]]:
        """For each partition, the pieces that it is split into: one, if it fits."""
        lowered = [self._build(nodes) for nodes in partitions]
        try:
            if lowered:
                refusals.update(self._ask(lowered))
        except _DoesNotFitError:
            if len(partitions) == 1:
                return [list(self._longest_prefixes(partitions[0], refusals))]
            half = len(partitions) // 2
            first = self._fit_in_memory(partitions[:half], refusals)
            return first + self._fit_in_memory(partitions[half:], refusals)
        return [
            [(Segment(nodes, True), model)]
            for nodes, model in zip(partitions, lowered, strict=True)
        ]

    def _longest_prefixes(
        self, nodes: Sequence[Node], refusals: Refusals
    ) -> Iterator[tuple[Segment, LoweredPartition]]:
        """Takes the longest prefix that fits, again and again, by doubling and halving."""
        start = 0
        while start < len(nodes):
            fits = 0  # the most nodes that are known to fit
            fails = len(nodes) - start + 1  # the fewest that are known not to
            best = None
            while fails - fits > 1:
                count = min(2 * fits + 1, (fits + fails) // 2)
                lowered = self._build(nodes[start : start + count])
                try:
                    refusals.update(self._ask([lowered]))
                    fits, best = count, lowered
                except _DoesNotFitError as error:
                    fails = count
                    if count == 1:
                        refusals.update(_too_large(lowered, error))
            if best:
                yield Segment(nodes[start : start + fits], True), best
            start += max(fits, 1)

    def _build(self, nodes: Sequence[Node]) -> LoweredPartition:
        return self._assembler.for_device(nodes, self.fragments, self._target.signedness)

    def _ask(self, parts: Sequence[LoweredPartition], *, settled: bool = True) -> Refusals:
        """One query for all these models, with its verdicts mapped back to source nodes.

        `settled` says that each node's own lowering has been accepted. Until then, a refused
        RESHAPE between two nodes is ignored, since another lowering may not need it.
        """
        model = side_by_side([part.model for part in parts])
        op_map = tuple(origin for part in parts for origin in part.op_map)
        keys = (key for part in parts for key in part.keys)
        verdicts = self._verdicts(model, op_map)
        writers = {
            index: origin.nodes
            for operation, origin in zip(model.operations, op_map, strict=True)
            for index in operation.outputs
        }
        refusals: Refusals = {}
        for operation, origin, key, verdict in zip(
            model.operations, op_map, keys, verdicts, strict=True
        ):
            purpose = origin.inserted.purpose if origin.inserted else None
            out = model.operands[operation.outputs[0]]
            reasons = self._reasons_against(purpose, verdict, out)
            if not (reasons or purpose):
                for reason in verdict.costly:
                    reason = about_operation(reason, model, operation)
                    objection = Objection(reason, operation.op, key, is_soft=True)
                    for node_id in filter(self._minds_cost, origin.nodes):
                        refusals.setdefault(node_id, []).append(objection)
            if not reasons or (purpose is Purpose.OTHER_RANK and not settled):
                continue
            if purpose is Purpose.OTHER_RANK:
                # The padded side leaves the device. More padding would spread from node to node.
                blamed = origin.nodes if isinstance(key, Padded) else writers[operation.reads[0]]
            elif purpose in _BETWEEN_NODES:
                producers = writers[operation.reads[0]]
                blamed = self._blame_or_split(origin.nodes, producers, settled=settled)
            else:
                blamed = origin.nodes
            for reason in reasons:
                reason = about_operation(reason, model, operation, origin.inserted)
                objection = Objection(reason, operation.op, key, final=purpose in _BETWEEN_NODES)
                for node_id in blamed:
                    refusals.setdefault(node_id, []).append(objection)
        return refusals

    def _minds_cost(self, node_id: int) -> bool:
        return node_id in self._running and self.searches[node_id].minds_cost

    def _verdicts(self, model: AcceleratorModel, op_map: tuple[Origin, ...]) -> Sequence[Verdict]:
        try:
            return self._target.verdicts(model)
        except DeviceError as error:
            if error.code == ResultCode.OUT_OF_MEMORY:
                raise _DoesNotFitError(error.message) from None
            lowered = LoweredPartition(model, op_map, (), ())
            raise in_source_terms(error, lowered, self._assembler.inference.graph) from None

    def _reasons_against(
        self, purpose: Purpose | None, verdict: Verdict, out: Operand
    ) -> Sequence[Reason]:
        """The device's reasons, unless a change of signedness rules the operation out anyway."""
        info = self._target.info
        wanted = info.signedness16 if out.dtype.itemsize == 2 else info.signedness
        if purpose is Purpose.OTHER_SCALES and wanted != "any" and self._target.signedness:
            return [Reason("signedness", f"stored values change as they are made {wanted}")]
        return verdict.reasons

    def _blame_or_split(
        self, readers: tuple[int, ...], producers: tuple[int, ...], *, settled: bool
    ) -> tuple[int, ...]:
        """The nodes to blame for a refused change of layout, scales or type.

        If it lies between two running nodes, none is blamed: the partition is split there, and
        the host converts.
        """
        running = self._running.intersection(producers)
        if not running:
            return readers
        blamed = tuple(running.intersection(readers))
        if settled and not blamed:
            for node_id in readers:
                self._split_from.setdefault(node_id, set()).update(running)
        return blamed


def _too_large(lowered: LoweredPartition, error: Exception) -> Refusals:
    return {node_id: [Objection(Reason("memory", str(error)))] for node_id in lowered.nodes}
