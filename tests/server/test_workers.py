"""A server with workers runs models in other processes, and outlives one that dies."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from accelerator_server.pool import PooledDevice
from accelerator_server.rpc.limits import make_limits
from delegate import Delegate, FallbackWarning, InputError, Session
from tests.session.test_run_many import gather


@pytest.mark.slow
def test_runs_are_spread_and_a_dead_worker_costs_one_run():
    before, x = set(multiprocessing.active_children()), np.array([4], np.int32)
    with (
        serve(PooledDevice(SimulatedDevice, 2, make_limits({}))) as server,
        Delegate(server.address) as npu,
    ):
        sessions = [Session(gather(), npu) for _ in range(2)]
        with ThreadPoolExecutor(2) as threads:
            totals = threads.map(lambda s: sum(y["y"][0] for y in s.run_many([x] * 200)), sessions)
            assert list(totals) == [800, 800]
        with pytest.raises(InputError, match="GATHER"):
            sessions[0].run(x + 9)
        workers = set(multiprocessing.active_children()) - before
        assert len(workers) == 2
        for worker in workers:
            worker.kill()
        with pytest.warns(FallbackWarning, match="a worker crashed"):
            assert [sessions[0].run(x)["y"][0] for _ in range(5)] == [4] * 5
        assert len(sessions[0].fallbacks) <= 2
