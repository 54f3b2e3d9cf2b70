"""Matrix products and determinants."""

import re
from collections.abc import Sequence

from delegate.errors import OpError, UnsupportedError
from delegate.formats.onnx.registry import converts
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Dim
from delegate.ops import indexing, layers, matmul, reduction
from delegate.text import quoted

_TERM = r"[A-Za-z]*(?:\.\.\.[A-Za-z]*)?"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")

Labelled = tuple[Value, list[str]]


@converts("MatMul")
def mat_mul(emit: Builder, a: Value, b: Value) -> Value:
    if 0 in (a.rank, b.rank):
        raise OpError("a scalar is not a matrix")
    if b.rank == 2 and _is_weights(b):
        emit.env.same(a.shape[-1], b.shape[0], "the contracted dims")
        return emit(layers.FullyConnected(keep_dims=a.rank != 2), a, emit.transpose(b, (1, 0)))
    left = emit.unsqueeze(a, [0]) if a.rank == 1 else a
    y = emit(matmul.BatchMatMul(), left, emit.unsqueeze(b, [1]) if b.rank == 1 else b)
    if a.rank == 1:
        y = emit.without_axis(y, y.rank - 2)
    return emit.without_axis(y, y.rank - 1) if b.rank == 1 else y


@converts("Gemm")
def gemm(
    emit: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if a.rank == 0 or b.rank != 2:
        raise OpError(f"{a.type} cannot be multiplied by {b.type}")
    if a.dtype.kind != "f" and (alpha, beta) != (1, 1):
        raise UnsupportedError("alpha and beta must be 1 for integers")
    if c and beta != 1:
        c = c * beta if beta else None
    if transA and a.rank > 1:
        a = emit.move_axis(a, -2, -1)
    if _is_weights(b):
        weights = b if transB else emit.transpose(b, (1, 0))
        op = layers.FullyConnected(keep_dims=a.rank != 2)
        channels, depth = weights.shape
        emit.env.same(a.shape[-1], depth, "the contracted dims")
        if alpha == 1 and c and c.is_constant and c.shape in ((channels,), (1, channels)):
            return emit(op, a, weights, emit.reshape(c, (channels,)))
        y = emit(op, a, weights)
    elif a.rank > 1:
        y = emit(matmul.BatchMatMul(transpose_b=bool(transB)), a, b)
    else:
        y = mat_mul(emit, b, a) if transB else mat_mul(emit, a, b)
    y = y if alpha == 1 else y * alpha
    return y + c if c else y


def _is_weights(b: Value) -> bool:
    return b.is_constant and b.type.kind in ("float32", "float16") and 0 not in b.shape


@converts("Det")
def det(emit: Builder, x: Value) -> Value:
    return emit(matmul.Determinant(), x)


@converts("Einsum")
def einsum(emit: Builder, *inputs: Value, equation: str) -> Value:
    """Contracts from left to right, each pair by one BATCH_MATMUL."""
    terms, wanted = _parsed(equation, [x.rank for x in inputs])
    operands = [_diagonal(emit, x, labels) for x, labels in zip(inputs, terms, strict=True)]
    result = operands[0]
    for position, operand in enumerate(operands[1:], 2):
        later = set(wanted).union(*terms[position:])
        left = _summed(emit, result, later | set(operand[1]))
        result = _contracted(emit, left, _summed(emit, operand, later | set(left[1])), later)
    return _ordered(emit, _summed(emit, result, set(wanted)), wanted)


def _parsed(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each input's axes, and of the output's.

    The axes of an ellipsis are labelled ".1", ".2" and so on, from the right, so they broadcast.
    """
    match = _EQUATION.fullmatch(equation.replace(" ", ""))
    terms = match[1].split(",") if match else []
    if not match or len(terms) != len(ranks):
        raise OpError(f"{quoted(equation)} is not an equation for {len(ranks)} inputs")

    def labels(term: str, hidden: int) -> list[str]:
        head, dots, tail = term.partition("...")
        if not dots:
            return list(term)
        return [*head, *(f".{i}" for i in range(hidden, 0, -1)), *tail]

    hidden = [rank - len(term.replace(".", "")) for term, rank in zip(terms, ranks, strict=True)]
    listed = list(map(labels, terms, hidden))
    output = match[2]
    if output is None:
        used_once = [label for label in match[1] if label.isalpha() and match[1].count(label) == 1]
        output = "..." + "".join(sorted(used_once))
    wanted = labels(output, max(hidden))
    known = set().union(*listed)
    if list(map(len, listed)) != list(ranks) or len(known & set(wanted)) != len(wanted):
        raise OpError(f"the equation {quoted(equation)} does not fit the ranks of the inputs")
    return listed, wanted


def _ordered(emit: Builder, operand: Labelled, order: Sequence[str]) -> Value:
    return emit.transpose(operand[0], [operand[1].index(label) for label in order])


def _diagonal(emit: Builder, x: Value, labels: list[str]) -> Labelled:
    """Takes the diagonal wherever a label is repeated."""
    for second, label in enumerate(labels):
        if (first := labels.index(label)) < second:
            dim = emit.env.same(x.shape[first], x.shape[second], f"the dims of {label}")
            rest = [axis for axis in range(x.rank) if axis not in (first, second)]
            x = emit.transpose(x, [*rest, first, second])
            x = emit.reshape(x, (*x.shape[:-2], dim * dim))
            x = emit(indexing.Gather(axis=-1), x, emit.counting(dim) * emit.ints(dim + 1))
            return _diagonal(emit, x, [*(labels[axis] for axis in rest), label])
    return x, labels


def _summed(emit: Builder, operand: Labelled, kept: set[str]) -> Labelled:
    x, labels = operand
    if axes := [axis for axis, label in enumerate(labels) if label not in kept]:
        x = emit(reduction.Sum(), x, axes)
    return x, [label for label in labels if label in kept]


def _contracted(emit: Builder, a: Labelled, b: Labelled, kept: set[str]) -> Labelled:
    left, right = (dict(zip(labels, x.shape, strict=True)) for x, labels in (a, b))
    shared = [label for label in left if label in right]
    # A dim of 1 broadcasts, which the contracted axis of a matrix product does not.
    inner = [k for k in shared if k not in kept and (left[k] == 1) == (right[k] == 1)]
    batch = [label for label in shared if label not in inner]
    rows, columns = ([k for k in side if k not in shared] for side in (left, right))
    for label in inner:
        emit.env.same(left[label], right[label], f"the dims of {label}")

    def stacked(operand: Labelled, sizes: dict[str, Dim], *groups: list[str]) -> Value:
        x = _ordered(emit, operand, [*batch, *groups[0], *groups[1]])
        merged = (dims.product(sizes[label] for label in group) for group in groups)
        return emit.reshape(x, (*x.shape[: len(batch)], *merged))

    y = mat_mul(emit, stacked(a, left, rows, inner), stacked(b, right, inner, columns))
    shape = (*y.shape[:-2], *(left[k] for k in rows), *(right[k] for k in columns))
    return _summed(emit, (emit.reshape(y, shape), batch + rows + columns), kept)
