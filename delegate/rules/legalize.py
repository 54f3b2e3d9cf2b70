"""Rewrites each operation that a file format cannot hold into ones that it can."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from delegate.extensions import owner
from delegate.graph.graph import Graph, Step
from delegate.graph.host.base import HostOp
from delegate.graph.rewriting import Patch
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ops.base import Op
from delegate.rules.legalizations.control_flow import inlined
from delegate.rules.legalizations.ranges import with_known_ranges
from delegate.rules.registry import RULES, Rule, When, rules_for
from delegate.rules.rewriter import rewritten

_MOST_DEPTH = 8
"""How often a rule's results are rewritten in turn."""


class FileTarget(Protocol):
    """A file format, which refuses operations as a device does."""

    def __call__(self, step: Operation[Value], /, *, native: bool) -> str | None:
        """Why it cannot hold the operation. One that is `native` was read from this format."""


@dataclass(frozen=True)
class Legalizer:
    target: FileTarget
    native: bool = False
    """Whether the graph was read from the target's format, so that its types are to be kept."""
    folds: bool = False
    """Whether neighbouring operations are merged."""
    is_for_a_host: bool = False
    """Whether the target is a runtime with fewer kernels than the format has ops."""
    own_rules: When | None = None
    """The rules that are for this target alone, which are tried first."""

    def patch(self, nodes: frozenset[int], step: Operation[Value], depth: int = 0) -> Patch | str:
        """The operations that the format can hold for a step, or else why there are none."""
        problem = self.target(step, native=self.native and not depth)
        if problem is None:
            return Patch((step,))
        rules = rules_for(self.own_rules) if self.own_rules else []
        rules += _rules_for(step.definition, self.is_for_a_host)
        for rule in rules if depth < _MOST_DEPTH else ():
            patch = rule.patch(nodes, step)
            if isinstance(patch, str):
                problem = f"{problem}, and its rewrite needs {patch}"
            elif patch:
                legal = self._legal_patch(nodes, step, patch, depth + 1)
                if isinstance(legal, Patch):
                    return legal
                problem = legal or problem
        return problem

    def legalized(self, graphs: Sequence[Graph]) -> tuple[list[Graph], dict[int, str]]:
        """The graphs as the format can hold them, and by origin, why any node cannot be held."""
        problems: dict[int, str] = {}
        done: dict[Graph, Graph] = {}
        occasions = (When.TIDYING, When.FOLDING) if self.folds else (When.TIDYING,)

        def legal_graph(graph: Graph) -> Graph:
            if graph not in done:
                tidy = rewritten(inlined(graph), *occasions)
                tidy = tidy if self.native else with_known_ranges(tidy)
                legal = tidy.with_steps(new for step in tidy.steps for new in legal_steps(step))
                done[graph] = legal if problems else rewritten(legal, *occasions)
            return done[graph]

        def legal_steps(step: Step) -> Iterator[Step]:
            patch = self.patch(step.origins, step)
            if isinstance(patch, str):
                problems.setdefault(max(step.origins), patch)
                return
            for new in patch.steps:
                if isinstance(op := new.definition, HostOp):
                    new = replace(new, definition=op.with_callees(legal_graph))
                yield Step.of(new, step.origins)

        return list(map(legal_graph, graphs)), problems

    def _legal_patch(
        self, nodes: frozenset[int], step: Operation[Value], patch: Patch, depth: int
    ) -> Patch | str | None:
        """The patch with its own operations made legal. If one cannot be, why not, provided that
        it is the same op: an obstacle to another would only confuse."""
        steps, notes = list[Operation[Value]](), list(patch.notes)
        for new in patch.steps:
            legal = self.patch(nodes, replace(new, inserted=new.inserted or step.inserted), depth)
            if isinstance(legal, str):
                return legal if new.op == step.op else None
            steps += legal.steps
            notes += legal.notes
        return Patch(tuple(steps), tuple(dict.fromkeys(notes)))


def _rules_for(op: Op, is_for_a_host: bool) -> list[Rule]:
    """The op's own rules, then decompositions and extensions' lowerings, and last the changes of
    type that serve any op of the vocabulary."""
    unwritable = rules_for(When.UNWRITABLE)
    own = [rule for rule in unwritable if rule.ops != (Op,)]
    lowerings = [
        rule
        for rule in RULES
        if rule.when is When.ALWAYS or (rule.when is When.LISTED and owner(rule.rewrite))
    ]
    if is_for_a_host:
        lowerings += [*rules_for(When.HOST), *(rule for rule in RULES if rule.storable)]
    general = [rule for rule in unwritable if rule.ops == (Op,) and hasattr(op, "name")]
    return [rule for rule in (*own, *lowerings, *general) if isinstance(op, rule.ops)]
