"""One session takes any shape that its model allows, on every kind of device."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, InputError, Session
from delegate.session.samples import random_inputs
from delegate.session.session import engine_of
from delegate.testing import ModelBuilder
from tests.rules.random_graphs import RUNS, RandomGraph
from tests.support.data import random_array, tflite_path
from tests.support.litert import LiteRt, assert_all_close

WEIGHTS = np.arange(6, dtype=np.float32).reshape(2, 3)


def floats(*shape):
    return random_array(np.random.default_rng(0), shape, np.float32)


def dense(rows=None):
    b = ModelBuilder()
    return b.build(b.op("FULLY_CONNECTED", b.input("x", [rows, 3]), WEIGHTS, None, name="y"))


@pytest.fixture(params=["dynamic", "static-only"])
def device(request, profile):
    """Through gRPC. Any node on the CPU, at any shape, is an error."""
    simulated = SimulatedDevice(profile(dynamic_shapes=request.param == "dynamic"))
    with serve(simulated) as server, Delegate(server.address, require_full=True) as delegate:
        yield delegate


def test_rows_grow_and_shrink(device):
    with Session(dense(), device) as session:
        assert session.outputs[0].shape == (session.inputs[0].shape[0], 2)
        for rows in (10, 1, 7, 0, 32):
            assert_all_close(session.run(floats(rows, 3)), [floats(rows, 3) @ WEIGHTS.T])


def test_resnet_is_bit_exact_at_every_batch(device):
    path, rng = tflite_path("mlperf_resnet_int8"), np.random.default_rng(0)
    with Session(path, device) as session:
        for batch in (2, 17, 1, 5):
            x = random_array(rng, (batch, 32, 32, 3), np.int8)
            assert_all_close(session.run(x), LiteRt(path).run([x]))
            assert {node.placement for node in session.plan.nodes} == {"device"}


@pytest.mark.parametrize("seed", range(200, 206))
def test_random_graphs_run_at_random_shapes(device, seed):
    graph = RandomGraph(seed)
    with Session(graph.model, device) as session:
        for run in range(RUNS):
            got = session.run(graph.arrays(graph.inputs, run))
            assert_all_close(got, graph.arrays(graph.outputs, run))


def test_empty_inputs_can_give_outputs_that_are_not_empty(device):
    b = ModelBuilder()
    x, y = b.input("x", [2, None]), b.input("y", [None, 3])
    joined = b.op("CONCATENATION", y, WEIGHTS)
    with Session(b.build(b.op("BATCH_MATMUL", x, y), joined, b.op("SHAPE", y), x), device) as s:
        for depth in (4, 0):
            left, right = floats(2, depth), floats(depth, 3)
            wanted = [left @ right, np.concatenate([right, WEIGHTS]), np.int32([depth, 3]), left]
            assert_all_close(s.run([left, right]), wanted)


@pytest.mark.parametrize("shape", [(0, 5, 5, 2), (1, 0, 5, 2), (2, 5, 0, 2)])
def test_empty_images_pass_through_quantized_layers(device, shape):
    b = ModelBuilder()
    x = b.input("x", [None, None, None, 2], "int8", scale=0.1, zero_point=3)
    weights = b.constant(np.ones((4, 3, 3, 2), np.int8), scale=0.1)
    y = b.op("CONV_2D", x, weights, None, padding="SAME", scale=0.2)
    y = b.op("MAX_POOL_2D", b.op("ADD", y, y), size=2, stride=2, padding="SAME")
    with Session(b.build(y), device) as session:
        (got,) = session.run(np.zeros(shape, np.int8)).values()
    assert (got.dtype, got.shape) == (np.int8, (shape[0], *((e + 1) // 2 for e in shape[1:3]), 4))


def test_inputs_that_break_a_proven_equality_are_refused(device):
    b = ModelBuilder()
    x, y, z = b.input("x", [2, None]), b.input("y", [None, 3]), b.input("z", [None, 1])
    longer = b.op("CONCATENATION", y, WEIGHTS)
    model = b.build(b.op("BATCH_MATMUL", x, y), b.op("CONCATENATION", longer, z, axis=1))
    with Session(model, device) as session:
        with pytest.raises(InputError, match=r'"y".*axis 0 to equal axis 1 of "x", which is 4'):
            session.run([floats(2, 4), floats(5, 3), floats(7, 1)])
        with pytest.raises(InputError, match=r'"z" as \[7, 1\].*CONCATENATION'):
            session.run([floats(2, 4), floats(4, 3), floats(7, 1)])
        got = session.run([floats(2, 4), floats(4, 3), floats(6, 1)])
        assert [array.shape for array in got.values()] == [(2, 3), (6, 4)]


@pytest.mark.parametrize("depth", [2, 3, 35])
def test_a_model_that_cannot_take_its_stored_shape_takes_those_that_divide(device, depth):
    b = ModelBuilder()
    with Session(b.build(b.op("RESHAPE", b.input("x", [None]), [-1, depth])), device) as session:
        assert_all_close(session.run(floats(2 * depth)), [floats(2, depth)])
        (got,) = session.run(random_inputs(engine_of(session).planning, 0)).values()
        assert got.shape == (1, depth)
        with pytest.raises(InputError, match="RESHAPE"):
            session.run(floats(depth + 1))


@pytest.mark.parametrize("stored", [None, 1])
def test_input_shapes_fix_a_dynamic_input_or_resize_a_static_one(device, stored):
    with Session(dense(stored), device, input_shapes={"x": [6, 3]}) as session:
        assert (session.inputs[0].shape, session.outputs[0].shape) == ((6, 3), (6, 2))
        assert_all_close(session.run(floats(6, 3)), [floats(6, 3) @ WEIGHTS.T])
        with pytest.raises(InputError, match=r"expected float32\[6, 3\]"):
            session.run(floats(1, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shapes": {"x": [1, 4]}}, r'cannot take "x" as \[1, 4\].*FULLY_CONNECTED'),
        ({"input_shapes": {"x": [2**62, 3]}}, "above the limit"),
        ({"input_shapes": {"x": [-1, 3]}}, "2 whole numbers of 0 or more"),
        ({"max_shapes": {"z": [1, 3]}}, 'max_shapes: there is no input "z"'),
        ({"max_shapes": {"x": [9, 4]}}, r"cannot be \[9, 4\]"),
        ({"max_shapes": {"x": [2**62, 3]}}, "max_shapes.*above the limit"),
    ],
)
def test_impossible_shapes_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Session(dense(), **options)


@pytest.mark.parametrize("proof", [None, "same input", "concatenation"])
def test_a_device_without_broadcasting_takes_only_operands_proven_equal(profile, proof):
    b = ModelBuilder()
    x, y = b.input("x", [None, 3]), b.input("y", [None, 3])
    total = b.op("ADD", x, b.op("RELU", x if proof == "same input" else y), name="total")
    if proof == "concatenation":  # it comes after the ADD, and still counts
        b.output(b.op("CONCATENATION", x, y, axis=1))
    with (
        serve(SimulatedDevice(profile(broadcast=False))) as server,
        Delegate(server.address) as delegate,
        Session(b.build(total), delegate) as session,
    ):
        add = session.plan.nodes[1]
        assert add.placement == ("device" if proof else "cpu")
        if not proof:
            first, second = (info.shape[0] for info in session.inputs)
            assert f"{first} and {second} on axis 0, which are not proven" in add.reasons[0].message
        left, right = floats(4, 3), floats(4 if proof else 1, 3)
        np.testing.assert_array_equal(session.run([left, right])["total"], left + right.clip(0))
