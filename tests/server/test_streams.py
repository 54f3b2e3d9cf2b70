"""Priorities, abandoned work, and the ways in which a stream ends."""

import signal
import socket
import threading
from contextlib import suppress
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from accelerator_server.faults import DropConnection
from accelerator_server.rpc.stream_handler import StreamHandler
from delegate import DeviceError
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.runtime import binding
from tests.server.samples import X, add_then_relu, eventually
from tests.server.talk import about, run_of


def test_priority_orders_the_queue(start, connect, device, gate, scrape):
    server = start(limits={"workers": 1}, metrics=0)
    talk = connect(server)
    low, high = talk.prepare(priority="low"), talk.prepare(priority="high")
    usual = talk.prepare()
    talk.send(id=0, execute=run_of(low))
    assert gate.entered()
    waiting = [
        {"execute": run_of(h, X * 0 + n)} for n, h in enumerate((low, usual, high, usual), 1)
    ]
    waiting.append({"query": {**about(), "options": {"priority": "high"}}})
    for number, call in enumerate(waiting, 1):
        talk.send(id=number, **call)
        assert eventually(lambda number=number: scrape(server.metrics_url)["queued"] == number)
    device.reset_mock()
    gate.open()
    assert sorted(next(talk.replies).id for _ in range(6)) == list(range(6))
    served = [args[1][0][0] if name == "execute" else name for name, args, _ in device.method_calls]
    assert served == [3, "supported_operations", 2, 4, 1]


def test_options_reach_the_device_only_if_set(start, connect, device):
    talk = connect(start())
    talk.prepare()
    assert device.prepare.call_args.kwargs.keys() == {"abandoned", "budget"}
    options = {"preference": "low_power", "priority": "high"}
    talk.prepare(**options)
    talk.call(query={**about(), "options": options})
    for method in (device.prepare, device.supported_operations):
        assert method.call_args.kwargs.items() >= options.items()


@pytest.mark.parametrize("how", ["cancel", "deadline", "lost stream"])
def test_a_running_model_stops_between_operations(start, connect, device, monkeypatch, how):
    ran, entered, record = [], threading.Event(), binding._ArenaContext.call

    def until_abandoned(op):
        ran.append(op)
        entered.set()
        eventually(device.execute.call_args.kwargs["abandoned"])

    def recording(site, *call, **keywords):
        record(site, *call, **keywords)
        record(site, until_abandoned, site._operation.op)

    monkeypatch.setattr(binding._ArenaContext, "call", recording)
    talk = connect(start())
    talk.send(id=1, execute=run_of(talk.prepare()), timeout_seconds=1 if how == "deadline" else 0)
    assert entered.wait(60)
    if how == "cancel":
        assert talk.call(cancel={"request_id": 1}).error.code == pb.INCOMPLETE
    elif how == "deadline":
        assert next(talk.replies).error.code == pb.MISSED_DEADLINE_TRANSIENT
    talk.close()
    assert eventually(lambda: device.release.called)
    assert set(ran) == {"ADD"}


def test_a_model_is_whole_after_an_abandoned_run_or_prepare():
    device = SimulatedDevice()
    with pytest.raises(DeviceError, match="abandoned"):
        device.prepare(add_then_relu(), abandoned=lambda: True)
    handle = device.prepare(add_then_relu())
    with pytest.raises(DeviceError, match="abandoned"):
        device.execute(handle, [X], abandoned=iter([False, True]).__next__)
    assert device.execute(handle, [X]).outputs[0].tolist() == [0, 0, 1.5, 3]


def test_what_is_abandoned_leaves_the_queue_without_waiting_for_a_worker(start, connect, gate):
    talk = connect(start(limits={"workers": 1, "queue": 1}))
    handle = talk.prepare()
    talk.send(id=1, execute=run_of(handle))
    assert gate.entered()
    late = talk.call(id=2, execute=run_of(handle), timeout_seconds=0.02)
    talk.send(id=3, execute=run_of(handle))
    cancelled = talk.call(cancel={"request_id": 3})
    assert (late.id, late.error.code) == (2, pb.MISSED_DEADLINE_TRANSIENT)
    assert (cancelled.id, cancelled.error.code) == (3, pb.INCOMPLETE)


def test_an_idle_stream_ends_with_ok_and_a_busy_one_stays(start, connect, device, gate):
    server = start(limits={"idle_seconds": 1})
    busy = connect(server)
    busy.send(execute=run_of(busy.prepare()))
    assert gate.entered()
    idle = connect(server)
    idle.prepare()
    assert idle.replies.code() == grpc.StatusCode.OK
    assert eventually(lambda: device.release.call_count == 1)
    gate.open()
    assert next(busy.replies).HasField("executed")
    busy.sync()


