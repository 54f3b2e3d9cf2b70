"""Each lowering against LiteRT, on a device that refuses the node as it is."""

import numpy as np
import pytest

from delegate.device.protocol import LOWERINGS
from delegate.rules.registry import rules_named
from delegate.testing import ModelBuilder
from tests.ops.draw import Draw
from tests.planner.devices import Picky, without
from tests.rules.lowerings.checks import (
    WithTraits,
    assert_exact,
    lacks_bias,
    ops,
    run,
    steps_apart,
)
from tests.support.litert import LiteRt
from tests.support.rewrites import with_unknown_dims

KINDS = ["float32", "qint8", "quint8", "qint16"]


def draws(op, kind, count=12):
    return (Draw(op, kind, np.random.default_rng(seed)) for seed in range(count))


def only_by(lowering, op):
    return WithTraits(lambda model, operation: operation.op == op, lowerings=(lowering,))


def assert_exact_at_any_dims(d, outputs, device, lowering):
    model = d.builder.build(*outputs)
    assert_exact(with_unknown_dims(model, d.rng), device, d.inputs, (lowering,))
    return assert_exact(model, device, d.inputs, (lowering,))


def test_every_name_has_a_rule_but_those_that_retype_whole_tensors():
    assert [name for name in LOWERINGS if not rules_named(name)] == ["indices", "signedness"]


@pytest.mark.parametrize("kind", [*KINDS, "int32"])
def test_pack(kind):
    for d in draws("PACK", kind):
        shape, same, count = d.shape((0, 3)), d.type(), d.int(1, 3)
        parts = [d.input(shape, same) for _ in range(count)]
        y = d.emit(*parts, axis=d.axis(len(shape) + 1), values_count=count)
        plan = assert_exact_at_any_dims(d, [y], without("PACK"), "pack")
        assert set(ops(plan)) == {"CONCATENATION", "RESHAPE"}


@pytest.mark.parametrize("kind", [*KINDS, "int32"])
def test_unpack(kind):
    for d in draws("UNPACK", kind):
        shape = d.shape()
        axis = d.axis(len(shape))
        parts = d.builder.node("UNPACK", [d.input(shape)], shape[axis], axis=axis, num=shape[axis])
        plan = assert_exact_at_any_dims(d, parts, without("UNPACK"), "unpack")
        assert set(ops(plan)) <= {"SPLIT", "RESHAPE"}


@pytest.mark.parametrize("kind", [*KINDS, "int32"])
def test_split_v(kind):
    for d in draws("SPLIT_V", kind):
        shape, sizes = d.shape(), [d.int(0, 3) for _ in range(d.int(1, 3))]
        axis, sizes[0] = d.axis(len(shape)), sizes[0] + 1
        shape[axis] = sum(sizes)
        if d.int(0, 2):
            sizes[d.axis(len(sizes))] = -1
        inputs = [d.input(shape), sizes, axis]
        parts = d.builder.node("SPLIT_V", inputs, len(sizes), num_splits=len(sizes))
        plan = assert_exact_at_any_dims(d, parts, without("SPLIT_V"), "split_v")
        assert ops(plan) == ["SLICE"] * len(sizes)


@pytest.mark.parametrize("kind", ["float32", "int32"])
def test_squared_difference_is_exact_unless_quantized(kind):
    for d in draws("SQUARED_DIFFERENCE", kind):
        y = d.emit(*map(d.input, d.broadcastable()))
        plan = assert_exact_at_any_dims(d, [y], without(d.op), "squared_difference")
        assert ops(plan) == ["SUB", "MUL"]


def test_quantized_squared_difference_is_marked():
    for d in draws("SQUARED_DIFFERENCE", "qint8"):
        a, b = (d.input([500], d.type(reach=2)) for _ in range(2))
        model = d.builder.build(d.emit(a, b, scale=d.scale(0.02, 0.2), zero_point=-128))
        plan, (got,) = run(model, without(d.op), d.inputs)
        assert not plan.nodes[0].exact
        assert steps_apart(got, LiteRt(model).run(d.inputs)[0]) <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_leaky_relu(kind):
    for d in draws("LEAKY_RELU", kind):
        alpha = d.pick(0.0, 0.2, 0.5, 1.5, d.scale(0.01, 1))
        y = d.emit(d.input([3, 200], d.type(reach=4)), alpha=alpha, **d.type(reach=4))
        plan = assert_exact_at_any_dims(d, [y], only_by("leaky_relu", d.op), "leaky_relu")
        assert ops(plan) == ["PRELU"]


