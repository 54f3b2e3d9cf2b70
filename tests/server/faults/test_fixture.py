"""The `accelerator` fixture, as a user's tests see it, and `--faults` in a process of its own."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest

from accelerator_server import Accelerator, SimulatedDevice
from delegate import ConfigError, Delegate, DeviceError, Session
from delegate.device.wire.addresses import grpc_target
from delegate.device.wire.answers import code_of_status
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.device.wire.generated.accelerator_pb2_grpc import AcceleratorStub
from delegate.device.wire.models import encode_model
from delegate.testing import assert_delegated
from tests.server.faults.samples import RELU_OF_X, X, chain, tflite

RELU = tflite("RELU")


def strict(accelerator, **options):
    return Delegate(accelerator.address, on_error="raise", **options)


def run(session):
    (output,) = session.run(X).values()
    return output.tolist()


def eventually(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)


@contextmanager
def bare_stub(address):
    """A client with no recovery, which shows what is on the wire."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(grpc_target(address), options) as channel:
        yield AcceleratorStub(channel)


def ask(stub, request):
    requests = queue.SimpleQueue()
    requests.put(request)
    try:
        return next(stub.Connect(iter(requests.get, None), timeout=30))
    finally:
        requests.put(None)


def prepare_request():
    request = pb.Request(id=1, prepare=pb.Prepare(device="reference"))
    encode_model(chain("RELU"), None, request.prepare.model)
    return request


@contextmanager
def server_process(folder, faults):
    (folder / "faults.toml").write_text(faults)
    command = [sys.executable, "-m", "accelerator_server", "--faults", folder / "faults.toml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as p:
        try:
            yield p, p.stdout.readline().removeprefix("listening on ").strip()
        finally:
            p.kill()


def test_a_failure_strikes_the_second_run_and_all_is_recorded(accelerator):
    accelerator.refuse("ABS", "NEG")
    accelerator.fail("execute", "OP_FAILED", call=2)
    with strict(accelerator, allow_fp16=True) as npu:
        session = Session(tflite("RELU", "NEG", "ABS"), npu)
        assert [node.placement for node in session.plan.nodes] == ["device", "cpu", "cpu"]
        assert run(session) == RELU_OF_X
        with pytest.raises(DeviceError, match="OP_FAILED"):
            run(session)
    (prepare,), (first, second) = accelerator.calls("prepare"), accelerator.calls("execute")
    assert (prepare.ops, prepare.options["allow_fp16"]) == (["RELU"], True)
    assert first.model is prepare.model
    assert first.inputs[0].tolist() == X.tolist()
    assert [len(call.faults) for call in (first, second)] == [0, 1]
    assert accelerator.calls()[0].name == "info"


def test_a_fault_scripted_under_a_live_client_counts_from_then(accelerator):
    with strict(accelerator) as npu:
        session = Session(RELU, npu)
        assert run(session) == RELU_OF_X
        accelerator.corrupt(first=1)
        assert [run(session) == RELU_OF_X for _ in range(2)] == [False, True]
        accelerator.fail(call="execute", code="bad_data")
        with pytest.raises(DeviceError, match="BAD_DATA"):
            run(session)
        accelerator.heal()
        assert run(session) == RELU_OF_X


def test_an_op_that_fails_at_prepare_reaches_the_user_as_its_node(accelerator):
    accelerator.fail("prepare", op="ABS")
    with strict(accelerator) as npu, pytest.raises(DeviceError) as caught:
        Session(tflite("RELU", "ABS"), npu)
    assert caught.value.nodes == (1,)


@pytest.mark.parametrize(
    ("method", "keys"),
    [
        ("miscount", {}),
        ("miscount", {"by": 1}),
        *(("corrupt", {"what": what}) for what in ("shape", "dtype", "count")),
    ],
)
def test_malformed_answers_cross_the_wire(accelerator, method, keys):
    getattr(accelerator, method)(**keys)
    with strict(accelerator) as npu, pytest.raises(DeviceError, match="malformed"):
        run(Session(RELU, npu))


def test_a_hang_meets_the_client_s_deadline(accelerator):
    def has_hung():  # on a loaded machine, the deadline can pass before the device is reached
        with pytest.raises(DeviceError, match="MISSED_DEADLINE"):
            run(session)
        return any(call.faults for call in accelerator.calls("execute"))

    accelerator.hang("execute")
    with strict(accelerator, execute_timeout=0.05) as npu:
        session = Session(RELU, npu)
        eventually(has_hung)


@pytest.mark.parametrize("ending", ["heal", "crash"])
def test_a_hung_call_goes_on_when_healed_and_dies_in_a_crash(accelerator, ending):
    accelerator.hang("prepare")
    with bare_stub(accelerator.address) as stub, ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask, stub, prepare_request())
        eventually(lambda: any(call.faults for call in accelerator.calls()))
        assert not asking.done()
        getattr(accelerator, ending)()
        if ending == "heal":
            assert asking.result().HasField("prepared")
        else:
            assert asking.exception().code() == grpc.StatusCode.UNAVAILABLE


