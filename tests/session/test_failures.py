"""Each kind of fault at each call, under both `on_error` settings, on a real server."""

import warnings

import numpy as np
import pytest

from delegate import (
    Delegate,
    DeviceError,
    FallbackWarning,
    InputError,
    PlacementError,
    ResultCode,
    Session,
)
from delegate.device.client import supervised
from delegate.planner import replanning
from delegate.session import fallbacks
from delegate.testing import ModelBuilder
from tests.planner.devices import chain
from tests.server.samples import X, eventually, relu_file

pytestmark = pytest.mark.filterwarnings("ignore::delegate.FallbackWarning")
both = pytest.mark.parametrize("on_error", ["fallback", "raise"])

RELU, Y = relu_file(), [0, 0, 0.5, 2]
ROW = X[np.newaxis]
CALLS = ["supported_operations", "prepare", "execute"]
CODES = {
    "fail": "OP_FAILED",
    "hang": "MISSED_DEADLINE_TRANSIENT",
    "drop": "DEAD_OBJECT",
    "crash": "DEAD_OBJECT",
}


@pytest.fixture(autouse=True)
def _retry_at_once(monkeypatch):
    monkeypatch.setattr(supervised, "_RETRY_PAUSES", (0,) * len(supervised._RETRY_PAUSES))


def placements(session):
    return [node.placement for node in session.plan.nodes]


def relu_then_greater():
    b = ModelBuilder()
    return b.build(b.op("GREATER", b.op("RELU", b.input("x", [4])), 1.0, dtype=bool, name="y"))


@both
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", CODES)
def test_a_call_that_fails(accelerator, kind, call, on_error):
    timeout = "execute_timeout" if call == "execute" else "prepare_timeout"
    limits = {timeout: 0.5} if kind == "hang" else {}
    with Delegate(accelerator.address, on_error=on_error, **limits) as npu:
        getattr(accelerator, kind)(call)
        if on_error == "raise":
            with pytest.raises(DeviceError) as caught:
                Session(RELU, npu).run(X)
            failure = caught.value
        else:
            with pytest.warns(FallbackWarning, match=CODES[kind]) as warned:
                y = (session := Session(RELU, npu)).run(X)["y"]
            assert y.tolist() == Y
            assert {warning.filename for warning in warned} == {__file__}
            failure = session.fallbacks[0]
            assert failure.call == call
            assert placements(session) == ["device" if call == "execute" else "cpu"]
    assert (failure.code, failure.nodes) == (CODES[kind], (0,))


@both
@pytest.mark.parametrize("kind", CODES)
def test_a_device_that_gives_no_info_is_an_error(accelerator, monkeypatch, kind, on_error):
    if kind == "hang":
        monkeypatch.setattr("delegate.device.client.connection.CONNECT_SECONDS", 0.5)
    getattr(accelerator, kind)("info")
    with pytest.raises(DeviceError, match="UNAVAILABLE_DEVICE"):
        Delegate(accelerator.address, on_error=on_error)


@both
@pytest.mark.parametrize("kind", CODES)
def test_a_failed_release_troubles_nobody(accelerator, monkeypatch, kind, on_error):
    monkeypatch.setattr(supervised, "RELEASE_SECONDS", 0.1 if kind == "hang" else 30)
    getattr(accelerator, kind)("release", call=1)
    with Delegate(accelerator.address, on_error=on_error) as npu:
        with Session(RELU, npu) as session:
            session.run(X)
        assert eventually(lambda: accelerator.calls("release"))
        if kind == "crash":
            accelerator.restart()
        other = Session(RELU, npu)
        assert other.run(X)["y"].tolist() == Y
    assert session.fallbacks == other.fallbacks == []


@both
@pytest.mark.parametrize("call", ["info", *CALLS, "release"])
def test_a_delay_is_no_failure(accelerator, call, on_error):
    accelerator.delay(call, 0.01)
    with Delegate(accelerator.address, on_error=on_error) as npu, Session(RELU, npu) as session:
        assert session.run(X)["y"].tolist() == Y
    assert not session.fallbacks
    assert len(accelerator.calls("execute")) == 1


