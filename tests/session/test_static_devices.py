"""What a static-only device is asked, prepared and sent, beside what a dynamic one is."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from accelerator_server.rpc.constants import ConstantStore
from delegate import Delegate, Device, DeviceError, FallbackWarning, InputError, Session
from delegate.session.runners import SHAPES_PREPARED
from delegate.testing import ModelBuilder

WEIGHTS = np.random.default_rng(0).integers(0, 9, (256, 256)).astype(np.float32)


@pytest.fixture
def spied(mocker, profile):
    """Gives a mock of a device with these keys, and a Delegate that reaches it through gRPC."""
    opened = []

    def connect(**keys):
        device = mocker.Mock(spec=Device, wraps=SimulatedDevice(profile(**keys)))
        opened.append(serve(device))
        opened.append(Delegate(opened[-1].address))
        return device, opened[-1]

    yield connect
    for item in reversed(opened):
        item.close()


def dense():
    b = ModelBuilder()
    return b.build(b.op("FULLY_CONNECTED", b.input("x", [None, 256]), WEIGHTS, None, name="y"))


def check(session, rows):
    x = np.full((rows, 256), rows, np.float32)
    np.testing.assert_array_equal(session.run(x)["y"], x @ WEIGHTS.T)


def prepared_rows(device):
    models = [call.args[0] for call in device.prepare.call_args_list]
    return [model.operands[model.inputs[0]].shape[0] for model in models]


def test_a_dynamic_device_prepares_once(spied):
    device, delegate = spied()
    with Session(dense(), delegate) as session:
        queries = device.supported_operations.call_count
        for rows in (10, 1, 7, 32):
            check(session, rows)
    assert device.supported_operations.call_count == queries
    assert (device.prepare.call_count, device.execute.call_count) == (1, 4)


def test_a_static_device_is_asked_and_prepared_once_for_each_shape(spied):
    device, delegate = spied(dynamic_shapes=False)
    with Session(dense(), delegate) as session:
        for rows, is_new in [(10, True), (1, False), (7, True), (10, False), (32, True)]:
            queries = device.supported_operations.call_count
            check(session, rows)
            assert (device.supported_operations.call_count > queries) == is_new
    assert prepared_rows(device) == [1, 10, 7, 32]
    assert (device.execute.call_count, device.release.call_count) == (5, 4)


def test_the_cache_releases_the_least_recently_used_and_sends_constants_once(spied, mocker):
    upload = mocker.spy(ConstantStore, "upload")
    device, delegate = spied(dynamic_shapes=False)
    counts = range(1, 3 * SHAPES_PREPARED)
    with Session(dense(), delegate) as session:
        for rows in counts:
            check(session, rows)
            check(session, 1)
            held = device.prepare.call_count - device.release.call_count
            assert held == min(rows, SHAPES_PREPARED)
        check(session, 2)
    assert prepared_rows(device) == [*counts, 2]
    assert len({call.args[0] for call in device.release.call_args_list}) == len(counts) + 1
    assert sum(len(call.args[1].data) for call in upload.call_args_list) == WEIGHTS.nbytes


def test_threads_that_evict_each_other_never_lose_a_running_model(spied, mocker):
    mocker.patch("delegate.session.runners.SHAPES_PREPARED", 1)
    device, delegate = spied(dynamic_shapes=False)
    with Session(dense(), delegate) as session, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: check(session, rows), list(range(1, 7)) * 8))
    assert len(device.execute.call_args_list) == 48
    assert len(device.release.call_args_list) == len(device.prepare.call_args_list)


def test_placement_is_decided_for_each_shape(spied):
    _, delegate = spied(dynamic_shapes=False, max_working_bytes=10_000)
    with Session(dense(), delegate) as session:
        for rows, placement in [(2, "device"), (50, "cpu"), (2, "device")]:
            check(session, rows)
            assert session.plan.nodes[0].placement == placement


@pytest.mark.parametrize("dynamic_shapes", [False, True])
def test_a_shape_that_depends_on_data_needs_a_dynamic_device(spied, dynamic_shapes):
    b = ModelBuilder()
    x, shape = b.input("x", [2, 6]), b.input("shape", [2], "int32")
    reshaped = b.op("RESHAPE", b.op("RELU", x), shape, name="reshaped")
    model = b.build(b.op("ADD", reshaped, reshaped, name="y"))
    values = np.arange(-6, 6, dtype=np.float32).reshape(2, 6)
    with Session(model, spied(dynamic_shapes=dynamic_shapes)[1]) as session:
        relu, *others = session.plan.nodes
        assert relu.placement == "device"
        assert {node.placement for node in others} == {"device" if dynamic_shapes else "cpu"}
        for target in ([3, 4], [12, 1], [-1, 2]):
            got = session.run([values, np.int32(target)])["y"]
            np.testing.assert_array_equal(got, 2 * values.clip(0).reshape(target))
        if not dynamic_shapes:
            for node in others:
                (reason,) = node.reasons
                assert '"reshaped" is float32[' in reason.message
                assert 'became dynamic at node 1 "reshaped" (RESHAPE)' in reason.message
            with pytest.raises(InputError, match=r"node 1.*cannot take the shape \[5, 5\]"):
                session.run([values, np.int32([5, 5])])


@pytest.mark.parametrize("on_error", ["fallback", "raise"])
def test_a_timeout_covers_preparing_a_new_shape_which_then_goes_on(profile, on_error):
    may_prepare = threading.Event()

    class Slow(SimulatedDevice):
        def prepare(self, model, **options):
            if model.operands[model.inputs[0]].shape[0] == 2:
                assert may_prepare.wait(60)
            return super().prepare(model, **options)

    x = np.full((2, 256), 2, np.float32)
    with (
        serve(Slow(profile(dynamic_shapes=False))) as served,
        Delegate(served.address, on_error=on_error) as npu,
        Session(dense(), npu) as session,
    ):
        for _ in range(2):
            if on_error == "raise":
                with pytest.raises(DeviceError, match="ready for its new shapes"):
                    session.run(x, timeout=0.05)
            else:
                with pytest.warns(FallbackWarning, match="ready for its new shapes"):
                    np.testing.assert_array_equal(session.run(x, timeout=0.05)["y"], x @ WEIGHTS.T)
        check(session, 1)  # a shape that is prepared does not wait
        may_prepare.set()
        check(session, 2)
        assert len(session.fallbacks) == (0 if on_error == "raise" else 2)
        assert session.plan.nodes[0].placement == "device"
