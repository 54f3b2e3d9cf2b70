"""Each kind of fault and each trigger, on a device in this process."""

import itertools
import random

import ml_dtypes  # noqa: F401 (it gives NumPy the names of the small types)
import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from accelerator_server.faults import DropConnection, FaultyDevice, parse_fault, script, suspended
from delegate import Device, DeviceError, Execution, ResultCode
from delegate.ir.tensors import DTYPES
from tests.server.faults.samples import RELU_OF_X, X, chain, make_call

RELU = chain("RELU")
CALLS = ("info", "supported_operations", "prepare", "execute", "release")
"""Those that every device has."""


def faulty(*faults, device=None, **keys):
    scripted = script.Script(map(parse_fault, faults), **keys)
    return FaultyDevice(device or SimulatedDevice(), scripted)


def outcome(device, name="execute", model=RELU, **options):
    try:
        make_call(device, name, model, **options)
    except DeviceError as error:
        return error.code
    return None


def struck(device, count):
    return [number for number in range(1, count + 1) if outcome(device, "info")]


@pytest.mark.parametrize("on", CALLS)
def test_every_code_strikes_its_call_and_no_other(on):
    for code in ResultCode:
        device = faulty({"kind": "fail", "on": on, "code": code, "call": 1})
        assert outcome(device, on) == code
    device = faulty({"kind": "fail", "on": on})
    needs_it = {on, "execute", "release"} if on == "prepare" else {on}
    assert {name for name in CALLS if outcome(device, name)} == needs_it


@pytest.mark.parametrize("on", CALLS)
@pytest.mark.parametrize(("kind", "deaths"), [("drop", 0), ("crash", 1)])
def test_drops_and_crashes(mocker, on, kind, deaths):
    die = mocker.Mock()
    with pytest.raises(DropConnection):
        make_call(faulty({"kind": kind, "on": on}, die=die), on, RELU)
    assert die.call_count == deaths


@pytest.mark.parametrize(
    ("trigger", "expected"),
    [
        ({}, [1, 2, 3, 4]),
        ({"call": np.int64(3)}, [3]),
        ({"first": 2}, [1, 2]),
        ({"probability": 0}, []),
        ({"probability": 1, "first": 3}, [1, 2, 3]),
    ],
)
def test_triggers(trigger, expected):
    assert struck(faulty({"kind": "fail", "on": "info", **trigger}), 4) == expected


def test_a_probability_follows_its_own_seed_alone():
    flaky = {"kind": "fail", "on": "info", "probability": 0.25, "seed": 7}
    other = {"kind": "delay", "on": "info", "seconds": 0, "probability": 0.5}
    before = random.getstate()
    alone = struck(faulty(flaky), 400)
    assert 70 < len(alone) < 130
    assert struck(faulty(other, flaky), 400) == alone
    assert struck(faulty(flaky | {"seed": 8}), 400) != alone
    assert random.getstate() == before


def test_faults_without_a_seed_do_not_strike_together():
    flaky = {"kind": "fail", "on": "info", "probability": 0.5}
    device = faulty(flaky, flaky | {"code": "BAD_DATA"})
    assert {outcome(device, "info") for _ in range(50)} == {None, "OP_FAILED", "BAD_DATA"}


@pytest.mark.parametrize("on", CALLS[1:])
def test_an_op_selects_the_calls_to_count_and_is_named(on):
    device = faulty({"kind": "fail", "on": on, "op": "ABS", "call": 2})
    model = chain("ABS", "RELU", "ABS")
    assert [outcome(device, on, m) for m in (RELU, model, RELU)] == [None] * 3
    with pytest.raises(DeviceError, match=f"failed {on} of ABS") as caught:
        make_call(device, on, model)
    assert caught.value.operations == (0, 2)


def test_the_first_fault_to_end_a_call_fires_and_the_others_count_it():
    calls = []
    device = faulty(
        {"kind": "fail", "on": "execute", "call": 1},
        {"kind": "drop", "on": "execute", "first": 2},
        {"kind": "corrupt"},
        {"kind": "delay", "on": "execute", "seconds": 0},
        record=calls.append,
    )
    assert [outcome(device) for _ in range(3)] == ["OP_FAILED", "DEAD_OBJECT", None]
    fired = [[fault.kind for fault in call.faults] for call in calls if call.name == "execute"]
    assert fired == [["delay", "fail"], ["delay", "drop"], ["delay", "corrupt"]]


