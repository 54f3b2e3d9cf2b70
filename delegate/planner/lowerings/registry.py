"""The lowering rules, and what it means to apply one to a fragment."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import TypeVar

from delegate.builder.fragment import Emitter, Fragment, Step, Value
from delegate.device.protocol import LOWERINGS, Reason
from delegate.errors import TooLargeError
from delegate.ops import Op
from delegate.passes.shape_inference import ShapeInference

Rewrite = Callable[..., Value | tuple[Value, ...] | None]
"""Takes an emitter and an op's inputs. Gives its outputs, or None if it does not apply."""
_Rewrite = TypeVar("_Rewrite", bound=Rewrite)


@dataclass(frozen=True)
class Lowering:
    ops: tuple[type[Op], ...]
    name: str
    exact: bool
    rewrite: Rewrite

    def apply(
        self, inference: ShapeInference, fragment: Fragment, keys: Collection[Hashable]
    ) -> Fragment | Reason | None:
        """Rewrites the steps whose first outputs have those keys. If it changes none, the result
        is the rule's reason for that, or None."""
        steps: list[Step] = []
        notes, changed, reason = list(fragment.notes), False, None
        for step in fragment.steps:
            wanted = step.outputs[0].key in keys and isinstance(step.op, self.ops)
            emit = Emitter(inference, fragment, step)
            # An inserted step may be shared with other nodes, so it is never one node's to change.
            if wanted and not step.inserted and (results := self._results(emit)):
                steps += emit.finish(results)
                changed = True
                if emit.note or not self.exact:
                    notes.append(emit.note or "its results can differ from the CPU's")
            else:
                steps.append(step)
                if emit.unmet:
                    reason = Reason("no_lowering", f"the lowering {self.name} needs {emit.unmet}")
        if not changed:
            return reason
        names = (*fragment.lowerings, self.name)
        return Fragment(fragment.nodes, tuple(steps), names, tuple(dict.fromkeys(notes)))

    def _results(self, emit: Emitter) -> tuple[Value, ...] | None:
        try:
            results = self.rewrite(emit, *emit.inputs)
        except TooLargeError:  # an intermediate tensor is past a limit that the node's own are not
            return None
        return (results,) if isinstance(results, Value) else results


RULES: dict[str, list[Lowering]] = {name: [] for name in LOWERINGS}
"""Rules that share a name are alternatives, and are tried in the order of their definitions."""


def lowers(*ops: type[Op], name: str, exact: bool = True) -> Callable[[_Rewrite], _Rewrite]:
    """Registers a rule for these ops and their subclasses. It is exact if its results equal the
    CPU path's bit for bit; `Emitter.inexact` overrides that for one use."""

    def register(rewrite: _Rewrite) -> _Rewrite:
        RULES[name].append(Lowering(ops, name, exact, rewrite))
        return rewrite

    return register
