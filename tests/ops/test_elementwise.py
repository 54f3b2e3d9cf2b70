"""Elementwise ops where LiteRT is no oracle: errors, shape arithmetic, and what it gets wrong."""

import math
import platform

import numpy as np
import pytest

from delegate import DelegateError, Session
from delegate.ir.tensors import Operand, Quantization, TensorType
from delegate.ops import OPS
from delegate.runtime.single import evaluate
from delegate.testing import ModelBuilder
from tests.support.litert import LiteRt


def one_op(op, arrays, kinds=None, **options):
    """A model of one op, and its inputs."""
    builder, inputs = ModelBuilder(), {f"x{i}": x for i, x in enumerate(arrays)}
    tensors = [
        builder.input(name, x.shape, x.dtype, **kind)
        for (name, x), kind in zip(inputs.items(), kinds or [{}] * len(arrays), strict=True)
    ]
    return builder.build(builder.op(op, *tensors, **options)), inputs


def run(npu, model, inputs):
    with Session(model, npu) as session:
        assert len(session.plan.partitions) == 1
        (result,) = session.run(inputs).values()
    return result


def real(stored, kind):
    return (stored.astype(float) - kind.get("zero_point", 0)) * float(np.float32(kind["scale"]))


def assert_within_half_a_step(stored, kind, wanted):
    limits = np.iinfo(stored.dtype)
    wanted = np.clip(wanted, *real(np.array([limits.min, limits.max]), kind))
    np.testing.assert_allclose(real(stored, kind), wanted, rtol=0, atol=0.51 * kind["scale"])


INT8 = np.arange(-128, 128).astype(np.int8)
INT16 = np.arange(-32768, 32768).astype(np.int16)
A, B, OUT = ({"scale": s, "zero_point": z} for s, z in ((0.02, 9), (0.03, -20), (0.04, 5)))


@pytest.mark.parametrize(
    ("op", "second", "message"),
    [
        ("DIV", 0, "divided by zero"),
        ("FLOOR_DIV", 0, "divided by zero"),
        ("FLOOR_MOD", 0, "divided by zero"),
        ("POW", -2, "negative power -2"),
    ],
)
def test_an_integer_with_no_result_is_an_error(op, second, message):
    model, inputs = one_op(op, [np.int32([4, 5]), np.int32([1, second])])
    with pytest.raises(DelegateError, match=f"{op}.*{message}"):
        Session(model).run(inputs)


