"""Large tensors cross the wire in pieces, and are read where they arrive."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, DeviceError, Session
from delegate.device.client import stream
from delegate.device.wire import pieces
from delegate.device.wire.generated import accelerator_pb2 as pb
from delegate.runtime import binding
from delegate.testing import ModelBuilder
from tests.rules.random_graphs import RUNS, RandomGraph
from tests.runtime.test_program import compiled

COUNT = 1_400_003  # 5.3 MiB, and no whole number of pieces
A, B = np.random.default_rng(0).normal(size=(2, COUNT)).astype("f")


def two_results():
    builder = ModelBuilder()
    a, small, b = builder.input("a", [COUNT]), builder.input("s", [1]), builder.input("b", [COUNT])
    total = builder.op("SUB", a, b, name="y")
    return builder.build(
        total, builder.op("NEG", small, name="t"), builder.op("NEG", total, name="z")
    )


def check(session, a, b):
    got = session.run([a, np.float32([2]), b])
    np.testing.assert_equal(got, {"y": a - b, "t": [-2], "z": b - a})
    assert all(x.flags.writeable for x in got.values())
    assert not np.shares_memory(got["y"], got["z"])


@pytest.fixture
def sent(mocker):
    """Gives the numbers of tensors that have come in pieces, to the server and to the client."""
    add = mocker.spy(pieces.PieceJoiner, "add")

    def counts():
        joiners = [call.args[0] for call in add.call_args_list if call.args[2].total_size]
        return [joiners.count(each) for each in dict.fromkeys(joiners)]

    return counts


def test_inputs_and_outputs_go_in_pieces(accelerator, sent):
    with Delegate(accelerator.address, require_full=True) as npu:
        session = Session(two_results(), npu)
        check(session, A, B[::-1])
    assert sent() == [2, 2]


def test_a_server_that_does_not_take_pieces_gets_and_sends_none(accelerator, sent, mocker):
    reply = pb.ListDevicesReply
    mocker.patch.object(pb, "ListDevicesReply", lambda devices, **_: reply(devices=devices))
    pb.ListDevicesReply.FromString = reply.FromString
    with Delegate(accelerator.address, require_full=True) as npu:
        check(Session(two_results(), npu), A, B)
    assert sent() == []


def test_the_pieces_of_concurrent_runs_keep_apart(npu):
    with Session(two_results(), npu) as session, ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(lambda i: check(session, A + i, B * i), range(8)))) == 8


def test_a_run_that_is_cancelled_between_its_pieces_leaves_the_stream_sound(accelerator, mocker):
    async def main():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()

        def interrupted(arrays):
            first, *others = pieces.pieces_of(arrays)
            yield first
            loop.call_soon_threadsafe(task.cancel)
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01), loop).result()
            yield from others

        mocker.patch.object(stream, "pieces_of", interrupted)
        with pytest.raises(asyncio.CancelledError):
            await session.run_async([A, A[:1], B])
        mocker.stopall()
        await asyncio.to_thread(check, session, B, A)

    with Delegate(accelerator.address, require_full=True) as npu:
        session = Session(two_results(), npu)
        asyncio.run(main())
    assert len(accelerator.calls("execute")) == 1


def test_pieces_count_against_the_limit_on_a_message():
    with (
        serve(SimulatedDevice(), limits={"message_bytes": 2**23}) as served,
        Delegate(served.address, require_full=True) as npu,
        pytest.raises(DeviceError, match=r"bytes of inputs are above .* \(message_bytes\)"),
    ):
        check(Session(two_results(), npu), A, B)


FAULTS = {
    "the last is missing": lambda whole: whole[:-1],
    "the first is missing": lambda whole: whole[1:],
    "one is missing between": lambda whole: whole[:2] + whole[3:],
    "one comes twice": lambda whole: whole + whole[-1:],
    "all are missing": lambda whole: [],
    "a tensor is tiny": lambda whole: [pb.Piece(total_size=1, data=b"a"), *whole],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_malformed_pieces_fail_that_run_alone(npu, fault, mocker):
    with Session(two_results(), npu) as session:
        spoiled = FAULTS[fault](list(pieces.pieces_of([A, B])))
        mocker.patch.object(stream, "pieces_of", return_value=spoiled)
        with pytest.raises(DeviceError, match="the pieces of a tensor have not all come"):
            check(session, A, B)
        mocker.stopall()
        check(session, A, B)


def test_large_inputs_are_not_copied_and_never_written(mocker):
    store, a, b = mocker.spy(binding, "store"), A.copy(), B.copy()
    check(Session(two_results()), a, b)
    assert [call.args[1].size for call in store.call_args_list] == [1]
    np.testing.assert_equal([a, b], [A, B])


@pytest.mark.parametrize("seed", range(40))
def test_any_graph_gives_the_same_with_its_edges_outside_the_arena(seed, monkeypatch):
    monkeypatch.setattr(binding, "_LEAST_LARGE_BYTES", 0)
    monkeypatch.setattr(binding, "_BYTES_FOR_AN_OPERATION", 0)
    run_and_compare, _ = compiled(RandomGraph(seed))
    assert [run_and_compare(run) for run in [*range(RUNS), 0]]
