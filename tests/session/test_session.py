"""A session's life: its results, its threads, its device's failures and its end."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import (
    ConfigError,
    Delegate,
    DelegateError,
    Device,
    DeviceError,
    Execution,
    FallbackWarning,
    Session,
    Verdict,
)
from delegate.testing import ModelBuilder
from tests.planner.devices import Picky, chain, placements, without

X = np.float32([[-1, 0.5, 2, 7]])
SPLIT = chain("RELU", "TANH", "RELU6")


@pytest.fixture
def device(mocker):
    return mocker.Mock(spec=Device, wraps=SimulatedDevice("reference"))


@pytest.fixture(params=["cpu", "in process", "server"])
def delegate(request, address):
    """Each way to run, with TANH on the CPU."""
    if request.param == "cpu":
        yield None
    else:
        with Delegate(address if request.param == "server" else Picky(), exclude="TANH") as opened:
            yield opened


@pytest.mark.filterwarnings("ignore:exclude. .* matches no node")
def test_results_are_the_callers_own(delegate):
    b = ModelBuilder()
    x = b.input("x", [1, 4])
    y = b.op("RELU", x)
    session = Session(b.build(y, y, x, b.op("RESHAPE", x, [4]), b.constant([1.0])), delegate)
    given = X.copy()
    first = list(session.run(given).values())
    second = list(session.run(-given).values())
    wanted = [X.clip(0), X.clip(0), X, X[0], [1]]
    for array, value in zip(first, wanted, strict=True):
        np.testing.assert_array_equal(array, value)
        array[...] = 99
    np.testing.assert_array_equal(given, X)
    np.testing.assert_array_equal(second[0], (-X).clip(0))
    np.testing.assert_equal(list(session.run(given).values()), wanted)


def test_threads_share_a_session(delegate):
    b = ModelBuilder()
    x = b.input("x", [64, 256])
    session = Session(b.build(b.op("ADD", b.op("TANH", b.op("MUL", x, x)), x, name="y")), delegate)
    assert placements(session.plan).count("device") == (2 if delegate else 0)
    inputs = np.random.default_rng(0).standard_normal((64, 64, 256), np.float32)
    with ThreadPoolExecutor(8) as pool:
        results = [result["y"] for result in pool.map(session.run, inputs)]
    np.testing.assert_allclose(results, np.tanh(inputs * inputs) + inputs, atol=1e-5)


@pytest.mark.filterwarnings("ignore:exclude. .* matches no node")
def test_a_model_without_nodes_runs(delegate):
    session = Session(chain(), delegate)
    np.testing.assert_array_equal(session.run(X)["x"], X)
    assert str(session.plan).startswith("0 nodes")


def test_a_closed_session_frees_its_own_models_once():
    device = without("TANH")
    delegate = Delegate(device)
    other = Session(chain("RELU"), delegate)
    with Session(SPLIT, delegate) as session:
        assert len(device.held) == 3
    session.close()
    assert len(device.held) == 1
    with pytest.raises(DelegateError, match="the Session is closed"):
        session.run(X)
    assert len(session.plan.partitions) == 2
    np.testing.assert_array_equal(other.run(X)["n0"], X.clip(0))


def test_a_closed_delegate_frees_everything_and_refuses_work():
    device = Picky()
    with Delegate(device) as delegate:
        session = Session(SPLIT, delegate)
    assert not device.held
    for use in (session.run, lambda _: delegate.plan(SPLIT), lambda _: Session(SPLIT, delegate)):
        with pytest.raises(DelegateError, match="the Delegate is closed"):
            use(X)
    session.close()
    delegate.close()


def test_a_forgotten_session_is_freed_by_the_next_prepare():
    device = Picky()
    delegate = Delegate(device)
    Session(SPLIT, delegate)
    gc.collect()
    with Session(chain("RELU"), delegate):
        assert [len(model.operations) for model in device.held.values()] == [1]


def test_planning_leaves_nothing_prepared(device):
    assert len(Delegate(device).plan(SPLIT).partitions) == 1
    assert device.prepare.call_count == device.release.call_count == 1


def test_a_failed_prepare_frees_the_partitions_before_it(device):
    device.prepare.side_effect = ["first", DeviceError("OP_FAILED")]
    device.release.return_value = None
    delegate = Delegate(device, exclude="TANH", on_error="raise")
    with pytest.raises(DeviceError) as caught:
        Session(SPLIT, delegate)
    assert caught.value.nodes == (2,)
    device.release.assert_called_once_with("first")


@pytest.mark.parametrize("call", ["supported_operations", "prepare", "execute"])
@pytest.mark.parametrize(
    ("remote", "on_error", "operations", "nodes", "text"),
    [
        (False, "raise", [2], (2,), 'node 2 "last" (RELU): broke'),
        (True, "raise", [0], (1,), 'node 1 "dense" (FULLY_CONNECTED): broke'),
        (False, "fallback", [0, 1], (1,), 'node 1 "dense" (FULLY_CONNECTED): broke'),
        (True, "fallback", [], (1, 2), "broke"),
        (False, "raise", [-1, 3], (1, 2), "broke"),
    ],
)
def test_device_errors_name_source_nodes(device, call, remote, on_error, operations, nodes, text):
    b = ModelBuilder()
    x, weights = b.op("TANH", b.input("x", [1, 4])), b.constant(np.eye(4), "int8", scale=1)
    model = b.build(b.op("RELU", b.op("FULLY_CONNECTED", x, weights, name="dense"), name="last"))
    getattr(device, call).side_effect = DeviceError("OP_FAILED", "broke", operations=operations)
    with (
        serve(device) as server,
        Delegate(server.address if remote else device, exclude=[0], on_error=on_error) as delegate,
    ):
        if on_error == "raise":
            with pytest.raises(DeviceError) as caught:
                Session(model, delegate).run(X)
            failure = caught.value
            assert str(failure) == f"{text} [OP_FAILED]"
        else:
            with pytest.warns(FallbackWarning):
                (session := Session(model, delegate)).run(X)
            failure = session.fallbacks[0]
            assert str(failure).endswith(f"stands in: {text} [OP_FAILED]")
    assert (failure.code, failure.nodes) == ("OP_FAILED", nodes)


def test_a_session_outlives_a_failed_run(device, mocker):
    session = Session(chain("RELU"), Delegate(device, on_error="raise"))
    device.execute.side_effect = [DeviceError("OP_FAILED"), mocker.DEFAULT]
    with pytest.raises(DeviceError):
        session.run(X)
    np.testing.assert_array_equal(session.run(X)["n0"], X.clip(0))


@pytest.mark.parametrize(
    ("call", "answer"),
    [
        ("info", "reference"),
        ("supported_operations", None),
        ("supported_operations", [True]),
        ("supported_operations", [Verdict(["no"])]),
        ("execute", [X]),
        ("execute", Execution(None)),
        ("execute", Execution([])),
        ("execute", Execution([X, X])),
        ("execute", Execution([X.tolist()])),
        ("execute", Execution([X[0]])),
        ("execute", Execution([X[:, :2]])),
        ("execute", Execution([X.astype(np.float64)])),
    ],
)
def test_a_malformed_answer_is_a_device_error(device, call, answer):
    getattr(device, call).return_value = answer
    with pytest.raises(DeviceError, match="malformed"):
        Session(chain("RELU"), Delegate(device)).run(X)


def test_arguments_of_the_wrong_kind_are_explained():
    with pytest.raises(ConfigError, match=r"Delegate\('reference'\)"):
        Session(SPLIT, "reference")
    with pytest.raises(ConfigError, match="or a Device, not int"):
        Delegate(3)
