"""The peak memory of a client and its server, for one ADD of two 200 MB tensors.

Usage: python -m benchmarks.large_tensors

Resident memory is read from /proc, so this needs Linux.
"""

import os
import sys
import time

import numpy as np

from delegate import Delegate, Session
from delegate.testing import ModelBuilder
from tests.support.processes import child, resident_mib, server

SHAPE = (50, 1000, 1000)
TENSORS_MIB = 3 * 4 * np.prod(SHAPE) / 2**20


def add(address):
    """Runs it three times, and prints this process's peak and the last run's seconds."""
    builder = ModelBuilder()
    model = builder.build(builder.op("ADD", *(builder.input(name, SHAPE) for name in "ab")))
    with Delegate(address, require_full=True) as npu, Session(model, npu) as session:
        inputs = [np.full(SHAPE, level, np.float32) for level in (1, 2)]
        for _ in range(3):
            start = time.perf_counter()
            (total,) = session.run(inputs).values()
            seconds = time.perf_counter() - start
            assert total.min() == total.max() == 3
            del total
    print(resident_mib(os.getpid(), peak=True), seconds)


def report():
    """Prints the figures. Returns each whole process's peak over the three tensors' bytes."""
    with server() as (address, pid), child("benchmarks.large_tensors", address) as client:
        client_mib, seconds = map(float, client.stdout.readline().split())
        server_mib = resident_mib(pid, peak=True)
    peaks = f"{client_mib:.0f} MiB in the client and {server_mib:.0f} in the server"
    print(f"An ADD of 200 MB takes {seconds:.2f} s, and peaks at {peaks}.\n")
    return client_mib / TENSORS_MIB, server_mib / TENSORS_MIB


if __name__ == "__main__":
    add(sys.argv[1]) if sys.argv[1:] else report()
