"""Rewrites each operation that TFLite cannot hold into ones that it can."""

from contextlib import suppress
from dataclasses import replace

from delegate.errors import TooLargeError, UnsupportedError
from delegate.extensions import owner
from delegate.formats.tflite.support import obstacle
from delegate.graph.fragment import Fragment
from delegate.graph.network import Control, Network, Traced
from delegate.graph.rewriting import Rewrite, rewrite
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ops.base import Op
from delegate.rules import legalizations as rules
from delegate.rules.cleanup import tidied
from delegate.rules.legalizations.control_flow import inlined
from delegate.rules.legalizations.ranges import with_known_ranges
from delegate.rules.lowerings.registry import RULES

_MOST_DEPTH = 8
"""How often a rule's results are rewritten in turn."""


class Legalizer:
    """What is `from_tflite` keeps its types. With `folds`, neighbouring operations are merged."""

    def __init__(self, *, from_tflite: bool = False, folds: bool = False) -> None:
        self._from_tflite, self._exact = from_tflite, not folds
        self._done: dict[Network, Network] = {}
        self.problems: dict[int, str] = {}
        """Why a node cannot be written, by its id."""

    def legalized(self, network: Network) -> Network:
        if network not in self._done:
            steps: list[Traced] = []
            flat = tidied(inlined(network), exact=self._exact)
            for nodes, step in flat if self._from_tflite else with_known_ranges(flat):
                if isinstance(new := self.steps(nodes, step), str):
                    self.problems.setdefault(max(nodes), new)
                else:
                    steps += ((nodes, self._with_legal_graphs(each)) for each in new)
            whole = flat.with_steps(steps)
            self._done[network] = whole if self.problems else tidied(whole, exact=self._exact)
        return self._done[network]

    def steps(
        self, nodes: frozenset[int], step: Operation[Value], depth: int = 0
    ) -> list[Operation[Value]] | str:
        """The operations that TFLite can hold for a step, or else why there are none."""
        if (problem := obstacle(step, from_tflite=self._from_tflite and not depth)) is None:
            return [step]
        for rule in _rules_for(step.definition) if depth < _MOST_DEPTH else ():
            with suppress(UnsupportedError, TooLargeError):
                if isinstance(fragment := rewrite(nodes, step, rule), str):
                    problem = f"{problem}, and its rewrite needs {fragment}"
                elif isinstance(fragment, Fragment):
                    steps: list[Operation[Value]] = []
                    for new in fragment.steps:
                        new = replace(new, inserted=new.inserted or step.inserted)
                        if isinstance(legal := self.steps(nodes, new, depth + 1), str):
                            problem = legal if new.op == step.op else problem
                            break
                        steps += legal
                    else:
                        return steps
        return problem

    def _with_legal_graphs(self, step: Operation[Value]) -> Operation[Value]:
        if not isinstance(op := step.definition, Control):
            return step
        graphs = tuple((field, self.legalized(network)) for field, network in op.graphs)
        return replace(step, definition=replace(op, graphs=graphs))


def _rules_for(op: Op) -> list[Rewrite]:
    """The op's own rules, then decompositions and extensions' lowerings, and then changes of
    type."""
    lowerings = (rule for listed in RULES.values() for rule in listed if isinstance(op, rule.ops))
    return [
        *(rule for kinds, rule in rules.LEGALIZATIONS if isinstance(op, kinds) and kinds != (Op,)),
        *(r.rewrite for r in lowerings if r.name in ("decompose", "zero_bias") or owner(r.rewrite)),
        *(rule for kinds, rule in rules.LEGALIZATIONS if kinds == (Op,) and hasattr(op, "name")),
    ]
