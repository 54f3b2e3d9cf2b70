"""ModelBuilder: what it infers, what it refuses, and that LiteRT reads what it writes."""

import numpy as np
import pytest

from delegate import ConfigError, Session
from delegate.testing import ModelBuilder
from tests.support.litert import LiteRt, assert_all_close

X = np.arange(-12, 12, dtype=np.float32).reshape(1, 4, 6, 1)
ONES, ZERO = np.ones((1, 2, 2, 1), np.float32), [0.0]
VALID = {"padding": "VALID"}


@pytest.mark.parametrize(
    ("op", "others", "options", "wanted"),
    [
        ("ADD", [1.5], {"activation": "relu6"}, (X + 1.5).clip(0, 6)),
        ("MUL", [np.array([2], ">f4")], {}, X * 2),
        ("RESHAPE", [[-1, 8]], {}, X.reshape(3, 8)),
        ("MEAN", [[1]], {"keep_dims": True}, X.mean(1, keepdims=True)),
        ("MAX_POOL_2D", [], {"size": (2, 3), "stride": (2, 3), **VALID}, X[:, 1::2, 2::3]),
        ("CONV_2D", [ONES, ZERO], {"dilation": 2, **VALID}, X[:, 1:-1, 1:-1] * 4),
        (
            "DEPTHWISE_CONV_2D",
            [np.ones((1, 1, 1, 2), np.float32), ZERO * 2],
            {"stride": 2},
            X[:, ::2, ::2].repeat(2, 3),
        ),
        ("SOFTMAX", [], {}, np.ones_like(X)),
        ("QUANTIZE", [], {"dtype": "int8", "scale": 0.5, "zero_point": 3}, np.int8(X * 2 + 3)),
        ("NEG", [], {}, -X),
        ("CAST", [], {"dtype": "int32", "out_data_type": "int32"}, np.int32(X)),
        ("SUM", [[1, 2]], {"shape": [1, 1]}, X.sum((1, 2))),
    ],
)
def test_litert_runs_what_was_asked_for(op, others, options, wanted):
    b = ModelBuilder()
    y = b.op(op, b.input("x", X.shape), *others, **options)
    assert (y.dtype, y.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_array_equal(LiteRt(b.build(y)).run([X])[0], wanted, strict=True)


def test_quantization_names_and_unknown_dims_reach_the_file():
    b = ModelBuilder()
    x = b.input("x", [None, 2], "int8", scale=0.5, zero_point=-1)
    weights = b.constant([[1, 2], [3, 4]], "int8", name="w", scale=[0.25, 0.5])
    y = b.op("FULLY_CONNECTED", x, weights, None, name="y", scale=0.25)
    assert (y.name, y.dtype, y.shape) == ("y", np.int8, (None, 2))
    model, inputs = b.build(y), [np.int8([[1, 2], [3, 4], [5, 6]])]
    litert = LiteRt(model)
    details = {d["name"]: d for d in litert.interpreter.get_tensor_details()}
    assert details["x"]["shape_signature"].tolist() == [-1, 2]
    assert details["x"]["quantization"] == (0.5, -1)
    assert details["w"]["quantization_parameters"]["scales"].tolist() == [0.25, 0.5]
    assert_all_close(Session(model).run(inputs), litert.run(inputs))


@pytest.mark.parametrize(
    ("data", "dtype"),
    [([1], "int32"), (1.0, "float32"), ([True], "bool"), (np.int64([1]), "int64")],
)
def test_python_numbers_become_32_bit_and_arrays_keep_their_type(data, dtype):
    assert ModelBuilder().constant(data).dtype == dtype


def test_a_node_writes_declared_tensors():
    b = ModelBuilder()
    halves = b.node("SPLIT", [0, b.input("x", [4])], [b.tensor([2]), b.tensor([2])])
    results = LiteRt(b.build(*halves)).run([np.float32([1, 2, 3, 4])])
    assert [half.tolist() for half in results] == [[1, 2], [3, 4]]


def test_building_leaves_the_builder_as_it_was():
    b = ModelBuilder()
    x = b.input("x", [1])
    b.output(x)
    y = b.op("RELU", x, name="y")
    assert b.build(y) == b.build(y)
    assert [tensor.name for tensor in Session(b.build(y)).outputs] == ["x", "y"]
    assert [tensor.name for tensor in Session(b.build()).outputs] == ["x"]


def test_litert_finds_the_signatures_of_each_graph():
    b = ModelBuilder()
    for graph, op in ((b, "ADD"), (b.subgraph(), "MUL")):
        x = graph.input("x", [1])
        graph.output(graph.op(op, x, x, name="y"))
        graph.signature(op)
    interpreter = LiteRt(b.build()).interpreter
    for key, wanted in (("ADD", 6), ("MUL", 9)):
        assert interpreter.get_signature_runner(key)(x=np.float32([3]))["y"] == wanted


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda b, x: b.op("CONV2D", x), 'did you mean "CONV_2D"'),
        (lambda b, x: b.op("SOFTMAX", x, bta=1), 'no option "bta"; did you mean "beta"'),
        (lambda b, x: b.op("ADD", x, x, activation="swish"), '"swish" is not a value'),
        (lambda b, x: b.op("ADD", x, x, activation="VALID"), '"VALID" is not a value'),
        (lambda b, x: b.op("MAX_POOL_2D", x, size=1, padding="NONE"), '"NONE" is not a value'),
        (lambda b, x: b.op("MAX_POOL_2D", x, size=(1, 2, 3)), "size takes one number or two"),
        (lambda b, x: b.op("ADD", x, np.ones((5, 1), np.float32)), "ADD: "),
        (lambda b, x: b.op("DEPTHWISE_CONV_2D", x), "DEPTHWISE_CONV_2D: "),
        (lambda b, x: b.op("RELU", x, zero_point=3), "needs a scale"),
        (lambda b, x: ModelBuilder().op("RELU", x), '"x" belongs to another graph'),
        (lambda b, x: b.subgraph().output(x), '"x" belongs to another graph'),
        (lambda b, x: b.constant([2**40]), "out of bounds for int32"),
        (lambda b, x: b.constant(["text"]), "TFLite has no"),
        (lambda b, x: b.input("q", [2], "int8", scale=[1, 2], zero_point=[0] * 3), "3 zero points"),
    ],
)
def test_a_slip_is_a_config_error(slip, message):
    b = ModelBuilder()
    with pytest.raises(ConfigError, match=message):
        slip(b, b.input("x", X.shape))
