"""Each limit refuses what passes it, takes what does not, and gives its room back."""

import inspect
import threading
from dataclasses import fields

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from accelerator_server.rpc import stream_handler
from accelerator_server.rpc.limits import Limits, make_limits, parse_limits
from accelerator_server.rpc.parsing import Unparsed, parse_request
from delegate import AcceleratorModel, ConfigError, Operand, Operation
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.ir.dims import symbol
from delegate.ops import OPS
from delegate.runtime import binding
from tests.server.samples import X, eventually, tensor, unary
from tests.server.talk import about, describe, run_of

FOR_GOOD, FOR_NOW = pb.RESOURCE_EXHAUSTED_PERSISTENT, pb.RESOURCE_EXHAUSTED_TRANSIENT
N = symbol("n")


def floats(*shape, value=1):
    return np.full(shape, value, np.float32)


def assert_refused(reply, code, words):
    assert reply.error.code == code, reply
    assert words in reply.error.message


def relu(*shape):
    return unary(OPS["RELU"](), tensor(*shape))


def outer_sum():
    """Small inputs and a small output, around a tensor of n by n."""
    axes = Operand.constant(np.array([1], np.int32))
    operands = (tensor(N, 1), tensor(1, N), tensor(N, N), axes, tensor(N))
    steps = (Operation(OPS["ADD"](), (0, 1), (2,)), Operation(OPS["SUM"](), (2, 3), (4,)))
    return AcceleratorModel(operands, steps, (0, 1), (4,))


@pytest.fixture
def allocate(mocker):
    return mocker.spy(binding, "allocate")


@pytest.mark.parametrize(
    ("key", "needed"),
    [("operands", 4), ("operations", 2), ("tensor_bytes", 16), ("model_bytes", 16)],
)
def test_a_model_past_a_limit_never_reaches_the_device(start, connect, device, key, needed):
    talk = connect(start(limits={key: needed - 1}))
    assert_refused(talk.call(query=about()), FOR_GOOD, f"({key})")
    assert_refused(talk.call(prepare=about()), FOR_GOOD, f"({key})")
    assert {call[0] for call in device.method_calls} == {"info"}
    talk = connect(start(limits={key: needed}))
    assert talk.call(execute=run_of(talk.prepare())).HasField("executed")


def test_a_shared_weight_counts_for_each_use(start, connect):
    operands = (tensor(4), Operand.constant(X), tensor(4), tensor(4))
    steps = (Operation(OPS["ADD"](), (0, 1), (2,)), Operation(OPS["ADD"](), (2, 1), (3,)))
    model = describe(AcceleratorModel(operands, steps, (0,), (3,)))
    assert_refused(connect(start(limits={"model_bytes": 31})).call(query=model), FOR_GOOD, "32")


@pytest.mark.parametrize("key", ["tensor_bytes", "arena_bytes", "total_arena_bytes"])
def test_shapes_that_need_too_much_are_refused_before_allocating(start, connect, allocate, key):
    talk = connect(start(limits={key: 100_000}))
    handle = talk.prepare(outer_sum())
    reply = talk.call(execute=run_of(handle, floats(5000, 1), floats(1, 5000)))
    assert_refused(reply, FOR_GOOD, "limit of 100,000")
    assert max(call.args[0] for call in allocate.call_args_list) <= 100_000
    assert talk.call(execute=run_of(handle, floats(50, 1), floats(1, 50))).HasField("executed")


@pytest.mark.parametrize("folded", [False, True])
def test_a_shape_that_comes_from_data_is_limited_too(start, connect, allocate, folded):
    sizes = np.array([10**7], np.int32)
    shape = Operand.constant(sizes) if folded else tensor(1, dtype="int32")
    operands = (shape, Operand.constant(floats()), tensor(N))
    fill = Operation(OPS["FILL"](), (1, 0), (2,))
    model = AcceleratorModel(operands, (fill,), () if folded else (0,), (2,))
    talk = connect(start(limits={"tensor_bytes": 1000}))
    reply = talk.call(prepare=describe(model))
    if not folded:
        reply = talk.call(execute=run_of(reply.prepared.handle, sizes))
    assert_refused(reply, FOR_GOOD, "limit of 1,000")
    assert max(call.args[0] for call in allocate.call_args_list) <= 1000


def test_working_memory_is_shared_out_and_comes_back(start, connect):
    server = start(limits={"total_arena_bytes": 600_000})
    first, second, model = connect(server), connect(server), relu(100_000)
    handle = first.prepare(model)
    assert_refused(second.call(prepare=describe(model)), FOR_NOW, "for all models")
    first.call(release={"handle": handle})
    assert second.call(prepare=describe(model)).HasField("prepared")