@both
@pytest.mark.parametrize("what", [-1, 1, "shape", "dtype", "count"])
def test_a_malformed_answer_always_raises(accelerator, what, on_error):
    if isinstance(what, int):
        accelerator.miscount(by=what)
    else:
        accelerator.corrupt(what=what)
    npu = Delegate(accelerator.address, on_error=on_error)
    with npu, pytest.raises(DeviceError, match="malformed") as caught:
        Session(RELU, npu).run(X)
    assert (caught.value.code, caught.value.nodes) == ("BAD_DATA", (0,))


@both
def test_wrong_values_cannot_be_told(accelerator, on_error):
    accelerator.corrupt(what="values")
    with Delegate(accelerator.address, on_error=on_error) as npu:
        assert (session := Session(RELU, npu)).run(X)["y"].tolist() != Y
    assert not session.fallbacks


@pytest.mark.parametrize("code", ResultCode)
def test_the_run_after_a_failed_one_is_on_the_device(accelerator, code):
    tries = 4 if code.endswith("TRANSIENT") else 1
    accelerator.fail("execute", code, first=tries)
    with Delegate(accelerator.address) as npu:
        session = Session(RELU, npu)
        assert session.run(X)["y"].tolist() == Y
        assert len(accelerator.calls("execute")) == tries
        assert session.run(X)["y"].tolist() == Y
    assert len(accelerator.calls("execute")) == tries + 1
    assert [event.code for event in session.fallbacks] == [code]


@both
@pytest.mark.parametrize("call", CALLS)
def test_a_retry_that_succeeds_leaves_no_trace(accelerator, call, on_error):
    accelerator.fail(call, "RESOURCE_EXHAUSTED_TRANSIENT", first=3)
    with Delegate(accelerator.address, on_error=on_error) as npu:
        assert (session := Session(RELU, npu)).run(X)["y"].tolist() == Y
    assert (placements(session), session.fallbacks) == (["device"], [])


def test_retries_share_one_deadline(accelerator):
    accelerator.delay("execute", 0.3)
    accelerator.fail("execute", "RESOURCE_EXHAUSTED_TRANSIENT")
    npu = Delegate(accelerator.address, on_error="raise", execute_timeout=1)
    with npu, pytest.raises(DeviceError, match="execute within 1 s"):
        Session(RELU, npu).run(X)


@pytest.mark.parametrize("call", CALLS[:2])
def test_a_failure_that_names_an_op_moves_only_that_node(accelerator, call):
    accelerator.fail(call, "OP_FAILED", op="GREATER")
    with Delegate(accelerator.address) as npu:
        session = Session(relu_then_greater(), npu)
        assert session.run(X)["y"].tolist() == [False, False, False, True]
    assert placements(session) == ["device", "cpu"]
    assert [list(sent.ops) for sent in accelerator.calls("execute")] == [["RELU"]]
    (event,), (reason,) = session.fallbacks, session.plan.nodes[1].reasons
    assert (event.call, event.nodes, reason.code) == (call, (1,), "device_failed")
    assert "(GREATER)" in event.message


@pytest.mark.parametrize(
    ("options", "error"),
    [({"on_error": "raise"}, DeviceError), ({"require_full": True}, PlacementError)],
)
def test_an_op_refused_at_prepare_can_be_an_error(accelerator, options, error):
    accelerator.fail("prepare", "BAD_DATA", op="GREATER")
    npu = Delegate(accelerator.address, **options)
    with npu, pytest.raises(error, match=r"node 1 .*\(GREATER\)"):
        Session(relu_then_greater(), npu)


