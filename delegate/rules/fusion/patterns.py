"""Finds the ops that exporters spell out, in any format, so that a device can get them whole.

- LAYER_NORM and RMS_NORM are the means, root and products that PyTorch and Keras write.
- ATTENTION is two matrix products around a softmax, with a scale and a mask.
- GELU is x · ½ · (1 + erf(x/√2)), and HARD_SWISH is x · HardSigmoid(x).
- A layer with packed weights is a product that reads a blockwise dequantization.

A recognised op belongs to all the nodes that spell it. If the device refuses it, or `exclude` names
one of them, those nodes are offered one by one. Nothing is recognised across a tensor that has
another reader.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

from delegate.errors import OpError
from delegate.graph.graph import Node
from delegate.graph.host.base import HostOp
from delegate.graph.shape_inference import ShapeInference
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.shape_env import ShapeEnv
from delegate.ops import activations, elementwise, unary
from delegate.ops.base import Op
from delegate.ops.elementwise import Add, Div, Mul, Sub
from delegate.ops.matmul import BatchMatMul
from delegate.ops.normalization import Softmax
from delegate.ops.packed import BlockDequantize, BlockFullyConnected
from delegate.ops.rearranging import Transpose
from delegate.ops.reduction import Mean
from delegate.ops.transformer import Attention, LayerNorm, Norm, RmsNorm
from delegate.rules.fusion.groups import FusedGroup, fused_group

_Found = TypeVar("_Found")
_Whole = tuple[Op, Sequence[Value | None]]
_TELLTALES = (Mean, Softmax, unary.Erf, activations.Relu0To1, BlockDequantize)
"""Each pattern holds one of these."""


class _NoMatchError(Exception):
    pass


def _need(condition: object) -> None:
    if not condition:
        raise _NoMatchError


class _Matcher:
    """Walks back from a result, and notes the operations that it passes."""

    def __init__(self, writers: dict[Hashable, Operation[Value]]) -> None:
        self._writers = writers
        self.passed: list[Operation[Value]] = []

    def op(self, y: Value, kind: type[Op], **attributes: object) -> list[Value]:
        """The inputs of the float32 operation of that kind that writes y."""
        step = self._writers.get(y.key)
        if not step or type(step.definition) is not kind or y.type.kind != "float32":
            raise _NoMatchError
        _need(step.attributes.get("activation", "NONE") == "NONE")
        _need(attributes.items() <= step.attributes.items())
        self.passed.append(step)
        return step.reads

    def first(self, *options: Callable[[], _Found]) -> _Found:
        for option in options:
            count = len(self.passed)
            try:
                return option()
            except _NoMatchError:
                del self.passed[count:]
        raise _NoMatchError

    def pair(self, y: Value, kind: type[Op], rest: Callable[[Value, Value], _Found]) -> _Found:
        """Matches a commutative op, with its inputs in either order."""
        a, b = self.op(y, kind)
        return self.first(lambda: rest(a, b), lambda: rest(b, a))

    def with_number(self, y: Value, kind: type[Op]) -> tuple[Value, float]:
        """x and c, for x + c or x * c. A division by a constant counts as a product."""

        def quotient() -> tuple[Value, float]:
            x, divisor = self.op(y, Div)
            _need(kind is Mul and _number(divisor, x))
            return x, 1 / _number(divisor, x)

        return self.first(lambda: self.pair(y, kind, lambda x, c: (x, _number(c, x))), quotient)

    def without(self, y: Value, kind: type[Op], number: float) -> Value:
        x, found = self.with_number(y, kind)
        _need(math.isclose(found, number, rel_tol=1e-6))
        return x

    def mean(self, y: Value) -> tuple[Value, int]:
        """The input of a mean over its last axes, and the first of those, counted from the end."""
        x, axes = self.op(y, Mean, keep_dims=True)
        listed = sorted({axis % x.rank for axis in axes.values or ()} if axes.is_constant else ())
        _need(listed and listed == list(range(listed[0], x.rank)))
        return x, listed[0] - x.rank

    def squared(self, y: Value) -> Value:
        def product() -> Value:
            a, b = self.op(y, Mul)
            _need(a.key == b.key)
            return a

        def power() -> Value:
            x, exponent = self.op(y, elementwise.Pow)
            _need(_number(exponent, x) == 2)
            return x

        return self.first(product, power, lambda: self.op(y, unary.Square)[0])

    def inverse_root(self, y: Value) -> Value:
        def reciprocal() -> Value:
            one, root = self.op(y, Div)
            _need(_number(one, root) == 1)
            return self.op(root, unary.Sqrt)[0]

        return self.first(lambda: self.op(y, unary.Rsqrt)[0], reciprocal)


def _number(c: Value, beside: Value) -> float:
    if (data := c.data) is None or data.size != 1 or c.rank > beside.rank:
        raise _NoMatchError
    return float(data.item())


def _constant(c: Value) -> Value:
    _need(c.is_constant)
    return c


def _norm(m: _Matcher, y: Value) -> _Whole:
    """As PyTorch writes it: centred, divided by the root, and then scaled and shifted."""

    def divided(y: Value) -> tuple[Value, Value]:
        def by_root() -> tuple[Value, Value]:
            x, root = m.op(y, Div)
            return x, m.op(root, unary.Sqrt)[0]

        return m.first(by_root, lambda: m.pair(y, Mul, lambda x, r: (x, m.inverse_root(r))))

    def plain(y: Value, *factors: Value | None) -> _Whole:
        x, total = divided(y)
        energy, epsilon = m.with_number(total, Add)
        squares, axis = m.mean(energy)
        _need(m.squared(squares).key == x.key)

        def centred() -> tuple[type[Norm], Value]:
            raw, mean = m.op(x, Sub)
            source, own = m.mean(mean)
            _need((source.key, own) == (raw.key, axis))
            return LayerNorm, raw

        def as_it_is() -> tuple[type[Norm], Value]:
            return RmsNorm, x

        kind, source = m.first(centred, as_it_is)
        return kind(axis=axis, epsilon=epsilon), (source, *factors)

    def scaled(y: Value, *bias: Value) -> _Whole:
        return m.pair(y, Mul, lambda z, scale: plain(z, _constant(scale), *bias))

    return m.first(
        lambda: m.pair(y, Add, lambda z, bias: scaled(z, _constant(bias))),
        lambda: scaled(y),
        lambda: plain(y),
    )


def _keras_norm(m: _Matcher, y: Value) -> _Whole:
    """x * factor + (bias - mean * factor), where factor = rsqrt(variance + epsilon) * scale."""

    def parts(product: Value, shift: Value) -> _Whole:
        bias, moved = m.op(shift, Sub)
        (x, axis), mean, factor = m.pair(moved, Mul, lambda a, b: (m.mean(a), a, b))
        _need({v.key for v in m.op(product, Mul)} == {x.key, factor.key})
        total, scale = m.pair(factor, Mul, lambda r, c: (m.inverse_root(r), _constant(c)))
        variance, epsilon = m.with_number(total, Add)
        squares, own = m.mean(variance)
        gap = {v.key for v in m.op(squares, elementwise.SquaredDifference)}
        _need((gap, own) == ({x.key, mean.key}, axis))
        return LayerNorm(axis=axis, epsilon=epsilon), (x, scale, _constant(bias))

    return m.pair(y, Add, parts)


def _gelu(m: _Matcher, y: Value) -> _Whole:
    """The product of x, 1/2 and 1 + erf(x / sqrt(2)), in any order."""

    def gated(x: Value, gate: Value) -> _Whole:
        (argument,) = m.op(m.without(gate, Add, 1), unary.Erf)
        _need(m.without(argument, Mul, math.sqrt(0.5)).key == x.key)
        return activations.Gelu(), (x,)

    return m.first(
        lambda: m.pair(m.without(y, Mul, 0.5), Mul, gated),
        lambda: m.pair(y, Mul, lambda x, gate: gated(m.without(x, Mul, 0.5), gate)),
        lambda: m.pair(y, Mul, lambda x, gate: gated(x, m.without(gate, Mul, 0.5))),
    )


def _hard_swish(m: _Matcher, y: Value) -> _Whole:
    def gated(x: Value, gate: Value) -> _Whole:
        (line,) = m.op(gate, activations.Relu0To1)
        _need(m.without(m.without(line, Add, 0.5), Mul, 1 / 6).key == x.key)
        return activations.HardSwish(), (x,)

    return m.pair(y, Mul, gated)


def _attention(m: _Matcher, y: Value) -> _Whole:
    weights, values = m.op(y, BatchMatMul, transpose_a=False, transpose_b=False)[:2]
    (scores,) = m.op(weights, Softmax, axis=-1, beta=1.0)

    def product(z: Value, scale: float, mask: Value | None) -> _Whole:
        queries, keys = m.op(z, BatchMatMul, transpose_a=False)[:2]
        is_transposed = not m.passed[-1].attributes["transpose_b"]
        return Attention(scale=scale, transposed_keys=is_transposed), (queries, keys, values, mask)

    def scaled(z: Value, mask: Value | None) -> _Whole:
        return m.first(lambda: product(*m.with_number(z, Mul), mask), lambda: product(z, 1, mask))

    return m.first(lambda: m.pair(scores, Add, scaled), lambda: scaled(scores, None))


def _packed_layer(m: _Matcher, y: Value) -> _Whole:
    x, weights = m.op(y, BatchMatMul, transpose_a=False)[:2]
    _need(weights.rank == 2)
    if not m.passed[-1].attributes["transpose_b"]:
        weights, order = m.op(weights, Transpose)
        _need(order.values == [1, 0])
    stored = list(map(_constant, m.op(weights, BlockDequantize)))
    return BlockFullyConnected(**m.passed[-1].attributes), (x, *stored)


_PATTERNS = (_packed_layer, _keras_norm, _norm, _gelu, _hard_swish, _attention)


def find_patterns(inference: ShapeInference, live: Sequence[Node]) -> Iterator[FusedGroup]:
    """A group takes whole nodes, none of whose results but its own is read elsewhere."""
    known = [
        node
        for node in live
        if node.id not in inference.unsupported
        and node.id not in inference.untyped
        and not isinstance(node.operation.definition, HostOp)
    ]
    if not any(isinstance(op, _TELLTALES) for node in known for op in inference.ops(node)):
        return
    steps = {node: inference.fragment(node).steps for node in known}
    owners = {x.key: node for node in known for step in steps[node] for x in step.outputs}
    writers = {x.key: step for node in known for step in steps[node] for x in step.outputs}
    readers: dict[Hashable, set[Node | None]] = {i: {None} for i in inference.graph.outputs}
    for node in live:
        for index in node.operation.reads:
            readers.setdefault(index, set()).add(node)
    for node in reversed(known):
        if not steps[node] or (y := steps[node][-1].outputs[0]).key not in writers:
            continue
        for pattern in _PATTERNS:
            matcher = _Matcher(writers)
            try:
                op, inputs = pattern(matcher, y)
            except _NoMatchError:
                continue
            keys = {step.outputs[0].key for step in matcher.passed}
            own = Counter(owners[key] for key in keys)
            is_closed = all(own.keys() >= readers.get(key, set()) for key in keys - {y.key})
            is_whole = all(len(steps[member]) == count for member, count in own.items())
            if is_closed and is_whole and len(own) > 1 and _gives(op, inputs, y):
                members = sorted(own, key=lambda member: member.id)
                yield from filter(None, [fused_group((Operation(op, (*inputs,), (y,)),), members)])
                for key in keys:
                    del writers[key]
                break


def _gives(op: Op, inputs: Sequence[Value | None], y: Value) -> bool:
    operands = [x and x.operand for x in inputs]
    try:
        shape = op.infer(ShapeEnv(), *operands)
    except OpError:
        return False
    return not op.refusal(operands, [y.operand]) and shape == y.shape
