"""Layers and image ops: the forms that no TFLite file can express, and bad operands."""

import struct
from dataclasses import replace

import numpy as np
import pytest

from delegate import ModelError, Session
from delegate.errors import OpError
from delegate.ir.tensors import Operand, Quantization
from delegate.ops.convolutions import Conv3D, TransposeConv
from delegate.ops.layers import FullyConnected
from delegate.ops.matmul import BatchMatMul
from delegate.ops.resize import ResizeBilinear, ResizeNearestNeighbor
from delegate.runtime import evaluate
from delegate.testing import ModelBuilder
from tests.support.litert import XNNPACK, LiteRt, assert_close


def run(op, *inputs, scale=None):
    """The output has the type of the first input, with another scale if one is given."""
    operands = [Operand.constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
    kind = operands[0].type
    out = Operand(replace(kind, quantization=Quantization((scale,), (0,))) if scale else kind)
    assert op.refusal(operands, [out]) is None
    return evaluate(op, operands, [out])[0]


def ones(*shape):
    return np.ones(shape, np.float32)


def ints(*values):
    return np.array(values, np.int32)


def transposed_by_litert(x, weights, stride):
    image = (np.array(x.shape[1:3]) - 1) * stride + weights.shape[1:3]
    builder = ModelBuilder()
    inputs = ints(len(x), *image, len(weights)), weights, builder.input("x", x.shape)
    model = builder.build(builder.op("TRANSPOSE_CONV", *inputs, stride=stride, padding="VALID"))
    return LiteRt(model).run([np.ascontiguousarray(x)])[0]


@pytest.mark.parametrize("seed", range(20))
def test_transposed_convolution_with_padding_dilation_and_groups(seed):
    rng = np.random.default_rng(seed)
    size, stride, dilation, (groups, depth) = (
        tuple(p) for p in rng.integers(1, 4, (4, 2)).tolist()
    )
    top, bottom, left, right = padding = tuple(rng.integers(0, 3, 4).tolist())
    x = rng.standard_normal((2, 5, 6, groups * depth), np.float32)
    weights = rng.standard_normal((groups * 2, *size, depth), np.float32)
    spread = np.zeros((len(weights), *(np.subtract(size, 1) * dilation + 1), depth), np.float32)
    spread[:, :: dilation[0], :: dilation[1]] = weights
    parts = zip(np.split(x, groups, 3), np.split(spread, groups), strict=True)
    full = np.concatenate([transposed_by_litert(*part, stride) for part in parts], 3)

    op = TransposeConv(stride=stride, dilation=dilation, padding=padding)
    wanted = full[:, top : full.shape[1] - bottom, left : full.shape[2] - right]
    assert_close(run(op, x, weights), wanted, 1e-5)
    # A larger shape is ONNX's output padding.
    shape = ints(*np.add(wanted.shape, (0, stride[0] - 1, stride[1] - 1, 0)))
    extended = np.pad(full, [(0, 0), (0, 2), (0, 2), (0, 0)])
    wanted = extended[:, top : top + shape[1], left : left + shape[2]]
    assert_close(run(op, x, weights, None, shape), wanted, 1e-5)


def test_a_transposed_convolution_of_no_pixels_is_its_bias():
    result = run(TransposeConv(), ones(1, 0, 2, 1), ones(1, 3, 3, 1), 7 * ones(1))
    assert_close(result, 7 * ones(1, 2, 4, 1), 0)


def mediapipe_model(options, out_shape):
    builder, rng = ModelBuilder(), np.random.default_rng(0)
    inputs = [builder.input("x", [1, 3, 3, 2]), rng.random((1, 2, 2, 2), np.float32), ones(1)]
    out = builder.tensor(out_shape, name="y")
    return builder.build(*builder.custom("Convolution2DTransposeBias", inputs, [out], options))


def test_mediapipes_convolution_follows_an_unusual_declared_shape():
    model = mediapipe_model(struct.pack("<3i", 1, 2, 2), [1, 5, 5, 1])
    x = np.random.default_rng(1).random((1, 3, 3, 2), np.float32)
    assert_close(Session(model).run({"x": x})["y"], LiteRt(model, XNNPACK).run([x])[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (b"\1", "have 1 bytes"),
        (struct.pack("<3i", 9, 2, 2), "not a kind of padding"),
        (struct.pack("<3i", 1, 0, 2), "stride must be positive"),
    ],
)
def test_mediapipes_convolution_refuses_bad_options(options, message):
    with pytest.raises(ModelError, match=message):
        Session(mediapipe_model(options, [1, 6, 6, 1]))


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_each_column_of_a_product_is_scaled_as_litert_scales_it_alone(dtype, transpose_b):
    rng, scales = np.random.default_rng(0), (0.25, 0.375, 0.625)
    a = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (9, 6), dtype)
    b = rng.integers(-127, 127, (6, 3), np.int8)
    columns = []
    for column, scale in zip(b.T, scales, strict=True):
        builder = ModelBuilder()
        left = builder.input("a", a.shape, dtype, scale=0.5)
        right = builder.constant(column[:, np.newaxis], scale=scale)
        columns += LiteRt(builder.build(builder.op("BATCH_MATMUL", left, right, scale=50))).run([a])
    result = run(
        BatchMatMul(transpose_b=transpose_b),
        Operand.constant(a, Quantization((0.5,), (0,))),
        Operand.constant(
            b.T if transpose_b else b, Quantization(scales, (0,) * 3, 1 - transpose_b)
        ),
        scale=50.0,
    )
    assert_close(result, np.hstack(columns))


