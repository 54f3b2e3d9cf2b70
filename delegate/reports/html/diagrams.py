"""Lays out a graph as a still picture."""

from typing import Any

from delegate.reports.html.layout import Point, lay_out
from delegate.reports.sheet import Diagram

_BOX_WIDTH, _BOX_HEIGHT = 156, 36
_COLUMN, _ROW = 168, 50
_MOST_LETTERS = 24


def drawn(diagram: Diagram) -> dict[str, Any]:
    layout = lay_out(range(len(diagram.boxes)), diagram.edges)
    bends = (point for route in layout.routes.values() for point in route)
    columns = [column for column, _ in (*layout.places.values(), *bends)]
    leftmost = min(columns)

    def centre(point: Point) -> tuple[int, int]:
        column, row = point
        return round((column - leftmost + 0.5) * _COLUMN), round((row + 0.5) * _ROW)

    edges = []
    for writer, reader in diagram.edges:
        (x, top), (end_x, bottom) = centre(layout.places[writer]), centre(layout.places[reader])
        between = map(centre, layout.routes.get((writer, reader), ()))
        points = (x, top + _BOX_HEIGHT // 2), *between, (end_x, bottom - _BOX_HEIGHT // 2)
        edges.append(" ".join(f"{across},{down}" for across, down in points))
    boxes = []
    for number, box in enumerate(diagram.boxes):
        x, y = centre(layout.places[number])
        detail = box.detail
        if len(detail) > _MOST_LETTERS:
            detail = "…" + detail[1 - _MOST_LETTERS :]
        boxes.append((x - _BOX_WIDTH // 2, y - _BOX_HEIGHT // 2, box, detail))
    return {
        "boxes": boxes,
        "edges": edges,
        "box": (_BOX_WIDTH, _BOX_HEIGHT),
        "width": round((max(columns) - leftmost + 1) * _COLUMN),
        "height": layout.rows * _ROW,
    }
