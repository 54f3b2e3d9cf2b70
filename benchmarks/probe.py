"""How many of the public models' nodes a probed profile places as the device itself does.

Usage: python -m benchmarks.probe [DEVICE]...
"""

import sys
import tempfile
from pathlib import Path

from accelerator_server import SimulatedDevice
from accelerator_server.devices import open_device
from delegate import Delegate, probe
from tests.support.data import FILES, data_file
from tests.support.placements import differences


def main():
    paths = [data_file(e["file"]) for e in FILES if e["file"].endswith((".tflite", ".onnx"))]
    for name in sys.argv[1:] or ["nnapi-1.2", "litert"]:
        with Delegate(open_device(name)) as real, tempfile.TemporaryDirectory() as folder:
            (found := probe(real)).save(profile := Path(folder, "probed.toml"))
            count, wrong = differences(real, Delegate(SimulatedDevice(profile)), paths)
        for (op, why), times in wrong.most_common(12):
            print(f"  {times} {op}: {why}")
        same = 1 - wrong.total() / count
        print(f"{name}: {same:.2%} of {count:,} nodes, from {found.questions:,} questions")


if __name__ == "__main__":
    main()
