"""Measures each of the project's speed targets, and says whether it is met.

Usage: python -m benchmarks.speed DECODER.onnx
`python -m tests.pytorch.decoder DECODER.onnx` writes that model.
With DELEGATE_FUSED_LOOPS=never, the figures are those without the `fast` extra.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks import large_tensors, planning, runs, startup
from benchmarks.client import sample_inputs
from benchmarks.runs import FLOAT, MINILM, MOBILENET, SMALL
from benchmarks.scaling import peak_mib
from benchmarks.timing import Target, interleaved
from delegate import Delegate, Session
from delegate.text import table
from tests.support.litert import XNNPACK, LiteRt


def peak_memory():
    """The CPU path's peak over the file's size, for each of a few starts."""
    size = Path(runs.model_path(MINILM)).stat().st_size / 2**20
    client, server = peak_mib(MINILM)
    print(f"MiniLM, MiB: file {size:.0f}; through gRPC {client:.0f} (client) + {server:.0f}\n")
    return np.array([peak_mib(MINILM, on_cpu=True)[0] for _ in range(3)]) / size


def decoding(path):
    command = [sys.executable, "-m", "tests.pytorch.decoding", path]
    reports = [json.loads(subprocess.check_output(command)) for _ in range(3)]
    ours, theirs = np.transpose([list(report.values())[-1] for report in reports])
    print(f"SmolLM2: {np.median(ours)} tokens a second, and {np.median(theirs)} in ONNX Runtime\n")
    return ours / theirs


def litert_device():
    path = runs.model_path(MOBILENET)
    with Delegate("litert", require_full=True) as npu, Session(path, npu) as session:
        inputs, own = sample_inputs(session), LiteRt(path, XNNPACK)
        times = interleaved({"ours": lambda: session.run(inputs), "own": lambda: own.run(inputs)})
    return times["ours"] / times["own"]


def main(decoder):
    kernels = [f"{blas['internal_api']} {blas.get('architecture')}" for blas in threadpool_info()]
    print(f"BLAS kernels: {', '.join(kernels)}. Load average: {os.getloadavg()[0]:.2f}\n")
    times = runs.report(runs.MODELS)

    def target(work, names, ours, peer, most):
        ratios = [times[name][ours] / times[name][peer] for name in names]
        return Target(work, peer, most, np.exp(np.log(ratios).mean(0)))

    client_peak, server_peak = large_tensors.report()
    whole_start, session_start = startup.second_start()
    targets = [
        target("MobileNetV2 through gRPC", [MOBILENET], "gRPC", "REF", 0.08),
        target("Three small int8 models, by run_many", SMALL, "run_many", "REF", 0.09),
        target("Those four on the CPU path", [MOBILENET, *SMALL], "CPU path", "OPT", 0.75),
        target("Two float models on the CPU path", FLOAT, "CPU path", "OPT", 0.8),
        target("MiniLM at 128 tokens through gRPC", [MINILM], "gRPC", "ONNX Runtime", 1.25),
        Target("SmolLM2's tokens a second", "ONNX Runtime's", 0.4, decoding(decoder), True),
        Target("MobileNetV2 on litert", "XNNPACK", 1.4, litert_device()),
        Target("An ADD of 200 MB, the client's peak", "its tensors", 1.5, client_peak),
        Target("An ADD of 200 MB, the server's peak", "its tensors", 1.5, server_peak),
        Target("A second start of MobileNetV2", "the first", 0.5, whole_start),
        Target("The same on a running server", "the first", 0.5, session_start),
        Target("Planning 20,000 nodes", "2,000 nodes", 13, planning.report()),
        Target("delegate run, whole process", "import numpy, grpc", 3.5, startup.report()),
        Target("MiniLM's peak memory, CPU path", "the file", 2.5, peak_memory()),
    ]
    rows = [["Work", "Target", "Median (quartiles)", ""], *(target.row() for target in targets)]
    print("Targets. Several models count by their geometric mean.", *table(rows), "", sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
