"""Decides which nodes the page draws, and where."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from delegate.planner.plan import Plan
from delegate.reports.html.layout import lay_out
from delegate.reports.wiring import WiredGraph, Wiring
from delegate.text import printable

_ROWS_BETWEEN = 2


def drawing(plan: Plan, wiring: Wiring, always: Collection[int]) -> dict[str, Any]:
    """Places and routes, in columns and rows. Each subgraph has a frame below the one before.

    Folded nodes and those that read only constants get no place, unless they are in `always`.
    """
    members = defaultdict(list)
    for node in plan.nodes:
        members[node.subgraph].append(node)
    places, frames, top = {}, [], 0
    edges: list[object] = []
    for graph in wiring.graphs:
        nodes = [
            node.id
            for node in members[graph.index]
            if node.id in always or not (node.placement == "folded" or node.id in graph.constant)
        ]
        inputs, outputs = ([p.id for p in graph.ports if p.is_input is x] for x in (True, False))
        boxes = [*inputs, *nodes, *outputs]
        drawn = set(boxes)
        layout = lay_out(boxes, [edge for edge in graph.edges if drawn.issuperset(edge)])
        places.update({box: (round(x, 2), y + top) for box, (x, y) in layout.places.items()})
        for edge in graph.edges:
            bends = layout.routes.get(edge)
            edges.append((*edge, bends and [(round(x, 2), y + top) for x, y in bends]))
        points = [*layout.places.values(), *(p for bends in layout.routes.values() for p in bends)]
        frames.append(
            {
                "index": graph.index,
                "title": _title(graph),
                "top": top,
                "rows": layout.rows,
                "reach": round(max((x for x, _ in points), default=0), 2),
            }
        )
        top += layout.rows + _ROWS_BETWEEN
    return {"places": places, "edges": edges, "frames": frames}


def _title(graph: WiredGraph) -> str:
    keys = ", ".join(filter(None, graph.signatures))
    return printable(f"Subgraph {graph.index}" + f": signature {keys}" * bool(keys))
