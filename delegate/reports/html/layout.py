"""Puts a graph in rows with fast-sugiyama, and keeps each call of it small.

It lays out 2,500 nodes at a time. An edge becomes two dashed stubs if it joins two such slabs,
skips more than 60 rows, or is among the longest once a slab's edges have skipped 8,000 rows in all.
A click on either end draws it in full.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from delegate.extras import needs_extra

Edge = tuple[int, int]
Point = tuple[float, int]
"""A column and a row. Boxes in one row are at least one column apart."""

SLAB = 2500
"""So many boxes are laid out at once, which keeps the time in step with their number."""
_MOST_BENDS = 8000
"""In a slab. An edge bends in each row that it passes, and a bend costs as much as a box."""
_LONGEST_EDGE = 60
_SPACING = 100


@dataclass
class PageLayout:
    places: dict[int, Point] = field(default_factory=dict)
    routes: dict[Edge, list[Point]] = field(default_factory=dict)
    """The bends of each edge. Those too long to route are missing."""
    rows: int = 0


def lay_out(boxes: Sequence[int], edges: Sequence[Edge]) -> PageLayout:
    """`boxes` has each writer before its readers. Column 0 is the middle."""
    slab_of = {box: position // SLAB for position, box in enumerate(boxes)}
    within = defaultdict(list)
    for a, b in edges:
        if slab_of[a] == slab_of[b]:
            within[slab_of[a]].append((a, b))
    whole = PageLayout()
    for number, start in enumerate(range(0, len(boxes), SLAB)):
        slab = boxes[start : start + SLAB]
        parts = _components(slab, _routable(slab, within[number]))
        _add_row_of([_connected(*part) for part in parts], whole)
    return whole


def _add_row_of(parts: Sequence[PageLayout], whole: PageLayout) -> None:
    """Sets the parts side by side, below what `whole` has."""
    spans = []
    for part in parts:
        points = [*part.places.values(), *(p for bends in part.routes.values() for p in bends)]
        spans.append((min(x for x, _ in points), max(x for x, _ in points)))
    left = -(sum(high - low + 1 for low, high in spans) - 1) / 2
    for part, (low, high) in zip(parts, spans, strict=True):
        right, down = left - low, whole.rows
        whole.places.update({box: (x + right, y + down) for box, (x, y) in part.places.items()})
        for edge, bends in part.routes.items():
            whole.routes[edge] = [(x + right, y + down) for x, y in bends]
        left += high - low + 1
    whole.rows += max(part.rows for part in parts)


def _routable(boxes: Sequence[int], edges: Sequence[Edge]) -> list[Edge]:
    """The shortest edges. Those of one row are all kept, and they alone settle the rows."""
    readers = defaultdict(list)
    for a, b in edges:
        readers[a].append(b)
    row = dict.fromkeys(boxes, 0)
    for box in boxes:
        for reader in readers[box]:
            row[reader] = max(row[reader], row[box] + 1)
    for box in reversed(boxes):
        row[box] = min((row[reader] - 1 for reader in readers[box]), default=row[box])
    kept, spent = set(), 0
    for bends, a, b in sorted((row[b] - row[a] - 1, a, b) for a, b in edges):
        spent += bends
        if bends > _LONGEST_EDGE or spent > _MOST_BENDS:
            break
        kept.add((a, b))
    return [edge for edge in edges if edge in kept]


def _components(
    boxes: Sequence[int], edges: Sequence[Edge]
) -> Iterator[tuple[list[int], list[Edge]]]:
    touching = defaultdict(list)
    for edge in edges:
        for end in edge:
            touching[end].append(edge)
    seen = set()
    for start in boxes:
        if start in seen:
            continue
        members = [start]
        seen.add(start)
        for box in members:  # it grows as it is walked
            fresh = {end for edge in touching[box] for end in edge} - seen
            seen |= fresh
            members += fresh
        members.sort()
        yield members, [edge for box in members for edge in touching[box] if edge[0] == box]


def _connected(boxes: Sequence[int], edges: Sequence[Edge]) -> PageLayout:
    """The library's numbers for bends are clear of ours only for one component, numbered from 0."""
    with needs_extra("html", "writing a page"):
        from fast_sugiyama import from_edges

    if not edges:
        return PageLayout({boxes[0]: (0, 0)}, rows=1)
    number = {box: position for position, box in enumerate(boxes)}
    [(positions, _, _, steps)] = from_edges(
        [(number[a], number[b]) for a, b in edges],
        vertex_spacing=_SPACING,
        dummy_size=0.01,
        ranking_type="original",  # the rows that `_routable` foresees
        transpose=False,  # fewer crossings, for several times the time
        check_layout=False,
    )
    top = max(y for _, (_, y) in positions)
    at = {int(i): (x / _SPACING, round((top - y) / _SPACING)) for i, (x, y) in positions}
    links = [(int(a), int(b)) for a, b in steps or ()]
    after = {a: b for a, b in links if a >= len(boxes)}
    part = PageLayout({box: at[i] for box, i in number.items()})
    part.rows = 1 + max(row for _, row in at.values())
    for a, b in links:
        if a not in after:
            bends = []
            while b in after:
                bends.append(at[b])
                b = after[b]
            part.routes[boxes[a], boxes[b]] = bends
    return part
