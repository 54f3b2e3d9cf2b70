"""`fit` for Hexagon on pretrained models, beside ONNX Runtime's own recipe for QNN.

Each file is scored against the float model in ONNX Runtime with its default options, on samples
that no calibration saw. Ours also runs on the first of those in plain `onnxruntime-qnn`, on HTP's
simulator and with no fallback to the CPU. A tensor is the result of a QuantizeLinear.

The recipe is `qnn_preprocess_model` and `get_qnn_qdq_config`, with int8 weights per channel. Its
files get ONNX Runtime's option for exact 8-bit products, which they need on some processors.

Usage: python -m benchmarks.hexagon_zoo [--folder FOLDER] [--on-htp N] [MODEL]...
Models that the folder lacks are built first, which needs PyTorch, timm and transformers.
"""

import argparse
import logging
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
from onnxruntime.quantization.execution_providers import qnn

from benchmarks.zoo import ZOO
from delegate import Delegate, fit
from delegate.text import table
from tests.support.fitting import decibels
from tests.support.hexagon import V75, htp_session
from tests.support.qdq import activation_types

MODELS = ("mobilenetv2", "mobilenetv3", "efficientnet", "deit", "minilm")
RECIPES = {"its 8 bits": QuantType.QUInt8, "its 16 bits": QuantType.QUInt16}


class Samples(CalibrationDataReader):
    def __init__(self, path):
        self._feeds = iter(feeds_in(path))

    def get_next(self):
        return next(self._feeds, None)


def feeds_in(path):
    arrays = dict(np.load(path))
    return [dict(zip(arrays, own, strict=True)) for own in zip(*arrays.values(), strict=True)]


def results(session, feeds):
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def on_the_cpu(path, feeds, **config):
    options = onnxruntime.SessionOptions()
    for key, value in config.items():
        options.add_session_config_entry(f"session.{key}", value)
    return results(onnxruntime.InferenceSession(path, options), feeds)


def measure(name, got, wanted):
    wanted = wanted[: len(got)]
    if ZOO[name][1] == "agreement":
        return np.mean(got.argmax(-1) == wanted.argmax(-1))
    lengths = np.linalg.norm(got, axis=-1) * np.linalg.norm(wanted, axis=-1)
    return ((got * wanted).sum(-1) / lengths).min()


def row(name, what, path, got, wanted, note=""):
    types = activation_types(path.read_bytes())
    wide = types["uint16"] + types["int16"]
    return (
        name,
        what,
        f"{measure(name, got, wanted):.4f}",
        f"{decibels(got, wanted[: len(got)]):.1f}",
        f"{wide} of {types.total()}, {wide / types.total():.0%}",
        note,
    )


def by_the_recipe(folder, name, activations):
    source, prepared = folder / f"{name}.onnx", folder / f"{name}.prepared.onnx"
    if qnn.qnn_preprocess_model(source, prepared, fuse_layernorm=True):
        source = prepared
    config = qnn.get_qnn_qdq_config(
        source,
        Samples(folder / f"{name}.calibration.npz"),
        activation_type=activations,
        weight_type=QuantType.QInt8,
        per_channel=True,
    )
    path = folder / f"{name}.{activations.name}.onnx"
    quantize(source, path, config)
    return path


def rows(folder, name, on_htp):
    feeds = feeds_in(folder / f"{name}.test.npz")
    wanted = on_the_cpu(folder / f"{name}.onnx", feeds)
    start = time.perf_counter()
    with Delegate("hexagon-v75") as npu:
        fitted = fit(folder / f"{name}.onnx", npu, folder / f"{name}.calibration.npz")
    seconds = time.perf_counter() - start
    path = folder / f"{name}.hexagon.onnx"
    fitted.save(path)

    def verdict(got):
        is_met = measure(name, got, wanted) >= ZOO[name][2]
        return "" if is_met and fitted.passed and not fitted.on_cpu else "MISSED"

    got = on_the_cpu(path, feeds)
    yield row(name, f"fit, in {seconds:.0f} s", path, got, wanted, verdict(got))
    for what, activations in RECIPES.items():
        other = by_the_recipe(folder, name, activations)
        yield row(name, what, other, on_the_cpu(other, feeds, x64quantprecision="1"), wanted)
    if on_htp:
        simulated = got[:on_htp]
        got = results(htp_session(fitted.content, V75), feeds[:on_htp])
        figure, sqnr = measure(name, simulated, wanted), decibels(simulated, wanted[:on_htp])
        note = f"{figure:.4f} and {sqnr:.1f} dB on the CPU {verdict(got)}"
        yield row(name, f"fit, {on_htp} on HTP", path, got, wanted, note)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--folder", type=Path, default=Path("build/zoo"))
    parser.add_argument("--on-htp", type=int, default=50, help="How many samples HTP runs.")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)  # the recipe warns of each node
    found = [("Model", "File", "Agreement or cosine", "dB", "16-bit tensors", "")]
    for name in arguments.models:
        if not (arguments.folder / f"{name}.onnx").exists():
            from benchmarks.zoo_models import build

            build(name, arguments.folder)
        for each in rows(arguments.folder, name, arguments.on_htp):
            print(*each, sep=" | ", file=sys.stderr, flush=True)
            found.append(each)
    print("\n".join(table(found)))
    sys.exit(any("MISSED" in each[-1] for each in found))


if __name__ == "__main__":
    main()
