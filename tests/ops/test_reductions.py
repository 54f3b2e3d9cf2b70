"""Reductions, norms, sorting and transforms beyond the random cases: attributes and bad input."""

import numpy as np
import pytest

from delegate import Session
from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Operand, Quantization, TensorType
from delegate.ops import OPS
from delegate.runtime import evaluate
from delegate.testing import ModelBuilder
from tests.support.litert import LiteRt, assert_all_close

X = np.random.default_rng(0).standard_normal((3, 4, 5)).astype(np.float32)
Q = Operand.constant((X * 30).astype(np.int8), Quantization((0.05,), (3,)))
WINDOW = {"radius": 1, "bias": 1.0, "alpha": 2.0, "beta": 0.75}


def operand(x):
    if isinstance(x, Operand):
        return x
    return Operand.constant(x if isinstance(x, np.ndarray) else np.array(x, np.int32))


def run(name, *inputs, **attributes):
    op, inputs = OPS[name](**attributes), [operand(x) for x in inputs]
    outputs = [Operand(kind) for kind in op.output_types(*inputs)]
    assert op.refusal(inputs, outputs) is None
    return evaluate(op, inputs, outputs)[0]


@pytest.mark.parametrize("axis", [0, -2])
@pytest.mark.parametrize(
    ("name", "x", "attributes"),
    [
        ("LOG_SOFTMAX", X, {}),
        ("LOG_SOFTMAX", Q, {}),
        ("SOFTMAX", Operand.constant((X * 999).astype(np.int16), Quantization((1e-3,), (0,))), {}),
        ("L2_NORMALIZATION", X, {}),
        ("L2_NORMALIZATION", Q, {}),
        ("LOCAL_RESPONSE_NORMALIZATION", X, WINDOW),
    ],
)
def test_any_axis_is_like_the_last(name, x, attributes, axis):
    x = operand(x)
    moved = Operand.constant(x.value.swapaxes(axis, -1).copy(), x.type.quantization)
    wanted = run(name, moved, **attributes).swapaxes(axis, -1)
    np.testing.assert_allclose(run(name, x, axis=axis, **attributes), wanted, atol=1e-6)


@pytest.mark.parametrize("beta", [0.5, 100.0, -100.0])
def test_beta_scales_the_input_of_log_softmax(beta):
    scaled = X.astype(np.float64) * beta
    wanted = scaled - np.logaddexp.reduce(scaled, -1, keepdims=True)
    np.testing.assert_allclose(run("LOG_SOFTMAX", X, beta=beta), wanted, atol=1e-4)


def test_log_softmax_takes_rows_whose_sum_overflows_32_bits():
    flat = Operand.constant(np.zeros(20_000, np.int8), Q.quantization)
    assert set(run("LOG_SOFTMAX", flat).tolist()) == {127 - round(16 * np.log(20_000))}


def test_int16_softmax_is_exact_across_both_of_its_tables():
    x = np.zeros((2**16, 2), np.int16) + np.int16(32767)
    x[:, 1] = np.arange(-(2**15), 2**15)
    builder = ModelBuilder()
    tensor = builder.input("x", x.shape, x.dtype, scale=10 / 65535)
    model = builder.build(builder.op("SOFTMAX", tensor))
    assert_all_close(Session(model).run([x]), LiteRt(model).run([x]))


def test_an_exclusive_sum_is_not_lost_beside_a_large_term():
    x = np.array([1, 1e30, np.inf], np.float32)
    np.testing.assert_array_equal(run("CUMSUM", x, 0, exclusive=True), [0, *x[:2]])


def test_the_product_of_a_shape_stays_symbolic():
    batch = dims.symbol("batch")
    shape = Operand(TensorType(np.dtype(np.int32), (3,)), np.array([batch, 4, 5], object))
    (size,) = OPS["REDUCE_PROD"](keep_dims=True).results(ShapeEnv(), [shape, operand(0)], [shape])
    assert size.value.tolist() == [20 * batch]


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("SUM", [X, [3]], "axis 3 does not exist"),
        ("CUMSUM", [X, -4], "axis -4 does not exist"),
        ("ARG_MAX", [X, [0, 1]], "the axis must be one value"),
        ("ARG_MIN", [X[:0], 0], "no element to pick"),
        ("TOPK_V2", [X, 6], "k is 6, but must be from 0 to 5"),
        ("TOPK_V2", [X, -1], "k is -1"),
        ("SEGMENT_SUM", [X, [0, 1]], "rows and segment ids"),
        ("SEGMENT_SUM", [X, [0, 1, 0]], "must start at 0"),
        ("SEGMENT_SUM", [X, [-1, 0, 1]], "must start at 0"),
        ("SEGMENT_SUM", [X, [0, 0, 2**31 - 1]], "must start at 0"),
        ("RFFT2D", [X, [4, 0]], "must be positive"),
        ("RFFT2D", [X, [4]], "FFT lengths"),
        ("RFFT2D", [X, [2**30, 2**30]], "above the limit"),
        ("REDUCE_PROD", [Operand.constant(np.ones(70_000, np.int8), Q.quantization), 0], "limit"),
    ],
)
def test_bad_operands_are_named(name, inputs, message):
    with pytest.raises(OpError, match=message):
        run(name, *inputs)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("REDUCE_MAX", [Q, operand(0)]), ("LOG_SOFTMAX", [Q]), ("L2_NORMALIZATION", [Q])],
)
def test_an_output_scale_that_the_kernel_would_ignore_is_refused(name, inputs):
    out = Operand(TensorType(Q.dtype, (), Quantization((0.25,), (0,))))
    assert "scale 0.25" in OPS[name]().refusal(inputs, [out])
