"""Finds the ops that exporters write as formulas, so that a device can get them whole.

- LAYER_NORM and RMS_NORM are the means, root and products that PyTorch and Keras write.
- ATTENTION is two matrix products around a softmax, with a scale and a mask.
- GELU is x · ½ · (1 + erf(x/√2)), and HARD_SWISH is x · HardSigmoid(x).
- A layer with packed weights is a product that reads a blockwise dequantization.

A recognised op belongs to all the nodes of its formula. If the device refuses it, or `exclude`
names one of them, those nodes are offered one by one. Nothing is recognised across a tensor that
has another reader.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from delegate.errors import OpError
from delegate.graph.builder import Builder
from delegate.graph.graph import Node
from delegate.graph.host.base import HostOp
from delegate.graph.matching import Matcher, NoMatchError, need
from delegate.graph.rewriting import Patch
from delegate.graph.shape_inference import ShapeInference
from delegate.graph.value import Value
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
from delegate.rules.registry import When, rule, rules_for

_Found = TypeVar("_Found")
_Recognized = tuple[Op, Sequence[Value | None]]
"""The op that a formula computes, and its inputs."""
_KEY_OPS = (Mean, Softmax, unary.Erf, activations.Relu0To1, BlockDequantize)
"""Each pattern has one of these. A graph with none is not searched."""


class _Formulas:
    """Matches float32 arithmetic, in the several ways that exporters write it."""

    def __init__(self, match: Matcher) -> None:
        self.first = match.first
        self._match = match

    def op(self, y: Value, kind: type[Op], **attributes: object) -> list[Value]:
        """The inputs of the float32 operation of that kind that writes y."""
        op, step = self._match.writer(y, kind)
        need(type(op) is kind and y.type.kind == "float32")
        need(step.attributes.get("activation", "NONE") == "NONE")
        need(attributes.items() <= step.attributes.items())
        return step.reads

    @property
    def last_attributes(self) -> dict[str, Any]:
        """Those of the operation that was matched last."""
        return self._match.passed[-1].attributes

    def pair(self, y: Value, kind: type[Op], rest: Callable[[Value, Value], _Found]) -> _Found:
        """Matches a commutative op, with its inputs in either order."""
        a, b = self.op(y, kind)
        return self.first(lambda: rest(a, b), lambda: rest(b, a))

    def with_number(self, y: Value, kind: type[Op]) -> tuple[Value, float]:
        """x and c, for x + c or x * c. A division by a constant counts as a product."""

        def quotient() -> tuple[Value, float]:
            x, divisor = self.op(y, Div)
            need(kind is Mul and _number(divisor, x))
            return x, 1 / _number(divisor, x)

        return self.first(lambda: self.pair(y, kind, lambda x, c: (x, _number(c, x))), quotient)

    def without(self, y: Value, kind: type[Op], number: float) -> Value:
        """x, for x + number or x * number."""
        x, found = self.with_number(y, kind)
        need(math.isclose(found, number, rel_tol=1e-6))
        return x

    def mean(self, y: Value) -> tuple[Value, int]:
        """The input of a mean over its last axes, and the first of those, counted from the end."""
        x, axes = self.op(y, Mean, keep_dims=True)
        listed = sorted({axis % x.rank for axis in axes.values or ()} if axes.is_constant else ())
        need(listed and listed == list(range(listed[0], x.rank)))
        return x, listed[0] - x.rank

    def squared(self, y: Value) -> Value:
        def product() -> Value:
            a, b = self.op(y, Mul)
            need(a.key == b.key)
            return a

        def power() -> Value:
            x, exponent = self.op(y, elementwise.Pow)
            need(_number(exponent, x) == 2)
            return x

        return self.first(product, power, lambda: self.op(y, unary.Square)[0])

    def inverse_root(self, y: Value) -> Value:
        def reciprocal() -> Value:
            one, root = self.op(y, Div)
            need(_number(one, root) == 1)
            return self.op(root, unary.Sqrt)[0]

        return self.first(lambda: self.op(y, unary.Rsqrt)[0], reciprocal)


_Pattern = Callable[[_Formulas, Value], _Recognized]


def _number(c: Value, beside: Value) -> float:
    if (data := c.data) is None or data.size != 1 or c.rank > beside.rank:
        raise NoMatchError
    return float(data.item())


def _constant(c: Value) -> Value:
    need(c.is_constant)
    return c


def _recognizes(*last_ops: type[Op]) -> Callable[[_Pattern], None]:
    """Registers a pattern that ends in one of these ops."""

    def register(pattern: _Pattern) -> None:
        @rule(When.PATTERN, *last_ops)
        def recognize(emit: Builder, *_: Value | None) -> Sequence[Value] | None:
            (y,) = emit.outputs
            op, inputs = pattern(_Formulas(emit.match), y)
            return emit.in_place(op, *inputs) if _gives(op, inputs, y) else None

    return register


@_recognizes(BatchMatMul)
def _packed_layer(m: _Formulas, y: Value) -> _Recognized:
    x, weights = m.op(y, BatchMatMul, transpose_a=False)[:2]
    need(weights.rank == 2)
    if not m.last_attributes["transpose_b"]:
        weights, order = m.op(weights, Transpose)
        need(order.values == [1, 0])
    stored = list(map(_constant, m.op(weights, BlockDequantize)))
    return BlockFullyConnected(**m.last_attributes), (x, *stored)


@_recognizes(Add)
def _keras_norm(m: _Formulas, y: Value) -> _Recognized:
    """x * factor + (bias - mean * factor), where factor = rsqrt(variance + epsilon) * scale."""

    def parts(product: Value, shift: Value) -> _Recognized:
        bias, moved = m.op(shift, Sub)
        (x, axis), mean, factor = m.pair(moved, Mul, lambda a, b: (m.mean(a), a, b))
        need({v.key for v in m.op(product, Mul)} == {x.key, factor.key})
        total, scale = m.pair(factor, Mul, lambda r, c: (m.inverse_root(r), _constant(c)))
        variance, epsilon = m.with_number(total, Add)
        squares, own = m.mean(variance)
        gap = {v.key for v in m.op(squares, elementwise.SquaredDifference)}
        need((gap, own) == ({x.key, mean.key}, axis))
        return LayerNorm(axis=axis, epsilon=epsilon), (x, scale, _constant(bias))

    return m.pair(y, Add, parts)


@_recognizes(Add, Mul, Div)
def _norm(m: _Formulas, y: Value) -> _Recognized:
    """As PyTorch writes it: centred, divided by the root, and then scaled and shifted."""

    def divided(y: Value) -> tuple[Value, Value]:
        def by_root() -> tuple[Value, Value]:
            x, root = m.op(y, Div)
            return x, m.op(root, unary.Sqrt)[0]

        return m.first(by_root, lambda: m.pair(y, Mul, lambda x, r: (x, m.inverse_root(r))))

    def plain(y: Value, *factors: Value | None) -> _Recognized:
        x, total = divided(y)
        energy, epsilon = m.with_number(total, Add)
        squares, axis = m.mean(energy)
        need(m.squared(squares).key == x.key)

        def centred() -> tuple[type[Norm], Value]:
            raw, mean = m.op(x, Sub)
            source, own = m.mean(mean)
            need((source.key, own) == (raw.key, axis))
            return LayerNorm, raw

        def as_it_is() -> tuple[type[Norm], Value]:
            return RmsNorm, x

        kind, source = m.first(centred, as_it_is)
        return kind(axis=axis, epsilon=epsilon), (source, *factors)

    def scaled(y: Value, *bias: Value) -> _Recognized:
        return m.pair(y, Mul, lambda z, scale: plain(z, _constant(scale), *bias))

    return m.first(
        lambda: m.pair(y, Add, lambda z, bias: scaled(z, _constant(bias))),
        lambda: scaled(y),
        lambda: plain(y),
    )


@_recognizes(Mul, Div)
def _gelu(m: _Formulas, y: Value) -> _Recognized:
    """The product of x, 1/2 and 1 + erf(x / sqrt(2)), in any order."""

    def gated(x: Value, gate: Value) -> _Recognized:
        (argument,) = m.op(m.without(gate, Add, 1), unary.Erf)
        need(m.without(argument, Mul, math.sqrt(0.5)).key == x.key)
        return activations.Gelu(), (x,)

    return m.first(
        lambda: m.pair(m.without(y, Mul, 0.5), Mul, gated),
        lambda: m.pair(y, Mul, lambda x, gate: gated(m.without(x, Mul, 0.5), gate)),
        lambda: m.pair(y, Mul, lambda x, gate: gated(x, m.without(gate, Mul, 0.5))),
    )


@_recognizes(Mul)
def _hard_swish(m: _Formulas, y: Value) -> _Recognized:
    def gated(x: Value, gate: Value) -> _Recognized:
        (line,) = m.op(gate, activations.Relu0To1)
        need(m.without(m.without(line, Add, 0.5), Mul, 1 / 6).key == x.key)
        return activations.HardSwish(), (x,)

    return m.pair(y, Mul, gated)


@_recognizes(BatchMatMul)
def _attention(m: _Formulas, y: Value) -> _Recognized:
    weights, values = m.op(y, BatchMatMul, transpose_a=False, transpose_b=False)[:2]
    (scores,) = m.op(weights, Softmax, axis=-1, beta=1.0)

    def product(z: Value, scale: float, mask: Value | None) -> _Recognized:
        queries, keys = m.op(z, BatchMatMul, transpose_a=False)[:2]
        is_transposed = not m.last_attributes["transpose_b"]
        return Attention(scale=scale, transposed_keys=is_transposed), (queries, keys, values, mask)

    def scaled(z: Value, mask: Value | None) -> _Recognized:
        return m.first(lambda: product(*m.with_number(z, Mul), mask), lambda: product(z, 1, mask))

    return m.first(lambda: m.pair(scores, Add, scaled), lambda: scaled(scores, None))


def find_patterns(inference: ShapeInference, live: Sequence[Node]) -> Iterator[FusedGroup]:
    """A group takes whole nodes, none of whose results but its own is read elsewhere."""
    known = [
        node
        for node in live
        if node.id not in inference.unsupported
        and node.id not in inference.untyped
        and not isinstance(node.operation.definition, HostOp)
    ]
    if not any(isinstance(op, _KEY_OPS) for node in known for op in inference.ops(node)):
        return
    steps = {node: inference.fragment(node).steps for node in known}
    owners = {x.key: node for node in known for step in steps[node] for x in step.outputs}
    writers = {x.key: step for node in known for step in steps[node] for x in step.outputs}
    readers: dict[Hashable, set[Node | None]] = {i: {None} for i in inference.graph.outputs}
    for node in live:
        for index in node.operation.reads:
            readers.setdefault(index, set()).add(node)
    patterns = rules_for(When.PATTERN)
    for node in reversed(known):
        if not steps[node]:
            continue
        last = steps[node][-1]
        result = last.outputs[0].key
        if result not in writers:  # an earlier group has taken it
            continue
        for pattern in patterns:
            patch = pattern.patch(frozenset([node.id]), last, Matcher(writers, {}))
            if not isinstance(patch, Patch):
                continue
            keys = {step.outputs[0].key for step in patch.absorbed}
            absorbed = Counter(owners[key] for key in keys)  # how many steps of each node
            is_closed = all(absorbed.keys() >= readers.get(key, set()) for key in keys - {result})
            is_whole = all(len(steps[member]) == count for member, count in absorbed.items())
            if is_closed and is_whole and len(absorbed) > 1:
                members = sorted(absorbed, key=lambda member: member.id)
                if group := fused_group(patch.steps, members):
                    yield group
                for key in keys:
                    del writers[key]
                break


def _gives(op: Op, inputs: Sequence[Value | None], y: Value) -> bool:
    """Whether the op takes these inputs, and its result has the shape of `y`."""
    operands = [x and x.operand for x in inputs]
    try:
        shape = op.infer(ShapeEnv(), *operands)
    except OpError:
        return False
    return not op.refusal(operands, [y.operand]) and shape == y.shape
