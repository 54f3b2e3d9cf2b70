"""Measures each of the project's speed targets, and says whether it is met.

Usage: python -m benchmarks.speed
"""

import os
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks import planning, runs, startup
from benchmarks.runs import FLOAT, MINILM, MOBILENET, SMALL
from benchmarks.scaling import peak_mib
from benchmarks.timing import Target
from delegate.text import table


def peak_memory():
    """The CPU path's peak over the file's size, for each of a few starts."""
    size = Path(runs.model_path(MINILM)).stat().st_size / 2**20
    client, server = peak_mib(MINILM)
    print(f"MiniLM, MiB: file {size:.0f}; through gRPC {client:.0f} (client) + {server:.0f}\n")
    return np.array([peak_mib(MINILM, on_cpu=True)[0] for _ in range(3)]) / size


def main():
    kernels = [f"{blas['internal_api']} {blas.get('architecture')}" for blas in threadpool_info()]
    print(f"BLAS kernels: {', '.join(kernels)}. Load average: {os.getloadavg()[0]:.2f}\n")
    times = runs.report(runs.MODELS)

    def target(work, names, ours, peer, most):
        ratios = [times[name][ours] / times[name][peer] for name in names]
        return Target(work, peer, most, np.exp(np.log(ratios).mean(0)))

    targets = [
        target("MobileNetV2 through gRPC", [MOBILENET], "gRPC", "REF", 0.12),
        target("Three small int8 models, by run_many", SMALL, "run_many", "REF", 0.12),
        target("Those four on the CPU path", [MOBILENET, *SMALL], "CPU path", "OPT", 1.1),
        target("Two float models on the CPU path", FLOAT, "CPU path", "OPT", 0.8),
        target("MiniLM at 128 tokens through gRPC", [MINILM], "gRPC", "ONNX Runtime", 1.3),
        Target("Planning 20,000 nodes", "2,000 nodes", 13, planning.report()),
        Target("delegate run, whole process", "import numpy, grpc", 4, startup.report()),
        Target("MiniLM's peak memory, CPU path", "the file", 2.5, peak_memory()),
    ]
    rows = [["Work", "At most", "Median (quartiles)", ""], *(target.row() for target in targets)]
    print("Targets. Several models count by their geometric mean.", *table(rows), "", sep="\n")


if __name__ == "__main__":
    main()
