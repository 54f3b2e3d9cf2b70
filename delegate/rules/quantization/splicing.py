"""Replaces steps by rewrites that depend on what calibration has seen, as no rule can."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from delegate.graph.builder import Builder
from delegate.graph.graph import Graph, Step
from delegate.graph.rewriting import compose
from delegate.graph.value import Value
from delegate.rules.rewriter import rewritten


@dataclass(frozen=True)
class Replacement:
    """`formula` takes a Builder and the `inputs`, and gives the step's output or outputs."""

    inputs: Sequence[Value]
    formula: Callable[..., Value | Sequence[Value]]
    origins: frozenset[int] = frozenset()
    """Of other steps whose work it takes over."""


def spliced(graph: Graph, replacement_for: Callable[[Step], Replacement | None]) -> Graph:
    """Steps that no output needs any more are dropped."""
    steps: list[Step] = []
    outputs: dict[Hashable, Value] = {}
    for step in graph.steps:
        if replacement := replacement_for(step):
            new_steps, results = _composed(replacement, step.origins | replacement.origins)
            steps += new_steps
            outputs.update((new.key, old) for new, old in zip(results, step.outputs, strict=True))
        else:
            steps.append(step)
    return rewritten(graph.with_steps(steps).substituted(outputs)) if outputs else graph


def _composed(
    replacement: Replacement, origins: frozenset[int]
) -> tuple[list[Step], Sequence[Value]]:
    def results_of(emit: Builder, *inputs: Value) -> Sequence[Value]:
        results = replacement.formula(emit, *inputs)
        return [results] if isinstance(results, Value) else results

    fragment, results = compose(origins, replacement.inputs, results_of)
    given = {x.key: x for x in replacement.inputs}
    return fragment.with_values(lambda x: given.get(x.key, x)).graph_steps, results
