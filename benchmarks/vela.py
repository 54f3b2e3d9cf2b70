"""Holds the Ethos-U devices to the `vela` command.

Usage: python -m benchmarks.vela [--chip CHIP] [--python PYTHON] [--seeds N] [--first-seed N]
[PART]... The parts are figures, on all chips; fits, of random graphs; and models, limits and
random, which compare one chip's profile with Vela's placement. PYTHON is an interpreter that has
ethos-u-vela; by default, this one.
"""

import argparse
import sys
from functools import partial

import numpy as np

from accelerator_server import SimulatedDevice
from benchmarks import vela_limits
from benchmarks.agreement import add_seeds, compare_single_ops, random_models
from delegate import Delegate
from tests.support.data import tflite_path
from tests.support.placements import left_on_the_cpu
from tests.support.vela import CHIPS, compile_all, differences_from_the_command, vela_figures
from tests.toolchain.judging import sweep


def compare_models(python, chip, npu):
    paths, same = [tflite_path(name) for name in vela_figures()], 0
    for path, vela in zip(
        paths, compile_all(python, [p.read_bytes() for p in paths], chip), strict=True
    ):
        if (ours := left_on_the_cpu(npu.plan(path))) == vela.cpu_ops:
            same += 1
        else:
            theirs = vela.cpu_ops
            print(f"{path.stem}: only Vela refuses {theirs - ours}; only we {ours - theirs}")
    print(f"The same ops stay on the CPU in {same} of {len(paths)} models.\n")


def compare_figures():
    names = list(vela_figures())
    models = [tflite_path(name).read_bytes() for name in names]
    same = 0
    for chip in CHIPS:
        differences = differences_from_the_command(models, chip, Delegate(SimulatedDevice(chip)))
        for name, different in zip(names, differences, strict=True):
            same += not different
            if different:
                print(f"{name} on {chip}: {different}")
    print(f"The figures are the command's for {same} of {len(names) * len(CHIPS)} pairs.\n")


def fit_random_graphs(first_seed, count=500):
    with Delegate("tflite-micro") as micro:
        for chip in ("ethos-u55-128", "ethos-u85-256"):
            seeds = range(first_seed, first_seed + count)
            outcomes, faults = sweep(chip, Delegate(SimulatedDevice(chip)), micro, seeds)
            print(f"{count} random graphs on {chip}: {dict(outcomes)}")
            print(f"The toolchain disagrees on {len(faults)} that passed. {faults or ''}\n")


def is_integer(case):
    return case.kind[0] == "q" or case.kind in ("int32", "bool")


def judge(python, chip, models):
    return [vela and not vela.cpu_ops for vela in compile_all(python, models, chip)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["figures", "fits", "models", "limits", "random"]
    )
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--chip", default="ethos-u55-128")
    add_seeds(parser)
    arguments = parser.parse_args()
    python, chip = arguments.python, arguments.chip
    if "figures" in arguments.parts:
        compare_figures()
    if "fits" in arguments.parts:
        fit_random_graphs(arguments.first_seed)
    with Delegate(SimulatedDevice(chip)) as npu:
        if "models" in arguments.parts:
            compare_models(python, chip, npu)
        if "limits" in arguments.parts:
            limits = vela_limits.models(np.random.default_rng(0))
            compare_single_ops(
                npu, "Both sides of each limit", limits, partial(judge, python, chip)
            )
        if "random" in arguments.parts:
            models = random_models(arguments, is_integer)
            compare_single_ops(npu, "Random", models, partial(judge, python, chip))


if __name__ == "__main__":
    main()
