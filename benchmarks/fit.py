"""`fit` in int8, beside ai-edge-quantizer and ONNX Runtime's quantizer, and before Vela.

Usage: python -m benchmarks.fit [--peer-python PYTHON] [MODEL]...
PYTHON is an interpreter that has ai-edge-quantizer, which pins an older LiteRT.
"""

import argparse
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session, fit
from delegate.data.feeds import adapted, real_values
from delegate.text import table
from tests.support.data import model_file
from tests.support.fitting import MODELS, decibels, in_litert, samples_for
from tests.support.onnx_models import runtime
from tests.support.vela import compile_all

PEER = """
import sys, numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe
model, samples, output = sys.argv[1:]
work = quantizer.Quantizer(model)
work.load_quantization_recipe(recipe.static_wi8_ai8())
((key, signature),) = Interpreter(model).get_signature_list().items()
calibrated = work.calibrate({key: [{signature["inputs"][0]: x} for x in np.load(samples)]})
open(output, "wb").write(work.quantize(calibrated).quantized_model)
"""


def tflite_peer(python, path, samples, folder):
    from delegate import export

    np.save(folder / "samples.npy", samples)
    export(path, folder / "float.tflite")  # the peer needs a signature
    files = (folder / name for name in ("float.tflite", "samples.npy", "peer.tflite"))
    subprocess.run([python, "-c", PEER, *files], capture_output=True, check=True)
    return in_litert((folder / "peer.tflite").read_bytes())


def onnx_peer(path, samples, folder):
    model = onnx.version_converter.convert_version(onnx.load(path), 13)
    constants = {tensor.name for tensor in model.graph.initializer}
    (given,) = (info for info in model.graph.input if info.name not in constants)
    del model.graph.input[:]
    model.graph.input.append(given)
    model.ir_version = 8
    onnx.save(model, folder / "float.onnx")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(given.type.tensor_type.elem_type)
    feeds = iter([{given.name: x.astype(dtype)} for x in samples])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quantize_static(
        folder / "float.onnx", folder / "peer.onnx", Reader(), per_channel=True
    )
    session = runtime(folder / "peer.onnx")
    return lambda x: [y.astype(float) for y in session.run(None, {given.name: x.astype(dtype)})]


def sqnr(run, samples, wanted):
    """Of the worst output, each pooled, as the peers' own figures are."""
    by_output = zip(zip(*map(run, samples), strict=True), zip(*wanted, strict=True), strict=True)
    return min(decibels(np.array(got), np.array(expected)) for got, expected in by_output)


def on_the_cpu_path(content):
    session = Session(content)

    def run(x):
        outputs = session.run(adapted({"": x}, session.inputs))
        return [real_values(outputs[info.name], info) for info in session.outputs]

    return run


def peer_sqnr(python, path, calibration, others, wanted):
    with tempfile.TemporaryDirectory() as folder:
        try:
            if path.suffix == ".onnx":
                return sqnr(onnx_peer(path, calibration, Path(folder)), others, wanted)
            if python and path.suffix == ".tflite":
                return sqnr(tflite_peer(python, path, calibration, Path(folder)), others, wanted)
        except Exception as error:
            print(f"{path.name}: the peer failed: {str(error)[:200]}", file=sys.stderr)
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--peer-python", metavar="PYTHON")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    npu, gains = Delegate(SimulatedDevice("ethos-u55")), []
    rows = [["Model", "Ours, dB", "Peer, dB", "Vela leaves", "Same bits", "Seconds", "Refinements"]]
    for name in arguments.models:
        path, calibration, others = (
            model_file(name),
            samples_for(name, 100),
            samples_for(name, 100, 1),
        )
        with Session(path) as session:
            dtype = session.inputs[0].dtype
            wanted = [
                [y.astype(float) for y in session.run(x.astype(dtype)).values()] for x in others
            ]
        start = time.perf_counter()
        fitted = fit(path, npu, calibration, precision="int8")
        seconds = time.perf_counter() - start
        run, own = in_litert(fitted.content), on_the_cpu_path(fitted.content)
        same = all(
            np.array_equal(*pair) for x in others[:5] for pair in zip(run(x), own(x), strict=True)
        )
        ours, theirs = (
            sqnr(run, others, wanted),
            peer_sqnr(arguments.peer_python, path, calibration, others, wanted),
        )
        gains += [] if theirs is None else [ours - theirs]
        (vela,) = compile_all(sys.executable, [fitted.content])
        left = ", ".join(vela.cpu_ops) or "nothing" if vela else "it fails"
        figures = (
            f"{ours:.1f}",
            "-" if theirs is None else f"{theirs:.1f}",
            left,
            str(same),
            f"{seconds:.1f}",
        )
        rows.append([path.name, *figures, ", ".join(fitted.refinements)])
    print(*table(rows), sep="\n")
    if gains:
        print(
            f"Ours less the peer's: at least {min(gains):.1f} dB,"
            f" median {statistics.median(gains):.1f}"
        )


if __name__ == "__main__":
    main()
