"""Runs every public TFLite model on every built-in device, and compares it with the CPU path.

Usage: python -m benchmarks.devices [MODEL_NAME]...
A cell is nodes on the device / nodes that could be, and "~" marks a plan that is not exact.
"""

import sys
from contextlib import ExitStack

from accelerator_server.profiles.profile import built_in_names
from delegate import Delegate, DelegateError
from delegate.text import table
from tests.support.models import RUNNABLE
from tests.support.placements import check, is_exact, on_the_cpu


def main(names):
    rows, failures = [["Model", *built_in_names()]], []
    with ExitStack() as stack:
        npus = [stack.enter_context(Delegate(d, on_error="raise")) for d in built_in_names()]
        for name in names:
            rows.append([name])
            inputs, wanted = on_the_cpu(name)
            for device, npu in zip(built_in_names(), npus, strict=True):
                try:
                    plan = check(name, npu, inputs, wanted)
                except (AssertionError, DelegateError) as error:
                    failures.append(f"{name} on {device}: {error}")
                    rows[-1].append("FAILED")
                    continue
                placed = [node.placement for node in plan.nodes]
                there, here = placed.count("device"), placed.count("cpu")
                rows[-1].append(f"{there}/{there + here}{'' if is_exact(plan) else '~'}")
    print(*table(rows), *failures, sep="\n")
    print(f"{len(failures)} of {len(names) * len(npus)} runs failed.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or RUNNABLE))
