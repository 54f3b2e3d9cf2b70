"""Export: beside onnx2tf, before Vela, and its peak memory.

Usage: python -m benchmarks.export [--onnx2tf PROGRAM] [PART]...
The parts are peers, vela and memory. onnx2tf needs an environment of its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from delegate import Session
from delegate.formats.tflite.flatbuffer import unpack
from delegate.text import table
from tests.support.data import model_file, tflite_path
from tests.support.exported import exported
from tests.support.litert import XNNPACK, LiteRt
from tests.support.onnx_models import runtime
from tests.support.vela import compile_all, vela_figures

TOLERANCES = {
    "mnist_cntk": 2e-4,
    "ultraface_slim_320_simplified": 2e-4,
    "derived_ultraface_slim_qdq_int8": 0.08,
    "squeezenet_fp16": 1e-2,
    "dtln_stage1": 2e-4,
    "basic_pitch": 2e-3,
    "silero_vad": 1e-3,
    "MiniLM": 2e-4,
}
MEMORY = """
import resource, sys
import delegate.fitting.exporter as module, delegate.formats.onnx.model
before = resource.getrusage(0).ru_maxrss
module.export(*sys.argv[1:])
print(1024 * (resource.getrusage(0).ru_maxrss - before))
"""


def path_of(name):
    if name == "MiniLM":
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return model_file(f"onnx/{name}.onnx")


def feed_for(name, session):
    rng, feed = np.random.default_rng(0), {}
    for info in session.inputs:
        shape = [dim if isinstance(dim, int) else 1 for dim in info.shape]
        smooth = np.sin(np.arange(np.prod(shape)) / 50).reshape(shape) + rng.normal(0, 0.1, shape)
        feed[info.name] = (smooth if info.dtype.kind == "f" else np.ones(shape)).astype(info.dtype)
    if name == "silero_vad":
        feed |= {"input": rng.uniform(-1, 1, (1, 576)).astype("f"), "sr": np.array(16000)}
    return feed


def is_right(content, feed, wanted, tolerance):
    """An input or an output may have its channels last, and outputs may come in any order."""
    try:
        litert = LiteRt(content, XNNPACK)
        inputs = []
        for details, x in zip(litert.interpreter.get_input_details(), feed.values(), strict=True):
            x = next((y for key, y in feed.items() if key in details["name"].split(":")), x)
            declared = zip(details["shape_signature"][1:], x.shape[1:], strict=False)
            is_moved = x.ndim > 2 and any(a not in (-1, b) for a, b in declared)
            inputs.append((np.moveaxis(x, 1, -1) if is_moved else x).astype(details["dtype"], "C"))
        got = litert.run(inputs)
    except (RuntimeError, ValueError):
        return False
    forms = got + [np.moveaxis(y, -1, 1) for y in got if y.ndim > 2]
    return all(
        any(
            y.shape == w.shape and np.abs(y - w).max() <= tolerance * np.abs(w).max() for y in forms
        )
        for w in wanted
    )


def peers(onnx2tf):
    rows = [["Model", "Tool", "Converted", "Right", "Operators", "Seconds"]]
    for name, tolerance in TOLERANCES.items():
        path = path_of(name)
        feed = feed_for(name, Session(path))
        wanted = runtime(path).run(None, feed)
        for tool in ("npu-delegate", "onnx2tf")[: 1 + bool(onnx2tf)]:
            with tempfile.TemporaryDirectory() as folder:
                (copy := Path(folder, "m.onnx")).write_bytes(path.read_bytes())
                out = Path(folder, "m_float32.tflite")
                ours = [
                    sys.executable,
                    "-m",
                    "delegate",
                    "export",
                    copy,
                    "-o",
                    out,
                    "--channels-last",
                ]
                # It would download a sample for its own checks, unless this file is there.
                sample = np.zeros((20, 128, 128, 3), np.float32)
                np.save(
                    Path(folder, "calibration_image_sample_data_20x128x128x3_float32.npy"), sample
                )
                theirs = [onnx2tf, "-i", copy, "-o", folder, "-n"]
                env = os.environ | {"PATH": f"{Path(onnx2tf or '').parent}:{os.environ['PATH']}"}
                start = time.perf_counter()
                subprocess.run(
                    theirs if tool == "onnx2tf" else ours, cwd=folder, env=env, capture_output=True
                )
                seconds, figures = f"{time.perf_counter() - start:.1f}", ["no", "", ""]
                if out.exists():
                    content = out.read_bytes()
                    count = sum(len(graph.operators or ()) for graph in unpack(content).subgraphs)
                    right = is_right(content, feed, wanted, tolerance)
                    figures = ["yes", "yes" if right else "no", str(count)]
                rows.append([name, tool, *figures, seconds])
    print(*table(rows), sep="\n")


def vela():
    paths = [tflite_path(name) for name in vela_figures()]
    before = compile_all(sys.executable, [path.read_bytes() for path in paths])
    after = compile_all(sys.executable, list(map(exported, paths)))
    worse = [
        path.stem
        for path, old, new in zip(paths, before, after, strict=True)
        if not new or new.cpu_ops.total() > old.cpu_ops.total()
    ]
    print(
        f"After export, Vela leaves more on the CPU for {len(worse)} of {len(paths)} models", *worse
    )


def memory():
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-c",
            MEMORY,
            path := path_of("MiniLM"),
            Path(folder, "m.tflite"),
        ]
        peak = int(subprocess.check_output(command))
    print(f"Exporting MiniLM peaks at {peak / path.stat().st_size:.2f} times its file")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["peers", "vela", "memory"])
    parser.add_argument("--onnx2tf", metavar="PROGRAM")
    arguments = parser.parse_args()
    parts = {
        "peers": lambda: peers(arguments.onnx2tf),
        "vela": vela,
        "memory": memory,
    }
    for part in arguments.parts:
        parts[part]()


if __name__ == "__main__":
    main()