def test_an_arena_can_grow_to_the_whole_budget(start, connect):
    talk = connect(start(limits={"total_arena_bytes": 600_000}))
    handle = talk.prepare(relu(N))
    for size in (100_000, 140_000):
        assert talk.call(execute=run_of(handle, floats(size))).HasField("executed")


def test_inputs_and_results_are_limited(start, connect, device):
    talk = connect(start(limits={"tensor_bytes": 4000, "message_bytes": 10_000}))
    model = relu(N)
    handle = talk.prepare(AcceleratorModel(model.operands, model.operations, (0,), (1, 1, 1)))
    assert_refused(talk.call(execute=run_of(handle, floats(1001))), FOR_GOOD, "(tensor_bytes)")
    device.execute.assert_not_called()
    assert_refused(talk.call(execute=run_of(handle, floats(1000))), FOR_GOOD, "(message_bytes)")
    assert talk.call(execute=run_of(handle, floats(500))).HasField("executed")


def test_a_message_past_the_limit_ends_only_its_stream(start, connect):
    server = start(limits={"message_bytes": 10_000})
    other = connect(server)
    handle = other.prepare()
    for _ in range(10):  # the status must never lose a race with an orderly end
        with pytest.raises(grpc.RpcError) as caught:
            connect(server).upload(floats(5000))
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert other.call(execute=run_of(handle)).HasField("executed")


def test_structure_is_limited_apart_from_data(start, connect):
    talk = connect(start(limits={"structure_bytes": 1000}))
    assert talk.upload(floats(5000)).HasField("done")
    assert talk.call(execute=run_of(talk.prepare(relu(N)), floats(5000))).HasField("executed")
    for call in (
        {"query": {"model": {"operands": [{}] * 600}}},
        {"execute": {"inputs": [{}] * 600}},
    ):
        reply = talk.call(id=300, **call)
        assert_refused(reply, FOR_GOOD, "(structure_bytes)")
        assert reply.id == 300


@given(st.integers(0, 10**6), st.binary(max_size=4))
def test_the_scan_of_a_damaged_request_agrees_with_protobuf(position, patch):
    data = bytearray(
        pb.Request(id=9, timeout_seconds=1, execute=run_of(1, X, X)).SerializeToString()
    )
    position %= len(data)
    data[position : position + len(patch)] = patch
    try:
        parsed = parse_request(Limits(structure_bytes=40), bytes(data))
    except DecodeError:
        assert patch
    else:
        assert (patch and isinstance(parsed, Unparsed)) or parsed == pb.Request.FromString(
            bytes(data)
        )


@pytest.mark.parametrize("key", ["models", "total_models"])
def test_prepared_models(start, connect, device, key):
    server = start(limits={key: 1})
    talk, other = connect(server), connect(server)
    device.prepare.side_effect = MemoryError
    assert talk.call(prepare=about()).error.code == pb.OUT_OF_MEMORY  # which takes no place
    device.prepare.side_effect = None
    handle = talk.prepare()
    assert_refused(talk.call(prepare=about()), FOR_NOW, f"({key})")
    assert other.call(prepare=about()).HasField("prepared") == (key == "models")
    talk.call(release={"handle": handle})
    assert talk.call(prepare=about()).HasField("prepared")


def test_constants_are_refused_before_they_are_sent(start, connect):
    talk = connect(start(limits={"constant_bytes": 5000}))
    assert_refused(talk.call(query=about(floats(2000))), FOR_GOOD, "(constant_bytes)")
    first_chunk = pb.Upload(sha256=bytes(32), total_size=5001, data=b"a")
    assert_refused(talk.call(upload=first_chunk), FOR_GOOD, "(constant_bytes)")


def test_unfinished_and_tiny_constants_are_not_free(start, connect):
    talk = connect(start(limits={"constant_bytes": 1024}))
    replies = [talk.call(upload={"sha256": bytes([i]) * 32, "total_size": 1}) for i in range(5)]
    assert [reply.error.code for reply in replies] == [0, 0, 0, 0, FOR_GOOD]


def test_constants_that_nothing_uses_make_room(start, connect):
    talk = connect(start(limits={"constant_bytes": 5000}))
    for value in range(3):
        addend = floats(1000, value=value)
        assert talk.call(prepare=about(addend)).HasField("missing")
        assert talk.upload(addend).HasField("done")
        handle = talk.call(prepare=about(addend)).prepared.handle
        assert_refused(talk.upload(floats(1000, value=9)), FOR_GOOD, "(constant_bytes)")
        talk.call(release={"handle": handle})


