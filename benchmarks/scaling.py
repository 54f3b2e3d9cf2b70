"""How time and memory grow with the batch, and throughput with clients and replicas.

Usage: python -m benchmarks.scaling
"""

from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks.client import ask, sample_inputs
from benchmarks.processes import child, resident_mib, server
from benchmarks.runs import MINILM, MOBILENET, model_path
from benchmarks.timing import interleaved, milliseconds, spread
from delegate import Delegate, Session
from delegate.text import table

BATCHES = {"mlperf_resnet_int8": (1, 10, 100), "mlperf_vww_float": (1, 10, 100), MINILM: (1, 10)}
SHARED = ["mlperf_resnet_int8", MOBILENET]
ROUNDS = 5
LOAD_SECONDS = 0.6


def peak_mib(name, batch=1):
    """How far a new client's and a new server's memory rise above idle, to load a model and run."""
    with (
        server() as (address, pid),
        child("benchmarks.client", address, model_path(name), batch) as client,
    ):
        client.stdout.readline()
        idle = np.array([resident_mib(client.pid), resident_mib(pid)])
        for _ in range(3):
            ask([client], 0)
        return np.array([resident_mib(client.pid, peak=True), resident_mib(pid, peak=True)]) - idle


def batches():
    rows = [["Model", "Batch", "ms", "Times the batch before", "Client MiB", "Server MiB"]]
    with Delegate(require_full=True, on_error="raise") as npu:
        for name, sizes in BATCHES.items():
            with Session(model_path(name), npu) as session:
                runs = {n: partial(session.run, sample_inputs(session, n)) for n in sizes}
                times = interleaved(runs, ROUNDS)
            for n in sizes:
                growth = spread(times[n] / times[n // 10], 1) if n > 1 else ""
                peaks = (f"{mib:.1f}" for mib in peak_mib(name, n))
                rows.append([name, str(n), milliseconds(times[n]), growth, *peaks])
    print("Runs through gRPC, and peak memory above idle.", *table(rows), "", sep="\n")


def _rates(name):
    with ExitStack() as stack:
        first, second = (stack.enter_context(server())[0] for _ in range(2))
        clients = one, beside, apart = [
            stack.enter_context(child("benchmarks.client", address, model_path(name), 1))
            for address in (first, first, second)
        ]
        for client in clients:
            client.stdout.readline()
        ask(clients, 0)
        groups = {"1 client": [one], "2 clients": [one, beside], "2 replicas": [one, apart]}
        return interleaved(groups, ROUNDS, partial(ask, seconds=LOAD_SECONDS)).values()


def throughput():
    rows = [["Model", "1 client, runs a second", "2 clients, times that", "2 on 2 replicas"]]
    for name in SHARED:
        alone, *others = _rates(name)
        rows.append([name, spread(alone, 0), *(spread(rates / alone, 2) for rates in others)])
    print("Throughput. Each client and each server is a process.", *table(rows), "", sep="\n")


if __name__ == "__main__":
    batches()
    throughput()
