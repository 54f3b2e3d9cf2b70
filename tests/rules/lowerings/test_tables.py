"""Functions of one quantized tensor as lookup tables, on a device that lacks the op."""

import re

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, Session
from delegate.errors import OpError
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Operand, Quantization
from delegate.ops.primitives import Table
from delegate.rules.lowerings.tables import packed
from delegate.testing import ModelBuilder
from tests.planner.devices import emitted, placements
from tests.support.litert import LiteRt

UNIT = Quantization((1.0,), (0,))


@pytest.fixture
def lacking(profile):
    """A device without the ops, whose only remedy is a table."""

    def make(*ops, **keys):
        return SimulatedDevice(profile(without=ops, lowerings=["lookup_table"], **keys))

    return make


def every(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def unary(op, dtype, scale, zero_point=0, /, **out):
    """The op on every value of the type, and those values."""
    b, values = ModelBuilder(), every(dtype)
    x = b.input("x", values.shape, dtype, scale=scale, zero_point=zero_point)
    return b.build(b.op(op, x, name="y", **out)), values


def as_a_table(device, model, values):
    """The result and the plan of a model that must become one TABLE."""
    with Delegate(device, require_full=True) as delegate, Session(model, delegate) as session:
        assert emitted(session.plan) == [[("TABLE", 0)]]
        assert session.plan.nodes[0].lowering == ("lookup_table",)
        return session.run([values])["y"], session.plan


def stated_error(plan):
    (node,) = plan.nodes
    return 0 if node.exact else int(re.match(r"up to (\d+) steps? off", node.note)[1])


def tables_given(device, mocker, model):
    """The operands that the TABLE operations of the one partition read their entries from."""
    prepare = mocker.spy(device, "prepare")
    with Delegate(device, require_full=True) as delegate, Session(model, delegate):
        (partition,) = prepare.call_args.args
    return [partition.operands[op.inputs[1]] for op in partition.operations if op.op == "TABLE"]


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(op, "int8") for op in ("ABS", "ELU", "EXP")]
    + [
        (op, dtype)
        for op in ("GELU", "HARD_SWISH", "LEAKY_RELU", "RELU", "RELU6", "RELU_N1_TO_1")
        for dtype in ("int8", "uint8")
    ],
)
def test_a_byte_table_equals_litert_on_every_input(lacking, op, dtype):
    rng, device = np.random.default_rng(0), lacking(op)
    for _ in range(4):
        scale, out_scale = 2 ** rng.uniform(-6, -3, 2)
        zero_point, out_zero_point = rng.choice(every(dtype), 2).tolist()
        model, values = unary(
            op, dtype, scale, zero_point, scale=out_scale, zero_point=out_zero_point
        )
        got, plan = as_a_table(device, model, values)
        np.testing.assert_array_equal(got, LiteRt(model).run([values])[0], strict=True)
        assert not stated_error(plan)


@pytest.mark.parametrize(
    ("op", "dtype", "zero_point", "out"),
    [
        ("LOGISTIC", "int8", 5, {"scale": 1 / 256, "zero_point": -128}),
        ("LOGISTIC", "uint8", 120, {"scale": 1 / 256, "zero_point": 0}),
        ("TANH", "int8", -9, {"scale": 1 / 128, "zero_point": 0}),
        ("TANH", "uint8", 140, {"scale": 1 / 128, "zero_point": 128}),
        ("LOG", "int8", -100, {"scale": 0.03, "zero_point": 10}),
        ("RSQRT", "int8", -128, {"scale": 0.02, "zero_point": -128}),
        ("QUANTIZE", "int8", 3, {"scale": 0.07, "zero_point": -20}),
        ("QUANTIZE", "int8", 3, {"dtype": "uint8", "scale": 0.03, "zero_point": 200}),
        ("QUANTIZE", "uint8", 99, {"dtype": "int8", "scale": 0.03, "zero_point": -7}),
        ("QUANTIZE", "int8", 3, {"dtype": "int16", "scale": 0.0003}),
    ],
)
def test_so_do_those_with_particular_types(lacking, op, dtype, zero_point, out):
    model, values = unary(op, dtype, 0.05, zero_point, **out)
    got, _ = as_a_table(lacking(op), model, values)
    np.testing.assert_array_equal(got, LiteRt(model).run([values])[0], strict=True)


@pytest.mark.parametrize(
    ("op", "other"),
    [("ADD", [7]), ("SUB", [7]), ("MUL", [-90] * 256), ("MUL", None), ("PRELU", [3])],
)
def test_two_inputs_are_one_if_the_other_is_uniform_or_the_same(lacking, op, other):
    b, values = ModelBuilder(), every("int8")
    x = b.input("x", [256], "int8", scale=0.05, zero_point=3)
    second = b.constant(np.int8(other), scale=0.02, zero_point=-4) if other else x
    model = b.build(b.op(op, x, second, name="y", scale=0.09, zero_point=-11))
    got, _ = as_a_table(lacking(op), model, values)
    np.testing.assert_array_equal(got, LiteRt(model).run([values])[0])


