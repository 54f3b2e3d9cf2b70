"""The memory planner: lays blocks out in one arena, from their sizes and lifetimes."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import accumulate

Lifetime = tuple[int, int]
"""The first and the last step at which a block is in use, both included."""

# Placing by size looks at every pair of blocks that live together. Past this many pairs a block,
# which takes thousands of parallel branches, the sweep in time order is used instead.
_PAIRS_PER_BLOCK = 200


@dataclass(frozen=True)
class MemoryPlan:
    """Where each block starts, how much room it has, and the size of the whole arena."""

    offsets: Sequence[int]
    rooms: Sequence[int]
    size: int


def lay_out(sizes: Sequence[int], lifetimes: Sequence[Lifetime], alignment: int = 1) -> MemoryPlan:
    """Offsets at which no two blocks that are live together overlap."""
    rooms = [-(-size // alignment) * alignment for size in sizes]
    blocks = sorted((b for b in range(len(rooms)) if rooms[b]), key=lifetimes.__getitem__)

    def layout(offsets: list[int]) -> MemoryPlan:
        return MemoryPlan(offsets, rooms, max((offsets[b] + rooms[b] for b in blocks), default=0))

    neighbours = _neighbours(blocks, lifetimes)
    if neighbours is None:
        return layout(_sweep(blocks, rooms, lifetimes))
    bound = lower_bound(rooms, lifetimes)
    load = _load(rooms, lifetimes)
    largest_first = sorted(blocks, key=lambda b: -rooms[b])
    best = layout(_place(largest_first, rooms, neighbours))
    if best.size > bound:
        # In a chain, placing by size can strand a block between two larger ones. Working outward
        # from the busiest step, against both ends of an arena of the least size, does not.
        busiest = max(range(len(load)), key=load.__getitem__)
        outward = sorted(
            largest_first,
            key=lambda b: max(lifetimes[b][0] - busiest, busiest - lifetimes[b][1], 0),
        )
        other = layout(_place(outward, rooms, neighbours, ceiling=bound))
        best = min(best, other, key=lambda option: option.size)
    return best


def lower_bound(sizes: Sequence[int], lifetimes: Sequence[Lifetime]) -> int:
    """The largest sum of blocks that are live together. No layout is smaller."""
    return max(_load(sizes, lifetimes))


def _load(sizes: Sequence[int], lifetimes: Sequence[Lifetime]) -> list[int]:
    changes = [0] * (max((last for _, last in lifetimes), default=0) + 2)
    for size, (first, last) in zip(sizes, lifetimes, strict=True):
        changes[first] += size
        changes[last + 1] -= size
    return list(accumulate(changes))


def _neighbours(blocks: list[int], lifetimes: Sequence[Lifetime]) -> list[list[int]] | None:
    """For each block, those that live beside it; None if there are too many such pairs."""
    neighbours: list[list[int]] = [[] for _ in lifetimes]
    live: list[int] = []
    budget = _PAIRS_PER_BLOCK * len(blocks)
    for block in blocks:
        live = [other for other in live if lifetimes[other][1] >= lifetimes[block][0]]
        budget -= len(live)
        if budget < 0:
            return None
        neighbours[block] += live
        for other in live:
            neighbours[other].append(block)
        live.append(block)
    return neighbours


def _place(
    order: list[int], rooms: list[int], neighbours: list[list[int]], ceiling: int = 0
) -> list[int]:
    """Puts each block in the tightest gap among its placed neighbours, or above them.

    With a `ceiling`, a block that cannot start at 0 ends at the ceiling if it can.
    """
    offsets = [0] * len(rooms)
    placed = [False] * len(rooms)
    for block in order:
        room = rooms[block]
        top = 0
        gaps = []
        for start, size in sorted((offsets[n], rooms[n]) for n in neighbours[block] if placed[n]):
            if start - top >= room:
                gaps.append((start - top, top))
            top = max(top, start + size)
        if gaps:
            _, offsets[block] = min(gaps)
        elif top:  # otherwise it stays at 0
            offsets[block] = max(top, ceiling - room)
        placed[block] = True
    return offsets


def _sweep(blocks: list[int], rooms: list[int], lifetimes: Sequence[Lifetime]) -> list[int]:
    """Hands each block, in time order, the smallest freed slot that holds it, or a new one."""
    offsets = [0] * len(rooms)
    busy: list[tuple[int, int, int]] = []
    free: list[tuple[int, int]] = []
    top = 0
    for block in blocks:
        first, last = lifetimes[block]
        while busy and busy[0][0] < first:
            insort(free, heappop(busy)[1:])
        if (slot := bisect_left(free, (rooms[block], 0))) < len(free):
            size, offsets[block] = free.pop(slot)
        else:
            size, offsets[block] = rooms[block], top
            top += size
        heappush(busy, (last, size, offsets[block]))
    return offsets
