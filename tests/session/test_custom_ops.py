"""Custom ops that run as the user's own functions."""

import numpy as np
import pytest

from delegate import ConfigError, Delegate, InputError, Session, UnsupportedError
from delegate.testing import ModelBuilder
from tests.support.onnx_graphs import OnnxGraph

X = np.float32([[-1, 2], [3, -4]])


def model(shape=(2, 2), dtype="float32"):
    builder = ModelBuilder()
    x = builder.op("RELU", builder.input("x", shape))
    outputs = [builder.tensor(shape, name="scaled"), builder.tensor([], dtype, name="count")]
    scaled, count = builder.custom("Scale", [x, None, 3.0], outputs, b"\x05")
    return builder.build(builder.op("ADD", scaled, x, name="y"), count)


def scale(x, omitted, factor, options):
    assert omitted is None
    x *= factor  # the function's own copy
    return x.astype(float) + options[0], x.size


def test_it_runs_on_the_cpu_between_partitions(address):
    with Delegate(address) as npu:
        session = Session(model(), npu, custom_ops={"Scale": scale})
        results = session.run(X)
        assert npu.plan(model(), custom_ops={"Scale": scale}) == session.plan
    assert [node.placement for node in session.plan.nodes] == ["device", "cpu", "device"]
    assert (results["y"].dtype, results["y"].tolist()) == (np.float32, [[5, 13], [17, 5]])
    assert results["count"] == 4


@pytest.mark.parametrize(
    ("shape", "options"), [((None, 2), {}), ((2, 2), {"input_shapes": {"x": (1, 2)}})]
)
def test_it_follows_other_shapes(shape, options):
    session = Session(model(shape), custom_ops={"Scale": scale}, **options)
    assert session.run(X[:1])["y"].tolist() == [[5, 13]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda *inputs: X, "gave 1 array, but the node has 2 outputs"),
        (lambda *inputs: (X[0], 1), r"declared as float32\[2, 2\] has the shape \[2\]"),
        (lambda *inputs: (X, 300), r"int64 values that int8\[\] cannot hold"),
        (lambda *inputs: (X, None), "object values"),
        (lambda *inputs: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_wrong_result_names_the_node(function, message):
    session = Session(model(dtype="int8"), custom_ops={"Scale": function})
    with pytest.raises(InputError, match=f'node 1 "scaled" \\(Scale\\): .*{message}'):
        session.run(X)


def test_without_a_function_the_error_says_what_to_do():
    with pytest.raises(UnsupportedError, match="custom op Scale; give one in custom_ops"):
        Session(model(), custom_ops={"Other": scale})
    with pytest.raises(ConfigError, match="custom_ops"):
        Session(model(), custom_ops={"Scale": 3})


def test_a_function_stands_in_for_an_onnx_op_that_we_lack(address):
    g = OnnxGraph()
    model = g.build(g.op("Relu", g.op("Bernoulli", g.op("Neg", g.input("x", [3])))))
    with Delegate(address) as npu:
        session = Session(model, npu, custom_ops={"Bernoulli": lambda x: x + 1})
        (y,) = session.run(np.array([0, 3, -1], np.float32)).values()
    assert y.tolist() == [1, 0, 2]
    assert [node.placement for node in session.plan.nodes] == ["device", "cpu", "device"]


def test_a_function_stands_in_for_a_tflite_builtin_and_gets_its_options():
    b = ModelBuilder()
    model = b.build(b.op("LEAKY_RELU", b.input("x", [2]), alpha=0.5))
    session = Session(model, custom_ops={"LEAKY_RELU": lambda x, options: x * options["alpha"]})
    assert next(iter(session.run(np.array([2, 4], np.float32)).values())).tolist() == [1, 2]
