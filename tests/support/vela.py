"""Compiles models with Vela, and reads what it made of them."""

import csv
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from delegate.formats.tflite.flatbuffer import unpack
from delegate.formats.tflite.schema import OPERATORS
from tests.support.data import manifest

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
    sram_bytes: float
    flash_bytes: float
    layers: Counter
    """The cycles of each kind of layer."""
    compute_cycles: float
    """Without the waits for memory."""


def compile_all(python, models, chip="ethos-u55-128", *options):
    """What Vela makes of each model in the chip's default system, or None where it fails."""
    with tempfile.TemporaryDirectory() as folder:
        for number, model in enumerate(models):
            Path(folder, f"{number}.tflite").write_bytes(model)
        command = [
            python,
            "-c",
            DRIVER,
            folder,
            f"--accelerator-config={chip}",
            "--verbose-cycle-estimate",
            "--verbose-performance",
            *options,
        ]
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
    weights = [
        model.buffers[tensor.buffer].data
        for tensor in model.subgraphs[0].tensors
        if (tensor.name or b"").startswith(b"read_only")
    ]
    flash = sum(len(data) for data in weights if data is not None)
    sram = 1024 * float(summary["sram_memory_used"])
    layers, compute = Counter(), 0
    for path in folder.glob("*per-layer.csv"):
        for row in csv.DictReader(path.read_text(errors="replace").splitlines()):
            layers[row["Original Operator"]] += float(row["Op Cycles"])
            compute += float(row["NPU"])
    return Compiled(ops, float(summary["cycles_total"]), sram, flash, layers, compute)


def vela_figures():
    """The manifest's record of what Vela made of each model that it has one for."""
    return {
        name: figures
        for name, entry in manifest().items()
        for key, figures in entry.items()
        if key.startswith("vela")
    }
