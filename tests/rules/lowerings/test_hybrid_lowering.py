"""Float inputs with quantized weights: what is inserted, who owns it, and which way is chosen."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, Device, DeviceError, Session, Verdict
from delegate.testing import ModelBuilder
from tests.planner.devices import Picky, codes, emitted, placements, without
from tests.support.litert import XNNPACK, LiteRt, assert_all_close

IMAGE = np.float32([1, 1, 1, 1, 2, 2, 2, 2, 1, 2, 3, 4, 1, 2, 3, 4]).reshape(2, 2, 4, 1)
FILTER = np.uint8(np.array([1, 2, 3, 4, -1, 1, -1, 1, -1, -1, 1, 1]) * 2 + 127).reshape(3, 2, 2, 1)
BIAS = np.float32([1, 2, 3])
CONVOLVED = np.float32([18, 2, 5, 18, 2, 5, 17, 4, 3, 37, 4, 3]).reshape(2, 1, 2, 3)

LAYERS = {  # the shapes of the input and of weights that keep it, and the options
    "CONV_2D": ([1, 3, 3, 4], [4, 3, 3, 4], {"padding": "SAME"}),
    "DEPTHWISE_CONV_2D": ([1, 3, 3, 4], [1, 3, 3, 4], {"padding": "SAME"}),
    "FULLY_CONNECTED": ([2, 4], [4, 4], {"asymmetric_quantize_inputs": True}),
}


@pytest.fixture(params=["constants", "inputs"])
def convolution(request):
    """A float convolution with uint8 weights, and its inputs."""
    b = ModelBuilder()
    x = b.input("x", IMAGE.shape)
    if request.param == "constants":
        weights, bias, inputs = b.constant(FILTER, scale=0.5, zero_point=127), BIAS, [IMAGE]
    else:
        weights = b.input("filter", FILTER.shape, "uint8", scale=0.5, zero_point=127)
        bias, inputs = b.input("bias", [3]), [IMAGE, FILTER, BIAS]
    return b.build(b.op("CONV_2D", x, weights, bias, stride=2, padding="VALID", name="y")), inputs


@pytest.fixture
def device(mocker):
    return mocker.Mock(spec=Device, wraps=SimulatedDevice("reference"))


@pytest.fixture(params=["mock", "server"])
def reach(request, device):
    """What Delegate takes to reach `device`: itself, or a server in front of it."""
    if request.param == "mock":
        yield device
    else:
        with serve(device) as server:
            yield server.address


def layers(op, count=1, between=None, as_float=False):
    """`count` layers in a row that share int8 weights, with an op `between` them. And an input."""
    rng = np.random.default_rng(0)
    shape, weights_shape, options = LAYERS[op]
    stored = rng.integers(-127, 128, weights_shape, np.int8)
    b = ModelBuilder()
    x = b.input("x", shape)
    if as_float:
        weights = b.constant(stored * np.float32(0.01))
    else:
        weights = b.constant(stored, scale=[0.01] * 4, axis=3 if "DEPTHWISE" in op else 0)
    for position in range(count):
        x = b.op(between, x) if position and between else x
        x = b.op(op, x, weights, np.float32([1, 2, 3, 4]), **options)
    return b.build(x), [rng.standard_normal(shape, np.float32)]


def test_the_inserted_dequantize_is_asked_about_and_mapped(convolution, device, reach):
    model, inputs = convolution
    with Delegate(reach, hybrid="dequantize") as delegate:
        session = Session(model, delegate)
        np.testing.assert_array_equal(session.run(inputs)["y"], CONVOLVED)
    for call in (device.supported_operations.call_args_list[0], device.prepare.call_args):
        assert [op.op for op in call.args[0].operations] == ["DEQUANTIZE", "CONV_2D"]
    device.execute.assert_called_once()
    assert session.plan.to_dict()["partitions"][0]["operations"] == [
        {"op": "DEQUANTIZE", "nodes": [0], "inserted": "float input with uint8 weights"},
        {"op": "CONV_2D", "nodes": [0], "inserted": None},
    ]


def test_a_server_in_another_process_runs_it(convolution, npu):
    model, inputs = convolution
    with Session(model, npu) as session:
        assert emitted(session.plan) == [[("DEQUANTIZE", 0), ("CONV_2D", 0)]]
        np.testing.assert_array_equal(session.run(inputs)["y"], CONVOLVED)


def test_without_dequantize_it_stays_on_the_cpu_and_says_why(convolution, profile):
    model, inputs = convolution
    device = SimulatedDevice(profile(without=["DEQUANTIZE"]))
    with serve(device) as server, Delegate(server.address, hybrid="dequantize") as delegate:
        session = Session(model, delegate)
        np.testing.assert_array_equal(session.run(inputs)["y"], CONVOLVED)
    assert placements(session.plan) == ["cpu"]
    (reason,) = session.plan.nodes[0].reasons
    assert "DEQUANTIZE inserted for float input with uint8 weights" in reason.message


@pytest.mark.parametrize("count", [0, 1, 3])
def test_an_answer_of_the_wrong_length_is_an_error(convolution, device, reach, count):
    device.supported_operations.return_value = [Verdict()] * count
    with (
        Delegate(reach, hybrid="dequantize") as delegate,
        pytest.raises(DeviceError, match=f"{count} verdicts? for 2 operations"),
    ):
        Session(convolution[0], delegate)
    device.prepare.assert_not_called()


@pytest.mark.parametrize("op", LAYERS)
@pytest.mark.parametrize("apart", [False, True])
def test_shared_weights_are_dequantized_once_in_each_partition(op, apart):
    between = "TANH" if apart else None
    model, inputs = layers(op, 2, between)
    session = Session(model, Delegate(without("TANH"), hybrid="dequantize"))
    assert emitted(session.plan) == (
        [[("DEQUANTIZE", 0), (op, 0)], [("DEQUANTIZE", 2), (op, 2)]]
        if apart
        else [[("DEQUANTIZE", 0, 1), (op, 0), (op, 1)]]
    )
    assert_all_close(session.run(inputs), LiteRt(layers(op, 2, between, True)[0]).run(inputs))


def test_a_refused_shared_dequantize_takes_both_owners_off():
    model, inputs = layers("CONV_2D", 2)
    session = Session(model, Delegate(without("DEQUANTIZE"), hybrid="dequantize"))
    assert placements(session.plan) == ["cpu", "cpu"]
    assert all("DEQUANTIZE inserted" in node.reasons[0].message for node in session.plan.nodes)
    assert_all_close(session.run(inputs), LiteRt(model).run(inputs))


def test_one_refused_owner_leaves_the_dequantize_to_the_other():
    plan = Delegate(Picky(), exclude=[0]).plan(layers("CONV_2D", 2)[0])
    assert emitted(plan) == [[("DEQUANTIZE", 1), ("CONV_2D", 1)]]


@pytest.mark.parametrize(
    ("refused", "placed", "operations"),
    [
        ("", ["device", "device"], [[("DEQUANTIZE", 0), ("FULLY_CONNECTED", 1)]]),
        ("DEQUANTIZE", ["folded", "device"], [[("FULLY_CONNECTED", 1)]]),
        ("FULLY_CONNECTED", ["folded", "cpu"], []),
    ],
)
def test_an_explicit_dequantize_keeps_its_own_node(refused, placed, operations):
    b = ModelBuilder()
    weights = b.constant(np.arange(-6, 6).reshape(3, 4), "int8", scale=0.1)
    x, real = b.input("x", [1, 2, 4]), b.op("DEQUANTIZE", weights)
    model = b.build(b.op("FULLY_CONNECTED", x, real, None, keep_num_dims=True))
    session = Session(model, Delegate(without(refused)))
    assert (placements(session.plan), emitted(session.plan)) == (placed, operations)
    assert not any(op.inserted for p in session.plan.partitions for op in p.operations)
    assert session.outputs[0].shape == (1, 2, 3)
    inputs = [np.arange(8, dtype=np.float32).reshape(1, 2, 4)]
    assert_all_close(session.run(inputs), LiteRt(model).run(inputs))


@pytest.mark.parametrize("apart", [False, True])
def test_a_dynamic_quantize_is_shared_only_within_a_partition(address, apart):
    rng = np.random.default_rng(0)
    b = ModelBuilder()
    x = b.input("x", [1, 4])
    weights = b.constant(rng.integers(-127, 128, (4, 4), np.int8), scale=[0.01] * 4)
    first = b.op("FULLY_CONNECTED", x, weights, None)
    bias = b.op("RESHAPE", first, [4])  # makes the second layer wait for the first
    model = b.build(first, b.op("FULLY_CONNECTED", x, weights, bias))
    inputs = [rng.standard_normal((1, 4), np.float32)]
    product = LiteRt(model, XNNPACK).run(inputs)[0]  # XNNPACK takes only the first layer
    with Delegate(address, hybrid="qd8", exclude=[1] if apart else []) as delegate:
        session = Session(model, delegate)
        assert_all_close(session.run(inputs), [product, 2 * product], 1e-5)
    one, two = ("FULLY_CONNECTED", 0), ("FULLY_CONNECTED", 2)
    assert emitted(session.plan) == (
        [[("DYNAMIC_QUANTIZE", 0), one], [("DYNAMIC_QUANTIZE", 2), two]]
        if apart
        else [[("DYNAMIC_QUANTIZE", 0, 2), one, ("RESHAPE", 1), two]]
    )


BOTH = ["DEQUANTIZE", "DYNAMIC_QUANTIZE"]


@pytest.mark.parametrize("op", ["CONV_2D", "FULLY_CONNECTED"])
@pytest.mark.parametrize(
    ("hybrid", "refused", "inserted", "blamed"),
    [
        ("auto", [], "DEQUANTIZE", []),
        ("auto", ["DEQUANTIZE"], "DYNAMIC_QUANTIZE", []),
        ("auto", BOTH, None, BOTH),
        ("dequantize", BOTH, None, ["DEQUANTIZE"]),
        ("qd8", [], "DYNAMIC_QUANTIZE", []),
        ("qd8", BOTH, None, ["DYNAMIC_QUANTIZE"]),
    ],
)
def test_the_first_allowed_way_that_the_device_takes_is_used(op, hybrid, refused, inserted, blamed):
    model, inputs = layers(op)
    session = Session(model, Delegate(without(*refused), hybrid=hybrid))
    assert emitted(session.plan) == ([[(inserted, 0), (op, 0)]] if inserted else [])
    assert [reason.message for reason in session.plan.nodes[0].reasons] == [
        f"no {name} (in the {name} inserted for float input with int8 weights)" for name in blamed
    ]
    oracle = {
        "DEQUANTIZE": LiteRt(layers(op, as_float=True)[0]),
        "DYNAMIC_QUANTIZE": LiteRt(model, XNNPACK),
        None: LiteRt(model),
    }[inserted]
    assert_all_close(session.run(inputs), oracle.run(inputs), 1e-5)


def test_a_reason_that_both_ways_share_is_given_once():
    assert codes(Delegate(without("CONV_2D")).plan(layers("CONV_2D")[0])) == [["picky"]]


def test_qd8_has_no_depthwise_form_and_says_what_to_use():
    (node,) = Delegate(Picky(), hybrid="qd8").plan(layers("DEPTHWISE_CONV_2D")[0]).nodes
    assert (node.placement, node.reasons[0].code) == ("cpu", "no_lowering")
    assert '"dequantize"' in node.reasons[0].message
