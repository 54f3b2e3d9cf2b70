"""Memory plans, the figures that a plan reports, and devices with little memory."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, Device, DeviceError, Session
from delegate.testing import ModelBuilder
from tests.support.data import random_array, tflite_path
from tests.support.footprints import footprints
from tests.support.litert import XNNPACK, LiteRt, assert_all_close

MODELS = [
    "derived_person_detect_int8_bias_axis_fixed",
    "mlperf_ad_dynamic_range",
    "mlperf_ad_float",
    "mlperf_ad_int8",
    "mlperf_kws_dynamic_range",
    "mlperf_kws_int8",
    "mlperf_resnet_float",
    "mlperf_resnet_int8",
    "mlperf_streaming_wakeword_int8",
    "mlperf_vww_float",
    "mlperf_vww_int8",
    "mnist_weight_only_int8",
    "mobilenet_v1_025_128_uint8",
    "mobilenet_v2_224_int8",
    "tflm_hello_world_float",
    "tflm_hello_world_int8",
    "tflm_micro_speech_int8",
    "tflm_person_detect_int8",
]


def values(*shape, dtype=np.float32):
    return random_array(np.random.default_rng(0), shape, dtype)


@pytest.fixture
def counted(mocker):
    """Gives a function that runs a model through gRPC: its outputs, and the memory plans so far."""
    simulated = SimulatedDevice()
    execute = mocker.spy(simulated, "execute")
    with (
        serve(simulated) as server,
        Delegate(server.address, hybrid="qd8", require_full=True) as delegate,
    ):

        def start(model, **options):
            session = Session(model, delegate, **options)
            return lambda *inputs: (session.run(inputs), execute.spy_return.memory_plans)

        yield start


def qd8_dense():
    b = ModelBuilder()
    weights = b.constant(values(8, 32, dtype=np.int8).clip(-127), scale=0.01)
    return b.build(b.op("FULLY_CONNECTED", b.input("x", [None, 32]), weights, values(8)))


@pytest.mark.parametrize(
    ("max_shapes", "plans"),
    [({"x": [64, 32]}, [1, 1, 1, 1, 2, 3, 3]), (None, [2, 3, 3, 4, 4, 5, 5])],
)
def test_memory_is_planned_again_only_when_outgrown(counted, max_shapes, plans):
    """A block that has grown before gets room to spare: at 64 rows, enough for 65."""
    run, oracle = counted(qd8_dense(), max_shapes=max_shapes), LiteRt(qd8_dense(), XNNPACK)
    for rows, wanted in zip([2, 40, 3, 64, 65, 200, 1], plans, strict=True):
        got, count = run(values(rows, 32))
        assert_all_close(got, oracle.run([values(rows, 32)]), 1e-5)
        assert count == wanted


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_no_image_within_max_shapes_needs_a_new_plan(counted, dtype, stride):
    b = ModelBuilder()
    scale = 0.1 if dtype == "int8" else None
    x = b.input("x", [None, None, None, 4], dtype, scale=scale)
    bias = b.constant(np.zeros(4, "int32" if scale else dtype), scale=scale and 0.001)
    for op, outputs in [("CONV_2D", 4), ("DEPTHWISE_CONV_2D", 1)]:
        weights = b.constant(values(outputs, 3, 3, 4, dtype=dtype), scale=scale and 0.01)
        b.output(b.op(op, x, weights, bias, stride=stride, padding="SAME"))
    for op in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        b.output(b.op(op, x, size=stride + 1, stride=stride, padding="SAME"))
    model = b.build(b.op("MEAN", x, [1, 2]))
    run, oracle = counted(model, max_shapes={"x": [3, 48, 48, 4]}), LiteRt(model)
    for shape in [(1, 1, 1), (3, 47, 46), (1, 48, 48), (3, 1, 48), (2, 9, 2), (3, 48, 48)]:
        got, plans = run(values(*shape, 4, dtype=dtype))
        assert_all_close(got, oracle.run([values(*shape, 4, dtype=dtype)]))
        assert plans == 1


def test_max_shapes_need_not_be_shapes_that_the_model_takes(counted):
    b = ModelBuilder()
    total = b.op("ADD", b.input("x", [None, 16]), b.input("y", [None, 16]))
    model = b.build(b.op("RESHAPE", total, [-1, 48]))
    run = counted(model, max_shapes={"x": [10, 16], "y": [50, 16]})
    for rows, others in [(3, 3), (9, 1), (1, 30), (1, 48)]:
        x, y = values(rows, 16), values(others, 16)
        got, plans = run(x, y)
        assert_all_close(got, [(x + y).reshape(-1, 48)])
        assert plans == 1


def test_max_shapes_reach_dims_whose_expressions_are_too_long_to_keep(address):
    b = ModelBuilder()
    parts = [b.input(f"x{i}", [None]) for i in range(80)]
    model = b.build(b.op("RELU", b.op("CONCATENATION", *parts)))
    with Delegate(address, exclude=["CONCATENATION"]) as delegate:
        session = Session(model, delegate, max_shapes={part.name: [5] for part in parts})
        assert session.plan.partitions[0].working_bytes == 80 * 5 * 4
        assert_all_close(session.run([values(2)] * 80), [np.tile(values(2), 80).clip(0)])


def chain(widths, rows=1):
    b = ModelBuilder()
    x = b.input("x", [rows, widths[0]])
    for width in widths[1:]:
        x = b.op("FULLY_CONNECTED", x, values(width, x.shape[1]), None)
    return b.build(x)


def test_the_plan_gives_memory_in_declared_types_with_reuse(npu):
    b = ModelBuilder()
    x = b.input("x", [None, 100], "int8", scale=0.1)
    x = b.op("RESHAPE", b.op("ADD", b.op("RELU", x), x), [-1, 50])
    weights = b.constant(np.ones((10, 50), np.int8), scale=0.1)
    model = b.build(b.op("RELU", b.op("FULLY_CONNECTED", x, weights, None)))
    for max_shapes, rows in [(None, 1), ({"x": [7, 100]}, 7)]:
        with Session(model, npu, max_shapes=max_shapes) as session:
            (partition,) = session.plan.to_dict()["partitions"]
        assert (partition["working_bytes"], partition["constant_bytes"]) == (200 * rows, 508)


def test_a_partition_that_does_not_fit_is_split(profile, mocker):
    model = chain([16] * 6)
    device = mocker.Mock(spec=Device, wraps=SimulatedDevice(profile(max_constant_bytes=2500)))
    with serve(device) as server, Delegate(server.address) as delegate:
        session = Session(model, delegate)
        assert [p.nodes for p in session.plan.partitions] == [(0, 1), (2, 3), (4,)]
        assert [p.constant_bytes for p in session.plan.partitions] == [2048, 2048, 1024]
        assert_all_close(session.run(values(1, 16)), LiteRt(model).run([values(1, 16)]))
    assert device.execute.call_count == 3


@pytest.mark.parametrize(
    ("limit", "figures"),
    [
        ("max_working_bytes", "1,232 bytes of working memory are above small's limit of 1,000"),
        ("max_constant_bytes", "9,600 bytes of constants are above small's limit of 1,000"),
    ],
)
def test_a_node_that_does_not_fit_is_refused_with_the_figures(profile, limit, figures):
    model = chain([8, 8, 300, 8, 8])
    with serve(SimulatedDevice(profile(**{limit: 1000}))) as server, Delegate(server.address) as d:
        session = Session(model, d)
        assert [node.placement for node in session.plan.nodes] == ["device", "cpu", "cpu", "device"]
        assert [(r.code, r.message) for r in session.plan.nodes[1].reasons] == [("memory", figures)]
        assert_all_close(session.run(values(1, 8)), LiteRt(model).run([values(1, 8)]))


def test_a_memory_limit_holds_at_max_shapes_and_for_larger_runs(profile):
    model = chain([8, 8], rows=None)
    device = SimulatedDevice(profile(max_working_bytes=1000))
    with serve(device) as server, Delegate(server.address, on_error="raise") as delegate:
        assert Session(model, delegate, max_shapes={"x": [16, 8]}).plan.nodes[0].placement == "cpu"
        session = Session(model, delegate)
        with pytest.raises(DeviceError, match="1,024 bytes of working memory") as raised:
            session.run(values(16, 8))
        assert raised.value.code == "OUT_OF_MEMORY"
        assert_all_close(session.run(values(15, 8)), LiteRt(model).run([values(15, 8)]))


@pytest.mark.parametrize("name", MODELS)
def test_the_arena_is_within_a_tenth_of_the_lower_bound(name):
    (needs,) = footprints(tflite_path(name))
    assert 0 < needs.least_working_bytes <= needs.working_bytes <= 1.1 * needs.least_working_bytes
