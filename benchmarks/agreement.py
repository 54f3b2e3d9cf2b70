"""Compares a profile with a vendor's toolchain, on models of one op."""

import zlib
from collections import Counter

import numpy as np

import tests.ops.cases  # noqa: F401 (fills CASES)
from tests.ops.draw import CASES, Draw
from tests.support.placements import left_on_the_cpu


def add_seeds(parser):
    parser.add_argument("--seeds", type=int, default=2, help="how many models of each op and type")
    parser.add_argument("--first-seed", type=int, default=0)


def random_models(arguments, wanted=lambda case: True):
    """A label and a model for each seed of each of the op tests' cases."""
    for case in filter(wanted, CASES):
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
            rng = np.random.default_rng([seed, zlib.crc32(case.op.encode())])
            outputs = case.build(draw := Draw(case.op, case.kind, rng))
            model = draw.builder.build(*(outputs if isinstance(outputs, list) else [outputs]))
            yield f"{case} seed {seed} {[x.shape for x in draw.inputs.values()]}", model


def compare_single_ops(npu, title, labelled, judge):
    """`judge` says of each of some models whether the toolchain takes it, or None if it fails."""
    labels, models = zip(*labelled, strict=True)
    tally = Counter()
    for label, model, taken in zip(labels, models, judge(models), strict=True):
        plan = npu.plan(model)
        refused = bool(left_on_the_cpu(plan))
        if not (refused or plan.partitions):
            outcome = "folded by us"
        elif taken is None:
            outcome = "it fails, we " + ("refuse" if refused else "accept")
        elif refused != taken:
            outcome = "both refuse" if refused else "both accept"
        else:
            outcome = "false no" if refused else "false yes"
        tally[outcome] += 1
        if outcome in ("false yes", "false no", "it fails, we accept"):
            why = [reason.message for node in plan.nodes for reason in node.reasons]
            print(f"{outcome}: {label}", *why[:1], sep=": ")
    counts = "; ".join(f"{outcome}: {count}" for outcome, count in tally.most_common())
    print(f"{title}, {len(models)} models. {counts}\n")
