"""Runs a rule through the builder, in place of one operation or to make new ones."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from delegate.errors import OpError
from delegate.graph.builder import Builder
from delegate.graph.fragment import Fragment
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Operand
from delegate.ops.base import Op
from delegate.text import counted

Rewrite = Callable[..., Value | Sequence[Value] | None]
"""Takes a Builder and an op's inputs. Gives its outputs, or None if it does not apply."""


def rewrite(nodes: frozenset[int], step: Operation[Value], rule: Rewrite) -> Fragment | str | None:
    """The operations that replace a step. If the rule does not apply, what it needs, if it says."""
    env, own = ShapeEnv(), {x.key: x for x in (*step.reads, *step.outputs)}
    env.enter(min(nodes), ())
    with Builder(nodes, replace(step, inputs=_stable(step.inputs)), env) as emit:
        if (results := rule(emit, *emit.inputs)) is None:
            return emit.unmet
        listed = emit.distinct([results] if isinstance(results, Value) else results)
        _check_results(listed, step.outputs)
        if any(x.is_constant for x in listed):
            return None
        return emit.finish(listed).with_values(lambda x: own.get(x.key, x))


def compose(
    nodes: Iterable[int], inputs: Sequence[Value], rule: Callable[..., Sequence[Value]]
) -> tuple[Fragment, tuple[Value, ...]]:
    """New operations on these inputs, and their results."""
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
