"""Writes an explanation or a comparison as one HTML page that needs nothing else."""

import os
from collections import Counter
from pathlib import PurePath
from typing import Any

from delegate.errors import ConfigError
from delegate.extras import needs_extra as needs_extra
from delegate.files import PAGE
from delegate.planner.plan import Plan
from delegate.reports.compare.differences import REFERENCES, Comparison
from delegate.reports.estimate.figures import Estimate
from delegate.reports.explain.findings import Explanation
from delegate.reports.explain.findings import share as share
from delegate.reports.html.cards import cards
from delegate.reports.html.drawing import drawing
from delegate.reports.html.rendering import render
from delegate.text import counted as counted
from delegate.text import printable as printable


def write_html(
    result: Explanation | Comparison,
    path: str | os.PathLike[str],
    *,
    estimate: Estimate | None = None,
) -> None:
    """Saves the graph and the findings as a page. `estimate` adds each node's cost."""
    if not isinstance(result, Explanation | Comparison):
        raise ConfigError(f"expected an Explanation or a Comparison, not a {type(result).__name__}")
    if estimate is not None and not _describes(estimate, result.plan):
        raise ConfigError("estimate must be an Estimate of the same model on the same device")
    with PAGE.replacing(path, [result._wiring.model]) as draft:
        draft.write_bytes(_render(result, estimate))


def _describes(estimate: object, plan: Plan) -> bool:
    nodes = {(node.id, node.op, node.name) for node in plan.nodes}
    return (
        isinstance(estimate, Estimate)
        and estimate.device == plan.device
        and all((row.id, row.op, row.name) in nodes for row in estimate.nodes)
    )


def _render(result: Explanation | Comparison, estimate: Estimate | None) -> bytes:
    plan = result.plan
    comparison = result if isinstance(result, Comparison) else None
    diverging = [node.id for node in comparison.nodes if node.diverges] if comparison else []
    picture = drawing(plan, result._wiring, set(diverging))
    data = {
        **picture,
        "cards": cards(result, estimate),
        "first": comparison and comparison.first_divergence,
    }
    drawn = Counter(node.placement for node in plan.nodes if node.id in picture["places"])
    context: dict[str, Any] = {
        "model": PurePath(result._wiring.model).name,
        "plan": plan,
        "explanation": None if comparison else result,
        "comparison": comparison,
        "reference": comparison and REFERENCES[comparison.against],
        "diverging": diverging,
        "estimate": estimate,
        "drawn": drawn,
        "hidden": len(plan.nodes) - drawn.total(),
    }
    scripts = "graph.js", "plot.js", "page.js"
    return render("page.html", ("theme.css", "page.css"), scripts, data=data, **context)
