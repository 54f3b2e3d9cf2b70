"""Compares the Ethos-U estimates with Vela's, or fits the cost figures to them.

Usage: python -m benchmarks.estimates [--fit] [--python PYTHON] [CHIP]...
Figures are fitted on generated layers and networks and every other public model. They are judged
on the rest, on the files that `fit` writes, and on a fresh draw of layers.
"""

import argparse
import statistics
import sys
from collections import Counter
from functools import cache, partial
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
from scipy.optimize import approx_fprime, least_squares

import accelerator_server.profiles
from accelerator_server import SimulatedDevice
from accelerator_server.cost import weights
from accelerator_server.cost.dataflow import Dataflow
from accelerator_server.cost.estimator import Estimator
from accelerator_server.cost.memory import SramPlanner
from accelerator_server.profiles.profile import built_in_names, load_profile
from benchmarks.agreement import random_models
from benchmarks.generated import FAMILIES, random_layer, random_network
from delegate import Delegate, fit
from delegate.reports import estimate
from delegate.session.delegate import target_of
from delegate.session.loading import parse
from delegate.text import table
from tests.support.data import tflite_path
from tests.support.fitting import MODELS, model_file, samples_for
from tests.support.placements import left_on_the_cpu
from tests.support.vela import compile_all, vela_figures

