"""Builds the model for any run of a graph's live nodes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from delegate.core.device import Signedness
from delegate.graph.analysis import Analysis
from delegate.graph.builder import Built, build
from delegate.graph.fragment import Fragment, as_it_is
from delegate.graph.fusion import Group, find_groups
from delegate.graph.graph import Node
from delegate.graph.layout import Layouts
from delegate.graph.liveness import live_nodes
from delegate.lowering.signedness import converted


class Assembler:
    def __init__(self, analysis: Analysis, groups: Iterable[Group] | None = None) -> None:
        """`groups` are those that run fused. By default they are all that can."""
        self.analysis = analysis
        live = live_nodes(analysis)
        deferred = {node.id for node in analysis.deferred.values()}
        chosen, obstacles = find_groups(analysis, live) if groups is None else (groups, {})
        self.obstacles = obstacles
        """By id, why nodes between DEQUANTIZEs and a QUANTIZE were not found to be a group."""
        self.groups = {group.node.id: group for group in chosen}
        """By the id of the node that stands for each."""
        self.nodes = self._fused([node for node in live if node.id not in deferred])
        """The nodes that run each time the graph does, with one standing for each group."""
        self.deferred = [node for node in live if node.id in deferred]
        """Each live DEQUANTIZE of a constant. It joins every model that reads it, or is folded."""
        sources = (node for group in self.groups.values() for node in group.sources)
        self.members = list(dict.fromkeys((*live, *sources)))
        """The graph's own nodes that a model may have an operation for."""
        self._standing = {node.id for node in self.nodes}
        self._outputs = set(analysis.graph.outputs)
        self._readers: dict[int, list[int]] = {}
        for node in self.nodes:
            for index in node.operation.reads:
                self._readers.setdefault(index, []).append(node.id)

    def native(self, node: Node) -> Fragment:
        """A node's operations before any lowering. A shared node that runs anyway owns its own."""
        if (group := self.groups.get(node.id)) is None:
            return as_it_is(self.analysis, node)
        owners = {member for member in group.fragment.nodes if member not in self._standing}
        return replace(group.fragment, nodes=frozenset({node.id, *owners}))

    def for_device(
        self, nodes: Sequence[Node], fragments: Mapping[int, Fragment], signedness: Signedness
    ) -> Built:
        """A deferred node that has no fragment is folded."""
        chosen = []
        for node in nodes:
            chosen += [
                fragments[feeder.id] for feeder in self.feeders(node) if feeder.id in fragments
            ]
            chosen.append(fragments[node.id])
        built = self._build(nodes, chosen)
        return replace(built, model=converted(built.model, signedness))

    def for_cpu(self, nodes: Sequence[Node]) -> Built:
        return self._build(nodes, [self.native(node) for node in nodes])

    def feeders(self, node: Node) -> list[Node]:
        """The deferred nodes that `node` reads."""
        deferred = self.analysis.deferred
        return [deferred[index] for index in node.operation.reads if index in deferred]

    def _fused(self, nodes: Sequence[Node]) -> list[Node]:
        """A group runs where it ends. A node that dequantizes for groups alone does not run."""
        groups = self.groups.values()
        replaced: dict[int, Node | None] = {n.id: None for group in groups for n in group.own}
        replaced.update((group.own[-1].id, group.node) for group in groups)
        fused = [other for node in nodes if (other := replaced.get(node.id, node))]
        needed = {*self.analysis.graph.outputs, *(i for n in fused for i in n.operation.reads)}
        sources = {node.id for group in groups for node in group.sources}
        return [n for n in fused if n.id not in sources or n.operation.outputs[0] in needed]

    def _build(self, nodes: Sequence[Node], fragments: Sequence[Fragment]) -> Built:
        inside = {node.id for node in nodes}

        def is_output(index: int) -> bool:
            leaves = index in self._outputs or not inside.issuperset(self._readers.get(index, ()))
            return leaves and index not in self.analysis.deferred

        if not self.analysis.parts:  # only recipes transpose of their own accord
            return build(fragments, self.analysis, is_output, {})
        layouts = Layouts(fragments)
        return build(layouts.fragments, self.analysis, is_output, layouts.homes)
