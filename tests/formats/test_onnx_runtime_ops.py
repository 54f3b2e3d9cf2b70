"""ONNX Runtime's own ops, packed weights and random ops, beside ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session
from tests.support.exported import exported
from tests.support.litert import LiteRt
from tests.support.onnx_graphs import OnnxGraph, operations, run_onnxruntime

RNG = np.random.default_rng(0)


def f(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def u8(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def i8(*shape):
    return RNG.integers(-128, 128, shape, np.int8)


def i32(values):
    return np.array(values, np.int32)


def q(*shape, scale=0.05):
    return u8(*shape), np.float32(scale), np.uint8(120)


def case(op, *inputs, outputs=1, fed=1, **attributes):
    return pytest.param(op, inputs, outputs, fed, attributes, id=op)


OUT, MASK, TABLE = (
    (np.float32(0.07), np.uint8(100)),
    i32([[1, 1, 1], [1, 1, 0]]),
    (f(9, 8), f(9, 8)),
)
GROUPED = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, "fed": 7}
PAST = f(2, 2, 3, 16), f(2, 2, 3, 16)
CASES = [
    case("Gelu", f(2, 5)),
    case("BiasGelu", f(2, 5), f(5)),
    case("FastGelu", f(2, 5), f(5)),
    case("QuickGelu", f(2, 5), alpha=1.5),
    case("SimplifiedLayerNormalization", f(2, 5), f(5), domain=""),
    case("SkipLayerNormalization", f(2, 3, 8), f(2, 3, 8), f(8), f(8), f(8)),
    case("SkipSimplifiedLayerNormalization", f(2, 3, 8), f(2, 3, 8), f(8), epsilon=1e-5),
    case(
        "EmbedLayerNormalization",
        MASK * 4,
        MASK,
        f(5, 8),
        f(4, 8),
        f(2, 8),
        f(8),
        f(8),
        MASK,
        outputs=3,
        fed=2,
    ),
    case("FusedMatMul", f(3, 2, 4), f(2, 5, 4), alpha=0.5, transB=1, transBatchA=1),
    case("FusedGemm", f(2, 4), f(4, 3), f(3), activation="LeakyRelu", activation_alpha=0.2),
    case("FusedConv", f(1, 2, 4, 4), f(3, 2, 3, 3), f(3), f(1, 3, 2, 2), activation="Relu"),
    case(
        "FusedConv", f(1, 2, 4, 4), f(3, 2, 1, 1), activation="Clip", activation_params=[0.0, 1.0]
    ),
    case("DynamicQuantizeMatMul", f(2, 3, 8), i8(8, 4), abs(f(4)) / 50, None, f(4)),
    case(
        "MatMulIntegerToFloat",
        u8(3, 8),
        i8(8, 4),
        *np.float32([0.1, 0.02]),
        np.uint8(9),
        np.int8(0),
        f(4),
    ),
    case("QLinearAdd", *q(2, 4), *q(4, scale=0.03), *OUT),
    case("QLinearMul", *q(2, 4), *q(2, 4, scale=0.01), *OUT),
    case("QLinearSigmoid", *q(9), np.float32(1 / 256), np.uint8(0)),
    case("QLinearLeakyRelu", *q(9), *OUT, alpha=0.1),
    case("QLinearSoftmax", *q(2, 9), np.float32(1 / 256), np.uint8(0), opset=13),
    case("QLinearAveragePool", *q(1, 4, 4, 2), *OUT, kernel_shape=[2, 2], channels_last=1),
    case("QLinearGlobalAveragePool", *q(1, 2, 4, 4), *OUT),
    case(
        "QGemm",
        *q(2, 8),
        i8(3, 8),
        abs(f(3)) / 99,
        np.zeros(3, np.int8),
        i32([5, 90, -70]),
        *OUT,
        transB=1,
    ),
    case("Attention", f(2, 3, 8), f(8, 24), f(24), MASK, num_heads=2),
    case("Attention", f(2, 3, 8), f(8, 24), f(24), i32([3, 2]), None, f(1, 2, 3, 3), num_heads=2),
    case(
        "Attention",
        f(2, 3, 8),
        f(8, 24),
        f(24),
        None,
        f(2, 2, 2, 5, 4),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    case(
        "QAttention",
        u8(2, 3, 8),
        i8(8, 24),
        f(24),
        *np.float32([0.02, 0.01]),
        MASK,
        np.uint8(128),
        np.int8(0),
        num_heads=2,
    ),
    case("MultiHeadAttention", f(2, 4, 8), f(2, 3, 8), f(2, 3, 8), f(24), MASK, num_heads=2),
    case(
        "MultiHeadAttention",
        f(2, 1, 32),
        f(2, 1, 32),
        f(2, 1, 32),
        None,
        None,
        None,
        *PAST,
        num_heads=2,
        outputs=3,
    ),
    case("RotaryEmbedding", f(2, 3, 32), np.int64([[0, 1, 2], [4, 5, 6]]), *TABLE),
    case(
        "RotaryEmbedding",
        f(2, 2, 3, 32),
        np.int64([2]),
        *TABLE,
        interleaved=1,
        rotary_embedding_dim=16,
        num_heads=2,
    ),
    case(
        "GroupQueryAttention",
        f(2, 3, 64),
        f(2, 3, 32),
        f(2, 3, 32),
        None,
        None,
        i32([2, 2]),
        i32(3),
        *TABLE,
        do_rotary=1,
        **GROUPED,
    ),
    case(
        "GroupQueryAttention",
        f(2, 1, 128),
        None,
        None,
        *PAST,
        i32([3, 3]),
        i32(4),
        local_window_size=2,
        **GROUPED,
    ),
    case(
        "GroupQueryAttention",
        f(2, 1, 64),
        f(2, 1, 32),
        f(2, 1, 32),
        *PAST,
        i32([3, 1]),
        i32(4),
        *TABLE,
        do_rotary=1,
        **GROUPED,
    ),
    *(
        case(
            "MatMulNBits",
            f(2, 3, 40),
            u8(5, 3, 2 * bits),
            f(15) / 9,
            points,
            None,
            f(5),
            K=40,
            N=5,
            bits=bits,
            block_size=16,
        )
        for bits, points in ((4, None), (4, u8(10)), (4, f(15)), (8, u8(15)), (2, None))
    ),
    case(
        "GatherBlockQuantized",
        (i8(6, 32) // 16).astype(ml_dtypes.int4),
        np.int64([[5, -1, 2]]),
        f(6, 2),
        block_size=16,
        fed=0,
    ),
    case(
        "GatherBlockQuantized", u8(6, 16), np.int64([5, 2]), f(6, 2), u8(6, 1), block_size=16, fed=0
    ),
    case("RandomUniformLike", f(4, 5), seed=7.0, low=-2.0, domain=""),
    case("RandomNormalLike", f(7, 5), seed=3.0, mean=1.0, scale=2.0, domain=""),
]


def model_of(op, inputs, outputs, fed, attributes):
    g, places = OnnxGraph(), range(fed) if fed else [1]
    feeds = {f"x{i}": np.asarray(inputs[i]) for i in places if inputs[i] is not None}
    given = [
        g.input(f"x{i}", x.shape, x.dtype) if f"x{i}" in feeds else x for i, x in enumerate(inputs)
    ]
    results = g.op(op, *given, outputs=outputs, **{"domain": "com.microsoft", **attributes})
    return g.build(*([results] if outputs == 1 else results)), feeds


@pytest.mark.parametrize(("op", "inputs", "outputs", "fed", "attributes"), CASES)
def test_an_op_gives_what_onnx_runtime_gives(npu, op, inputs, outputs, fed, attributes):
    model, feeds = model_of(op, inputs, outputs, fed, attributes)
    got, wanted = list(Session(model, npu).run(feeds).values()), run_onnxruntime(model, feeds)
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, 1e-4, 1 if b.dtype == np.uint8 else 1e-4, strict=True)


def four_bit_layers():
    yield model_of(
        "MatMulNBits", (f(3, 32), u8(5, 2, 8), f(10) / 9), 1, 1, {"K": 32, "N": 5, "block_size": 16}
    )
    g = OnnxGraph()
    weights = g.op(
        "DequantizeLinear", (i8(32, 5) // 16).astype(ml_dtypes.int4), f(2, 5), axis=0, block_size=16
    )
    yield g.build(g.op("MatMul", g.input("x", [3, 32]), weights)), {"x": f(3, 32)}


@pytest.mark.parametrize(("model", "feeds"), list(four_bit_layers()), ids=["MatMulNBits", "QDQ"])
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ["BLOCK_FULLY_CONNECTED"]),
        ({"without": ["BLOCK_FULLY_CONNECTED"]}, ["BLOCK_DEQUANTIZE", "FULLY_CONNECTED"]),
        (
            {"dtypes": ["float32", "int8", "uint8", "int32"]},
            ["DEQUANTIZE", "RESHAPE", "FULLY_CONNECTED"],
        ),
        ({"only": ["FULLY_CONNECTED"]}, ["FULLY_CONNECTED"]),
    ],
)
def test_weights_stay_as_packed_as_the_device_allows(profile, model, feeds, keys, expected):
    session = Session(model, Delegate(SimulatedDevice(profile(**keys)), require_full=True))
    (partition,), (wanted,) = session.plan.partitions, run_onnxruntime(model, feeds)
    assert operations(session.plan) == expected
    assert bool(partition.operations[0].inserted) == ("DEQUANTIZE" in expected[0])
    assert keys or partition.constant_bytes == 32 * 5 // 2 + 40
    for got in (*session.run(feeds).values(), *LiteRt(exported(model)).run(list(feeds.values()))):
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-4)
