"""Holds a fitted file to the `vela` command and to the real TFLite Micro."""

import sys
from collections import Counter

from delegate import fit
from tests.support.placements import left_on_the_cpu
from tests.support.vela import compile_all
from tests.toolchain.random_graphs import draw


def faults_of(fitted, compiled, micro):
    """`compiled` is what the command made of the file, and `micro` is the real runtime."""
    if compiled is None:
        yield "Vela refuses it"
        return
    if left_on_the_cpu(fitted.plan) != compiled.cpu_ops:
        yield f"Vela leaves {dict(compiled.cpu_ops)}, not {dict(left_on_the_cpu(fitted.plan))}"
    if compiled.cpu_ops:
        for ours, there in zip(fitted.plan.nodes, micro.plan(fitted).nodes, strict=True):
            is_refused = there.placement == "cpu" or any(not each.lowering for each in there.tried)
            if ours.placement != "device" and is_refused:
                yield f"TFLite Micro lacks {ours.op}"


def sweep(chip, npu, micro, seeds):
    """Counts the outcomes, and gives the faults of the fits that pass, by seed.

    A third of the fits have a budget, which brings in 16 bits and floats.
    """
    outcomes, passed = Counter(), {}
    for seed in seeds:
        model, samples = draw(seed)
        fitted = fit(model, npu, samples, min_sqnr=35 if seed % 3 == 2 else None)
        if fitted.passed:
            passed[seed] = fitted
            outcomes["passed, with nodes on the CPU" if fitted.on_cpu else "passed, whole"] += 1
        else:
            outcomes["failed: " + " ".join(fitted.failures[0].split()[:4])] += 1
    compiled = compile_all(sys.executable, [each.content for each in passed.values()], chip)
    faults = {
        seed: list(faults_of(fitted, own, micro))
        for (seed, fitted), own in zip(passed.items(), compiled, strict=True)
    }
    return outcomes, {seed: own for seed, own in faults.items() if own}