CHIPS = [name for name in built_in_names() if name.count("-") == 2]
KINDS = {"CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "ADD": "Add", "MUL": "Mul"}
KINDS |= {"MAX_POOL_2D": "MaxPool", "MEAN": "Mean", "FULLY_CONNECTED": "FullyConnected"}
FIRST_GUESS = {
    "sram_bytes_per_cycle": 8,
    "flash_bytes_per_cycle": 1,
    "burst_bytes": 4,
    "latency_cycles": 64,
    "layer_cycles": 20,
    "elementwise_cycles": 10,
    "gate_cycles": 10,
    "channel_cycles": 2,
    "weight_load_cycles": 8,
    "output_cost": 64,
    "wide_output_cost": 96,
    "add_cost": 192,
    "multiply_cost": 96,
    "wide_cost": 160,
    "lookup_cost": 128,
    "pool_cost": 32,
    "matmul_cost": 160,
    "transpose_cost": 32,
    **{f"{family}_factor": 1 for family in ("dense", "depthwise", "chain", "mean", "pad")},
    **{
        f"{family}_factor": 1
        for family in ("transpose", "channel_transpose", "bilinear", "nearest")
    },
    **{f"{family}_factor": 1 for family in ("shallow", "wide", "transposed_conv")},
    "wide_lookup_cost": 256,
}
WITH_DRAM = {"sram_bytes_per_cycle": 32, "flash_bytes_per_cycle": 10, "burst_bytes": 64}
WITH_DRAM |= {
    "spill_factor": 2,
    "input_factor": 2,
    "output_factor": 1,
    "stream_factor": 1,
    "layer_cycles": 300,
    "channel_cycles": 15,
}
WITH_DRAM |= {"latency_cycles": 150, "gate_cycles": 200, "elementwise_cycles": 50}


@cache
def public_models():
    return [tflite_path(name).read_bytes() for name in sorted(vela_figures())]


@cache
def training_set():
    """Each model, and its weight in the fit."""
    rng = np.random.default_rng(0)
    networks = [(random_network(rng), 3) for _ in range(20)]
    layers = [(random_layer(op, rng), 1) for op in FAMILIES * 8]
    seeds = argparse.Namespace(first_seed=0, seeds=60)
    lstms = random_models(
        seeds, lambda case: case.op.endswith("L_SEQUENCE_LSTM") and case.kind == "qint8"
    )
    layers += [(model, 1) for _, model in lstms]
    return [*((model, 5) for model in public_models()[::2]), *networks, *layers]


@cache
def held_out():
    with Delegate(SimulatedDevice("ethos-u55")) as npu:
        fitted = [fit(model_file(name), npu, samples_for(name, 10)).content for name in MODELS]
    return [*public_models()[1::2], *fitted]


def partitions(model, npu):
    schedules = parse(model).planning(target_of(npu)).schedules()
    return [part.model for schedule in schedules.values() for part in schedule.partitions]


def fit_figures(python, chip, npu):
    base, cases = load_profile(chip).cost, []
    models, importance = zip(*training_set(), strict=True)
    for model, weight, vela in zip(
        models, importance, compile_all(python, models, chip), strict=True
    ):
        if vela and vela.cycles and not vela.cpu_ops and (parts := partitions(model, npu)):
            flow = Dataflow(base, parts[0])
            cases.append((flow, SramPlanner(base, flow).plan(None), weight, vela))
    guess = FIRST_GUESS | (WITH_DRAM if base.sram_cache_bytes else {})

    def figures(logs):
        return dict(zip(guess, (np.exp(logs) * [*guess.values()]).tolist(), strict=True))

    def errors(logs):
        trial, found = msgspec.structs.replace(base, **figures(logs)), []
        for flow, layout, weight, vela in cases:
            estimator, ours, compute = Estimator(trial, flow, layout), Counter(), 1
            for position, (op, _) in enumerate(flow.operations):
                ours[op.name] += (cost := estimator.cost(position)).cycles
                compute += cost.compute_cycles
            if weight == 1:  # or a slow memory would hide what the array takes
                found.append(np.log(compute / (vela.compute_cycles + 1)))
            found.append(weight * np.log(ours.total() / vela.cycles))
            # Or one kind's excess could make up for another's lack.
            for name, kind in KINDS.items() if weight > 1 else ():
                floor = vela.cycles / 5
                found.append(weight * np.log((ours[name] + floor) / (vela.layers[kind] + floor)))
        return np.array([*found, *0.1 * logs])  # a figure that nothing depends on stays as it is

    def entropy(data, measure=weights._entropy, known={}):  # noqa: B006 (it is the cache)
        return known.get(id(data)) or known.setdefault(id(data), measure(data))

    with mock.patch.object(weights, "_entropy", entropy):
        slopes = partial(approx_fprime, f=errors, epsilon=0.1)  # wide, to cross a maximum's kink
        start = np.zeros(len(guess))
        best = least_squares(errors, start, slopes, loss="soft_l1", f_scale=0.3, max_nfev=10)
    lines = [f"{key} = {value:.4g}" for key, value in figures(best.x).items()]
    family = chip.rpartition("-")[0]
    name = family if load_profile(family).cost.macs_per_cycle == base.macs_per_cycle else chip
    path = Path(accelerator_server.profiles.__file__).parent / "costs" / f"{name}.toml"
    path.write_text("\n".join(["# Written by `python -m benchmarks.estimates --fit`.", *lines, ""]))


def judged(python, chip, npu):
    models = held_out()
    fastest, smallest = (compile_all(python, models, chip, *o) for o in ((), ("--optimise=Size",)))
    same = sum(
        left_on_the_cpu(npu.plan(m)) == v.cpu_ops for m, v in zip(models, fastest, strict=True)
    )
    rows = [(estimate(m, npu), *vela) for m, *vela in zip(models, fastest, smallest, strict=True)]
    cycles = [abs(e.estimated_cycles / v.cycles - 1) for e, v, _ in rows if not v.cpu_ops]
    # A cache has no least, and Vela fills it even when it compiles for size.
    sram = [
        (e.min_sram_bytes or e.sram_bytes) / s.sram_bytes - 1 for e, _, s in rows if s.sram_bytes
    ]
    flash = [abs(e.flash_bytes / v.flash_bytes - 1) for e, v, _ in rows if v.flash_bytes]
    rng = np.random.default_rng(1)
    layers = [random_layer(op, rng) for op in FAMILIES * 3]
    pairs = zip(
        (estimate(m, npu).estimated_cycles for m in layers),
        compile_all(python, layers, chip),
        strict=True,
    )
    single = [abs(ours / v.cycles - 1) for ours, v in pairs if ours and v and v.cycles]
    return [
        chip,
        f"{same} of {len(models)}",
        f"{statistics.median(cycles):.0%}",
        f"{sum(e <= 0.25 for e in cycles)} of {len(cycles)}",
        f"{statistics.median(single):.0%}",
        f"{sum(abs(e) <= 0.15 for e in sram)} of {len(sram)}",
        str(sum(e < -0.05 for e in sram)),
        f"{statistics.median(flash):.0%}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chips", nargs="*", default=CHIPS)
    parser.add_argument("--python", default=sys.executable, help="one that has ethos-u-vela")
    parser.add_argument("--fit", action="store_true", help="rewrite the profiles' cost figures")
    arguments = parser.parse_args()
    rows = [
        [
            "Chip",
            "Same placement",
            "Cycle error",
            "Within 25%",
            "Single layers",
            "SRAM within 15%",
            "5% below",
            "Flash error",
        ]
    ]
    for chip in arguments.chips:
        with Delegate(SimulatedDevice(chip)) as npu:
            if arguments.fit:
                fit_figures(arguments.python, chip, npu)
            else:
                rows.append(judged(arguments.python, chip, npu))
    print(*table(rows * (not arguments.fit)), sep="\n")


if __name__ == "__main__":
    main()
