"""Builds the model for any run of a graph's live nodes."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace

from delegate.graph.fragment import Fragment
from delegate.graph.graph import Node
from delegate.graph.liveness import live_nodes
from delegate.graph.shape_inference import ShapeInference
from delegate.planner.linker import LoweredPartition, build
from delegate.rules.fusion.groups import FusedGroup
from delegate.rules.fusion.patterns import find_patterns
from delegate.rules.fusion.qdq_groups import find_qdq_groups
from delegate.rules.layout.propagation import Layouts
from delegate.rules.lowerings.signedness import converted


def _find_groups(
    inference: ShapeInference, live: Sequence[Node]
) -> tuple[list[FusedGroup], dict[int, str]]:
    groups, obstacles = find_qdq_groups(inference, live)
    taken = {node for group in groups for node in group.members}
    found = find_patterns(inference, live)
    return groups + [group for group in found if taken.isdisjoint(group.members)], obstacles


class Assembler:
    def __init__(
        self, inference: ShapeInference, groups: Iterable[FusedGroup] | None = None
    ) -> None:
        """`groups` are those that run fused. By default they are all that can."""
        self.inference = inference
        live = live_nodes(inference)
        deferred = {node.id for node in inference.deferred.values()}
        obstacles: dict[int, str] = {}
        if groups is None:
            groups, obstacles = _find_groups(inference, live)
        self.obstacles = obstacles
        """By id, why nodes between DEQUANTIZEs and a QUANTIZE were not found to be a group."""
        self.groups = {group.node.id: group for group in groups}
        """By the id of the node that stands for each."""
        self.nodes = self._fused([node for node in live if node.id not in deferred])
        """The nodes that run each time the graph does, with one node for each group."""
        self.deferred = [node for node in live if node.id in deferred]
        """Each live DEQUANTIZE of a constant. It joins every model that reads it, or is folded."""
        sources = (node for group in self.groups.values() for node in group.sources)
        self.members = list(dict.fromkeys((*live, *sources)))
        """The graph's own nodes that a model may have an operation for."""
        self._running = {node.id for node in self.nodes}
        self._outputs = set(inference.graph.outputs)
        self._readers: dict[int, list[int]] = {}
        for node in self.nodes:
            for index in node.operation.reads:
                self._readers.setdefault(index, []).append(node.id)

    def native(self, node: Node) -> Fragment:
        """A node's operations before any lowering.

        A group's do not belong to a member that also runs by itself, for other readers.
        """
        if (group := self.groups.get(node.id)) is None:
            return self.inference.fragment(node)
        owners = {member for member in group.fragment.nodes if member not in self._running}
        return replace(group.fragment, nodes=frozenset({node.id, *owners}))

    def for_device(
        self, nodes: Sequence[Node], fragments: Mapping[int, Fragment], lacking: Set[str]
    ) -> LoweredPartition:
        """A deferred node that has no fragment is folded. The `lacking` kinds change signedness."""
        chosen = []
        for node in nodes:
            chosen += [
                fragments[feeder.id] for feeder in self.feeders(node) if feeder.id in fragments
            ]
            chosen.append(fragments[node.id])
        lowered = self._build(nodes, chosen)
        return replace(lowered, model=converted(lowered.model, lacking))

    def for_cpu(self, nodes: Sequence[Node]) -> LoweredPartition:
        return self._build(nodes, [self.native(node) for node in nodes])

    def feeders(self, node: Node) -> list[Node]:
        """The deferred nodes that `node` reads."""
        deferred = self.inference.deferred
        return [deferred[index] for index in node.operation.reads if index in deferred]

    def _fused(self, nodes: Sequence[Node]) -> list[Node]:
        """A group runs where it ends. A node that dequantizes for groups alone does not run."""
        groups = self.groups.values()
        replaced: dict[int, Node | None] = {n.id: None for group in groups for n in group.own}
        replaced.update((group.own[-1].id, group.node) for group in groups)
        fused = [other for node in nodes if (other := replaced.get(node.id, node))]
        needed = {*self.inference.graph.outputs, *(i for n in fused for i in n.operation.reads)}
        sources = {node.id for group in groups for node in group.sources}
        return [
            n for n in fused if n.id not in sources or not needed.isdisjoint(n.operation.outputs)
        ]

    def _build(self, nodes: Sequence[Node], fragments: Sequence[Fragment]) -> LoweredPartition:
        inside = {node.id for node in nodes}

        def is_output(index: int) -> bool:
            leaves = index in self._outputs or not inside.issuperset(self._readers.get(index, ()))
            return leaves and index not in self.inference.deferred

        if not self.inference.decomposed:  # only decompositions add TRANSPOSEs of their own
            return build(fragments, self.inference, is_output, {})
        layouts = Layouts(fragments)
        return build(layouts.fragments, self.inference, is_output, layouts.stored_as)
