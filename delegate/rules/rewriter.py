"""Applies rules all over a graph, until none applies."""

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from dataclasses import replace

from delegate.graph.graph import Graph, Step
from delegate.graph.host.base import HostOp
from delegate.graph.matching import Matcher
from delegate.graph.rewriting import Patch
from delegate.graph.value import Value
from delegate.ir.insertion import Purpose
from delegate.rules.registry import Rule, When, rules_for


def rewritten(graph: Graph, *occasions: When) -> Graph:
    """By the rules for those occasions, and without the operations that no output needs."""
    rules = rules_for(*occasions)
    while True:
        rewriting = _Rewriting(_without_dead(graph), rules)
        graph = rewriting.run()
        if not rewriting.has_changed:
            return graph


def _without_dead(graph: Graph) -> Graph:
    needed = {x.key for x in graph.output_values}
    live = []
    for step in reversed(graph.steps):
        if _must_stay(step) or any(y.key in needed for y in step.outputs):
            live.append(step)
            needed.update(x.key for x in step.reads)
    return graph if len(live) == len(graph.steps) else graph.with_steps(reversed(live))


def _must_stay(step: Step) -> bool:
    return isinstance(step.definition, HostOp) or step.is_inserted_for(Purpose.LATE_PREPARATION)


class _Rewriting:
    """One pass in the order of execution. What a rule emits is looked at in turn."""

    def __init__(self, graph: Graph, rules: Sequence[Rule]) -> None:
        self._graph, self._rules = graph, rules
        self._waiting = deque(graph.steps)
        self._kept: dict[Hashable, Step] = {}
        """By id, in the order of execution."""
        self._writers: dict[Hashable, Step] = {}
        self._reads = Counter(x.key for step in graph.steps for x in step.reads)
        self._reads.update(x.key for x in graph.output_values)
        self._outputs = {x.key for x in graph.output_values}
        self._shortcuts: dict[Hashable, Value] = {}
        self._renamed: dict[Hashable, Value] = {}
        """The values that have taken an output's place, and so its key and name."""
        self.has_changed = False

    def run(self) -> Graph:
        while self._waiting:
            step = self._waiting.popleft()
            if self._shortcuts:
                inputs = tuple(x and self._shortcuts.get(x.key, x) for x in step.inputs)
                step = replace(step, inputs=inputs)
            if patch := self._patch(step):
                self._apply(step, patch)
                self.has_changed = True
            else:
                self._keep(step)
        if not self.has_changed:
            return self._graph
        return self._graph.with_steps(self._kept.values()).substituted(self._renamed)

    def _patch(self, step: Step) -> Patch | None:
        for rule in self._rules:
            if isinstance(step.definition, rule.ops):
                patch = rule.patch(step.origins, step, Matcher(self._writers, self._reads))
                if isinstance(patch, Patch) and self._leaves_outputs_written(step, patch):
                    return patch
        return None

    def _leaves_outputs_written(self, step: Step, patch: Patch) -> bool:
        """Each output of a graph needs an operation of its own to write it."""
        x = patch.shortcut
        if x is None or step.outputs[0].key not in self._outputs:
            return True
        return x.key in self._writers and x.key not in self._outputs

    def _apply(self, step: Step, patch: Patch) -> None:
        self._reads.subtract(x.key for x in step.reads)
        self._reads.update(x.key for new in patch.steps for x in new.reads)
        if patch.shortcut:
            self._reads[patch.shortcut.key] += self._reads[step.outputs[0].key]
        origins = step.origins
        for earlier in (self._writers[each.outputs[0].key] for each in patch.absorbed):
            if not any(self._reads[y.key] for y in earlier.outputs):
                del self._kept[earlier.id]
                self._reads.subtract(x.key for x in earlier.reads)
                origins |= earlier.origins
        if patch.shortcut:
            self._take_shortcut(step.outputs[0], patch.shortcut, origins)
        self._waiting.extendleft(Step.of(new, origins) for new in reversed(patch.steps))

    def _take_shortcut(self, old: Value, new: Value, origins: frozenset[int]) -> None:
        """The origins of the operation that goes pass to the one that writes the new value."""
        self._shortcuts[old.key] = new
        if old.key in self._outputs:
            self._outputs.add(new.key)
            self._renamed[new.key] = old
        if writer := self._writers.get(new.key):
            self._keep(replace(writer, origins=writer.origins | origins))

    def _keep(self, step: Step) -> None:
        self._kept[step.id] = step
        self._writers.update((y.key, step) for y in step.outputs)
