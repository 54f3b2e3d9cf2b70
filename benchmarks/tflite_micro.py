"""Compares the profile of TFLite Micro with the runtime, on random one-op models and public ones.

A model counts as run if its results are close to those of the CPU path.

Usage: python -m benchmarks.tflite_micro [--seeds N] [--first-seed N]
    [--ops OP ...] [--sets S ...]
"""

import argparse
from collections import Counter

from benchmarks.agreement import add_seeds
from tests.support import tflite_micro

SETS = (*tflite_micro.VARIATIONS, "public")


def report(title, outcomes):
    tally = Counter()
    for outcome in outcomes:
        tally[outcome.kind] += 1
        if outcome.kind in ("false yes", "false no"):
            print(outcome)
    counts = "; ".join(f"{kind}: {count}" for kind, count in tally.most_common())
    print(f"{title}, {tally.total()} models. {counts}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_seeds(parser)
    parser.add_argument("--ops", nargs="+", help="only these ops")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS, help="only these models")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    with tflite_micro.Judge() as judge:
        for name in arguments.sets:
            if name == "public":
                models = tflite_micro.public_models()
            else:
                models = tflite_micro.single_op_models(name, seeds, arguments.ops)
            report(name.capitalize(), map(judge.outcome, models))


if __name__ == "__main__":
    main()
