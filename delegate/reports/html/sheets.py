"""Writes a Sheet as a page, with its plots."""

from collections.abc import Iterable

from delegate.files import PAGE, PathName
from delegate.reports.html.confusion import worst_confusion
from delegate.reports.html.diagrams import drawn
from delegate.reports.html.plots import plotted
from delegate.reports.html.rendering import render
from delegate.reports.sheet import Sheet


def write_sheet(sheet: Sheet, path: PathName, inputs: Iterable[object] = ()) -> None:
    with PAGE.replacing(path, inputs) as draft:
        page = render(
            "sheet.html",
            ("theme.css", "sheet.css"),
            (),
            sheet=sheet,
            plotted=plotted,
            drawn=drawn,
            worst_confusion=worst_confusion,
        )
        draft.write_bytes(page)