def test_a_drop_ends_one_stream_and_the_server_lives_on(accelerator):
    with strict(accelerator) as npu, bare_stub(accelerator.address) as stub:
        bystander = Session(RELU, npu)
        accelerator.drop("prepare", call=1)
        with pytest.raises(grpc.RpcError) as caught:
            ask(stub, prepare_request())
        assert code_of_status(caught.value.code()) == "DEAD_OBJECT"
        assert run(bystander) == RELU_OF_X
        assert len(accelerator.calls("prepare")) == 2
        assert ask(stub, prepare_request()).HasField("prepared")


def test_a_crash_looks_like_the_death_of_a_process(accelerator, tmp_path):
    def symptoms(address):
        with bare_stub(address) as stub, pytest.raises(grpc.RpcError) as during:
            ask(stub, prepare_request())
        return (
            during.value.code(),
            "Socket closed" in during.value.details() or "reset" in during.value.details(),
        )

    def afterwards(address):
        with bare_stub(address) as stub, pytest.raises(grpc.RpcError) as after:
            stub.ListDevices(pb.ListDevicesRequest(), timeout=30)
        return after.value.code(), "Connection refused" in after.value.details()

    dead = (grpc.StatusCode.UNAVAILABLE, True)
    with server_process(tmp_path, '[[fault]]\nkind="crash"\non="prepare"') as (process, address):
        assert symptoms(address) == dead
        assert process.wait(30) == -signal.SIGKILL
    accelerator.crash("prepare")
    assert symptoms(accelerator.address) == dead
    assert afterwards(accelerator.address) == dead


def test_a_server_s_own_start_does_not_use_up_a_fault_on_info(tmp_path):
    faults = '[[fault]]\nkind="fail"\non="info"\ncall=1'
    with server_process(tmp_path, faults) as (_, address), bare_stub(address) as stub:
        with pytest.raises(grpc.RpcError, match="scripted"):
            stub.ListDevices(pb.ListDevicesRequest(), timeout=30)
        assert len(stub.ListDevices(pb.ListDevicesRequest(), timeout=30).devices) == 1


@pytest.mark.parametrize("on", [None, "execute"])
def test_records_survive_a_crash_and_a_restart_keeps_the_address(accelerator, mocker, on):
    address, freed = accelerator.address, mocker.spy(accelerator.device.wrapped, "release")
    with strict(accelerator) as npu:
        session = Session(RELU, npu)
        accelerator.crash(on, call=1) if on else accelerator.crash()
        with pytest.raises(DeviceError, match="DEAD_OBJECT"):
            run(session)
    with pytest.raises(DeviceError, match="UNAVAILABLE_DEVICE"):
        Delegate(address)
    eventually(lambda: freed.called)
    assert accelerator.calls("release") == []  # a dead process makes no calls
    accelerator.restart()
    with Delegate(address, on_error="raise") as npu:
        assert run(Session(RELU, npu)) == RELU_OF_X
    assert [call.ops for call in accelerator.calls("prepare")] == [["RELU"]] * 2


def test_faults_outlast_a_restart(accelerator):
    accelerator.refuse("RELU")
    accelerator.restart()
    with strict(accelerator) as npu:
        assert not npu.plan(RELU).partitions