@pytest.mark.parametrize(
    ("op", "other"),
    [
        ("MUL", [1, 2, 3, 4]),  # the function differs from place to place
        ("MUL", [[5], [5]]),  # the input is broadcast
        ("MUL", None),  # both inputs vary
        ("DIV", [5]),  # one input would be a divisor of zero
    ],
)
def test_what_is_no_function_of_one_value_stays_on_the_cpu(lacking, op, other):
    b, kind = ModelBuilder(), {"dtype": "int8", "scale": 0.1}
    first = b.constant(other, **kind) if other else b.input("w", [4], **kind)
    model = b.build(b.op(op, first, b.input("x", [4], **kind), scale=0.1))
    with Delegate(lacking(op)) as delegate:
        assert placements(Session(model, delegate).plan) == ["cpu"]


@pytest.mark.parametrize("op", ["EXP", "GELU", "LOG"])
def test_litert_s_own_int16_tables_are_exact_on_every_input(lacking, op):
    rng, device = np.random.default_rng(1), lacking(op)
    # Past 76, EXP overflows float32 as LiteRT fills its table, and saturates here instead.
    for reach, out_reach in [(4, 8), (70, 0.5), *2 ** rng.uniform(-1, 5, (3, 2))]:
        model, values = unary(op, "int16", reach / 32768, scale=out_reach / 32768)
        got, plan = as_a_table(device, model, values)
        np.testing.assert_array_equal(got, LiteRt(model).run([values])[0], strict=True)
        assert not stated_error(plan)


@pytest.mark.parametrize(
    ("op", "out_scale", "at_most"),
    [("LOGISTIC", 2**-15, 2), ("TANH", 2**-15, 4), ("LEAKY_RELU", 3e-4, 1), ("RELU6", 3e-4, 16)],
)
def test_other_int16_tables_state_their_true_error(lacking, op, out_scale, at_most):
    model, values = unary(op, "int16", 2.5e-4, scale=out_scale)
    got, plan = as_a_table(lacking(op), model, values)
    error = np.abs(got.astype(int) - Session(model).run([values])["y"]).max()
    assert 0 < stated_error(plan) == error <= at_most


def test_equal_tables_are_shared(lacking, mocker):
    b, kind = ModelBuilder(), {"scale": 0.05, "zero_point": 0}
    x = b.input("x", [3, 5], "int8", **kind)
    for op in ("GELU", "ELU", "GELU"):
        x = b.op(op, x, **kind)
    first, second, third = tables_given(lacking("GELU", "ELU"), mocker, b.build(x))
    assert first is third
    assert first is not second


def test_a_uint8_table_keeps_its_upper_half(lacking, mocker):
    model, values = unary("LOGISTIC", "uint8", 0.05, 128, scale=1 / 256)
    (table,) = tables_given(lacking("LOGISTIC"), mocker, model)
    np.testing.assert_array_equal(table.value, LiteRt(model).run([values])[0], strict=True)
    assert table.value.max() == 255


def test_words_with_the_top_bit_set_cross_the_wire(lacking, mocker):
    model, values = unary("GELU", "int16", 4 / 32768, scale=1 / 32768)
    (wanted,) = LiteRt(model).run([values])
    (table,) = tables_given(lacking("GELU"), mocker, model)
    assert (table.dtype, table.shape) == (np.uint32, (512,))
    assert table.value.max() >= 2**31
    np.testing.assert_array_equal(table.value.astype(np.int16), wanted[::128])
    with serve(lacking("GELU")) as server:
        np.testing.assert_array_equal(as_a_table(server.address, model, values)[0], wanted)


def test_a_negative_base_borrows_nothing_from_its_slope():
    words = packed(np.array([-1, -32768, 5]), np.array([2, -1, -32768]))
    assert words.tolist() == [0x0002FFFF, 0xFFFF8000, 0x80000005]


def test_a_device_needs_no_uint32_tensors_to_hold_a_table(lacking):
    model, values = unary("EXP", "int16", 1e-4, scale=1e-3)
    got, _ = as_a_table(lacking("EXP", dtypes=["int16", "int32"]), model, values)
    np.testing.assert_array_equal(got, LiteRt(model).run([values])[0])


@pytest.mark.parametrize("shape", [(255,), (512,), (1, 256)])
def test_a_table_of_the_wrong_shape_is_an_error(shape):
    x, table = (Operand.constant(np.zeros(s, np.int8), UNIT) for s in (4, shape))
    with pytest.raises(OpError, match="the table"):
        Table().results(ShapeEnv(), [x, table], [Operand(x.type)])