def test_a_full_store_tells_nothing_of_another_clients_constants(start, connect):
    server = start(limits={"total_constant_bytes": 5000})
    owner, other = connect(server), connect(server)
    held, unknown = floats(1000), floats(1000, value=2)
    assert owner.upload(held).HasField("done")
    assert other.upload(held) == other.upload(unknown)
    assert_refused(other.upload(held), FOR_NOW, "(total_constant_bytes)")
    assert other.call(query=about(held)).HasField("missing")
    owner.close()
    assert eventually(lambda: other.upload(held).HasField("done"))


def test_clients(start, connect):
    server = start(limits={"clients": 1})
    first = connect(server)
    first.sync()
    assert connect(server).replies.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    first.close()

    def admitted():
        talk = connect(server)
        talk.outbox.put(None)
        return talk.replies.code() == grpc.StatusCode.OK

    assert eventually(admitted)


@pytest.mark.parametrize("limit", [{"queue": 1}, {"requests": 2}, {"queue_bytes": 1000}])
def test_a_full_queue_refuses_at_once_but_lets_a_release_through(start, connect, gate, limit):
    talk = connect(start(limits={"workers": 1, **limit}))
    handle, spare = talk.prepare(relu(N)), talk.prepare()
    talk.send(id=1, execute=run_of(handle))
    assert gate.entered()
    talk.send(id=2, execute=run_of(handle, floats(200)))
    assert_refused(talk.call(id=3, execute=run_of(handle, floats(200))), FOR_NOW, f"({min(limit)})")
    assert talk.call(release={"handle": spare}).HasField("done")
    gate.open()
    assert [next(talk.replies).HasField("executed") for _ in range(2)] == [True, True]


def test_a_client_that_never_reads_is_bounded_and_then_dropped(start, connect, scrape, monkeypatch):
    monkeypatch.setattr(stream_handler, "_MOST_UNSENT_REPLIES", 40)
    server = start(limits={"unread_bytes": 2**21, "workers": 1, "requests": 8}, metrics=0)
    talk = connect(server, options=[("grpc.http2.bdp_probe", 0)])  # a window that does not grow
    handle, threads = talk.prepare(outer_sum()), threading.active_count()
    call = run_of(handle, floats(500, 1), floats(1, 500))
    call.capture.append(2)  # a megabyte

    def answered(code=""):
        counts = scrape(server.metrics_url).items()
        return sum(
            n for k, n in counts if k.startswith(f'requests_total{{call="execute",code="{code}')
        )

    for sent in range(1, 21):
        talk.send(execute=call)
        assert eventually(lambda sent=sent: answered() == sent)
    assert answered("NO_ERROR") < 10
    for _ in range(500):
        talk.send(execute=call)
    assert eventually(lambda: answered() >= 40)
    other = connect(server)
    assert other.call(execute=run_of(other.prepare())).HasField("executed")
    assert answered() < 60
    assert threading.active_count() < threads + 20
    server._service._end_idle(float("inf"))
    assert eventually(lambda: scrape(server.metrics_url)["clients"] == 0)
    assert scrape(server.metrics_url)['streams_ended_total{reason="unread"}'] == 1


def test_limits_as_people_write_them():
    limits = make_limits(parse_limits(["queue=1", "Tensor-Bytes = 1e6", "QUEUE=1_000"]))
    assert limits == Limits(queue=1000, tensor_bytes=10**6)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("client=1", 'did you mean "clients"'),
        ("clients", "write KEY=N"),
        ("clients=0", "whole number from 1"),
        ("clients=1.5", "whole number from 1"),
        ("idle_seconds=nan", "number from 0"),
        ("idle_seconds=inf", "number from 0"),
        ("message_bytes=3e9", "to 1,140,850,688"),
    ],
)
def test_a_wrong_limit(setting, words):
    with pytest.raises(ConfigError, match=words):
        make_limits(parse_limits([setting]))


def test_the_reference_states_every_limit():
    page = inspect.getmodule(Limits).__doc__
    for field in fields(Limits):
        value = field.default
        spellings = [f"{value:,}", f"{value / 2**20:,g} MiB", f"{value / 2**30:g} GiB"]
        assert any(f"- `{field.name}` (default: {text})" in page for text in spellings), field.name
