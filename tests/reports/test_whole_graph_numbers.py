"""`compare` and `shrink` on a device that is a step off, and that cannot show inner tensors."""

import numpy as np
import pytest

import delegate
from accelerator_server import serve
from delegate import ConfigError, Delegate, DeviceError, DeviceTolerance, NoReproducerError, shrink
from delegate.reports import compare
from tests.planner.devices import chain
from tests.support.whole_graph import CONVOLUTIONS, WholeGraph, convolutional, reached

MODEL = convolutional()
ONE_STEP = DeviceTolerance(steps=1)
A_STEP_OFF = dict.fromkeys(CONVOLUTIONS, 1)

both_ways = pytest.mark.parametrize("how", ["in process", "grpc"])


def compared(model=MODEL, how="in process", options=None, **behaviour):
    device = WholeGraph(**behaviour)
    with reached(device, how) as npu:
        result = compare(model, npu, **options or {})
        assert not device.loaded
    return result


def diverging(result):
    return [node.id for node in result.nodes if node.diverges]


@both_ways
def test_a_stated_tolerance_covers_each_node_and_not_what_it_inherits(how):
    assert diverging(compared(how=how, errors=A_STEP_OFF, capture="works")) == [0, 2, 5]
    result = compared(how=how, errors=A_STEP_OFF, capture="works", tolerance=ONE_STEP)
    assert diverging(result) == []
    assert {node.placement for node in result.nodes} == {"device"}
    assert result.nodes[3].error.steps > 1
    assert result.nodes[3].own_error.steps == 0

    result = compared(how=how, errors=A_STEP_OFF | {"ADD": 2}, tolerance=ONE_STEP)
    assert diverging(result) == [3]
    assert "the device states its tolerance" in result.summary()


@pytest.mark.parametrize(
    ("model", "errors", "enough", "too_little"),
    [
        (MODEL, {"CONV_2D": 2}, {"steps": 2}, {"steps": 1, "wide_steps": 9, "relative": 1}),
        (convolutional("int16"), {"CONV_2D": 5}, {"wide_steps": 5}, {"steps": 9, "wide_steps": 4}),
        (chain("LOGISTIC", "NEG"), {"LOGISTIC": 0.005}, {"relative": 0.02}, {"steps": 9}),
    ],
    ids=["int8", "int16", "float32"],
)
def test_each_type_has_its_own_tolerance(model, errors, enough, too_little):
    for stated, first in ((enough, None), (too_little, 0)):
        result = compared(model, errors=errors, tolerance=DeviceTolerance(**stated))
        assert result.first_divergence == first


def test_a_stated_tolerance_is_for_the_device_alone_and_yields_to_the_users():
    behaviour = {"errors": A_STEP_OFF, "tolerance": ONE_STEP, "lowerings": ()}
    result = compared(lacks=["ADD"], **behaviour)
    assert [node.tolerance.steps for node in result.nodes] == [1, 1, 1, 0, 1, 1, 1]
    assert compared(options={"tolerance": 0}, **behaviour).first_divergence == 0


@pytest.mark.parametrize(
    "tolerance",
    [
        1,
        DeviceTolerance(steps=-1),
        DeviceTolerance(steps=1.5),
        DeviceTolerance(wide_steps=2**40),
        DeviceTolerance(relative=np.nan),
        DeviceTolerance(relative="1%"),
    ],
    ids=str,
)
def test_a_tolerance_that_is_none_is_refused(tolerance):
    with pytest.raises(DeviceError, match="malformed: its tolerance"):
        Delegate(WholeGraph(tolerance=tolerance))
    with pytest.raises(ConfigError, match=r'"whole-graph" cannot be served: its tolerance'):
        serve(WholeGraph(tolerance=tolerance))


def test_devices_shows_the_tolerance():
    with serve(WholeGraph(tolerance=DeviceTolerance(steps=1, relative=0.001))) as server:
        shown = str(delegate.devices(server.address))
    assert "tolerance: 1 step in 8 bits, 0.001 of the peak in floats" in shown


@both_ways
@pytest.mark.parametrize(
    ("limits", "way"),
    [
        ({"capture": "ignores"}, "further outputs"),
        ({"capture": DeviceError("BAD_DATA", "no capture")}, "further outputs"),
        ({"capture": NotImplementedError()}, "further outputs"),
        ({"capture": "ignores", "most_outputs": 1}, "growing prefixes"),
    ],
)
def test_a_device_that_cannot_capture_gets_the_same_blame(how, limits, way):
    errors = {"CONV_2D": 1, "MAX_POOL_2D": 3}
    wanted = compared(errors=errors, tolerance=ONE_STEP, capture="works")
    result = compared(how=how, errors=errors, tolerance=ONE_STEP, **limits)
    assert diverging(result) == diverging(wanted) == [4]
    for node, other in zip(result.nodes, wanted.nodes, strict=True):
        assert (node.error, node.own_error_in_run) == (other.error, other.own_error_in_run)
    assert way in result.notes[0]
    assert not wanted.notes


def test_more_inputs_cost_a_device_that_cannot_capture_no_more_compiles():
    x = np.random.default_rng(0).integers(-99, 99, (4, 1, 6, 6, 4), np.int8)
    counts = []
    for inputs in (x[:1], x):
        device = WholeGraph(errors=A_STEP_OFF)
        compare(MODEL, Delegate(device), list(inputs))
        counts.append(len(device.compiles))
    assert counts == [4, 4]


def test_a_run_that_fails_once_is_not_taken_for_a_lack_of_capture(accelerator):
    accelerator.fail("execute", call=1)
    with Delegate(accelerator.address) as npu, pytest.raises(DeviceError, match="scripted"):
        compare(MODEL, npu)


def test_a_prefix_that_fails_names_its_node():
    class EndsInNoAdd(WholeGraph):
        def prepare(self, model, **options):
            if model.operations[-1].op == "ADD":
                raise DeviceError("OP_FAILED", "it cannot end so")
            return super().prepare(model)

    with pytest.raises(DeviceError, match="it cannot end so") as caught:
        compare(MODEL, Delegate(EndsInNoAdd(most_outputs=1)))
    assert caught.value.nodes == (3,)


def test_compare_plans_around_no_failure():
    with pytest.raises(DeviceError, match="the compiler crashed"):
        compared(query_fails_on=["ADD"])


@both_ways
def test_shrink_passes_over_what_the_device_has_stated(how):
    healthy = WholeGraph(errors=A_STEP_OFF, tolerance=ONE_STEP)
    with reached(healthy, how) as npu, pytest.raises(NoReproducerError, match="nothing to shrink"):
        shrink(MODEL, npu)
    with reached(WholeGraph(errors=A_STEP_OFF | {"ADD": 9}, tolerance=ONE_STEP), how) as npu:
        assert shrink(MODEL, npu).ops == ("ADD",)
