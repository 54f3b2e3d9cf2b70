"""The gRPC client, against a real server whose device stalls, fails or lies."""

import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from accelerator_server.rpc.client_state import ClientState
from accelerator_server.rpc.constants import ConstantStore
from delegate import Delegate, Device, DeviceError, Execution, ResultCode, Session, Verdict
from delegate.device.client import remote
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.testing import ModelBuilder
from tests.server.samples import X, add_then_relu, eventually, relu_file

RELU = relu_file()
Y = [0, 0, 0.5, 2]


@pytest.fixture
def device(mocker):
    return mocker.Mock(spec=Device, wraps=SimulatedDevice())


@pytest.fixture
def server(device):
    with serve(device) as server:
        yield server


@pytest.fixture
def stall(mocker):
    """Makes a mock's method wait for the event that this returns, and then carry on."""
    gate = threading.Event()

    def install(method):
        method.side_effect = lambda *_, **__: gate.wait(60) and mocker.DEFAULT
        return gate

    yield install
    gate.set()


def test_constants_are_sent_once_for_all_queries_and_sessions(server, mocker):
    upload = mocker.spy(ConstantStore, "upload")
    weights = np.random.default_rng(0).standard_normal((1200, 1000), np.float32)
    builder = ModelBuilder()
    x = builder.input("x", [1, 1000])
    model = builder.build(builder.op("FULLY_CONNECTED", x, weights, None, name="y"))
    with Delegate(server.address, require_full=True) as npu:
        for column, session in [(3, Session(model, npu)), (999, Session(model, npu))]:
            y = session.run(np.eye(1, 1000, column, np.float32))["y"]
            np.testing.assert_array_equal(y[0], weights[:, column])
    assert sum(len(call.args[1].data) for call in upload.call_args_list) == weights.nbytes > 2**22


def test_a_run_that_times_out_leaves_the_session_usable(server, device, stall):
    with Delegate(server.address, execute_timeout=0.5, on_error="raise") as npu:
        session = Session(RELU, npu)
        gate = stall(device.execute)
        with pytest.raises(DeviceError, match=r"execute within 0\.5 s") as caught:
            session.run(-X)
        assert caught.value.code == "MISSED_DEADLINE_TRANSIENT"
        gate.set()
        assert session.run(X)["y"].tolist() == Y  # not the late answer to the first run


def test_a_prepare_that_ends_too_late_is_released(server, device, stall):
    gate = stall(device.prepare)
    device.prepare.return_value = "a handle"  # from a device that does not give up when abandoned
    with Delegate(server.address, prepare_timeout=0.5, on_error="raise") as npu:
        with pytest.raises(DeviceError, match="prepare within"):
            Session(RELU, npu)
        gate.set()
        assert eventually(lambda: device.release.called)


def test_an_endless_timeout(server):
    with Delegate(server.address, prepare_timeout=1e300, execute_timeout=float("inf")) as npu:
        assert Session(RELU, npu).run(X)["y"].tolist() == Y


@pytest.mark.parametrize("ending", ["server", "delegate"])
def test_a_waiting_run_fails_when_either_end_closes(server, device, stall, ending):
    with Delegate(server.address, on_error="raise") as npu, ThreadPoolExecutor(1) as pool:
        session = Session(RELU, npu)
        stall(device.execute)
        running = pool.submit(session.run, X)
        assert eventually(lambda: device.execute.called)
        (server if ending == "server" else npu).close()
        assert running.exception(30).code == "DEAD_OBJECT"


def test_models_are_prepared_again_on_a_restarted_server():
    def answer():
        try:
            return client.execute(kept, [np.ones(1000, np.float32)]).outputs[0].sum()
        except DeviceError as error:
            return error.code

    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/socket"
        first = serve(SimulatedDevice(), listen=address)
        with first, closing(remote.Connection(address)) as connection:
            client = remote.RemoteDevice(connection)
            kept, released = (client.prepare(add_then_relu(np.ones(1000, "f"))) for _ in range(2))
            client.release(released)
            first.close()
            assert [answer(), answer()] == ["DEAD_OBJECT"] * 2
            with serve(SimulatedDevice(), listen=address):
                assert eventually(lambda: answer() == 2000)
                with pytest.raises(DeviceError, match="BAD_STATE"):
                    client.execute(released, [np.ones(1000, np.float32)])


def test_a_peer_that_never_answers(monkeypatch):
    monkeypatch.setattr("delegate.device.client.connection.CONNECT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"grpc://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(DeviceError, match=f"no accelerator server answers at {address}"):
            Delegate(address)


@pytest.mark.parametrize(
    ("raised", "code", "words"),
    [
        *((DeviceError(code, "too hot"), code, "too hot") for code in ResultCode),
        (ZeroDivisionError("a bug"), "OP_FAILED", "ZeroDivisionError: a bug"),
        (DeviceError("OP_FAILED", "\x1b[2J"), "OP_FAILED", r"\x1b[2J"),
        (DeviceError("OP_FAILED", "\udcff"), "OP_FAILED", r"\udcff"),
    ],
)
def test_a_devices_failure_reaches_the_user(server, device, raised, code, words):
    device.execute.side_effect = raised
    with Delegate(server.address, on_error="raise", execute_timeout=10) as npu:
        session = Session(RELU, npu)
        with pytest.raises(DeviceError) as caught:
            session.run(X)
    assert caught.value.code == code
    assert words in str(caught.value)


def test_the_operation_at_fault_becomes_a_node(server, device):
    device.execute.side_effect = DeviceError("OP_FAILED", operations=[0])
    with Delegate(server.address, on_error="raise") as npu, pytest.raises(DeviceError) as caught:
        Session(RELU, npu).run(X)
    assert caught.value.nodes == (0,)


@pytest.mark.parametrize("remotely", [False, True])
@pytest.mark.parametrize(
    ("method", "answer"),
    [
        ("supported_operations", []),
        ("supported_operations", [Verdict()] * 2),
        ("execute", Execution([])),
        ("execute", Execution([X, X])),
        ("execute", Execution([X[:3]])),
        ("execute", Execution([X.astype("int32")])),
    ],
)
def test_a_malformed_answer_raises(server, device, remotely, method, answer):
    getattr(device, method).return_value = answer
    npu = Delegate(server.address if remotely else device)
    with npu, pytest.raises(DeviceError, match="malformed"):
        Session(RELU, npu).run(X)


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ({}, "it is empty, not verdicts"),
        ({"done": {}}, "it is done, not verdicts"),
        ({"missing": {"sha256": [b"other"]}}, "constants that the model does not name"),
        ({"missing": {}}, "keeps asking"),
        ({"error": {"code": 99, "message": "\x1b[2J"}}, r"\\x1b\[2J \[OP_FAILED"),
    ],
)
def test_a_server_that_breaks_the_protocol(server, monkeypatch, result, words):
    monkeypatch.setattr(ClientState, "answer", lambda _, job: pb.Reply(id=job.request.id, **result))
    with Delegate(server.address) as npu, pytest.raises(DeviceError, match=words):
        npu.plan(RELU)


def test_closing_frees_what_was_prepared(server, device):
    for spec in (server.address, device):
        device.reset_mock()
        with Delegate(spec) as npu:
            closed, _left_open = Session(RELU, npu), Session(RELU, npu)
            closed.close()
            closed.close()
            assert device.release.call_count == 1
        assert eventually(lambda: device.release.call_count == 2)
