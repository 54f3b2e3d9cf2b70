"""Times `delegate run` as a whole process, and an app's first and second start with `cache_dir`.

Usage: python -m benchmarks.startup
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import interleaved, milliseconds, once, spread
from delegate.text import table
from tests.support.data import tflite_path

MODEL = "mlperf_kws_int8"
ROUNDS = 11
_START = """
import sys, time, numpy
from delegate import Delegate, Session
start = time.perf_counter()
with Delegate("ethos-u55", cache_dir=sys.argv[2], on_error="raise") as npu:
    served = time.perf_counter()
    session = Session(sys.argv[1], npu)
    session.run([numpy.zeros((1, 224, 224, 3), x.dtype) for x in session.inputs])
    print(time.perf_counter() - start, time.perf_counter() - served)
"""


def report():
    """Prints the table. Returns the ratio of the two processes' times, by round."""
    delegate, model = Path(sys.executable).with_name("delegate"), tflite_path(MODEL)
    commands = {
        "import numpy, grpc": [sys.executable, "-c", "import numpy, grpc"],
        "The client's imports": [delegate, "run", "--help"],
        "The server's imports": [sys.executable, "-m", "accelerator_server", "--help"],
        "delegate run --device cpu": [delegate, "run", model, "--device", "cpu"],
        "delegate run": [delegate, "run", model],
    }
    with tempfile.TemporaryDirectory() as cache:
        # pip compiles what it installs, but not an editable project. Here every module is compiled.
        env = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        runs = {
            name: partial(subprocess.run, command, env=env, check=True, capture_output=True)
            for name, command in commands.items()
        }
        interleaved(runs, 1, once)
        times = interleaved(runs, ROUNDS, once)
    base = times["import numpy, grpc"]
    rows = [[name, milliseconds(t), spread(t / base, 2)] for name, t in times.items()]
    heading = f"Whole processes, on {MODEL}: medians of {ROUNDS} rounds."
    print(heading, *table([["Process", "Milliseconds", "Ratio"], *rows]), "", sep="\n")
    return times["delegate run"] / base


def second_start():
    """Prints the figures. Returns the second start's time over the first's, by round: with the
    start of the embedded server's process, and without."""
    command = [sys.executable, "-c", _START, tflite_path("mobilenet_v2_224_int8")]
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([subprocess.check_output([*command, cache]).split() for _ in range(2)])
    first, second = np.array(rounds, float).transpose(1, 2, 0)
    for what, before, after in zip(("Delegate", "Session"), first, second, strict=True):
        figures = f"{milliseconds(before)} ms, and then {milliseconds(after)}"
        print(f"From the {what} on ethos-u55 to MobileNetV2's first result: {figures}.\n")
    return second / first


if __name__ == "__main__":
    report()
    second_start()
