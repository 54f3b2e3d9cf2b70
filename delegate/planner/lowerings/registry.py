"""The lowering rules, and what it means to apply one to a fragment."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from delegate.builder.builder import Builder
from delegate.builder.fragment import Fragment
from delegate.builder.value import Value
from delegate.device.protocol import LOWERINGS, Reason
from delegate.errors import ConfigError, OpError, TooLargeError, UnsupportedError
from delegate.extensions import owner, taken
from delegate.ir.model import Operation
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Array
from delegate.ops import Op
from delegate.passes.shape_inference import ShapeInference
from delegate.text import counted, printable

Rewrite = Callable[..., Value | Sequence[Value] | None]
"""Takes a Builder and an op's inputs. Gives its outputs, or None if it does not apply."""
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
        env, own = ShapeEnv(), {x.key: x for x in (*step.reads, *step.outputs)}
        env.enter(min(fragment.nodes), ())
        inputs = tuple(x and Value(x.key, x.operand, stable=x.is_constant) for x in step.inputs)
        with Builder(fragment.nodes, replace(step, inputs=inputs), env) as emit:
            try:
                if (results := self.rewrite(emit, *emit.inputs)) is None:
                    unmet = f"the lowering {self.name} needs {emit.unmet}"
                    return Reason("no_lowering", unmet) if emit.unmet else None
                listed = emit.distinct([results] if isinstance(results, Value) else results)
                _check_results(listed, step.outputs)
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
            if any(x.is_constant for x in listed):
                return None
            lowered = emit.finish(listed)
        return lowered.with_values(lambda x: own.get(x.key) or inference.planned_value(x))


def _check_results(results: Sequence[Value], outputs: Sequence[Value]) -> None:
    if len(results) != len(outputs):
        raise OpError(f"it gives {counted(len(results), 'output')}, not {len(outputs)}")
    for x, out in zip(results, outputs, strict=True):
        gaps = (a - b for a, b in zip(x.shape, out.shape, strict=False))
        if (x.dtype, x.rank) != (out.dtype, out.rank) or any(
            isinstance(g, int) and g for g in gaps
        ):
            raise OpError(f"it gives {x.type} in place of {out.type}")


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

    def register(rewrite: _Rewrite) -> _Rewrite:
        key = (name or rewrite.__name__).lower()
        first = RULES[key][0].rewrite if RULES.get(key) else lowers
        if key not in RULES:
            LOWERINGS.insert(LOWERINGS.index("decompose") + 1, key)
        elif key != "decompose" and owner(rewrite) != owner(first):
            raise taken(f"the lowering {key}", rewrite, first)
        RULES.setdefault(key, []).append(Lowering(ops, key, exact, rewrite, samples))
        return rewrite

    return register
