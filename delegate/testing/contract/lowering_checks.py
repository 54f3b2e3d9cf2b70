"""Checks each lowering that an extension adds against the op that it replaces."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from delegate import extensions
from delegate.errors import DelegateError
from delegate.graph.fragment import Fragment
from delegate.graph.graph import Graph, Node
from delegate.graph.shape_inference import ShapeInference
from delegate.ir.model import Operation
from delegate.ir.tensors import Array, Operand
from delegate.ops import OPS, Op
from delegate.planner.linker import build
from delegate.planner.lowering import apply_rule
from delegate.rules.registry import RULES, Rule, Sample
from delegate.runtime import Program
from delegate.testing.contract.suite import CheckResult

_EXACT, _INEXACT = 1e-5, 2e-2
"""The error that is allowed, as a share of the peak."""


def check_lowerings() -> Iterator[CheckResult]:
    extensions.load()
    for rule in RULES:
        if extensions.owner(rule.rewrite):
            name = f"lowering_{rule.name}"
            try:
                errors = [_error(rule, *sample) for sample in rule.samples or _samples(rule)]
            except DelegateError as error:
                yield CheckResult(name, "failed", str(error))
                continue
            if all(error is None for error in errors):
                errors = ["it applies to no sample; give `lowers` some in `samples`"]
            problem = next(filter(None, errors), "")
            yield CheckResult(name, "failed" if problem else "passed", problem)


def _samples(rule: Rule) -> Iterator[Sample]:
    """Each op with its default attributes, on float32 tensors, if it takes those."""
    rng = np.random.default_rng(0)
    for kind in (kind for kind in OPS.values() if issubclass(kind, rule.ops)):
        for count in (1, 2, 3):
            if kind.signatures.accept(("float32",) * count, ("float32",)):
                with suppress(TypeError):  # an attribute has no default
                    yield kind(), list(rng.uniform(-4, 4, (count, 2, 3, 8)).astype(np.float32))


def _error(rule: Rule, op: Op, arrays: Sequence[Array]) -> str | None:
    """What is wrong, which may be nothing. None if the lowering does not apply."""
    steering = {*op.shape_inputs, *op.parameters}
    given = [Operand.constant(np.asarray(x)) for x in arrays]
    tensors = [x if i in steering else Operand(x.type) for i, x in enumerate(given)]
    tensors += map(Operand, op.output_types(*given))
    inputs = tuple(i for i in range(len(given)) if i not in steering)
    outputs = tuple(range(len(given), len(tensors)))
    node = Node(0, op.name, "sample", Operation(op, tuple(range(len(given))), outputs))
    inference = ShapeInference.of(Graph(0, tuple(tensors), (node,), inputs, outputs), {})
    whole = inference.fragment(node)
    if not isinstance(lowered := apply_rule(rule, inference, whole, outputs), Fragment):
        return None

    def run(fragment: Fragment) -> list[Array]:
        linked = build([fragment], inference, outputs.__contains__, {})
        results = Program(linked.model).run([given[i].value for i in linked.inputs])[0]
        return [results[linked.outputs.index(index)] for index in outputs]

    for got, wanted in zip(run(lowered), run(whole), strict=True):
        peak = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        allowed = peak * (_INEXACT if lowered.notes else _EXACT * (wanted.dtype.kind == "f"))
        if (wrong := ~np.isclose(got, wanted, 0, allowed, equal_nan=True)).any():
            return f"it gives {got[wrong][0]:.6g} where {op.name} gives {wanted[wrong][0]:.6g}"
    return ""
