"""Comparisons. Those of traced dims are constants where the result is proven."""

import math

import numpy as np

from delegate.formats.onnx.registry import converts
from delegate.graph.builder import Builder
from delegate.graph.decomposition import Decompose
from delegate.graph.value import Value
from delegate.ir.dims import Dim, never_negative
from delegate.ops import logic, unary

_TRUE_FOR: dict[str, tuple[logic.Relation, set[int]]] = {
    "Equal": (logic.Equal(), {0}),
    "Less": (logic.Less(), {-1}),
    "LessOrEqual": (logic.LessEqual(), {-1, 0}),
    "Greater": (logic.Greater(), {1}),
    "GreaterOrEqual": (logic.GreaterEqual(), {0, 1}),
}
"""Each op, and the signs of a - b for which it holds."""


def _possible_signs(gap: Dim) -> set[int]:
    ruled_out = {
        -1: never_negative(gap),
        0: never_negative(gap - 1) or never_negative(-gap - 1),
        1: never_negative(-gap),
    }
    return {sign for sign, impossible in ruled_out.items() if not impossible}


def _comparing(op: logic.Relation, true_for: set[int]) -> Decompose:
    def decompose(emit: Builder, a: Value, b: Value) -> Value:
        result = emit(op, a, b)
        if result.is_constant or a.operand.data is None or b.operand.data is None:
            return result
        gaps = np.asarray(a.operand.data.astype(object) - b.operand.data.astype(object), object)
        answers = []
        for gap in gaps.ravel().tolist():
            signs = _possible_signs(gap)
            can_be_true = bool(signs & true_for)
            can_be_false = bool(signs - true_for)
            if can_be_true and can_be_false:
                return result
            answers.append(not can_be_false)
        return emit.constant(np.reshape(answers, gaps.shape), bool)

    return decompose


for _name, _row in _TRUE_FOR.items():
    converts(_name)(_comparing(*_row))


@converts("IsNaN")
def is_nan(emit: Builder, x: Value) -> Value:
    return emit(logic.NotEqual(), x, x)


@converts("IsInf")
def is_inf(emit: Builder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        x = emit(unary.Abs(), x)
    if detect_positive:
        sought = math.inf
    elif detect_negative:
        sought = -math.inf
    else:
        sought = math.nan  # which equals nothing
    return emit(logic.Equal(), x, x.like(sought))
