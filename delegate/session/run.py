"""One run of a session: the graphs that it calls, the state that it changes, and its loop limit."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from delegate.errors import OpError
from delegate.graph.graph import Graph
from delegate.ir.tensors import Array, Operand
from delegate.session.pipeline import RunContext, Values
from delegate.session.progress import Progress


class GraphRunner(Protocol):
    def run(self, inputs: Values, context: RunContext, /) -> Values:
        """Runs one graph."""


class Run:
    """Works on its own copy of the variables, so that a run that fails changes nothing."""

    def __init__(
        self,
        runners: Mapping[int, GraphRunner],
        variables: dict[Hashable, Any],
        most_iterations: int,
        timeout: float | None = None,
        on_iteration: Callable[[int], None] | None = None,
    ) -> None:
        self.variables = variables.copy()
        self.progress = Progress(timeout)
        self._runners, self._on_iteration = runners, on_iteration
        self._iterations, self._most_iterations = 0, most_iterations

    def execute(self, graph: Graph, inputs: Values) -> Values:
        runner = self._runners[graph.index]
        if not graph.variables:
            return runner.run(inputs, self)
        key, tensors = ("tensors", graph.index), graph.inputs[-graph.variables :]
        state = self.variables.get(key) or [_initial(graph.tensors[index]) for index in tensors]
        values = runner.run(inputs | dict(zip(tensors, state, strict=True)), self)
        self.variables[key] = [values[index] for index in graph.outputs[-graph.variables :]]
        return values

    def call(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        values = self.execute(graph, dict(zip(graph.arguments, arguments, strict=True)))
        return [values[index] for index in graph.results]

    def count_iteration(self) -> None:
        self._iterations += 1
        if self._on_iteration:
            self._on_iteration(self._iterations)
        if self._iterations > self._most_iterations:
            raise OpError(
                f"the run's loops have reached the limit of {self._most_iterations:,} iterations;"
                " if they do end, raise max_loop_iterations"
            )


def _initial(variable: Operand) -> Array:
    """A variable starts at zero, which for a quantized one is its zero point."""
    value = variable.quantization.zero_points[0] if variable.is_quantized else 0
    return np.full(variable.expected_shape, value, variable.dtype)
