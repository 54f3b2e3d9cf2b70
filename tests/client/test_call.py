"""Who reads a stream's replies: callers by turns, or the keeper, and none is ever stranded."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve, service
from delegate import Delegate, DelegateError, Device, DeviceError, Session
from delegate.client import call, spinning
from delegate.client.connection import Connection
from delegate.client.failures import Deadline, InterruptedStreamError
from delegate.wire.generated import accelerator_pb2 as pb
from tests.server.samples import X, eventually, relu_file

RELU = relu_file()


def check(session, number):
    x = np.full_like(X, number)
    np.testing.assert_array_equal(session.run(x)["y"], x)


@pytest.fixture
def stream(address, monkeypatch):
    """Its keeper reads only when it is told to."""
    monkeypatch.setattr(call, "_PATIENCE_SECONDS", 600)
    with closing(Connection(address)) as connection:
        yield connection.stream(Deadline("info", 60))


def keepers():
    return {thread for thread in threading.enumerate() if thread.name == "delegate-replies"}


def test_threads_get_their_own_replies_without_the_keepers_rounds(address, monkeypatch):
    """With the keeper's patience endless, a reply that nobody is told to read would time out."""
    monkeypatch.setattr(call, "_PATIENCE_SECONDS", 600)
    with Delegate(address, require_full=True, on_error="raise", execute_timeout=20) as npu:
        session = Session(RELU, npu)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda number: check(session, number), range(400)))


@pytest.mark.parametrize("timeout", [0.02, 0.3])
def test_a_caller_that_is_reading_still_times_out(timeout, mocker):
    device, gate = mocker.Mock(spec=Device, wraps=SimulatedDevice()), threading.Event()
    device.execute.side_effect = lambda *_, **__: gate.wait(60) and mocker.DEFAULT
    options = {"on_error": "raise", "execute_timeout": timeout}
    with serve(device) as server, Delegate(server.address, **options) as npu:
        with pytest.raises(DeviceError, match="did not answer execute within"):
            Session(RELU, npu).run(X)
        gate.set()


def test_closing_under_threads_that_read_by_turns(address):
    def run_until_closed(session):
        with pytest.raises(DelegateError, match=r"(is|was) closed"):
            list(map(session.run, [X] * 100_000))

    with ThreadPoolExecutor(3) as pool:
        for number in range(20):
            with Delegate(address, require_full=True, on_error="raise") as npu:
                session = Session(RELU, npu)
                running = [pool.submit(run_until_closed, session) for _ in range(number % 3 + 1)]
                check(session, number)
            for each in running:
                each.result(20)


def test_a_reply_that_cannot_be_parsed(address, mocker):
    with Delegate(address, on_error="raise") as npu:
        session = Session(RELU, npu)
        parse = pb.Reply.FromString
        mocker.patch.object(pb.Reply, "FromString", lambda data: parse(data[:-1]))
        with pytest.raises(DeviceError, match="a reply cannot be parsed"):
            session.run(X)


def test_closing_leaves_no_thread(address):
    before = keepers()
    with Delegate(address, require_full=True, on_error="raise") as npu:
        check(Session(RELU, npu), 1)
        (keeper,) = keepers() - before
    assert eventually(lambda: not keeper.is_alive())


@pytest.mark.parametrize("method", ["__enter__", "__exit__"])
def test_ctrl_c_inside_grpcios_lock_holds_up_no_other_thread(method, address, monkeypatch):
    original, main = getattr(threading.Condition, method), threading.current_thread()

    def interrupted(self, *exception):
        if threading.current_thread() is not main:
            return original(self, *exception)
        monkeypatch.undo()
        if method == "__enter__":
            original(self)
        raise KeyboardInterrupt

    with Delegate(address, require_full=True, on_error="raise") as npu:
        session = Session(RELU, npu)
        monkeypatch.setattr(threading.Condition, method, interrupted)
        with pytest.raises(KeyboardInterrupt):
            session.run(X)
        done = threading.Event()
        threading.Thread(target=lambda: check(session, 2) or done.set(), daemon=True).start()
        assert done.wait(20)
        check(session, 3)


def test_ctrl_c_while_passing_on_a_reply_does_not_strand_its_owner(stream, mocker):
    other = stream.send(pb.Request(), Deadline("execute", 60))
    put = mocker.patch.object(other, "answer").put
    put.side_effect = [KeyboardInterrupt, None]
    with pytest.raises(KeyboardInterrupt):
        stream.call(pb.Request(), Deadline("execute", 60))
    put.assert_called_with(None)
    with pytest.raises(InterruptedStreamError):
        stream.call(pb.Request(), Deadline("execute", 60))


def test_a_request_that_was_never_sent_is_not_awaited(stream, mocker):
    """Or the keeper would read in the callers' place from then on."""
    request = mocker.Mock(**{"SerializeToString.side_effect": KeyboardInterrupt})
    with pytest.raises(KeyboardInterrupt):
        stream.call(request, Deadline("execute", 60))
    assert not stream._waiting


def test_nudges_do_not_pile_up_while_the_keeper_reads(stream):
    stream._call.read_elsewhere()
    assert eventually(stream._call._turn.locked)
    for _ in range(100):
        stream._call.read_elsewhere()
    assert stream._call._nudges.qsize() == 1


@pytest.mark.parametrize(
    ("embedded", "preference", "spins"),
    [(True, None, True), (True, "low_power", False), (False, None, False)],
)
def test_only_an_embedded_server_is_spun_for(embedded, preference, spins, address, mocker):
    mocker.patch.object(spinning, "_SPIN_SECONDS", 60)
    yielded = mocker.spy(os, "sched_yield")
    device = "reference" if embedded else address
    with Delegate(device, require_full=True, on_error="raise", preference=preference) as npu:
        session = Session(RELU, npu)
        for number in range(20):
            check(session, number)
    assert yielded.called == spins


def test_a_server_made_of_grpcios_public_classes(address):
    """It passes bytes on to a real one."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        listing = channel.unary_unary(f"/{service.NAME}/ListDevices")
        connect = channel.stream_stream(service.CONNECT)
        methods = {
            "ListDevices": grpc.unary_unary_rpc_method_handler(lambda data, _: listing(data)),
            "Connect": grpc.stream_stream_rpc_method_handler(lambda data, _: connect(data)),
        }
        handler = grpc.method_handlers_generic_handler(service.NAME, methods)
        server = grpc.server(ThreadPoolExecutor(2), [handler])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            with Delegate(f"grpc://127.0.0.1:{port}", require_full=True, on_error="raise") as npu:
                session = Session(RELU, npu)
                for number in range(5):
                    check(session, number)
        finally:
            server.stop(None)
