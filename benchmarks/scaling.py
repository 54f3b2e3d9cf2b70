"""How time and memory grow with the batch, and throughput with clients and workers.

Usage: python -m benchmarks.scaling
"""

import os
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks.client import ask, sample_inputs
from benchmarks.runs import MINILM, MOBILENET, model_path
from benchmarks.timing import interleaved, milliseconds, once, spread
from delegate import Delegate, Session, evaluate, fit
from delegate.text import table
from tests.fitting.networks import chain, normal
from tests.support.processes import child, resident_mib, server

BATCHES = {"mlperf_resnet_int8": (1, 10, 100), "mlperf_vww_float": (1, 10, 100), MINILM: (1, 10)}
SHARED = ["mlperf_resnet_int8", MOBILENET]
ROUNDS = 5
LOAD_SECONDS = 0.6
WARM_UP_SECONDS = 10
"""Long enough for each process to load the fused loops."""


def peak_mib(name, batch=1, on_cpu=False):
    """How far a new client's and a new server's memory rise above idle, to load a model and run."""
    with (
        server() as (address, pid),
        child("benchmarks.client", "cpu" if on_cpu else address, model_path(name), batch) as client,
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


def _rates(name, workers):
    with ExitStack() as stack:
        address, _ = stack.enter_context(server("reference", f"--workers={workers}"))
        clients = [
            stack.enter_context(child("benchmarks.client", address, model_path(name), 1))
            for _ in range(2)
        ]
        for client in clients:
            client.stdout.readline()
        ask(clients, WARM_UP_SECONDS)
        groups = {"1 client": clients[:1], "2 clients": clients}
        return interleaved(groups, ROUNDS, partial(ask, seconds=LOAD_SECONDS)).values()


def throughput():
    rows = [["Model", "Workers", "1 client, runs a second", "2 clients, times that"]]
    for name in SHARED:
        for workers in (1, 2):
            alone, both = _rates(name, workers)
            rows.append([name, str(workers), spread(alone, 0), spread(both / alone, 2)])
    print("Throughput. Each client is a process.", *table(rows), "", sep="\n")


def data_sets():
    rows = [["Samples", "Seconds", "Peak MiB"]]
    x = np.zeros((1, 49, 10, 1), np.int8)
    with Delegate("ethos-u55") as npu:
        for count in (1000, 10_000):
            samples = ((x, 0) for _ in range(count))
            seconds = once(partial(evaluate, model_path("mlperf_kws_int8"), npu, samples))
            rows.append([f"{count:,}", f"{seconds:.1f}", f"{resident_mib(os.getpid(), True):.0f}"])
    print("evaluate, on the CPU path and ethos-u55.", *table(rows), "", sep="\n")


def fits():
    rows = [["Nodes", "Seconds"]]
    with Delegate("ethos-u55") as npu:
        for depth in (30, 300):
            model, samples = chain(depth, depth // 2, side=16, size=3), normal(1, 40, 1, 16, 16, 16)
            seconds = once(partial(fit, model, npu, samples, min_sqnr=15))
            rows.append([str(depth), f"{seconds:.1f}"])
    print("fit with a budget, on a chain of convolutions.", *table(rows), "", sep="\n")


if __name__ == "__main__":
    data_sets()  # first, as it reads this process's peak
    fits()
    batches()
    throughput()
