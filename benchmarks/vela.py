"""Compares `ethos-u55` with Vela: placement and cycles on public models, and single-op models.

Usage: python -m benchmarks.vela [--python PYTHON] [--seeds N] [models] [limits] [random]
PYTHON is an interpreter that has ethos-u-vela; by default, this one.
"""

import argparse
import csv
import statistics
import subprocess
import sys
import tempfile
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tests.ops.cases  # noqa: F401 (fills CASES)
from accelerator_server import SimulatedDevice
from benchmarks import vela_limits
from delegate import Delegate
from delegate.core.text import table
from delegate.importers.tflite.flatbuffer import unpack
from delegate.importers.tflite.schema import OPERATORS
from delegate.reports import estimate
from tests.ops.draw import CASES, Draw
from tests.support.data import manifest, tflite_path

OPTIONS = (
    "--accelerator-config ethos-u55-128 --config Arm/vela.ini --memory-mode Shared_Sram"
    " --system-config Ethos_U55_High_End_Embedded --verbose-cycle-estimate"
)
# One import serves all models. Each is compiled in a child, since some crash or hang Vela.
DRIVER = """
import os, signal, sys
from pathlib import Path
from ethosu.vela.vela import main
for model in Path(sys.argv[1]).glob("*.tflite"):
    if os.fork() == 0:
        signal.alarm(60)
        try:
            main([str(model), "--output-dir", str(model.with_suffix("")), *sys.argv[2:]])
        finally:
            os._exit(0)
    os.wait()
"""


@dataclass(frozen=True)
class Compiled:
    cpu_ops: Counter
    cycles: float


def compile_all(python, models):
    """What Vela makes of each model, or None where it fails."""
    with tempfile.TemporaryDirectory() as folder:
        for number, model in enumerate(models):
            Path(folder, f"{number}.tflite").write_bytes(model)
        command = [python, "-c", DRIVER, folder, *OPTIONS.split()]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            sys.exit(f"{python} cannot run Vela; install ethos-u-vela\n{done.stderr}")
        return [read_output(Path(folder, str(number))) for number in range(len(models))]


def read_output(folder):
    files, summaries = list(folder.glob("*.tflite")), list(folder.glob("*summary*.csv"))
    if not (files and summaries):
        return None
    model = unpack(files[0].read_bytes())
    names = [
        (code.customCode or b"").decode()
        or OPERATORS[max(code.builtinCode, code.deprecatedBuiltinCode)]
        for code in model.operatorCodes or ()
    ]
    ops = Counter(names[op.opcodeIndex] for op in model.subgraphs[0].operators or ())
    del ops["ethos-u"]
    (summary,) = csv.DictReader(summaries[0].read_text().splitlines())
    return Compiled(ops, float(summary["cycles_total"]))


def left_on_the_cpu(plan):
    """The main graph's ops that the device does not get, under Vela's names for them."""
    return Counter(
        node.op.removeprefix("CUSTOM:")
        for node in plan.nodes
        if node.subgraph == 0 and node.placement not in ("device", "folded")
    )


def vela_figures():
    """The manifest's record of what Vela made of each model that it has one for."""
    return {
        name: figures
        for name, entry in manifest().items()
        for key, figures in entry.items()
        if key.startswith("vela")
    }


def compare_models(python, npu):
    paths = [tflite_path(name) for name in vela_figures()]
    rows = [["Model", "Only Vela refuses", "Only we refuse", "Vela's cycles", "Our error"]]
    same, errors = 0, []
    for path, vela in zip(paths, compile_all(python, [p.read_bytes() for p in paths]), strict=True):
        ours, error = left_on_the_cpu(npu.plan(path)), ""
        same += ours == vela.cpu_ops
        if not vela.cpu_ops:
            errors.append(estimate(path, npu).to_dict()["estimated_cycles"] / vela.cycles - 1)
            error = f"{errors[-1]:+.1%}"
        differences = (", ".join(a - b) for a, b in ((vela.cpu_ops, ours), (ours, vela.cpu_ops)))
        rows.append([path.stem, *differences, f"{vela.cycles:,.0f}", error])
    print(*table(rows), sep="\n")
    print(f"The same ops stay on the CPU in {same} of {len(paths)} models.")
    median = statistics.median(map(abs, errors))
    print(f"Median error in cycles on the {len(errors)} that Vela places whole: {median:.1%}\n")


def random_models(seeds):
    """The op tests' models of integer types."""
    for case in CASES:
        for seed in range(seeds * (case.kind[0] == "q" or case.kind == "int32")):
            rng = np.random.default_rng([seed, zlib.crc32(case.op.encode())])
            outputs = case.build(draw := Draw(case.op, case.kind, rng))
            model = draw.builder.build(*(outputs if isinstance(outputs, list) else [outputs]))
            yield f"{case} seed {seed} {[x.shape for x in draw.inputs.values()]}", model


def compare_single_ops(python, npu, title, labelled):
    labels, models = zip(*labelled, strict=True)
    tally = Counter()
    for label, model, vela in zip(labels, models, compile_all(python, models), strict=True):
        plan = npu.plan(model)
        ours = left_on_the_cpu(plan)
        if not (ours or plan.partitions):
            outcome = "folded by us"
        elif vela is None:
            outcome = "Vela fails" + (", we refuse" if ours else ", we accept")
        elif bool(ours) == bool(vela.cpu_ops):
            outcome = "both refuse" if ours else "both accept"
        else:
            outcome = "false no" if ours else "false yes"
        tally[outcome] += 1
        if outcome in ("false yes", "false no", "Vela fails, we accept"):
            why = [reason.message for node in plan.nodes for reason in node.reasons]
            print(f"{outcome}: {label}", *why[:1], sep=": ")
    counts = "; ".join(f"{outcome}: {count}" for outcome, count in tally.most_common())
    print(f"{title}, {len(models)} models. {counts}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["models", "limits", "random"])
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    python = arguments.python
    with Delegate(SimulatedDevice("ethos-u55")) as npu:
        if "models" in arguments.parts:
            compare_models(python, npu)
        if "limits" in arguments.parts:
            limits = vela_limits.models(np.random.default_rng(0))
            compare_single_ops(python, npu, "Both sides of each limit", limits)
        if "random" in arguments.parts:
            compare_single_ops(python, npu, "Random", random_models(arguments.seeds))


if __name__ == "__main__":
    main()
