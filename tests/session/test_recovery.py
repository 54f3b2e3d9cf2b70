"""Losing a server and getting it back, with state, loops, static shapes and threads."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, DelegateError, Device, DeviceError, FallbackWarning, Session
from delegate.device.client import health
from delegate.device.client.connection import Connection
from delegate.device.client.stream import Stream
from delegate.session.delegate import link_of, target_of
from delegate.session.fallbacks import FallbackLog
from delegate.session.loading import parse
from delegate.session.recovery import Partition
from delegate.testing import ModelBuilder
from tests.ops.cases.control import counting_loop, running_sum
from tests.planner.devices import chain
from tests.server.samples import X, eventually, relu_file
from tests.support.litert import LiteRt, assert_all_close

pytestmark = pytest.mark.filterwarnings("ignore::delegate.FallbackWarning")

RELU, Y = relu_file(), [0, 0, 0.5, 2]


@pytest.fixture
def socket():
    with tempfile.TemporaryDirectory() as folder:
        yield f"unix:{folder}/socket"


def on_device(session, x=X):
    """Whether a run leaves no event. Its result must be right either way."""
    with warnings.catch_warnings(record=True, action="always", category=FallbackWarning) as seen:
        np.testing.assert_array_equal(session.run(x)["y"], x.clip(0))
    return not seen


def summing():
    builder = ModelBuilder()
    return builder.build(*running_sum(builder, builder.input("x", [4])))


@pytest.mark.slow
def test_a_stateful_stream_survives_sigkill_and_a_restart(socket, mocker):
    def start():
        command = [sys.executable, "-m", "accelerator_server", "--log-level=off", "--listen"]
        server = stack.enter_context(subprocess.Popen([*command, socket], stdout=subprocess.PIPE))
        stack.callback(server.kill)
        assert server.stdout.readline().startswith(b"listening on")
        return server

    def step():
        x, before = rng.standard_normal(4, np.float32), log.call_count
        assert_all_close(session.run(x), oracle.run([x]), tolerance=0)
        return log.call_count == before

    rng, oracle = np.random.default_rng(0), LiteRt(summing())
    log = mocker.spy(FallbackLog, "add")
    with ExitStack() as stack:
        server = start()
        session = Session(summing(), stack.enter_context(Delegate(socket)))
        assert all(step() for _ in range(5))
        threading.Timer(0.01, server.kill).start()
        assert not all(step() for _ in range(100_000))
        assert not any(step() for _ in range(5))
        start()
        assert eventually(step)
        assert all(step() for _ in range(5))
    assert {event.code for event in session.fallbacks} == {"DEAD_OBJECT"}


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_an_embedded_server_is_restarted_on_its_address(mocker, monkeypatch, profile, ending):
    popen = mocker.spy(subprocess, "Popen")
    monkeypatch.chdir(profile().parent)
    with Delegate("small.toml", execute_timeout=0.5) as npu:
        session, first, address = Session(RELU, npu), popen.spy_return, npu.address
        monkeypatch.chdir("/")
        first.send_signal(ending)
        if ending == signal.SIGSTOP:
            monkeypatch.setattr("delegate.device.client.connection.CONNECT_SECONDS", 0.3)
            os.waitpid(first.pid, os.WUNTRACED)
        else:
            first.wait()
        assert not on_device(session)
        assert eventually(lambda: on_device(session))
        assert npu.address == address
        assert first.returncode is not None
    assert popen.spy_return.returncode is not None


@pytest.mark.parametrize("call", ["supported_operations", "prepare"])
def test_what_was_never_prepared_returns_to_the_device(accelerator, call):
    accelerator.crash(call, call=1)
    with Delegate(accelerator.address) as npu:
        early, late = Session(RELU, npu), Session(RELU, npu)
        for session in (early, late):
            assert not on_device(session)
            assert session.plan.nodes[0].reasons[0].code == "device_failed"
        accelerator.restart()
        for session in (early, late):
            assert eventually(lambda session=session: on_device(session))
            assert session.plan.nodes[0].placement == "device"
    assert len(accelerator.calls("execute")) == 2


def test_with_raise_the_first_run_after_a_restart_succeeds(accelerator):
    with Delegate(accelerator.address, on_error="raise") as npu:
        session = Session(RELU, npu)
        accelerator.crash()
        for _ in range(10):
            with pytest.raises(DeviceError, match="DEAD_OBJECT"):
                session.run(X)
        accelerator.restart()
        assert session.run(X)["y"].tolist() == Y


@pytest.mark.parametrize("on_error", ["fallback", "raise"])
def test_runs_do_not_each_wait_for_a_silent_server(accelerator, mocker, on_error):
    def attempt():
        try:
            return on_device(session)
        except DeviceError:
            return False

    with Delegate(accelerator.address, execute_timeout=0.3, on_error=on_error) as npu:
        session = Session(RELU, npu)
        accelerator.hang("execute")
        accelerator.hang("info")
        assert not any([attempt(), attempt()])
        send, wait = mocker.spy(Stream, "send"), mocker.spy(npu._link.health._changed, "wait_for")
        assert not any(attempt() for _ in range(20))
        assert (send.call_count, wait.call_count) == (0, 0)
        assert eventually(lambda: len(accelerator.calls("info")) > 1)
        accelerator.heal()
        assert eventually(attempt)


def test_a_partition_that_keeps_timing_out_is_rested(accelerator, mocker):
    pause = mocker.patch("delegate.session.recovery.pause", return_value=3600)
    with Delegate(accelerator.address, execute_timeout=0.2) as npu:
        session = Session(RELU, npu)
        accelerator.hang("execute")
        assert eventually(lambda: not on_device(session) and pause.called)
        send = mocker.spy(Stream, "send")
        assert not any(on_device(session) for _ in range(10))
        assert not send.called


def test_runs_that_fail_together_are_one_failure(accelerator, mocker):
    mocker.patch("delegate.session.recovery.pause", return_value=3600)
    accelerator.hang("execute", first=6)
    with Delegate(accelerator.address) as npu, ThreadPoolExecutor(6) as pool:
        session = Session(RELU, npu)
        runs = pool.map(session.run, [X] * 6)
        assert eventually(lambda: len(accelerator.calls("execute")) == 6)
        accelerator.crash()
        assert [outputs["y"].tolist() for outputs in runs] == [Y] * 6
        accelerator.restart()
        assert eventually(lambda: on_device(session))


def test_the_backoff_grows_and_stays_within_five_seconds():
    pauses = [health.pause(failures) for failures in (*range(1, 20), 10**9)]
    assert pauses == sorted(pauses)
    assert pauses[0] < 0.1 < 1 < pauses[-1] <= 5


def test_a_replay_slower_than_a_run_may_be_still_ends(accelerator):
    with Delegate(accelerator.address, execute_timeout=0.3) as npu:
        session = Session(RELU, npu)
        accelerator.hang("prepare")
        accelerator.restart()
        session.run(X)
        assert [event.code for event in session.fallbacks] == ["MISSED_DEADLINE_TRANSIENT"]
        assert eventually(lambda: len(accelerator.calls("prepare")) == 2)
        accelerator.heal()
        assert eventually(lambda: on_device(session))
    assert len(accelerator.calls("prepare")) == 2


def test_a_replay_that_is_refused_is_a_failed_prepare(accelerator):
    with Delegate(accelerator.address) as npu:
        session = Session(RELU, npu)
        accelerator.fail("prepare", op="RELU", call=1)
        accelerator.restart()
        assert session.run(X)["y"].tolist() == Y
        assert [(event.call, event.nodes) for event in session.fallbacks] == [("prepare", (0,))]
        assert on_device(session)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"name": "other"}, '"other" in place of "small"'),
        ({"rounding": "single"}, "has changed its .*rounding"),
    ],
)
def test_a_server_that_comes_back_as_another_device(socket, profile, keys, words):
    original = SimulatedDevice(profile())
    with serve(original, listen=socket) as first, Delegate(socket, on_error="raise") as npu:
        session = Session(RELU, npu)
        first.close()
        with serve(SimulatedDevice(profile(**keys)), listen=socket):
            assert eventually(lambda: not npu._link._connection._stream.is_open)
            for _ in range(2):
                with pytest.raises(DeviceError, match=f"{words}.*UNAVAILABLE_DEVICE"):
                    session.run(X)
        with serve(original, listen=socket):
            assert session.run(X)["y"].tolist() == Y


@pytest.mark.parametrize("noticed", [True, False])
def test_an_idle_stream_is_replayed_without_an_event(mocker, noticed):
    with serve(SimulatedDevice(), limits={"idle_seconds": 0.2}) as server:
        with Delegate(server.address) as npu:
            session, opened = Session(RELU, npu), mocker.spy(Connection, "_open_channel")
            stream = npu._link._connection._stream
            if noticed:
                assert eventually(lambda: not stream.is_open)
            else:  # the request is on its way when the stream ends
                mocker.patch.object(stream, "_outbox")
            assert on_device(session)
        assert opened.called


def test_a_device_in_this_process_that_dies_is_prepared_again(mocker):
    device = mocker.Mock(spec=Device, wraps=SimulatedDevice())
    device.execute.side_effect = [DeviceError("DEAD_OBJECT"), mocker.DEFAULT]
    with Delegate(device) as npu:
        session = Session(RELU, npu)
        assert not on_device(session)
        assert eventually(lambda: on_device(session))
        assert (device.prepare.call_count, device.release.call_count) == (2, 1)


def test_a_loop_falls_back_once_for_each_partition(accelerator):
    b = ModelBuilder()
    x, count = b.input("x", [4]), b.input("count", [], np.int32)
    model = b.build(counting_loop(b, x, count, lambda body, x: body.op("ADD", x, 1.0)))
    accelerator.crash("execute", call=5)
    with Delegate(accelerator.address) as npu:
        session = Session(model, npu)
        (y,) = session.run([X, 100]).values()
    assert y.tolist() == (X + 100).tolist()
    assert [event.nodes for event in session.fallbacks] == [(1,), (2, 3)]


def test_a_static_only_device_takes_the_shapes_that_came_while_it_was_lost(accelerator, profile):
    shapes = [np.linspace(-1, 1, size, dtype=np.float32) for size in (1, 2, 3)]
    accelerator.redirect()
    with Delegate(profile(dynamic_shapes=False)) as npu:
        session = Session(relu_file([None]), npu)
        accelerator.crash()
        assert not any(on_device(session, x) for x in shapes)
        accelerator.restart()
        assert eventually(lambda: all(on_device(session, x) for x in shapes))
    assert {call.inputs[0].size for call in accelerator.calls("execute")} == {1, 2, 3}


@pytest.mark.parametrize("dynamic", [True, False])
def test_threads_get_right_results_through_random_faults(accelerator, profile, dynamic):
    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(60):
            x = rng.standard_normal(rng.integers(1, 12), np.float32)
            np.testing.assert_array_equal(session.run(x)["y"], x.clip(0))

    accelerator.redirect()
    accelerator.drop("execute", call=3)
    accelerator.drop("prepare", call=1)
    accelerator.fail("execute", probability=0.3, seed=1)
    with Delegate(profile(dynamic_shapes=dynamic)) as npu, ThreadPoolExecutor(4) as pool:
        session = Session(relu_file([None]), npu)
        list(pool.map(work, range(4)))
        assert eventually(lambda: on_device(session) and len(accelerator.calls("execute")) > 20)
    assert {event.code for event in session.fallbacks} == {"DEAD_OBJECT", "OP_FAILED"}


def test_capture_passes_through_on_either_path(accelerator):
    accelerator.fail("execute", call=2)
    with Delegate(accelerator.address) as npu:
        schedule = parse(chain("NEG", "RELU")).planning(target_of(npu)).schedules()[0]
        log = FallbackLog()
        (built,) = schedule.partitions
        partition = Partition(link_of(npu), built, schedule.inference.graph, log)
        (inner,) = built.model.operations[0].outputs
        for events in (0, 1):
            captured = partition.execute([X[np.newaxis]], [inner]).captured
            assert (captured[inner].tolist(), len(log.events())) == ([(-X).tolist()], events)


def test_closing_the_delegate_under_a_run_is_no_fallback(accelerator):
    accelerator.hang("execute")
    with Delegate(accelerator.address) as npu, ThreadPoolExecutor(1) as pool:
        session = Session(RELU, npu)
        running = pool.submit(session.run, X)
        assert eventually(lambda: accelerator.calls("execute"))
        npu.close()
        assert str(running.exception(30)) == "the Delegate is closed"
    assert not session.fallbacks


def test_a_lost_delegate_stops_probing_when_closed_and_knows_a_fork(accelerator, monkeypatch):
    before = set(threading.enumerate())
    with Delegate(accelerator.address) as npu:
        accelerator.crash()
        session = Session(RELU, npu)
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: -1)
            with pytest.raises(DelegateError, match="after fork"):
                session.run(X)
        (watcher,) = (t for t in {*threading.enumerate()} - before if "reconnect" in t.name)
    watcher.join(30)
    assert not watcher.is_alive()
    with pytest.raises(DelegateError, match="closed"):
        session.run(X)
