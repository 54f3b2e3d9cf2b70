"""The minimum cut of a directed graph, by Dinic's method."""

from collections import defaultdict, deque
from collections.abc import Hashable
from itertools import pairwise

SOURCE, SINK = object(), object()


class FlowNetwork:
    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def add(self, start: Hashable, end: Hashable, capacity: float) -> None:
        """A cut pays `capacity` if it has `start` on the source's side and `end` on the sink's."""
        if capacity > 0:
            self._room[start][end] = self._room[start].get(end, 0) + capacity
            self._room[end].setdefault(start, 0)

    def source_side(self) -> set[Hashable]:
        """The smallest one of the cheapest cuts. The network is used up."""
        while SINK in (levels := self._levels()):
            onward = {
                node: [other for other in self._room[node] if levels.get(other) == level + 1]
                for node, level in levels.items()
            }
            while path := self._path(onward):
                self._fill(path)
        return set(levels)

    def _levels(self) -> dict[Hashable, int]:
        levels: dict[Hashable, int] = {SOURCE: 0}
        waiting = deque(levels)
        while waiting:
            node = waiting.popleft()
            for other, room in self._room[node].items():
                if room > 0 and other not in levels:
                    levels[other] = levels[node] + 1
                    waiting.append(other)
        return levels

    def _path(self, onward: dict[Hashable, list[Hashable]]) -> list[Hashable]:
        """From the source to the sink, or empty. Full edges and dead ends are dropped."""
        path: list[Hashable] = [SOURCE]
        while path and path[-1] is not SINK:
            node = path[-1]
            if not onward[node]:
                path.pop()
                if path:
                    onward[path[-1]].pop()
            elif self._room[node][onward[node][-1]] > 0:
                path.append(onward[node][-1])
            else:
                onward[node].pop()
        return path

    def _fill(self, path: list[Hashable]) -> None:
        edges = list(pairwise(path))
        flow = min(self._room[start][end] for start, end in edges)
        for start, end in edges:
            self._room[start][end] -= flow
            self._room[end][start] += flow