def test_a_refused_op_is_neither_accepted_nor_prepared():
    device = faulty({"kind": "refuse", "op": "ABS", "message": "not here"})
    relu, absolute = device.supported_operations(chain("RELU", "ABS"))
    assert relu.accepted
    assert [reason.message for reason in absolute.reasons] == ["not here"]
    with pytest.raises(DeviceError, match="not here") as caught:
        device.prepare(chain("RELU", "ABS"))
    assert caught.value.operations == (1,)


@pytest.mark.parametrize(("keys", "count"), [({}, 1), ({"by": 1}, 3), ({"by": -5}, 0)])
def test_miscount(keys, count):
    device = faulty({"kind": "miscount", **keys})
    assert len(device.supported_operations(chain("RELU", "ABS"))) == count


@pytest.mark.parametrize("shape", [(), (2, 3)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_corruption_changes_one_thing_and_spares_the_device_s_own_array(mocker, dtype, shape):
    right = np.ones(shape, dtype).T
    inner = mocker.Mock(spec=Device, **{"execute.return_value": Execution([right])})

    def corrupted(what):
        device = faulty({"kind": "corrupt", "what": what}, device=inner)
        return make_call(device, "execute", RELU).outputs

    (values,), (reshaped,), (retyped,) = map(corrupted, ["values", "shape", "dtype"])
    assert (values != right).all()
    assert [
        (a.dtype == right.dtype, a.shape == right.shape) for a in (values, reshaped, retyped)
    ] == [
        (True, True),
        (True, False),
        (False, True),
    ]
    assert corrupted("count") == []
    assert (right == 1).all()


@pytest.fixture
def clock(mocker):
    """Each look at the time finds it a quarter of a minute later."""
    time = mocker.patch.object(script, "time")
    time.monotonic.side_effect = itertools.count(0, 15)
    return time.monotonic


@pytest.mark.parametrize("on", CALLS)
def test_a_delay_waits_and_then_goes_on(clock, on):
    assert outcome(faulty({"kind": "delay", "on": on, "seconds": 40}), on) is None
    assert clock.call_count == 4


@pytest.mark.parametrize("keys", [{"kind": "hang"}, {"kind": "delay", "seconds": 1000}])
def test_a_wait_lasts_until_the_caller_gives_up(clock, keys):
    device = faulty({"on": "execute", **keys})
    assert outcome(device, abandoned=lambda: clock.call_count >= 9) == "MISSED_DEADLINE_TRANSIENT"
    assert clock.call_count == 9


@pytest.mark.parametrize("on", CALLS)
def test_a_hang_that_nobody_can_abandon_frees_its_thread_after_a_minute(clock, on):
    assert outcome(faulty({"kind": "hang", "on": on}), on) == "MISSED_DEADLINE_TRANSIENT"
    assert clock.call_count == 5


def test_a_failed_release_leaks_no_model(mocker):
    inner = mocker.Mock(spec=Device, wraps=SimulatedDevice())
    assert outcome(faulty({"kind": "fail", "on": "release"}, device=inner), "release")
    inner.release.assert_called_once()


def test_suspended_calls_are_not_counted():
    device = faulty({"kind": "fail", "on": "info", "call": 1})
    with suspended():
        assert device.info().name == "reference"
    assert struck(device, 2) == [1]


def test_records_are_copies_and_options_pass_through():
    calls, x = [], X.copy()
    device = faulty(record=calls.append)
    execution = device.execute(device.prepare(RELU), [x], capture=[0], abandoned=lambda: False)
    assert (execution.outputs[0].tolist(), list(execution.captured)) == (RELU_OF_X, [0])
    x[:] = 9
    assert (calls[1].inputs[0].tolist(), calls[1].options) == (X.tolist(), {"capture": [0]})
