"""An output that feeds the next run stays on the server, and outlives it."""

import threading
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from accelerator_server.rpc.client_state import ClientState
from delegate import ConfigError, Delegate, InputError, Session
from delegate.device.client.stream import Stream
from tests.support.onnx_graphs import OnnxGraph, run_onnxruntime
from tests.support.onnx_models import floats

TOKENS = floats(12, 1, 1, 256)


def decoder():
    g = OnnxGraph()
    x, past = g.input("x", [1, 1, 256]), g.input("past", [1, "length", 256])
    present = g.op("Concat", past, g.op("Tanh", x), axis=1)
    return g.build(
        g.op("MatMul", g.op("ReduceSum", present, np.int64([1])), floats(256, 2)), present
    )


def expected():
    past = np.zeros((1, 0, 256), np.float32)
    for x in TOKENS:
        y, past = run_onnxruntime(decoder(), {"x": x, "past": past})
        yield y


def session_on(npu):
    return Session(decoder(), npu, carry={"t1_0": "past"})


def check(results):
    for got, wanted in zip(results, expected(), strict=True):
        (y,) = got.values()
        np.testing.assert_allclose(y, wanted, 1e-4, 1e-4)


def test_the_bytes_of_a_run_do_not_grow_with_the_past(npu, mocker):
    session, calls = session_on(npu), mocker.spy(Stream, "call")
    check(map(session.run, TOKENS))
    sizes = [
        c.args[1].ByteSize() + r.ByteSize()
        for c, r in zip(calls.call_args_list, calls.spy_return_list, strict=True)
    ]
    assert len(sizes) == len(TOKENS)
    assert max(sizes) < TOKENS[0].nbytes + 200
    session.reset()
    check(session.run_many(TOKENS))


@pytest.mark.parametrize("keys", [None, {"dynamic_shapes": False}, {"without": ["SUM"]}])
def test_the_client_carries_what_a_server_cannot_hold(profile, keys):
    with Delegate(profile(**keys)) if keys else nullcontext() as npu:
        check(map(session_on(npu).run, TOKENS))


@pytest.mark.parametrize("fault", ["fail", "drop", "crash"])
def test_the_cache_survives_a_failure(accelerator, fault, recwarn):
    getattr(accelerator, fault)("execute", call=6)
    with Delegate(accelerator.address) as npu:
        session = session_on(npu)
        check(map(session.run, TOKENS))
    assert session.fallbacks


def test_a_failed_run_changes_nothing_and_a_given_past_starts_afresh(npu):
    session = session_on(npu)
    results = [session.run(x) for x in TOKENS[:5]]
    with pytest.raises(InputError):
        session.run(TOKENS[0, 0])
    check(results + [session.run(x) for x in TOKENS[5:]])
    first = session.run({"x": TOKENS[0], "past": np.zeros((1, 0, 256), np.float32)})
    check([first, *map(session.run, TOKENS[1:])])


def test_a_wrong_name_is_refused():
    with pytest.raises(ConfigError, match='no input "pst"; did you mean "past"'):
        Session(decoder(), carry={"t1_0": "pst"})


def test_an_interrupted_run_that_ends_late_leaves_the_cache_alone(mocker):
    started, may_end, answered = (threading.Event() for _ in range(3))
    late = []

    class Overtaken(SimulatedDevice):
        """Its third run is past its last look at `abandoned`, as on a worker of its own."""

        runs = 0

        def execute(self, handle, inputs, **options):
            result = super().execute(handle, inputs, **options)
            self.runs += 1
            if self.runs == 3:
                late.append(threading.current_thread())
                started.set()
                may_end.wait(10)
            return result

    def interrupted(*_):
        started.wait(10)
        raise KeyboardInterrupt

    def answer(*arguments, real=ClientState.answer):
        reply = real(*arguments)
        if threading.current_thread() in late:
            answered.set()
        return reply

    mocker.patch.object(ClientState, "answer", answer)
    server = serve(Overtaken(), limits={"workers": 2})
    with server, Delegate(server.address, on_error="raise") as npu:
        session = session_on(npu)
        results = [session.run(x) for x in TOKENS[:2]]
        with patch.object(Stream, "wait", interrupted), pytest.raises(KeyboardInterrupt):
            session.run(TOKENS[2])
        results += [session.run(x) for x in TOKENS[2:5]]
        may_end.set()
        assert answered.wait(10)
        calls = mocker.spy(Stream, "call")
        check(results + [session.run(x) for x in TOKENS[5:]])
    assert calls.call_count == len(TOKENS[5:])


def test_an_interrupted_fresh_start_leaves_the_cache_as_it_was(npu):
    def interrupted(*arguments, real=Stream.wait):
        real(*arguments)
        raise KeyboardInterrupt

    session = session_on(npu)
    results = [session.run(x) for x in TOKENS[:5]]
    with patch.object(Stream, "wait", interrupted), pytest.raises(KeyboardInterrupt):
        session.run({"x": TOKENS[0], "past": np.zeros((1, 0, 256), np.float32)})
    check(results + [session.run(x) for x in TOKENS[5:]])
