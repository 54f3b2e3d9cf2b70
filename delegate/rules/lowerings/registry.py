"""The lowering rules, and what it means to apply one to a fragment."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from delegate.device.protocol import LOWERINGS, Reason
from delegate.errors import ConfigError, TooLargeError, UnsupportedError
from delegate.extensions import owner, taken
from delegate.graph.fragment import Fragment
from delegate.graph.rewriting import Rewrite, rewrite
from delegate.graph.shape_inference import ShapeInference
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.tensors import Array
from delegate.ops import Op
from delegate.text import printable

_Rewrite = TypeVar("_Rewrite", bound=Rewrite)
_INEXACT = "its results can differ from the CPU's"


Sample = tuple[Op, Sequence[Array]]
"""An op and inputs for it, on which `delegate conform` checks a lowering."""


@dataclass(frozen=True)
class Lowering:
    ops: tuple[type[Op], ...]
    name: str
    exact: bool
    rewrite: Rewrite
    samples: Sequence[Sample]

    def apply(
        self, inference: ShapeInference, fragment: Fragment, keys: Collection[Hashable]
    ) -> Fragment | Reason | None:
        """Rewrites the steps whose first outputs have those keys. If it changes none, the result
        is the rule's reason for that, or None."""
        steps: list[Operation[Value]] = []
        notes, changed, reason = list(fragment.notes), False, None
        for step in fragment.steps:
            wanted = isinstance(step.definition, self.ops) and step.outputs[0].key in keys
            # An inserted step may be shared with other nodes, so it is never one node's to change.
            new = self._lowered(inference, fragment, step) if wanted and not step.inserted else None
            if isinstance(new, Fragment):
                steps += new.steps
                changed = True
                notes += new.notes or ([] if self.exact else [_INEXACT])
            else:
                steps.append(step)
                reason = new or reason
        if not changed:
            return reason
        names = (*fragment.lowerings, self.name)
        return Fragment(fragment.nodes, tuple(steps), names, tuple(dict.fromkeys(notes)))

    def _lowered(
        self, inference: ShapeInference, fragment: Fragment, step: Operation[Value]
    ) -> Fragment | Reason | None:
        try:
            lowered = rewrite(fragment.nodes, step, self.rewrite)
        except TooLargeError:  # an inner tensor is past a limit that the node's own are not
            return None
        except UnsupportedError as error:
            cause = Reason("no_lowering", f"the lowering {self.name} does not apply: {error}")
            return cause if owner(self.rewrite) else None
        except Exception as error:
            if not (culprit := owner(self.rewrite)):
                raise
            node = inference.graph.node(min(fragment.nodes))
            raise ConfigError(
                f"{node}: the lowering {self.name} of {culprit} failed: {printable(str(error))}"
            ) from error
        if isinstance(lowered, str):
            return Reason("no_lowering", f"the lowering {self.name} needs {lowered}")
        own = {*step.reads, *step.outputs}
        return lowered and lowered.with_values(
            lambda x: x if x in own else inference.planned_value(x)
        )


RULES: dict[str, list[Lowering]] = {name: [] for name in LOWERINGS}
"""Rules that share a name are alternatives, and are tried in the order of their definitions."""


def lowers(
    *ops: type[Op], name: str | None = None, exact: bool = True, samples: Sequence[Sample] = ()
) -> Callable[[_Rewrite], _Rewrite]:
    """Registers a lowering for these ops and their subclasses, by default under the function's
    name.

    It is exact if it changes no integer result, and a float one only by its rounding.
    `Builder.inexact` overrides that for one use.
    """
    if not ops or not all(isinstance(op, type) and issubclass(op, Op) for op in ops):
        raise ConfigError("lowers takes the classes of ops, as in @lowers(ops.Cos)")

    def register(rule: _Rewrite) -> _Rewrite:
        key = (name or rule.__name__).lower()
        first = RULES[key][0].rewrite if RULES.get(key) else lowers
        if key not in RULES:
            LOWERINGS.insert(LOWERINGS.index("decompose") + 1, key)
        elif key != "decompose" and owner(rule) != owner(first):
            raise taken(f"the lowering {key}", rule, first)
        RULES.setdefault(key, []).append(Lowering(ops, key, exact, rule, samples))
        return rule

    return register
