"""Runs a rule through the builder, in place of one operation or to make new ones."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from delegate.errors import OpError
from delegate.graph.builder import Builder
from delegate.graph.fragment import Fragment
from delegate.graph.matching import Matcher, NoMatchError
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Operand
from delegate.ops.base import Op
from delegate.text import counted

Rewrite = Callable[..., Value | Sequence[Value] | None]
"""Takes a Builder and an op's inputs. Gives its outputs, or None if it does not apply."""


@dataclass(frozen=True)
class Patch:
    """What a rule puts in place of one operation."""

    steps: tuple[Operation[Value], ...]
    """They write that operation's outputs."""
    notes: tuple[str, ...] = ()
    """How the results can differ."""
    absorbed: tuple[Operation[Value], ...] = ()
    """The earlier operations that the rule has matched, whose work the steps now do."""
    shortcut: Value | None = None
    """If there are no steps, the value that the operation's readers get instead."""


def rewrite(
    nodes: frozenset[int], step: Operation[Value], rule: Rewrite, match: Matcher | None = None
) -> Patch | str | None:
    """If the rule does not apply, the result is what it says it needs, or None.

    Only with a matcher may a rule look at other operations, or do away with its own.
    """
    env = ShapeEnv()
    env.enter(min(nodes), ())
    source = Operation(step.definition, _stable(step.inputs), step.outputs, step.inserted)
    emit: Builder
    with Builder(nodes, source, env, match=match) as emit:
        try:
            results = rule(emit, *emit.inputs)
        except NoMatchError:
            return None
        if results is None:
            return emit.unmet
        absorbed = tuple(match.passed) if match else ()
        known = {x.key: x for each in (*absorbed, step) for x in (*each.reads, *each.outputs)}
        if match and isinstance(results, Value) and not emit.writes(results):
            return Patch((), (), absorbed, known.get(results.key, results))
        listed = emit.distinct([results] if isinstance(results, Value) else results)
        _check_results(listed, step.outputs)
        if any(x.is_constant for x in listed):
            return None
        fragment = emit.finish(listed).with_values(lambda x: known.get(x.key, x))
        return Patch(fragment.steps, fragment.notes, absorbed)


def compose(
    nodes: Iterable[int], inputs: Sequence[Value], rule: Callable[..., Sequence[Value]]
) -> tuple[Fragment, tuple[Value, ...]]:
    """New operations on these inputs, and their results."""
    emit: Builder
    with Builder(nodes, Operation(Op(), _stable(inputs), ()), ShapeEnv()) as emit:
        results = emit.distinct(rule(emit, *emit.inputs))
        emit.outputs = tuple(Value(x.key, Operand(x.type, x.data)) for x in results)
        return emit.finish(results), emit.outputs


def _stable(inputs: Sequence[Value | None]) -> tuple[Value | None, ...]:
    return tuple(x and Value(x.key, x.operand, stable=x.is_constant) for x in inputs)


def _check_results(results: Sequence[Value], outputs: Sequence[Value]) -> None:
    if len(results) != len(outputs):
        raise OpError(f"it gives {counted(len(results), 'output')}, not {len(outputs)}")
    for x, out in zip(results, outputs, strict=True):
        gaps = (a - b for a, b in zip(x.shape, out.shape, strict=False))
        differs = any(isinstance(gap, int) and gap for gap in gaps)
        if differs or (x.dtype, x.rank) != (out.dtype, out.rank):
            raise OpError(f"it gives {x.type} in place of {out.type}")
