"""Pairs a plan's nodes with an earlier plan's, though nodes came, went or were renamed."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from delegate.reports.checking.planfile import StoredNode

_Key = Callable[[StoredNode, int], Hashable]
"""Takes a node, and the earlier position of the last node before it that is paired by name."""


def match(old: Sequence[StoredNode], new: Sequence[StoredNode]) -> dict[int, int]:
    """For each position in `new` that has one, its position in `old`. Only equal ops are paired.

    Names decide where they can. The others go by their order between named neighbours, and where
    that leaves a choice, a node is paired with one that was placed as it is.
    """
    before, after = (Counter((node.op, node.name) for node in nodes) for nodes in (old, new))
    same_ops = [node.op for node in old] == [node.op for node in new]
    if same_ops and before != after:
        return {position: position for position in range(len(new))}
    pairs: dict[int, int] = {}
    anchors = [-1] * len(old), [-1] * len(new)

    def pair(key: _Key, *, only_if_as_many: bool) -> None:
        buckets: dict[Hashable, tuple[list[int], list[int]]] = {}
        for side, (nodes, taken) in enumerate(((old, set(pairs.values())), (new, set(pairs)))):
            for position, node in enumerate(nodes):
                if position not in taken:
                    bucket = node.op, key(node, anchors[side][position])
                    buckets.setdefault(bucket, ([], []))[side].append(position)
        for earlier, later in buckets.values():
            if len(earlier) == len(later) or not only_if_as_many:
                pairs.update(zip(later, earlier, strict=False))

    # Where most names are new, an exporter numbered them afresh, and the rest agree by chance.
    if 2 * (before & after).total() > min(len(old), len(new)):
        pair(lambda node, _: (node.subgraph, node.name), only_if_as_many=True)
        pair(lambda node, _: node.name, only_if_as_many=True)
        named = {position: position for position in pairs.values()}
        anchors = _latest(named, len(old)), _latest(pairs, len(new))
    pair(lambda _, anchor: anchor, only_if_as_many=True)
    pair(lambda node, anchor: (anchor, node.placement, node.exact), only_if_as_many=False)
    pair(lambda _, anchor: anchor, only_if_as_many=False)
    return pairs


def _latest(known: dict[int, int], count: int) -> list[int]:
    """For each position, the value of the nearest one at or before it that has a value."""
    values = [-1]
    for position in range(count):
        values.append(known.get(position, values[-1]))
    return values[1:]
