"""Finds an endless loop on the CPU, which reaches the limit far sooner than round trips would."""

import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from delegate.errors import DelegateError
from delegate.graph.graph import Graph
from delegate.session.pipeline import Values
from delegate.session.progress import CannotTellError
from delegate.session.run import GraphRunner, Run

LONG_LOOP = 500
"""The iterations after which a run on a server looks ahead."""


@dataclass
class LookAhead:
    """Makes a long run again in this process. Only its reaching the limit counts: no result does.

    It gives up unless it goes at twice the run's pace, so it adds half to a run's time at most.
    """

    runners: Mapping[int, GraphRunner]
    variables: dict[Hashable, Any]
    most_iterations: int
    graph: Graph
    inputs: Values
    start: float = field(default_factory=time.monotonic)

    def on_iteration(self, number: int) -> None:
        if number == LONG_LOOP:
            self._look()

    def _look(self) -> None:
        begun, reached = time.monotonic(), 0
        seconds_each = (begun - self.start) / LONG_LOOP / 2

        def keep_pace(number: int) -> None:
            nonlocal reached
            reached = number
            if time.monotonic() - begun > seconds_each * max(number, LONG_LOOP):
                raise CannotTellError

        run = Run(self.runners, self.variables, self.most_iterations, None, keep_pace)
        run.progress.is_look_ahead = True
        try:
            run.execute(self.graph, self.inputs)
        except CannotTellError:
            pass
        except DelegateError:
            if reached > self.most_iterations:
                raise
