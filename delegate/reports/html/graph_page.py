"""Writes an explanation or a comparison as one HTML page that needs nothing else."""

import shlex
from collections import Counter
from dataclasses import replace
from typing import Any

from delegate.errors import ConfigError
from delegate.files import PAGE, PathName
from delegate.planner.plan import Plan
from delegate.reports.comparing.differences import REFERENCES, Comparison
from delegate.reports.estimating.figures import Estimate
from delegate.reports.explaining.findings import Explanation, Quantizing, named_nodes, what_to_do
from delegate.reports.html.cards import cards, module_card, operations
from delegate.reports.html.drawing import drawing
from delegate.reports.html.folding import foldings
from delegate.reports.html.rendering import render
from delegate.reports.wiring import Wiring


def write_graph_page(
    result: Explanation | Comparison,
    wiring: Wiring,
    path: PathName,
    estimate: Estimate | None,
    data_name: str = "",
) -> None:
    if estimate is not None and not _describes(estimate, result.plan):
        raise ConfigError("estimate must be an Estimate of the same model on the same device")
    with PAGE.replacing(path, [wiring.model]) as draft:
        draft.write_bytes(_render(result, wiring, estimate, data_name))


def _describes(estimate: object, plan: Plan) -> bool:
    nodes = {(node.id, node.op, node.name) for node in plan.nodes}
    return (
        isinstance(estimate, Estimate)
        and estimate.device == plan.device
        and all((row.id, row.op, row.name) in nodes for row in estimate.nodes)
    )


def _quantizing(result: Explanation | Comparison, wiring: Wiring) -> Quantizing | None:
    """A page may be shared, so its command names the model without the user's directories."""
    if not isinstance(result, Explanation) or not result.quantizing:
        return None
    words = shlex.split(result.quantizing.command)
    command = shlex.join(wiring.title if word == wiring.model else word for word in words)
    return replace(result.quantizing, command=command)


def _render(
    result: Explanation | Comparison, wiring: Wiring, estimate: Estimate | None, data_name: str
) -> bytes:
    plan = result.plan
    comparison = result if isinstance(result, Comparison) else None
    diverging = [node.id for node in comparison.nodes if node.diverges] if comparison else []
    emitted = list(operations(plan))
    boxes = cards(result, wiring, estimate, emitted)
    picture = drawing(plan, wiring, set(diverging), {})
    folded = []
    for folding in foldings(plan.nodes, picture["places"]):
        card_of_node = {}
        for module, members in folding:
            card_of_node.update(dict.fromkeys(members, len(boxes)))
            boxes.append(module_card(module, [boxes[i] for i in members], members))
        folded.append(drawing(plan, wiring, set(diverging), card_of_node))
    data = {
        **picture,
        "folded": folded,
        "cards": boxes,
        "operations": emitted,
        "first": comparison and comparison.first_divergence,
    }
    costs = {node.id: cost for node in plan.nodes if (cost := boxes[node.id]["cost"])}
    drawn = Counter(node.placement for node in plan.nodes if node.id in picture["places"])
    context: dict[str, Any] = {
        "model": wiring.title,
        "data_name": data_name,
        "quantizing": _quantizing(result, wiring),
        "plan": plan,
        "named_nodes": named_nodes,
        "what_to_do": what_to_do,
        "explanation": None if comparison else result,
        "comparison": comparison,
        "reference": comparison and REFERENCES[comparison.against],
        "diverging": diverging,
        "estimate": estimate,
        "drawn": drawn,
        "cards": boxes,
        "ranked": sorted(costs, key=lambda node_id: -costs[node_id]),
        "whole_cost": sum(costs.values()),
        "added": _added_operations(emitted),
        "inexact": [node.id for node in plan.nodes if not node.exact],
        "hidden": len(plan.nodes) - drawn.total(),
    }
    scripts = "graph.js", "plot.js", "card.js", "search.js", "page.js"
    return render("page.html", ("theme.css", "page.css"), scripts, data=data, **context)


def _added_operations(emitted: list[dict[str, Any]]) -> list[tuple[str, int, list[int]]]:
    """For each kind of operation that is not a node's own: its name, its count and the nodes."""
    by_name: dict[str, list[dict[str, Any]]] = {}
    for operation in emitted:
        if operation["kind"] == "conversion":
            by_name.setdefault("conversion", []).append(operation)
        elif operation["kind"] != "own":
            by_name.setdefault(f"inserted {operation['op']}", []).append(operation)
    rows = []
    for name, alike in by_name.items():
        owners = {node_id for operation in alike for node_id in operation["owners"]}
        rows.append((name, len(alike), sorted(owners)))
    return rows
