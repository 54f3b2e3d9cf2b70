"""Planned arenas beside their lower bound, and resident memory over runs at varying shapes.

Usage: python -m benchmarks.memory [MODEL_NAME]...

Resident memory is read from /proc, so this needs Linux.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from delegate import Delegate, Session, UnsupportedError
from delegate.text import table
from tests.support.data import manifest, random_inputs, tflite_path
from tests.support.footprints import footprints
from tests.support.processes import resident_mib, server

VARYING = "mlperf_resnet_int8"
LARGEST_BATCH = 16  # twice as many shapes as a static-only device keeps prepared
RUNS = 1000
READINGS = (100, 250, 500, 750, RUNS)


def arenas(names):
    rows, ratios = [["Model", "Arena bytes", "Lower bound", "Ratio"]], []
    for name in names:
        try:
            needs = footprints(tflite_path(name))
        except UnsupportedError:
            continue
        arena = sum(need.working_bytes for need in needs)
        bound = sum(need.least_working_bytes for need in needs)
        ratios.append(arena / bound if bound else 1)
        rows.append([name, f"{arena:,}", f"{bound:,}", f"{ratios[-1]:.3f}"])
    print("Arenas in declared types, summed over partitions.", *table(rows), sep="\n")
    print(f"{len(ratios)} of {len(names)} models run; worst ratio {max(ratios, default=1):.3f}")


def resident(profile):
    """The client's and the server's resident MiB at each reading."""
    rng, readings = np.random.default_rng(0), []
    with server(profile) as (address, pid), Delegate(address, require_full=True) as npu:
        session = Session(tflite_path(VARYING), npu)
        for run in range(1, RUNS + 1):
            batch = int(rng.integers(1, LARGEST_BATCH, endpoint=True))
            session.run(random_inputs(session, rng, batch))
            if run in READINGS:
                readings.append((resident_mib(os.getpid()), resident_mib(pid)))
    return zip(*readings, strict=True)


def growth():
    rows = [["Device", "Process", *(f"Run {run}" for run in READINGS)]]
    with threadpool_limits(1), tempfile.TemporaryDirectory() as folder:
        static = Path(folder, "static.toml")
        static.write_text('extends = "reference"\ndynamic_shapes = false\n')
        for device, profile in [("dynamic", "reference"), ("static-only", static)]:
            for process, sizes in zip(["client", "server"], resident(profile), strict=True):
                rows.append([device, process, *(f"{size:.1f}" for size in sizes)])
    heading = f"Resident MiB: {VARYING} at random batches of 1 to {LARGEST_BATCH}."
    print(heading, *table(rows), sep="\n")


if __name__ == "__main__":
    growth()  # first, or it would reuse the memory that loading other models leaves behind
    arenas(sys.argv[1:] or list(manifest()))