def test_a_negative_quantized_slope_is_marked():
    d = next(draws("LEAKY_RELU", "qint8"))
    same = {"dtype": "int8", "scale": 0.5}
    model = d.builder.build(d.emit(d.input([256], same, range(-128, 128)), alpha=-0.5, **same))
    plan, (got,) = run(model, only_by("leaky_relu", d.op), d.inputs)
    _, (native,) = run(model, Picky(), d.inputs)
    assert not plan.nodes[0].exact
    assert steps_apart(got, native) == 1


@pytest.mark.parametrize(
    ("op", "emitted"), [("HARD_SWISH", ["MUL", "MUL", "MUL", "ADD"]), ("COS", ["SUB", "SIN"])]
)
@pytest.mark.parametrize("shape", [[None, None], []])
def test_float_curves_are_close_and_marked(op, emitted, shape):
    b = ModelBuilder()
    model = b.build(b.op(op, b.input("x", shape)))
    x = np.linspace(-8, 8, 1000, dtype="f").reshape(10, -1) if shape else np.array(1.5, "f")
    plan, (got,) = run(model, without(op), [x])
    assert (ops(plan), plan.nodes[0].exact) == (emitted, False)
    assert plan.nodes[0].note in str(plan)
    np.testing.assert_allclose(got, LiteRt(model).run([x])[0], rtol=0, atol=1e-6, strict=True)


@pytest.mark.parametrize("kind", ["qint8", "quint8"])
def test_quantized_hard_swish_without_tables(kind):
    for d in draws("HARD_SWISH", kind):
        same = d.type(reach=6)
        x = d.input([256], same, np.arange(256).astype(same["dtype"]))
        model = d.builder.build(d.emit(x, **d.pick(same, d.type(reach=2))))
        plan, (got,) = run(model, without(d.op, "TABLE"), d.inputs)
        assert (plan.nodes[0].lowering, plan.nodes[0].exact) == (("hard_swish",), False)
        assert steps_apart(got, LiteRt(model).run(d.inputs)[0]) <= 1


def dense(d, shape, **options):
    weights = d.type("qint8" if d.kind == "qint16" else d.kind, reach=0.3)
    if d.quantized and d.kind != "quint8":
        weights["zero_point"] = 0
    return d.emit(d.input(*shape[:1]), d.constant(shape[1], weights), None, **options, **d.type())


@pytest.mark.parametrize("kind", KINDS)
def test_keep_dims(kind):
    device = Picky(lambda model, operation: operation.attributes.get("keep_dims"))
    for d in draws("FULLY_CONNECTED", kind):
        shape = d.shape((3, 4))
        y = dense(d, (shape, [5, shape[-1]]), keep_num_dims=True, activation=d.activation())
        plan = assert_exact_at_any_dims(d, [y], device, "keep_dims")
        assert ops(plan) == ["FULLY_CONNECTED", "RESHAPE"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("FULLY_CONNECTED", ([40, 6], [5, 6])),
        ("CONV_2D", ([1, 8, 8, 3], [4, 2, 2, 3])),
        ("DEPTHWISE_CONV_2D", ([1, 8, 8, 3], [1, 2, 2, 3])),
    ],
)
def test_zero_bias(kind, op, shapes):
    device = Picky(lambda model, operation: lacks_bias(operation))
    for d in draws(op, kind, 4):
        model = d.builder.build(dense(d, shapes))
        if op == "FULLY_CONNECTED":
            assert_exact(model, device, d.inputs, ("zero_bias",))
            continue
        # LiteRT wants a bias for most convolutions. tests/ops proves those that it takes.
        plan, (got,) = run(model, device, d.inputs)
        assert (plan.nodes[0].lowering, plan.nodes[0].exact) == (("zero_bias",), True)
        np.testing.assert_array_equal(got, run(model, Picky(), d.inputs)[1][0])


def test_parts_after_one_of_unknown_length_are_counted_from_the_end():
    b = ModelBuilder()
    parts = b.node("SPLIT_V", [b.input("x", [None, None]), [1, -1, 2, 0], 1], 4, num_splits=4)
    x = np.arange(14, dtype=np.float32).reshape(2, 7)
    plan = assert_exact(b.build(*parts), without("SPLIT_V"), [x], ("split_v",))
    assert ops(plan) == ["SLICE", *["STRIDED_SLICE"] * 3]
