"""Times `delegate run` as a whole process, beside one that only imports NumPy and gRPC.

Usage: python -m benchmarks.startup
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.timing import interleaved, milliseconds, once, spread
from delegate.text import table
from tests.support.data import tflite_path

MODEL = "mlperf_kws_int8"
ROUNDS = 11


def report():
    """Prints the table. Returns the ratio of the two processes' times, by round."""
    delegate, model = Path(sys.executable).with_name("delegate"), tflite_path(MODEL)
    commands = {
        "import numpy, grpc": [sys.executable, "-c", "import numpy, grpc"],
        "The client's imports": [delegate, "--version"],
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


if __name__ == "__main__":
    report()
