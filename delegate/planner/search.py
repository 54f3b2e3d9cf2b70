"""The order in which one node's lowerings are tried, and the record of those that were refused."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from delegate.device.protocol import BAR, LOWERINGS, Reason, is_bar
from delegate.graph.fragment import Fragment
from delegate.graph.graph import Node
from delegate.graph.shape_inference import ShapeInference
from delegate.planner.lowering import lowerings
from delegate.planner.reasons import after_lowering, lowering_ruled_out
from delegate.planner.target import Target
from delegate.rules.lowerings import signedness
from delegate.rules.lowerings.hybrid import hybrid_lowerings, is_hybrid
from delegate.rules.registry import LEGALIZE

_MOST_LATER_REASONS = 3
_NO_SUCH_OP = "op"
"""The code by which a device may say that it lacks an op altogether, which saves it queries."""


@dataclass(frozen=True)
class Objection:
    """One reason against a fragment."""

    reason: Reason
    op: str = ""
    key: Hashable = None
    """That of the refused step's first output. None if the fragment is refused as a whole."""
    final: bool = False
    """Whether no other lowering is to be tried."""
    is_soft: bool = False
    """Whether the device accepts the step, and only says that it is costly."""


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """A way to run a node that was refused."""

    lowering: tuple[str, ...] | None
    """None for the node as it is."""
    reasons: tuple[Reason, ...]


