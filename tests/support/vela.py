"""Compiles models with Vela, and reads what it made of them."""

import csv
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from accelerator_server.backends.vela.settings import SIZES
from delegate.formats.tflite.flatbuffer import unpack
from delegate.formats.tflite.schema import OPERATORS
from delegate.reports import estimate
from tests.support.data import manifest

CHIPS = [f"{family}-{macs}" for family, sizes in SIZES.items() for macs in sizes]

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
    content: bytes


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
    # The summary has no figure for constants that share the DRAM with other tensors.
    blocks = [
        model.buffers[tensor.buffer].data
        for graph in model.subgraphs
        for tensor in graph.tensors or ()
        if (tensor.name or b"").startswith(b"read_only")
    ]
    in_flash = 1024 * float(summary["off_chip_flash_memory_used"])
    flash = in_flash or max((len(data) for data in blocks if data is not None), default=0)
    sram = 1024 * float(summary["sram_memory_used"])
    return Compiled(ops, float(summary["cycles_total"]), sram, flash, files[0].read_bytes())


def differences_from_the_command(models, chip, npu, *options):
    """For each model, where `estimate` and the command differ, as {figure: (ours, theirs)}."""
    fastest = compile_all(sys.executable, models, chip, *options)
    smallest = compile_all(sys.executable, models, chip, *options, "--optimise=Size")
    for model, fast, small in zip(models, fastest, smallest, strict=True):
        found = estimate(model, npu)
        pairs = {
            "cycles": (found.estimated_cycles or 0, fast.cycles),
            "the nodes' cycles": (sum(node.estimated_cycles for node in found.nodes), fast.cycles),
        }
        if found.estimated_cycles is not None:
            pairs |= {
                "SRAM": (found.sram_bytes, fast.sram_bytes),
                "least SRAM": (found.min_sram_bytes, small.sram_bytes),
                "flash": (found.flash_bytes, fast.flash_bytes),
            }
        yield {figure: pair for figure, pair in pairs.items() if pair[0] != pair[1]}


def vela_figures():
    """The manifest's record of what Vela made of each model that it has one for."""
    return {
        name: figures
        for name, entry in manifest().items()
        for key, figures in entry.items()
        if key.startswith("vela")
    }
