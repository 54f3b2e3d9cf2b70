"""Compares an Ethos-U's placement with Vela's, on public models and on models of one op.

Usage: python -m benchmarks.vela [--chip CHIP] [--python PYTHON] [--seeds N] [--first-seed N]
[PART]... The parts are models, limits and random. PYTHON is an interpreter that has ethos-u-vela;
by default, this one.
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
from tests.support.vela import compile_all, vela_figures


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


def is_integer(case):
    return case.kind[0] == "q" or case.kind in ("int32", "bool")


def judge(python, chip, models):
    return [vela and not vela.cpu_ops for vela in compile_all(python, models, chip)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["models", "limits", "random"])
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--chip", default="ethos-u55-128")
    add_seeds(parser)
    arguments = parser.parse_args()
    python, chip = arguments.python, arguments.chip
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
