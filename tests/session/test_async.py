"""`run_async`, and the timeout of a single run."""

import asyncio
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import ConfigError, Delegate, DelegateError, DeviceError, InputError, Session
from delegate.testing import ModelBuilder
from tests.ops.cases.control import running_sum
from tests.server.samples import X, eventually, relu_file
from tests.support.processes import server

pytestmark = pytest.mark.filterwarnings("ignore::delegate.FallbackWarning")
ONE = np.ones(2, np.float32)


def summing():
    """Its sum starts at 1."""
    builder = ModelBuilder()
    return builder.build(running_sum(builder, builder.input("x", [2]))[1])


def first(results):
    return next(iter(results.values()))[0]


class Stalling(SimulatedDevice):
    """While `stalls` is set, a run goes on until nobody waits for it."""

    def __init__(self):
        super().__init__()
        self.stalls, self.stalled, self.given_up = True, 0, 0

    def execute(self, handle, inputs, **options):
        if self.stalls:
            self.stalled += 1
            if eventually(options["abandoned"]):
                self.given_up += 1
        return super().execute(handle, inputs, **options)


@pytest.fixture
def stalling():
    """The device, and a Delegate that reaches it through gRPC."""
    device = Stalling()
    with serve(device) as served, Delegate(served.address, on_error="raise") as npu:
        yield device, npu


async def until(condition):
    assert await asyncio.to_thread(eventually, condition)


def test_it_gives_what_run_gives(npu):
    async def main():
        return await asyncio.gather(*(session.run_async(X * i) for i in range(20)))

    with Session(relu_file(), npu) as session:
        np.testing.assert_equal(asyncio.run(main()), [{"y": X.clip(0) * i} for i in range(20)])
        with pytest.raises(InputError, match="float64"):
            asyncio.run(session.run_async(X.astype(float)))
    with pytest.raises(DelegateError, match="closed"):
        asyncio.run(session.run_async(X))


def test_runs_of_a_model_with_state_keep_the_order_of_their_calls(npu):
    async def main():
        return await asyncio.gather(*(session.run_async(ONE * i) for i in range(30)))

    with Session(summing(), npu) as session:
        assert list(map(first, asyncio.run(main()))) == list(1 + np.arange(30).cumsum())


def test_threads_and_event_loops_share_the_state(npu):
    async def ten():
        return await asyncio.gather(*(session.run_async(ONE) for _ in range(10)))

    async def main():
        in_threads = (asyncio.to_thread(session.run, ONE) for _ in range(20))
        here, there, *others = await asyncio.gather(
            ten(), asyncio.to_thread(asyncio.run, ten()), *in_threads
        )
        return here + there + others

    with Session(summing(), npu) as session:
        assert sorted(map(first, asyncio.run(main()))) == list(range(2, 42))


def test_cancelling_stops_the_call_on_the_server_and_commits_nothing(stalling):
    device, npu = stalling

    async def main():
        task = asyncio.create_task(session.run_async(ONE * 100))
        await until(lambda: device.stalled)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await until(lambda: device.given_up)
        device.stalls = False
        return await session.run_async(ONE)

    with Session(summing(), npu) as session:
        assert first(asyncio.run(main())) == 2
        assert not session.fallbacks


def test_requests_that_timed_out_hold_no_thread(stalling):
    device, npu = stalling

    async def main():
        for _ in range(2):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(session.run_async(X), 0.2)
        await until(lambda: device.given_up == device.stalled)
        device.stalls = False
        return await session.run_async(X)

    with Session(relu_file(), npu) as session:
        assert asyncio.run(main())["y"].tolist() == X.clip(0).tolist()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_is_for_one_run(accelerator, is_async):
    def run(session):
        if is_async:
            return asyncio.run(session.run_async(ONE, timeout=0.2))
        return session.run(ONE, timeout=0.2)

    accelerator.hang("execute")
    with Delegate(accelerator.address, on_error="raise") as npu:
        raising = Session(summing(), npu)
        with pytest.raises(DeviceError, match="MISSED_DEADLINE_TRANSIENT"):
            run(raising)
        with Delegate(accelerator.address) as forgiving:
            session = Session(summing(), forgiving)
            assert first(run(session)) == 2
            assert {event.code for event in session.fallbacks} == {"MISSED_DEADLINE_TRANSIENT"}
        accelerator.heal()
        accelerator.delay("execute", 0.3)
        assert first(raising.run(ONE)) == 2


def test_waiting_for_a_turn_counts_towards_the_timeout(stalling):
    device, npu = stalling

    async def main():
        stalled = asyncio.create_task(session.run_async(ONE))
        await until(lambda: device.stalled)
        with pytest.raises(DeviceError, match="earlier runs have kept the model's state"):
            await session.run_async(ONE, timeout=0.05)
        with pytest.raises(DeviceError, match="earlier runs have kept the model's state"):
            await asyncio.to_thread(session.run, ONE, timeout=0.05)
        stalled.cancel()

    with Session(summing(), npu) as session:
        asyncio.run(main())


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "1", True])
def test_a_bad_timeout_is_named(timeout):
    with pytest.raises(ConfigError, match="timeout must be"):
        Session(relu_file()).run(X, timeout=timeout)


@pytest.mark.parametrize("timeout", [float("inf"), 1e300, np.float32(30)])
def test_any_number_above_0_is_a_timeout(npu, timeout):
    with Session(summing(), npu) as session:
        assert first(session.run(ONE, timeout=timeout)) == 2
        assert first(asyncio.run(session.run_async(ONE, timeout=timeout))) == 3


async def storm(session, inputs, kill):
    """Starts all the runs at once, cancels a tenth, and kills the server in the middle.

    Gives the results by position.
    """
    tasks = [asyncio.create_task(session.run_async(x)) for x in inputs]
    await asyncio.sleep(0)
    for waiting in tasks[5::20]:
        waiting.cancel()
    results = {}
    for position, task in enumerate(tasks):
        if position % 20 == 15:
            await asyncio.sleep(0)  # with state, it now has its turn
            task.cancel()
        if position == len(tasks) // 10:
            kill()
        with suppress(asyncio.CancelledError):
            results[position] = await task
    return results


def in_use():
    return threading.active_count(), len(list(Path("/proc/self/fd").iterdir()))


@pytest.mark.parametrize("has_state", [False, True])
def test_200_runs_with_cancellations_and_a_killed_server(npu, has_state):
    """`npu` has started gRPC's own threads, which last."""
    before = in_use()
    inputs = [ONE * i for i in range(200)]
    with server() as (address, pid), Delegate(address) as own:
        with Session(summing() if has_state else relu_file((2,)), own) as session:
            results = asyncio.run(storm(session, inputs, lambda: os.kill(pid, signal.SIGKILL)))
            last = session.run(ONE)
        assert session.fallbacks
    assert 180 <= len(results) <= 190  # a run may end before it is cancelled
    wanted = 1 + np.cumsum([*results, 1]) if has_state else [*results, 1]
    assert list(map(first, [*results.values(), last])) == list(wanted)
    assert eventually(lambda: all(np.less_equal(in_use(), before)))
