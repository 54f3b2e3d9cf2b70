"""`run_many` gives what `run` gives in a loop, in fewer messages."""

import itertools
from contextlib import nullcontext

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, DeviceError, FallbackWarning, InputError, Session
from delegate.session.samples import random_inputs
from delegate.testing import ModelBuilder
from tests.support.data import tflite_path


def same(many, single):
    for a, b in zip(many, single, strict=True):
        assert a.keys() == b.keys()
        for name in a:
            np.testing.assert_array_equal(a[name], b[name], strict=True)


@pytest.mark.thorough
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
        samples = [random_inputs(session._planning, seed) for seed in range(70)]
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
