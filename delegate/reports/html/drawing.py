"""Decides which nodes the page draws, and where."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from delegate.planner.plan import Plan, PlannedNode
from delegate.reports.html.layout import lay_out
from delegate.reports.wiring import WiredGraph, Wiring
from delegate.text import printable

_ROWS_BETWEEN = 2


def drawing(
    plan: Plan, wiring: Wiring, always: Collection[int], boxes_of: Mapping[int, int]
) -> dict[str, Any]:
    """Places and routes, in columns and rows. Each subgraph has a frame below the one before.

    Folded nodes and those that read only constants get no place, unless they are in `always`.
    `boxes_of` has the module's box for each node that is drawn in one.
    """
    members = defaultdict(list)
    for node in plan.nodes:
        members[node.subgraph].append(node)
    callers = defaultdict(list)
    for node_id, callee, role in (call for graph in wiring.graphs for call in graph.calls):
        callers[callee].append((plan.nodes[node_id], role))
    places, frames, top = {}, [], 0
    edges: list[object] = []
    for graph in wiring.graphs:
        nodes = [
            node.id
            for node in members[graph.index]
            if node.id in always or not (node.placement == "folded" or node.id in graph.constant)
        ]
        inputs, outputs = ([p.id for p in graph.ports if p.is_input is x] for x in (True, False))
        boxes = [*inputs, *dict.fromkeys(boxes_of.get(i, i) for i in nodes), *outputs]
        joined = ((boxes_of.get(a, a), boxes_of.get(b, b)) for a, b in graph.edges)
        own = list(dict.fromkeys((a, b) for a, b in joined if a != b))
        drawn = set(boxes)
        layout = lay_out(boxes, [edge for edge in own if drawn.issuperset(edge)])
        places.update({box: (round(x, 2), y + top) for box, (x, y) in layout.places.items()})
        for edge in own:
            bends = layout.routes.get(edge)
            edges.append((*edge, bends and [(round(x, 2), y + top) for x, y in bends]))
        points = [*layout.places.values(), *(p for bends in layout.routes.values() for p in bends)]
        frames.append(
            {
                "index": graph.index,
                "title": _title(graph, callers[graph.index]),
                "callers": [node.id for node, _ in callers[graph.index]],
                "top": top,
                "rows": layout.rows,
                "reach": round(max((x for x, _ in points), default=0), 2),
            }
        )
        top += layout.rows + _ROWS_BETWEEN
    return {"places": places, "edges": edges, "frames": frames}


def _title(graph: WiredGraph, callers: Sequence[tuple[PlannedNode, str]]) -> str:
    keys = ", ".join(filter(None, graph.signatures))
    roles = [f"signature {keys}"] if keys else []
    roles += [f"{role} of #{node.id} {node.op}" for node, role in callers[:2]]
    return printable(f"Subgraph {graph.index}: {', '.join(roles)}".removesuffix(": "))