def test_faults_come_from_a_file_too(accelerator, tmp_path):
    (tmp_path / "f.toml").write_text('[[fault]]\nkind = "refuse"\nop = "RELU"')
    accelerator.load(tmp_path / "f.toml")
    assert not Session(RELU, Delegate(accelerator.device)).plan.partitions


@pytest.mark.accelerator("ethos-u55")
def test_the_marker_picks_the_profile(accelerator):
    with strict(accelerator) as npu:
        assert npu.plan(RELU).device == accelerator.device.info().name == "ethos-u55"


@pytest.mark.parametrize("accelerator", ["xnnpack"], indirect=True)
def test_so_does_a_parameter(accelerator):
    assert accelerator.device.info().name == "xnnpack"


def test_a_redirected_delegate_keeps_its_profile_and_gets_the_faults(accelerator, profile):
    accelerator.redirect()
    accelerator.refuse("RELU")
    elsewhere = accelerator.address + "-unused"
    for device, keys, name in [
        ("reference", {}, "reference"),
        ("nnapi-1.3", {}, "nnapi-1.3"),
        (profile("mine"), {}, "mine"),
        (SimulatedDevice("xnnpack"), {}, "xnnpack"),
        (elsewhere, {"device_name": "NNAPI-1.3"}, "nnapi-1.3"),
        (elsewhere, {"device_name": "their-own"}, "reference"),
    ]:
        with Delegate(device, **keys) as npu, Delegate(npu.address) as second:
            plan = npu.plan(RELU)
            assert plan.device == second.plan(RELU).device == name
            assert "scripted" in str(plan.nodes[0])
            assert (npu.address == accelerator.address) == (name == "reference")
    with pytest.raises(ConfigError, match='did you mean "ethos-u55"'):
        Delegate("ethos_u55")


def test_a_crash_takes_down_redirected_devices_too(accelerator):
    accelerator.redirect()
    Delegate("xnnpack").close()
    accelerator.crash()
    for name in ("xnnpack", "gpu-fp16"):
        with pytest.raises(DeviceError, match="UNAVAILABLE_DEVICE"):
            Delegate(name)
    accelerator.restart()
    for name in ("xnnpack", "gpu-fp16"):
        with Delegate(name) as npu:
            assert_delegated(npu.plan(RELU))


def test_a_redirection_reaches_other_threads_and_ends_with_its_block_or_its_fixture():
    def is_redirected():
        with ThreadPoolExecutor(1) as pool, pool.submit(Delegate, SimulatedDevice()).result() as d:
            return d.address is not None

    with Accelerator() as accelerator:
        with accelerator.redirect():
            assert is_redirected()
        assert not is_redirected()
        accelerator.redirect()
        assert is_redirected()
    assert not is_redirected()


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda a: a.fail("exec", "OP_FAILED"), 'fail: on: "exec" .* did you mean "execute"'),
        (lambda a: a.crash(call=2), "crash: on is missing"),
        (lambda a: a.refuse(), "refuse: op is missing"),
        (lambda a: a.calls("prepared"), 'calls: "prepared" .* did you mean "prepare"'),
        (lambda a: Accelerator(3), "not int"),
    ],
)
def test_a_slip_is_refused_at_once(accelerator, slip, message):
    with pytest.raises(ConfigError, match=message):
        slip(accelerator)


def test_nothing_is_left_behind_even_with_a_call_hanging():
    def rehearse():
        with ThreadPoolExecutor(1) as pool, Accelerator() as accelerator:
            accelerator.restart()
            accelerator.hang("info")
            pool.submit(Delegate, accelerator.address)
            eventually(lambda: any(call.faults for call in accelerator.calls()))
        return Path(accelerator.address.removeprefix("unix:")).parent

    rehearse()  # gRPC opens some descriptors once, for good
    threads, descriptors = set(threading.enumerate()), len(os.listdir("/dev/fd"))  # noqa: PTH208
    assert [rehearse().exists() for _ in range(3)] == [False] * 3
    eventually(lambda: threads >= set(threading.enumerate()))
    eventually(lambda: len(os.listdir("/dev/fd")) <= descriptors)  # noqa: PTH208
