"""Compares `xnnpack` with LiteRT's XNNPACK delegate, on random models of one op.

Usage: python -m benchmarks.xnnpack [--seeds N] [--first-seed N]
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context

from accelerator_server import SimulatedDevice
from benchmarks.agreement import add_seeds, compare_single_ops, random_models
from delegate import Delegate
from tests.support.litert import XNNPACK, LiteRt


def is_taken(model):
    """Whether the delegate takes the model, or None if LiteRT cannot prepare it."""
    try:
        litert = LiteRt(model, XNNPACK)
        litert.interpreter.allocate_tensors()
    except (RuntimeError, ValueError):
        return None
    return litert.is_delegated()


def judge(models):
    """Asks in a child process, since some models crash LiteRT."""
    verdicts = []
    while len(verdicts) < len(models):
        with ProcessPoolExecutor(1, get_context("spawn")) as child:
            try:
                for verdict in child.map(is_taken, models[len(verdicts) :]):
                    verdicts.append(verdict)
            except BrokenProcessPool:
                verdicts.append(None)
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_seeds(parser)
    models = random_models(parser.parse_args())
    with Delegate(SimulatedDevice("xnnpack")) as npu:
        compare_single_ops(npu, "Random", models, judge)


if __name__ == "__main__":
    main()