def test_a_product_of_plain_integers_is_exact():
    result = run(BatchMatMul(), ints([2**24 + 1, 2]), ints([3], [-1]))
    assert result.tolist() == [[3 * 2**24 + 1]]


def test_a_vast_enlargement_repeats_the_edge():
    x = np.array([[[[10], [20]]]], np.int8)
    row = run(ResizeBilinear(), x, ints(1, 1300)).ravel()
    assert row[0] == 10
    assert (row[650:] == 20).all()


BYTES = Operand.constant(np.ones((4, 8), np.uint8), Quantization((1.0,), (128,)))
IMAGE, FILTER = ones(1, 2, 2, 1), ones(1, 3, 3, 1)


@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        (TransposeConv(), [IMAGE, FILTER, None, ints(1, 9, 4, 1)], "the input's height"),
        (TransposeConv(), [IMAGE, FILTER, None, ints(2, 4, 4, 1)], "batches"),
        (TransposeConv(), [IMAGE, FILTER, None, ints(1, 4, 4, 2)], "channels"),
        (TransposeConv(), [IMAGE, FILTER, None, ints(4, 4)], "four dims"),
        (TransposeConv(), [IMAGE, FILTER, ones(2)], "biases"),
        (TransposeConv(padding=(3, 3, 0, 0)), [IMAGE, FILTER], "negative dim"),
        (TransposeConv(stride=(2**20, 2**20)), [IMAGE, FILTER], "above the limit"),
        (TransposeConv(dilation=(2**20, 2**20)), [IMAGE, FILTER], "above the limit"),
        (Conv3D(), [ones(1, 2, 2, 2, 3), ones(1, 1, 1, 2, 1)], "depths"),
        (Conv3D(stride=(0, 1, 1)), [ones(1, 2, 2, 2, 1), ones(1, 1, 1, 1, 1)], "positive"),
        (FullyConnected(shuffled=True), [BYTES, BYTES], "blocks of 4 by 16"),
        (ResizeBilinear(), [IMAGE, ints(0, 2)], "must be positive"),
        (ResizeBilinear(), [IMAGE, ints(2, 2, 2)], "a height and a width"),
        (ResizeBilinear(align_corners=True, half_pixel_centers=True), [IMAGE, ints(2, 2)], "both"),
        (ResizeNearestNeighbor(), [ones(1, 0, 2, 1), ints(2, 2)], "no pixels"),
        (ResizeNearestNeighbor(), [ones(2, 2), ints(2, 2)], "rank 4"),
        (ResizeNearestNeighbor(), [IMAGE, ints(2**20, 2**20)], "above the limit"),
    ],
)
def test_bad_operands_are_named(op, inputs, message):
    with pytest.raises(OpError, match=message):
        run(op, *inputs)
