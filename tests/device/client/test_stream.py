"""A stream under threads, timeouts and Ctrl-C."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, DelegateError, Device, DeviceError, Session
from delegate.device.wire.generated import accelerator_pb2 as pb
from tests.server.samples import X, eventually, relu_file
from tests.support.data import ROOT

RELU = relu_file()


def check(session, number):
    x = np.full_like(X, number)
    np.testing.assert_array_equal(session.run(x)["y"], x)


def readers():
    return {thread for thread in threading.enumerate() if thread.name == "delegate-replies"}


def test_threads_get_their_own_replies(address):
    with Delegate(address, require_full=True, on_error="raise", execute_timeout=20) as npu:
        session = Session(RELU, npu)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda number: check(session, number), range(400)))


@pytest.mark.parametrize("timeout", [0.02, 0.3])
def test_a_caller_times_out(timeout, mocker):
    device, gate = mocker.Mock(spec=Device, wraps=SimulatedDevice()), threading.Event()
    device.execute.side_effect = lambda *_, **__: gate.wait(60) and mocker.DEFAULT
    options = {"on_error": "raise", "execute_timeout": timeout}
    with serve(device) as server, Delegate(server.address, **options) as npu:
        with pytest.raises(DeviceError, match="did not answer execute within"):
            Session(RELU, npu).run(X)
        gate.set()


def test_closing_under_threads(address):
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
    before = readers()
    with Delegate(address, require_full=True, on_error="raise") as npu:
        check(Session(RELU, npu), 1)
        (reader,) = readers() - before
    assert eventually(lambda: not reader.is_alive())


def test_ctrl_c_cancels_one_call_and_costs_no_stream_or_descriptor(mocker):
    def interrupt(*_, abandoned, **__):
        time.sleep(0.02)  # CPython misses a signal that comes just as a thread starts to wait
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        cancelled.append(eventually(abandoned))
        return mocker.DEFAULT

    device, cancelled = mocker.Mock(spec=Device, wraps=SimulatedDevice()), []
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with serve(device) as server, Delegate(server.address, on_error="raise") as npu:
        session, before = Session(RELU, npu), len(os.listdir("/dev/fd"))  # noqa: PTH208
        device.execute.side_effect = interrupt
        for _ in range(5):
            with pytest.raises(KeyboardInterrupt):
                session.run(X)
        device.execute.side_effect = None
        check(session, 1)
        assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208
        assert eventually(lambda: cancelled == [True] * 5)
    signal.signal(signal.SIGINT, previous)
    assert device.prepare.call_count == 1


def test_a_server_and_a_stream_that_are_left_open_let_the_process_exit():
    program = """
from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, Session
from tests.server.samples import X, relu_file
server = serve(SimulatedDevice())
session = Session(relu_file(), Delegate(server.address, on_error="raise"))
print(session.run(X)["y"].tolist())
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60, check=True)
    assert (done.stdout, done.stderr) == ("[0.0, 0.0, 0.5, 2.0]\n", "")
