"""The contract suite, and what our devices promise beyond it, in process and through gRPC."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import AcceleratorModel, Device, DeviceError, Operand, Operation
from delegate.device.client.remote import Connection, RemoteDevice
from delegate.ops import OPS
from delegate.ops.base import UnknownOp
from delegate.testing.contract.device_checks import DEVICE_CHECKS
from delegate.testing.contract.subject import DeviceUnderTest
from tests.server.samples import X, add_then_relu, tensor, unary

MODEL = add_then_relu()
ADD, RELU = MODEL.operations


@pytest.fixture(params=["simulated", "grpc"])
def device(request, profile):
    simulated = SimulatedDevice(profile(without=["TANH"], max_rank=3, max_working_bytes=2**26))
    if request.param == "simulated":
        yield simulated
        return
    with serve(simulated) as server, closing(Connection(server.address)) as connection:
        yield RemoteDevice(connection)


def failure(call, *arguments, **options):
    with pytest.raises(DeviceError) as caught:
        call(*arguments, **options)
    return caught.value


def with_operand(index, operand):
    return replace(MODEL, operands=(*MODEL.operands[:index], operand, *MODEL.operands[index + 1 :]))


@pytest.mark.parametrize("check", DEVICE_CHECKS, ids=lambda check: check.__name__)
def test_contract(device, check):
    check(DeviceUnderTest(device))


def test_info(device):
    assert isinstance(device, Device)
    assert (device.info().name, device.info().dynamic_shapes) == ("small", True)
    assert "rank: at most 3" in device.info().limits


def test_each_operation_gets_a_verdict_with_every_reason(device):
    operations = (Operation(OPS["RELU"](), (0,), (1,)), Operation(OPS["TANH"](), (1,), (2,)))
    for shape, wanted in [((4,), [[], ["op"]]), ((1, 1, 1, 4), [["rank"], ["op", "rank"]])]:
        model = AcceleratorModel((tensor(*shape),) * 3, operations, (0,), (2,))
        verdicts = device.supported_operations(model)
        assert [[reason.code for reason in v.reasons] for v in verdicts] == wanted


def test_a_refused_operation_is_not_prepared(device):
    model = replace(MODEL, operations=(ADD, replace(RELU, definition=OPS["TANH"]())))
    error = failure(device.prepare, model)
    assert (error.code, error.operations) == ("BAD_DATA", (1,))
    assert "small has no TANH" in error.message


def test_an_unknown_op_is_refused(device):
    model = unary(UnknownOp(unknown_name="WARP", problem="WARP is new"), tensor(4))
    ((reason,),) = (verdict.reasons for verdict in device.supported_operations(model))
    assert (reason.code, reason.message[:4]) == ("no_kernel", "WARP")
    assert failure(device.prepare, model).operations == (0,)


def test_a_model_that_does_not_fit(device):
    model = unary(OPS["RELU"](), tensor(2**26))
    assert failure(device.supported_operations, model).code == "OUT_OF_MEMORY"
    assert failure(device.prepare, model).code == "OUT_OF_MEMORY"


@pytest.mark.parametrize("handle", [12345, None])
def test_a_handle_that_was_never_given(device, handle):
    assert failure(device.execute, handle, [X]).code == "BAD_STATE"
    assert failure(device.release, handle).code == "BAD_STATE"


@pytest.mark.parametrize(
    ("inputs", "capture"),
    [
        ([X.astype(">f4")], []),
        ([X.astype(str)], []),
        ([X], [4]),
        ([X], [-1]),
    ],
)
def test_a_bad_run_fails_alone(device, inputs, capture):
    handle = device.prepare(MODEL)
    assert failure(device.execute, handle, inputs, capture=capture).code == "BAD_DATA"
    assert device.execute(handle, [X]).outputs[0].tolist() == [0, 0, 1.5, 3]


INVALID = {
    "negative index": replace(MODEL, outputs=(-1,)),
    "negative dim": with_operand(0, tensor(-4)),
    "no broadcast": with_operand(0, tensor(3)),
    "short data": with_operand(1, Operand(tensor(4).type, X[:3])),
    "data of another type": with_operand(1, Operand(tensor(4).type, X.astype("int32"))),
    "not a tensor type": with_operand(0, tensor(4, dtype="U1")),
}


@pytest.mark.parametrize("model", INVALID.values(), ids=INVALID)
def test_invalid_models_are_refused(device, model):
    assert failure(device.supported_operations, model).code == "BAD_DATA"
    assert failure(device.prepare, model).code == "BAD_DATA"


def test_a_vast_tensor_is_refused_before_it_is_allocated(device):
    error = failure(device.prepare, unary(OPS["RELU"](), tensor(2**20, 2**20)))
    assert error.code == "RESOURCE_EXHAUSTED_PERSISTENT"


def test_threads_upload_one_constant_at_once(device):
    addend = np.arange(600_000, dtype=np.float32)  # several chunks, which all upload at once
    shared = device.prepare(MODEL)

    def work(number):
        own = device.prepare(add_then_relu(addend))
        (y,) = device.execute(own, [addend * 0 + number]).outputs
        device.release(own)
        np.testing.assert_array_equal(y, addend + number)
        return [device.execute(shared, [X * 0 + number]).outputs[0][0] for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[number + 1] * 20 for number in range(8)]