def test_a_failure_that_names_no_op_moves_only_its_partition(accelerator):
    model = chain("RELU", "TANH", "RELU6", "ABS", "TANH", "NEG")
    accelerator.fail("prepare", "OUT_OF_MEMORY", call=2)
    with Delegate(accelerator.address, exclude="TANH") as npu:
        session = Session(model, npu)
        np.testing.assert_equal(session.run(ROW), Session(model).run(ROW))
    assert placements(session) == ["device", "cpu", "cpu", "cpu", "cpu", "device"]
    assert [event.nodes for event in session.fallbacks] == [(2, 3)]
    assert len(accelerator.calls("prepare")) == 3


def test_planning_again_is_bounded(accelerator, mocker):
    mocker.patch.object(replanning, "_MOST_ROUNDS", 2)
    failure = DeviceError("OP_FAILED", operations=[0])
    prepare = mocker.patch.object(accelerator.device, "prepare", side_effect=failure)
    with Delegate(accelerator.address) as npu:
        assert placements(Session(chain(*["RELU"] * 9), npu)) == ["cpu"] * 9
    assert prepare.call_count == 3


def test_a_plan_never_falls_back(accelerator):
    accelerator.fail("supported_operations")
    with Delegate(accelerator.address) as npu, pytest.raises(DeviceError, match="OP_FAILED"):
        npu.plan(RELU)


@both
def test_bad_values_are_the_users_and_bad_data_is_the_devices(accelerator, on_error):
    b = ModelBuilder()
    model = b.build(b.op("GATHER", X, b.input("i", [1], "int32"), name="y"))
    with Delegate(accelerator.address, on_error=on_error) as npu:
        session = Session(model, npu)
        with pytest.raises(InputError) as on_cpu:
            Session(model).run([[9]])
        with pytest.raises(InputError) as on_device:
            session.run([[9]])
        assert str(on_device.value) == str(on_cpu.value)
        assert not session.fallbacks
        accelerator.fail("execute", "BAD_DATA")
        if on_error == "raise":
            with pytest.raises(DeviceError, match="BAD_DATA"):
                session.run([[3]])
        else:
            assert session.run([[3]])["y"].tolist() == [2]
            assert [event.code for event in session.fallbacks] == ["BAD_DATA"]


@pytest.mark.parametrize("half", [False, True])
def test_an_event_says_when_the_arithmetic_differs(accelerator, half):
    accelerator.fail("execute")
    with Delegate(accelerator.address, allow_fp16=half) as npu:
        (session := Session(RELU, npu)).run(X)
    assert ("not float16" in session.fallbacks[0].message) == half


def test_a_fallback_keeps_the_lowering(accelerator):
    b, rng = ModelBuilder(), np.random.default_rng(0)
    weights = b.constant(rng.integers(-127, 128, (3, 4)), "int8", scale=0.1)
    model = b.build(b.op("FULLY_CONNECTED", b.input("x", [1, 4]), weights, name="y"))
    accelerator.fail("execute", call=2)
    with Delegate(accelerator.address, hybrid="dequantize") as npu:
        session = Session(model, npu)
        on_device, fallen = session.run(ROW)["y"], session.run(ROW)["y"]
    assert on_device.tolist() == fallen.tolist() != Session(model).run(ROW)["y"].tolist()


def test_only_the_latest_events_are_kept(accelerator, monkeypatch):
    monkeypatch.setattr(fallbacks, "MOST_KEPT", 2)
    accelerator.fail("execute", "UNMAPPABLE", first=2)
    accelerator.fail("execute", "OP_FAILED", call=3)
    with Delegate(accelerator.address) as npu:
        session = Session(RELU, npu)
        for _ in range(3):
            session.run(X)
    assert [event.code for event in session.fallbacks] == ["UNMAPPABLE", "OP_FAILED"]


def test_a_warning_made_an_error_leaves_nothing_prepared(accelerator):
    accelerator.fail("prepare", op="GREATER")
    with Delegate(accelerator.address) as npu:
        with warnings.catch_warnings(action="error"), pytest.raises(FallbackWarning):
            Session(relu_then_greater(), npu)
        assert [list(call.ops) for call in accelerator.calls("release")] == [["RELU"]]
