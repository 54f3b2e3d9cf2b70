"""Compares the `hexagon` profile with Qualcomm's own back end, on cases that `probe` does not ask.

Usage: python -m benchmarks.hexagon [--seeds N] [--first-seed N] [--sets S ...] [--device D]
    [--models FLOAT.onnx ...]
"""

import argparse
from collections import Counter
from contextlib import closing
from pathlib import Path

from accelerator_server import SimulatedDevice
from accelerator_server.devices import open_device
from benchmarks.agreement import add_seeds, random_models
from tests.support.data import FILES, data_file, model_file
from tests.support.forecasts import node_forecasts, operation_forecasts
from tests.support.qnn_recipe import recipe_models
from tests.support.unsigned_ops import quantized_ops

SETS = ("unsigned", "single", "public", "recipe")
FLOAT_MODELS = ("mnist_cntk", "ultraface_slim_320_simplified", "dtln_stage1")


def public_models():
    names = [entry["file"] for entry in FILES if entry["file"].endswith((".tflite", ".onnx"))]
    return ((name, data_file(name)) for name in names)


def float_models(arguments):
    return arguments.models or [model_file(f"onnx/{name}.onnx") for name in FLOAT_MODELS]


def forecasts_of(name, arguments, real, profile):
    if name == "unsigned":
        seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
        return operation_forecasts(real, profile, list(quantized_ops(seeds)))
    if name == "single":
        return node_forecasts(real, profile, random_models(arguments))
    models = public_models() if name == "public" else recipe_models(float_models(arguments))
    return node_forecasts(real, profile, models)


def report(title, forecasts):
    tally, mistakes = Counter(), Counter()
    for forecast in forecasts:
        tally[forecast.kind] += 1
        if forecast.kind.startswith("false"):
            mistakes[str(forecast)] += 1
    for mistake, count in mistakes.items():
        print(f"  {count} {mistake}")
    counts = "; ".join(f"{kind}: {count:,}" for kind, count in tally.most_common())
    print(f"{title}, {tally.total():,} nodes. {counts}\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_seeds(parser)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS, help="only these cases")
    parser.add_argument("--device", default="hexagon-v75", help="the real back end")
    parser.add_argument("--models", nargs="+", type=Path, help="for ONNX Runtime's recipe")
    arguments = parser.parse_args()
    with closing(open_device(arguments.device)) as real:
        for name in arguments.sets:
            forecasts = forecasts_of(name, arguments, real, SimulatedDevice("hexagon"))
            report(name.capitalize(), forecasts)


if __name__ == "__main__":
    main()