class Search:
    """A refused fragment gives rise to others, by each rule that rewrites its refused steps.

    Rules compose only in the order of `LOWERINGS`, so the search ends, and meets no combination
    twice. Exact fragments come first, and then those with the fewest lowerings.

    A fragment that is accepted but costly is kept in reserve. The search goes on among those that
    are as exact, and comes back to it if the device takes none of them without complaint.
    """

    def __init__(
        self, inference: ShapeInference, node: Node, native: Fragment, target: Target
    ) -> None:
        self._inference = inference
        self._target = target
        self._refused: list[tuple[Fragment, Sequence[Objection]]] = []
        self._lacking: set[str] = set()
        """The ops that the device has said it lacks altogether."""
        self._declined: dict[Reason, None] = {}
        """Why rules did not apply, from those that say."""
        self._waiting = [native]
        """The fragments that are yet to be tried."""
        self._reserve: Fragment | None = None
        self._refused_before_reserve = 0
        self._has_settled_for_cost = False
        first = native.steps[0]
        self._is_converted = node.id in inference.decomposed
        self._is_pattern = (
            len(native.nodes) > 1
            and first.outputs[0].dtype.kind == "f"
            and not first.definition.packed_types
        )
        """If the op that was recognised is refused, the file's own nodes are the next way."""
        self._lower_hybrids(node, native)
        self.fragment = self._next()
        """The lowering to ask about, or the one accepted. None once all were refused."""

    def _lower_hybrids(self, node: Node, native: Fragment) -> None:
        """An op with a float input and quantized weights is only ever offered in a lowered form."""
        keys = {
            step.outputs[0].key
            for step in native.steps
            if is_hybrid(step.definition, [x and x.operand for x in step.inputs])
        }
        if not keys:
            return
        chosen = self._target.options.hybrid
        names = [name for name in hybrid_lowerings() if chosen in ("auto", name)]
        self._waiting = self._rewritten(native, names, keys)
        self._is_pattern = False
        if not self._waiting:
            self._refused.append((native, [Objection(_no_hybrid_lowering(node, self._target))]))

    @property
    def minds_cost(self) -> bool:
        """Whether soft objections to the current fragment are of any use."""
        return not (self._is_pattern or self._has_settled_for_cost)

    def refuse(self, objections: Sequence[Objection]) -> None:
        assert self.fragment
        if self._reserve is None and all(objection.is_soft for objection in objections):
            self._reserve = self.fragment
            self._refused_before_reserve = len(self._refused)
        if self._is_pattern or any(objection.final for objection in objections):
            self.give_up(objections)
        else:
            self._branch(self.fragment, objections)
            self.fragment = self._next()
        if self.fragment is None and self._reserve:
            self.fragment, self._reserve = self._reserve, None
            self._has_settled_for_cost = True
            del self._refused[self._refused_before_reserve :]

    def give_up(self, objections: Sequence[Objection]) -> None:
        assert self.fragment
        self._record(self.fragment, objections)
        self.fragment = None

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        attempts = (
            Attempt(
                lowering=fragment.lowerings or None,
                reasons=tuple(dict.fromkeys(objection.reason for objection in objections)),
            )
            for fragment, objections in self._refused
        )
        return tuple(dict.fromkeys(attempts))

    @property
    def reasons(self) -> list[Reason]:
        """All the reasons of the first refusal, and a few that later lowerings add to it."""
        (_, first), *others = self._refused
        seen = {(objection.op, objection.reason.code) for objection in first}
        limits = {code for _, code in seen} - {_NO_SUCH_OP}
        later = list(self._declined)
        for fragment, objections in others:
            is_alternative = fragment.lowerings[-1] in hybrid_lowerings()
            for objection in objections:
                reason = objection.reason
                code = objection.reason.code
                if (objection.op, code) not in seen and (is_alternative or code not in limits):
                    seen.add((objection.op, code))
                    if not is_alternative:
                        reason = after_lowering(reason, fragment.lowerings)
                    later.append(reason)
        return [objection.reason for objection in first] + later[:_MOST_LATER_REASONS]

    def _record(self, fragment: Fragment, objections: Sequence[Objection]) -> None:
        """Leaves out bars on lowerings. `_branch` reports those whose lowering would apply."""
        refusals = [o for o in objections if not is_bar(o.reason)]
        hard = [o for o in refusals if not o.is_soft]
        self._refused.append((fragment, hard or refusals or objections))

    def _branch(self, fragment: Fragment, objections: Sequence[Objection]) -> None:
        """Records a refusal, and queues the fragments that later lowerings make of this one."""
        self._record(fragment, objections)
        self._lacking.update(o.op for o in objections if o.reason.code == _NO_SUCH_OP)
        applied = tuple(name for name in fragment.lowerings if name != "signedness")
        last = max(map(LOWERINGS.index, (*hybrid_lowerings(), *applied)))
        keys = {objection.key for objection in objections}
        base = replace(fragment, lowerings=applied)
        for name in LOWERINGS[last + 1 :]:
            bars = [o for o in objections if o.reason.code == BAR + name]
            others = self._rewritten(base, [name], keys)
            if others and bars and not (self._is_converted and name == "lookup_table"):
                for bar in bars:
                    self._declined[lowering_ruled_out(bar.reason, name)] = None
            else:
                self._waiting += (
                    other
                    for other in others
                    if self._lacking.isdisjoint(_common_ops(fragment, other))
                )

    def _rewritten(
        self, fragment: Fragment, names: Sequence[str], keys: set[Hashable]
    ) -> list[Fragment]:
        results = [
            result
            for name in names
            for result in lowerings(
                name, self._inference, fragment, keys, is_listed=self._target.allows(name)
            )
        ]
        self._declined.update((result, None) for result in results if isinstance(result, Reason))
        return [result for result in results if isinstance(result, Fragment)]

    def _next(self) -> Fragment | None:
        while self._waiting:
            best = min(self._waiting, key=_preference)
            self._waiting = [other for other in self._waiting if other is not best]
            if self._reserve and not set(best.notes).issubset(self._reserve.notes):
                continue
            fragment, objections = self._in_the_devices_types(best)
            if not objections:
                return fragment
            self._branch(fragment, objections)
        return None

    def _in_the_devices_types(self, fragment: Fragment) -> tuple[Fragment, list[Objection]]:
        lacking = self._target.signedness
        name = self._target.info.name
        steps = [step for step in fragment.steps if signedness.is_affected(step, lacking)]
        if not steps:
            return fragment, []
        objections = [
            Objection(
                Reason(
                    "signedness",
                    f"{name} takes {signedness.taken(step, lacking)} only, and {obstacle}",
                ),
                step.op,
                step.outputs[0].key,
            )
            for step in steps
            if (obstacle := signedness.obstacle(step, lacking))
        ]
        notes = dict.fromkeys((*fragment.notes, *filter(None, map(signedness.difference, steps))))
        names = (*fragment.lowerings, "signedness")
        return replace(fragment, lowerings=names, notes=tuple(notes)), objections


def _common_ops(one: Fragment, other: Fragment) -> set[str]:
    return {step.op for step in one.steps} & {step.op for step in other.steps}


def _preference(fragment: Fragment) -> tuple[bool, int, bool]:
    """Exact first, then the fewest lowerings, and then the device's own before `export`'s."""
    return bool(fragment.notes), len(fragment.lowerings), LEGALIZE in fragment.lowerings


def _no_hybrid_lowering(node: Node, target: Target) -> Reason:
    hybrid = target.options.hybrid
    if hybrid == "qd8" and target.allows("qd8"):
        message = f'hybrid="{hybrid}" has no lowering for {node.op}; use "auto" or "dequantize"'
        return Reason("no_lowering", message, quantity="hybrid", found=hybrid)
    needed = "dequantize" if hybrid == "auto" else hybrid
    message = (
        f"a float input with quantized weights needs the lowering {needed},"
        f" which {target.info.name} does not list"
    )
    return Reason("no_lowering", message, quantity="activation type", found="float32")
