"""`run_many` gives what `run` gives in a loop, in fewer messages."""

import itertools
import queue
import threading
import time
from contextlib import nullcontext

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, DeviceError, FallbackWarning, InputError, Session
from delegate.session.samples import random_inputs
from delegate.session.session import engine_of
from delegate.testing import ModelBuilder
from tests.support.data import tflite_path


def same(many, single):
    for a, b in zip(many, single, strict=True):
        assert a.keys() == b.keys()
        for name in a:
            np.testing.assert_array_equal(a[name], b[name], strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("mlperf_kws_int8", "ethos-u55"),
        ("mlperf_resnet_int8", "nnapi-1.2"),
        ("mlperf_vww_int8", None),
        ("mlperf_resnet_float", "reference"),
        ("mlperf_ad_dynamic_range", "xnnpack"),
        ("tflm_mnist_lstm_int8", "reference"),
    ],
)
def test_public_models_give_the_bits_of_a_loop(name, device):
    with Delegate(device, on_error="raise") if device else nullcontext() as npu:
        session = Session(tflite_path(name), npu)
        samples = [random_inputs(engine_of(session).planning, seed) for seed in range(70)]
        single = list(map(session.run, samples))
        session.reset()
        same(session.run_many(iter(samples)), single)
        assert bool(session.plan.partitions) == bool(device)


def gather():
    builder = ModelBuilder()
    table = builder.constant(np.arange(6, dtype=np.float32))
    return builder.build(builder.op("GATHER", table, builder.input("x", [None], "int32"), name="y"))


def test_many_samples_share_a_message_and_shapes_may_change(mocker):
    calls = mocker.spy(SimulatedDevice, "execute_many")
    samples = [np.full(1 + i // 150, i % 6, np.int32) for i in range(300)]
    with serve(SimulatedDevice()) as server, Delegate(server.address) as npu:
        results = list(Session(gather(), npu).run_many(samples))
    assert [y["y"].tolist() for y in results] == [x.tolist() for x in samples]
    assert 0 < calls.call_count < 100


def test_an_endless_source_that_reuses_its_buffer_is_read_only_a_little_ahead(npu):
    buffer, counter = np.zeros(1, np.int32), itertools.count()

    def source():
        for number in counter:
            buffer[0] = number % 6
            yield buffer

    results = itertools.islice(Session(gather(), npu).run_many(source()), 500)
    assert [y["y"][0] for y in results] == [i % 6 for i in range(500)]
    assert next(counter) <= 500 + 3 * 64


@pytest.mark.parametrize("bad", [np.array([9], np.int32), np.zeros(1)], ids=["value", "type"])
def test_a_bad_sample_is_named_after_those_before_it(npu, bad):
    good, results = [np.array([1], np.int32)] * 40, []
    with pytest.raises(InputError, match="sample 40: "):
        results.extend(Session(gather(), npu).run_many([*good, bad, *good]))
    assert len(results) == 40


@pytest.mark.parametrize("on_error", ["fallback", "raise"])
def test_a_scripted_fault_strikes_the_sample_that_it_would_in_a_loop(accelerator, on_error):
    accelerator.fail("execute", call=31)
    with Delegate(accelerator.address, on_error=on_error) as npu:
        session = Session(gather(), npu)
        results = session.run_many([np.array([1], np.int32)] * 50)
        if on_error == "raise":
            with pytest.raises(DeviceError, match="sample 30: "):
                list(results)
        else:
            with pytest.warns(FallbackWarning):
                assert len(list(results)) == 50
            assert len(session.fallbacks) == 1


def test_a_failed_batch_falls_back_for_one_sample(mocker):
    real, failures = SimulatedDevice.execute_many, [DeviceError("OP_FAILED")]

    def once(*arguments, **options):
        if failures:
            raise failures.pop()
        return real(*arguments, **options)

    mocker.patch.object(SimulatedDevice, "execute_many", once)
    session = Session(gather(), Delegate(SimulatedDevice()))
    with pytest.warns(FallbackWarning):
        results = list(session.run_many(np.array([i % 6], np.int32) for i in range(50)))
    assert ([y["y"][0] for y in results], len(session.fallbacks)) == ([i % 6 for i in range(50)], 1)


def test_a_subclass_that_changes_execute_sees_every_sample():
    class Counting(SimulatedDevice):
        runs = 0

        def execute(self, *arguments, **options):
            self.runs += 1
            return super().execute(*arguments, **options)

    list(Session(gather(), Delegate(device := Counting())).run_many([np.zeros(1, np.int32)] * 40))
    assert device.runs == 40


def index(number):
    return np.array([number % 6], np.int32)


@pytest.mark.parametrize("ready", [0, 1, 7, 150])
@pytest.mark.parametrize("is_remote", [True, False])
def test_a_source_may_wait_for_the_last_result(npu, ready, is_remote):
    answers = queue.SimpleQueue()

    def source():
        yield from map(index, range(ready + 1))
        for _ in range(ready):
            answers.get(timeout=5)
        for _ in range(10):
            yield index(answers.get(timeout=5) + 1)

    seen = []
    for outputs in Session(gather(), npu if is_remote else None).run_many(source()):
        seen.append(int(outputs["y"][0]))
        answers.put(seen[-1])
    assert seen == [number % 6 for number in range(ready + 11)]


def test_a_slow_source_gets_each_result_before_it_is_asked_for_more(npu):
    events = []

    def camera():
        for number in range(8):
            events.append("frame")
            time.sleep(0.02)
            yield index(number)

    for _ in Session(gather(), npu).run_many(camera()):
        events.append("result")
    assert events == ["frame", "result"] * 8


def test_a_ready_generator_is_batched_and_read_on_one_thread(mocker):
    calls, threads = mocker.spy(SimulatedDevice, "execute_many"), set()

    def source():
        for number in range(600):
            threads.add(threading.get_ident())
            yield index(number)

    results = Session(gather(), Delegate(SimulatedDevice())).run_many(source())
    assert [y["y"][0] for y in results] == [number % 6 for number in range(600)]
    assert sum(len(call.args[2]) for call in calls.call_args_list) > 300
    assert len(threads) == 1


def test_frames_can_be_paired_with_their_results_by_tee(npu):
    def camera():
        for number in range(4):
            time.sleep(0.06)
            yield index(number)

    shown, fed = itertools.tee(camera())
    pairs = zip(shown, Session(gather(), npu).run_many(fed), strict=True)
    assert [(x[0], y["y"][0]) for x, y in pairs] == [(number, number) for number in range(4)]


@pytest.mark.parametrize("count", [0, 1, 2, 100])
def test_an_error_of_the_source_comes_after_its_samples(npu, count):
    def source():
        yield from map(index, range(count))
        raise LookupError("unplugged")

    results = []
    with pytest.raises(LookupError, match="unplugged"):
        results.extend(Session(gather(), npu).run_many(source()))
    assert len(results) == count
