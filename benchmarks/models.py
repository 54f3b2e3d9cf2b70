"""Times every public model beside LiteRT, to show any that is more than 5 ms slower.

Usage: python -m benchmarks.models [MODEL_NAME]...
"""

import sys
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.timing import burst
from delegate import Delegate, Session
from delegate.text import table
from tests.support import models
from tests.support.data import tflite_path

ROUNDS = 3
ALLOWANCE_MS = 5


def measure(name, npu):
    """Milliseconds for LiteRT, the CPU path, and the device through gRPC."""
    litert = models.oracle(name)
    inputs = models.sample_inputs(litert.interpreter.get_input_details(), np.random.default_rng(0))
    with Session(tflite_path(name)) as local, Session(tflite_path(name), npu) as remote:
        runs = [partial(runner.run, inputs) for runner in (litert, local, remote)]
        return np.median([[burst(run) for run in runs] for _ in range(ROUNDS)], 0) * 1e3


def main(names):
    rows = [["Model", "LiteRT ms", "CPU path ms", "gRPC ms", ""]]
    with threadpool_limits(1), Delegate(require_full=True) as npu:
        for name in names:
            times = measure(name, npu)
            slower = max(times) > times[0] + ALLOWANCE_MS
            rows.append([name, *(f"{ms:.2f}" for ms in times), "slower" * int(slower)])
    print(*table(rows), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:] or sorted(models.RUNNABLE))
