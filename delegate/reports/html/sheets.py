"""Writes a Sheet as a page, with its plots."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from delegate.files import PAGE, PathName
from delegate.reports.html.confusion import worst_confusion
from delegate.reports.html.diagrams import drawn
from delegate.reports.html.plots import plotted
from delegate.reports.html.rendering import render
from delegate.reports.naming import source_name
from delegate.reports.sheet import Sheet
from delegate.text import printable


def write_sheet(sheet: Sheet, path: PathName, inputs: Iterable[object] = ()) -> None:
    inputs = list(inputs)
    with PAGE.replacing(path, inputs) as draft:
        page = render(
            "sheet.html",
            ("theme.css", "sheet.css"),
            (),
            sheet=_without_directories(sheet, inputs),
            plotted=plotted,
            drawn=drawn,
            worst_confusion=worst_confusion,
        )
        draft.write_bytes(page)


def _without_directories(sheet: Sheet, inputs: Iterable[object]) -> Sheet:
    """A page may be shared, and samples go by their paths."""
    given = (os.fsdecode(each) for each in inputs if isinstance(each, str | os.PathLike))
    spellings = {form for each in given for form in (each.rstrip(os.sep), str(Path(each)))}
    paths = sorted((each for each in spellings if os.sep in each), key=len, reverse=True)

    def short(text: str) -> str:
        for path in paths:
            text = text.replace(printable(path), source_name(path).removesuffix("/"))
        return text

    sections = [replace(each, items=list(map(short, each.items))) for each in sheet.sections]
    return replace(sheet, failures=list(map(short, sheet.failures)), sections=sections)
