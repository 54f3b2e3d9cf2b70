"""A progress bar on stderr, for work that takes a while."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

_Item = TypeVar("_Item")


def tracked(items: Iterable[_Item], what: str, total: int | None, shown: bool) -> Iterator[_Item]:
    if not shown:
        yield from items
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        yield from progress.track(items, total, description=what)


@contextmanager
def busy(what: str, shown: bool) -> Iterator[None]:
    """For one of an unknown number of steps. Only a terminal shows it, and only while it lasts."""
    if not shown:
        yield
        return
    from rich.console import Console

    with Console(stderr=True).status(what):
        yield
