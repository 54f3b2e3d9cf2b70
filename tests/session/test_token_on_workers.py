"""A token reaches local worker processes, and is in no task that a scheduler could see."""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from distributed import Client, LocalCluster

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, DeviceError, evaluate
from tests.reports.test_evaluate import PAIRS, classifier

TOKEN = "s3cr3t-t0ken"


class Cluster(ThreadPoolExecutor):
    """Pickles each task, as a cluster's client does, and keeps what its scheduler would see."""

    traffic = b""

    def submit(self, *task):
        message = pickle.dumps(task)
        self.traffic += message
        return super().submit(*pickle.loads(message))  # noqa: S301


@pytest.fixture
def guarded(tmp_path, monkeypatch):
    monkeypatch.delenv("DELEGATE_TOKEN", raising=False)
    (tmp_path / "token").write_text(TOKEN)
    with (
        serve(SimulatedDevice(), token_file=tmp_path / "token") as server,
        Delegate(server.address, token=TOKEN) as npu,
    ):
        yield npu


def score(npu, executor=None):
    return evaluate(classifier(), npu, data=PAIRS[:80], executor=executor)


def test_the_workers_of_a_cluster_use_their_own_token(guarded, monkeypatch):
    monkeypatch.setenv("DELEGATE_TOKEN", TOKEN)
    with Cluster(1) as cluster:
        assert score(guarded, cluster) == score(guarded)
    assert guarded.address.encode() in cluster.traffic
    assert TOKEN.encode() not in cluster.traffic


@pytest.mark.slow
def test_a_dask_worker_that_lacks_the_token_says_how_to_give_it(guarded):
    cluster = LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        executor = client.get_executor(pure=False)
        with pytest.raises(DeviceError, match="DELEGATE_TOKEN on each"):
            score(guarded, executor)
        client.run(lambda: os.environ.update(DELEGATE_TOKEN=TOKEN))
        assert score(guarded, executor) == score(guarded)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_local_workers_are_given_the_token(guarded, kind):
    spawning = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(1) if kind == "threads" else ProcessPoolExecutor(1, spawning) as pool:
        assert score(guarded, pool) == score(guarded)
