"""The service as a client in another language sees it: raw messages on a real stream."""

import hashlib
import threading

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from accelerator_server.rpc import constants
from delegate.device.wire.generated import accelerator_pb2 as pb
from tests.server.samples import eventually
from tests.server.talk import about, run_of

SERVICE = "npu_delegate.v1.Accelerator"
WRONG = bytes(32)


@pytest.fixture
def server(start):
    return start(limits={"workers": 2})


@pytest.fixture
def channel(server, dial):
    return dial(server.address)


@pytest.fixture
def talk(server, connect):
    return connect(server)


@pytest.mark.parametrize("name", ["", SERVICE])
def test_health(channel, name):
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
    assert reply.status == reply.SERVING


def test_reflection(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
    (described,) = database.FindFileContainingSymbol(SERVICE).service
    assert {"ListDevices", "Connect"} <= {method.name for method in described.method}


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda m: m.operations.reverse(), "read before it is written"),
        (lambda m: m.operations[0].inputs.append(-2), "operand -2"),
        (lambda m: m.outputs.append(99), "operand 99"),
        (lambda m: m.operands[0].ClearField("dtype"), "operand 0: 0 is not a data type"),
        (lambda m: setattr(m.operands[1], "data", b"123"), "operand 1: 3 bytes"),
        (lambda m: m.operands[0].quantization.scales.append(1), "1 scales do not match"),
        (lambda m: m.operands[0].planned_shape.extend([1, 2]), "planned shape"),
        (lambda m: m.operands[3].shape.add(size=2), "declared as [4, 2]"),
        (lambda m: m.operands[1].shape.add(symbol="n"), "operand 1"),
    ],
)
def test_an_invalid_model_never_reaches_the_device(talk, device, edit, words):
    call = about()
    edit(call["model"])
    for error in (talk.call(query=call).error, talk.call(prepare=call).error):
        assert error.code == pb.BAD_DATA
        assert words in error.message
    device.supported_operations.assert_not_called()
    device.prepare.assert_not_called()


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda op: setattr(op, "op", "WARP\x1b"), r"WARP\x1b is not an op"),
        (lambda op: setattr(op.attributes["tilt"], "flag", True), 'no attribute "tilt"'),
        (lambda op: setattr(op.attributes["activation"], "text", "WARP"), "not understood"),
        (lambda op: setattr(op.attributes["activation"], "integer", 1), "not understood"),
        (lambda op: op.attributes["activation"].Clear(), "not understood"),
        (lambda op: op.inputs.pop(), "there is no ADD from (float32)"),
    ],
)
def test_what_is_not_understood_is_refused(talk, edit, words):
    call = about()
    edit(call["model"].operations[0])
    add, relu = talk.call(query=call).verdicts.verdicts
    assert words in add.reasons[0].message
    assert not relu.reasons
    assert talk.call(prepare=call).error.operations == [0]


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({}, pb.BAD_DATA),
        ({"query": {"device": "other"}}, pb.UNAVAILABLE_DEVICE),
        ({"execute": {"handle": 1}}, pb.BAD_STATE),
        ({"upload": {"sha256": b"short", "total_size": 1, "data": b"a"}}, pb.BAD_DATA),
        ({"upload": {"sha256": WRONG, "total_size": 1, "data": b"a"}}, pb.BAD_DATA),
        ({"query": {"device": "reference", "options": {"priority": "top"}}}, pb.BAD_DATA),
        ({"upload": {"sha256": WRONG, "total_size": 9, "offset": 4, "data": b"a"}}, pb.BAD_DATA),
        ({"upload": {"sha256": WRONG, "total_size": 1, "data": b"ab"}}, pb.BAD_DATA),
        ({"upload": {"total_size": 2**40, "data": b"a"}}, pb.RESOURCE_EXHAUSTED_PERSISTENT),
    ],
)
def test_the_stream_goes_on_after_a_bad_request(talk, fields, code):
    reply = talk.call(id=7, **fields)
    assert (reply.id, reply.error.code) == (7, code)
    assert len(talk.call(query=about()).verdicts.verdicts) == 2


def test_a_stream_owns_its_models_and_constants(server, connect, talk, device):
    addend, other = np.ones(1000, np.float32), connect(server)
    missing = [hashlib.sha256(addend.tobytes()).digest()]
    assert other.call(prepare=about(addend)).missing.sha256 == missing
    assert other.upload(addend).HasField("done")
    handle = other.call(prepare=about(addend)).prepared.handle
    assert talk.call(execute=run_of(handle)).error.code == pb.BAD_STATE
    assert talk.call(query=about(addend)).missing.sha256 == missing
    device.release.assert_not_called()
    other.replies.cancel()
    other.outbox.put(None)
    assert eventually(lambda: device.release.call_count == 1)


def test_only_constants_that_nothing_uses_are_dropped(talk, monkeypatch):
    monkeypatch.setattr(constants, "_SPARE_BYTES", 0)
    held, spare = np.ones(1000, np.float32), np.zeros(1000, np.float32)
    talk.upload(held)
    talk.upload(spare)
    assert talk.call(prepare=about(held)).HasField("prepared")
    assert talk.call(query=about(spare)).HasField("verdicts")
    talk.call(query=about())
    assert talk.call(query=about(held)).HasField("verdicts")
    assert talk.call(query=about(spare)).HasField("missing")


def test_replies_overtake_and_requests_that_nobody_awaits_are_not_run(talk, device):
    handle = talk.call(prepare=about()).prepared.handle
    gate, entered = threading.Event(), threading.Semaphore(0)

    def stall(*_, **options):
        entered.release()
        gate.wait(60)
        raise MemoryError

    device.execute.side_effect = stall
    talk.send(id=1, execute=run_of(handle))
    assert entered.acquire(timeout=60)
    assert talk.call(id=2, query=about()).id == 2
    talk.send(id=3, execute=run_of(handle))
    assert entered.acquire(timeout=60)  # now the server is full
    talk.send(id=4, execute=run_of(handle))
    talk.send(id=5, execute=run_of(handle), timeout_seconds=1e-9)
    talk.send(cancel=pb.Cancel(request_id=4))
    replies = [next(talk.replies) for _ in range(2)]
    gate.set()
    replies += [next(talk.replies) for _ in range(2)]
    assert {reply.id: reply.error.code for reply in replies} == {
        1: pb.OUT_OF_MEMORY,
        3: pb.OUT_OF_MEMORY,
        4: pb.INCOMPLETE,
        5: pb.MISSED_DEADLINE_TRANSIENT,
    }
    assert device.execute.call_count == 2