def test_a_quantized_divisor_at_its_zero_point_is_an_error():
    model, inputs = one_op("DIV", [INT8, INT8], [A, B])
    with pytest.raises(DelegateError, match="divided by zero"):
        Session(model).run(inputs)


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        ("SUB", [[2, 3], [2]], "do not broadcast"),
        ("SELECT", [[3], [2, 3], [2, 3]], "shapes of the condition"),
        ("SELECT", [[2, 1], [2, 3], [2, 3]], "shapes of the condition"),
        ("SELECT", [[2], [], []], "shapes of the condition"),
        ("SELECT", [[2], [2, 3], [2, 1]], "shapes of the choices"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(op, shapes, message):
    with pytest.raises(DelegateError, match=message):
        one_op(op, [np.zeros(shape, bool if op == "SELECT" else "float32") for shape in shapes])


@pytest.mark.parametrize(
    ("op", "values", "options", "message"),
    [
        ("MUL", [np.complex64([1])] * 2, {"activation": "RELU"}, "complex numbers"),
        ("LEAKY_RELU", [np.float32([1])], {"alpha": math.nan}, "alpha must be finite"),
        ("DEQUANTIZE", [np.int32([1])], {}, "needs a scale"),
        ("QUANTIZE", [np.int32([1])], {"dtype": "int8", "scale": 1}, "one positive scale"),
    ],
)
def test_operands_with_no_kernel_are_refused(op, values, options, message):
    with pytest.raises(DelegateError, match=message):
        Session(one_op(op, values, **options)[0])


@pytest.mark.parametrize("op", ["SUB", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM"])
@pytest.mark.parametrize("number", [3, -3])
def test_shape_arithmetic_is_traced(op, number, npu):
    builder = ModelBuilder()
    x = builder.input("x", [None])
    size = builder.op("CAST", builder.op("SHAPE", x, out_type="int64"), dtype="int32")
    span = builder.op("SUB", [40], builder.op("NEG", builder.op(op, size, [number])))
    model = builder.build(builder.op("FILL", span, 1.0))
    with Session(model, npu) as session:
        assert not any("u" in str(dim) for dim in session.outputs[0].shape)  # no dim from data
        for length in (1, 7, 9):
            inputs = {"x": np.zeros(length, np.float32)}
            (result,) = session.run(inputs).values()
            assert result.shape == LiteRt(model).run(inputs)[0].shape


@pytest.mark.parametrize(
    ("op", "function"), [("MAXIMUM", np.maximum), ("MINIMUM", np.minimum), ("DIV", np.divide)]
)
def test_two_scales_are_heeded(op, function, npu):
    x, y = INT8[:, None], np.delete(INT8, 128 + B["zero_point"])
    result = run(npu, *one_op(op, [x, y], [A, B], **OUT))
    assert_within_half_a_step(result, OUT, function(real(x, A), real(y, B)))


def test_select_heeds_scales(npu):
    mask = INT8 % 3 == 0
    result = run(npu, *one_op("SELECT", [mask, INT8, INT8], [{}, A, B], **OUT))
    assert_within_half_a_step(result, OUT, np.where(mask, real(INT8, A), real(INT8, B)))


@pytest.mark.parametrize(("values", "scales"), [(INT8, (1.5, 2.0)), (INT16[::200], (1e-4, 3e-4))])
def test_comparisons_that_litert_cannot_scale(values, scales, npu):
    a, b = ({"scale": scale} for scale in scales)
    result = run(npu, *one_op("LESS", [values[:, None], values], [a, b]))
    np.testing.assert_array_equal(result, real(values[:, None], a) < real(values, b))


@pytest.mark.parametrize("values", [INT8, INT16], ids=["int8", "int16"])
@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("NEG", np.negative),
        ("SIN", np.sin),
        ("EXP", np.exp),
        ("TANH", np.tanh),
        ("LOGISTIC", lambda x: 1 / (1 + np.exp(-x))),
        ("ZEROS_LIKE", np.zeros_like),
    ],
)
def test_any_quantization_of_a_function(op, function, values, npu):
    given, wanted = (kind | {"scale": kind["scale"] * 256 / values.size} for kind in (A, OUT))
    result = run(npu, *one_op(op, [values], [given], **wanted))
    assert_within_half_a_step(result, wanted, function(real(values, given)))


@pytest.mark.parametrize(("op", "wanted"), [("SQRT", 5), ("RSQRT", 127), ("LOG", -128)])
def test_a_table_is_defined_below_zero(op, wanted, npu):
    assert set(run(npu, *one_op(op, [INT8[:137]], [A], **OUT)).tolist()) == {wanted}


@pytest.mark.parametrize("by_tanh", [False, True])
def test_int16_gelu_is_exact_where_the_c_library_follows_fdlibm(by_tanh, npu):
    library, version = platform.libc_ver()
    follows = library == "glibc" and tuple(map(int, version.split("."))) < (2, 41)
    for scale, step in np.random.default_rng(0).uniform(1, 16, (24, 2)) / 32768:
        model, inputs = one_op("GELU", [INT16], [{"scale": scale}], scale=step, approximate=by_tanh)
        gaps = np.abs(run(npu, model, inputs).astype(int) - LiteRt(model).run(inputs)[0])
        assert gaps.max() <= (0 if follows else 1)
        assert gaps.sum() <= 2 * 256  # the reach of two samples


def test_gelu_is_accurate_far_into_its_tail(npu):
    x = np.linspace(-10, 20, 3001, dtype=np.float32)
    wanted = [v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()]
    np.testing.assert_allclose(run(npu, *one_op("GELU", [x])), wanted, rtol=1e-5)


def test_elu_takes_an_alpha():
    x = Operand.constant(np.float32([-2, 0, 3]))
    (result,) = evaluate(OPS["ELU"](alpha=10.0), [x], [Operand(x.type)])
    np.testing.assert_allclose(result, [10 * math.expm1(-2), 0, 3], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["int32", "uint16"])
def test_wider_types_are_dequantized(dtype):
    x = Operand.constant(np.array([0, 7, 60000], dtype), Quantization((0.5,), (7,)))
    (result,) = evaluate(OPS["DEQUANTIZE"](), [x], [Operand(TensorType(np.dtype("float32"), (3,)))])
    assert result.tolist() == [-3.5, 0, 29996.5]


@pytest.mark.parametrize("op", ["DIV", "POW", "PRELU", "LESS", "FLOOR_MOD", "ADD_N"])
def test_empty_tensors(op, npu):
    arrays = [np.zeros((0, 3), np.float32), np.ones(3, np.float32)]
    assert run(npu, *one_op(op, arrays)).shape == (0, 3)