def test_a_client_that_has_said_all_still_gets_its_replies(start, connect, gate):
    talk = connect(start())
    talk.send(execute=run_of(talk.prepare()))
    talk.outbox.put(None)
    assert gate.entered()
    gate.open()
    assert [reply.WhichOneof("result") for reply in talk.replies] == ["executed"]


def test_a_dropped_connection_is_no_orderly_end(start, connect, device):
    server = start()
    talk, other = connect(server), connect(server)
    device.execute.side_effect = DropConnection
    with pytest.raises(grpc.RpcError):
        talk.call(execute=run_of(talk.prepare()))
    assert eventually(lambda: device.release.called)
    other.sync()


def test_keepalive_frees_the_stream_of_a_peer_that_went_silent(start, connect, device, stack):
    server = start(limits={"keepalive_seconds": 0.5, "idle_seconds": 0})
    relay, silent = stack.enter_context(socket.create_server(("127.0.0.1", 0))), threading.Event()

    def carry(source, sink):
        with suppress(OSError):
            while (data := source.recv(65536)) and not silent.is_set():
                sink.sendall(data)

    talk = connect(SimpleNamespace(address=f"grpc://127.0.0.1:{relay.getsockname()[1]}"))
    near = stack.enter_context(relay.accept()[0])
    far = stack.enter_context(socket.create_connection(("127.0.0.1", server.address.split(":")[2])))
    for ends in ((near, far), (far, near)):
        threading.Thread(target=carry, args=ends, daemon=True).start()
    talk.prepare()
    silent.set()
    assert eventually(lambda: device.release.called)


def test_a_graceful_stop_waits_for_calls_in_flight_and_nothing_else(start, connect, gate):
    server = start()
    busy, idle = connect(server), connect(server)
    idle.sync()
    busy.send(id=1, execute=run_of(busy.prepare()))
    assert gate.entered()
    (closing := threading.Thread(target=server.close, args=[600])).start()
    assert idle.replies.code() == grpc.StatusCode.OK
    assert closing.is_alive()
    gate.open()
    assert [(reply.id, reply.WhichOneof("result")) for reply in busy.replies] == [(1, "executed")]
    closing.join(60)
    assert not closing.is_alive()


def test_sigterm_waits_a_bounded_time_for_a_call_that_hangs(launch, connect, tmp_path):
    (faults := tmp_path / "faults.toml").write_text('[[fault]]\nkind = "hang"\non = "execute"\n')
    process = launch("--faults", faults, "--limit", "shutdown_seconds=0.2")
    talk = connect(process)
    talk.send(execute=run_of(talk.prepare()))
    talk.sync()
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0
    assert talk.replies.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


def test_every_request_of_a_burst_gets_its_own_reply(start, connect):
    talk = connect(start(limits={"workers": 3, "requests": 1000}))
    handle = talk.prepare()
    for number in range(600):
        talk.send(id=number, execute=run_of(handle, np.full(4, number, np.float32)))
    talk.outbox.put(None)
    sums = {r.id: np.frombuffer(r.executed.outputs[0].data, np.float32)[0] for r in talk.replies}
    assert sums == {number: number + 1 for number in range(600)}


def test_a_stuck_run_of_a_client_that_takes_turns_does_not_block_its_stream(start, connect, gate):
    talk = connect(start())
    handle = talk.prepare()
    talk.send(id=1, execute=run_of(handle))
    assert gate.entered()
    talk.send(id=2, query=about())
    assert next(talk.replies).id == 2
    gate.open()
    assert next(talk.replies).id == 1


def test_a_stream_that_gets_no_thread_costs_no_other(start, connect, mocker):
    server = start(limits={"clients": 1})
    starved = mocker.patch.object(StreamHandler, "_start_thread", side_effect=RuntimeError)
    assert connect(server).replies.code() == grpc.StatusCode.UNAVAILABLE
    mocker.stop(starved)
    connect(server).sync()


def test_a_stream_that_gets_no_further_thread_goes_on_and_is_freed(start, connect, device, mocker):
    talk = connect(start())
    talk.sync()
    starved = mocker.patch.object(StreamHandler, "_start_thread", side_effect=RuntimeError)
    assert talk.call(execute=run_of(talk.prepare())).HasField("executed")
    assert starved.called
    talk.close()
    assert eventually(lambda: device.release.called)


def test_a_client_that_has_said_all_and_then_goes_is_not_worked_for(start, connect, device, gate):
    talk = connect(start())
    talk.send(execute=run_of(talk.prepare()))
    talk.outbox.put(None)
    assert gate.entered()
    abandoned = device.execute.call_args.kwargs["abandoned"]
    assert not abandoned()
    talk.close()
    assert eventually(abandoned)
