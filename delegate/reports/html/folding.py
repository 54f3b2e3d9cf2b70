"""Folds a graph's nodes into their modules, at a few depths."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from delegate.planner.plan import PlannedNode

Folding = list[tuple[str, tuple[int, ...]]]
"""Each module that is drawn as one box, and its nodes."""
_MOST_LEVELS = 3
_DEEPEST = 12


def foldings(nodes: Sequence[PlannedNode], drawn: Collection[int]) -> list[Folding]:
    """From the finest to the coarsest. Each has clearly fewer boxes than the one before."""
    shown = [node for node in nodes if node.id in drawn]
    found, boxes = [], len(shown)
    for depth in range(_DEEPEST, 0, -1):
        folding = list(_runs(shown, depth))
        count = len(shown) - sum(len(members) - 1 for _, members in folding)
        if 1 < count <= 0.75 * boxes:
            found.append(folding)
            boxes = count
    return found[-_MOST_LEVELS:]


def _runs(nodes: Sequence[PlannedNode], depth: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Only nodes that run one after another are joined, so the folded graph has no cycle."""

    def ancestor(node: PlannedNode) -> tuple[int, str]:
        return node.subgraph, "".join(re.split(r"([./])", node.module or "")[: 2 * depth - 1])

    for (_, module), run in groupby(nodes, ancestor):
        if len(members := tuple(node.id for node in run)) > 1 and module:
            yield module, members
