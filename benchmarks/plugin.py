"""Times LiteRT with the plug-in beside a Session on the same device, to show what it adds.

Usage: python -m benchmarks.plugin [MODEL_NAME]...
"""

import sys
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.timing import ROUNDS, burst
from delegate import Delegate, Session
from delegate.litert import LiteRtDelegate
from delegate.text import table
from tests.litert.interpreters import Plugged, chain
from tests.support.data import random_inputs, tflite_path

MODELS = ["tflm_hello_world_int8", "tflm_mnist_lstm_int8", "mlperf_kws_int8", "mlperf_vww_int8"]
ALLOWANCE_MS = 0.2


def measure(name, model, npu):
    """Both runs include setting the inputs and copying the outputs."""
    with Session(model, npu) as session, LiteRtDelegate(model, npu) as plug_in:
        inputs = random_inputs(session, np.random.default_rng(0))
        runs = [partial(runner.run, inputs) for runner in (session, Plugged(model, plug_in))]
        ours, theirs = np.array([[burst(run) for run in runs] for _ in range(ROUNDS)]).T * 1e3
        partitions = len(plug_in.plan.partitions)
    low, added, high = np.percentile((theirs - ours) / partitions, [25, 50, 75])
    times = (f"{np.median(ms):.3f}" for ms in (ours, theirs))
    verdict = "over" if added > ALLOWANCE_MS else ""
    spread = f"{added:.3f} ({low:.3f} to {high:.3f})"
    fastest = (theirs.min() - ours.min()) / partitions  # the least disturbed by other processes
    return [name, str(partitions), *times, spread, f"{fastest:.3f}", verdict]


def main(names):
    added = "Added ms per partition", "In the fastest rounds"
    rows = [["Model", "Partitions", "Session ms", "Plug-in ms", *added, ""]]
    with threadpool_limits(1), Delegate(on_error="raise") as npu:
        rows += [measure(name, tflite_path(name), npu) for name in names]
        with Delegate(npu.address, exclude=["NEG"], on_error="raise") as split:
            rows.append(measure("RELU and NEG by turns", chain(*["RELU", "NEG"] * 10), split))
    print(f"Medians of {ROUNDS} interleaved rounds, with quartiles.", *table(rows), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
