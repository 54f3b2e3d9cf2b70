"""Reads what Vela tells an Ethos-U to do: each pass's registers, and the read-only data."""

import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from delegate.formats.tflite.flatbuffer import unpack

# One import serves all models. Each is compiled in a child, whose listing goes to its own file.
DRIVER = """
import os, sys
from pathlib import Path
from ethosu.vela.vela import main
for model in Path(sys.argv[1]).glob("*.tflite"):
    if os.fork() == 0:
        os.dup2(os.open(model.with_suffix(".txt"), os.O_WRONLY | os.O_CREAT), 1)
        sys.exit(main([str(model), "--output-dir", str(model.with_suffix("")), *sys.argv[2:]]))
    os.wait()
"""
COMMAND = re.compile(r" - NPU_(SET|OP)_(\w+) +\d+(.*)")
COMPUTING = ("CONV", "DEPTHWISE", "POOL", "ELEMENTWISE", "RESIZE")


@dataclass(frozen=True)
class Stream:
    passes: list
    """For each pass of the chip, the fields of each register by name."""
    read_only: bytes

    def table(self, dtype, entries):
        """The first table that the chip loads."""
        start = self.passes[0]["DMA0_SRC"]["addr"]
        return np.frombuffer(self.read_only, dtype, entries, start)

    def channel_scales(self, channels):
        """Each channel's scale and shift on an Ethos-U55. They follow a bias of 40 bits."""
        registers = self.passes[-1]
        start = registers["SCALE_BASE"]["addr"]
        if registers["SCALE_REGION"]["region"]:  # they were copied to SRAM first
            start += registers["DMA0_SRC"]["addr"] - registers["DMA0_DST"]["addr"]
        layout = np.dtype([("bias", "V5"), ("scale", "<u4"), ("shift", "u1")])
        records = np.frombuffer(self.read_only, layout, channels, start)
        return records["scale"].astype(np.int64), records["shift"].astype(np.int64)


def rounding_of(registers):
    """The mode of a pass. An Ethos-U85 has it in another register than an Ethos-U55."""
    mode = registers["OFM_PRECISION"].get("round_mode") or registers["OFM_SCALE"]["round_mode"]
    return {
        "ROUND_MODE_DBL": "double",
        "ROUND_MODE_OFM_DOUBLE_SYMMETRIC": "double",
        "ROUND_MODE_NATURAL": "natural",
        "ROUND_MODE_OFM_NATURAL": "natural",
    }.get(mode, mode)


def scaled(values, scale, shift, rounding):
    """The chip's output stage. Its two modes are TOSA's RESCALE, with and without double_round."""
    assert rounding in ("double", "natural")
    half = (1 << shift) >> 1
    if rounding == "double":
        half = half + (shift > 31) * np.where(values >= 0, 2**30, -(2**30))
    return (values.astype(np.int64) * scale + half) >> shift


def compile_streams(models, chip):
    """The stream for each of the models by name, or None where Vela fails."""
    pytest.importorskip("ethosu.vela")
    options = [f"--accelerator-config={chip}", "--verbose-register-command-stream"]
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{n}.tflite") for n, name in enumerate(models)}
        for name, path in paths.items():
            path.write_bytes(models[name])
        command = [sys.executable, "-c", DRIVER, folder, *options]
        subprocess.run(command, check=True, capture_output=True)
        return {name: _read(path) for name, path in paths.items()}


def _read(path):
    written = list(path.with_suffix("").glob("*.tflite"))
    if not written:
        return None
    model = unpack(written[0].read_bytes())
    (graph,) = model.subgraphs
    buffers = [
        model.buffers[tensor.buffer].data
        for tensor in graph.tensors
        if (tensor.name or b"").startswith(b"read_only")
    ]
    read_only = b"".join(bytes(data) for data in buffers if data is not None)
    return Stream(_passes(path.with_suffix(".txt").read_text()), read_only)


def _passes(listing):
    """A register keeps its value until it is set again."""
    passes = []
    registers = {}
    for kind, name, rest in COMMAND.findall(listing):
        fields = {
            key: int(value, 0) if value[0].isdigit() else value
            for key, value in re.findall(r"(\w+) = (\w+)", rest)
        }
        if kind == "SET":
            registers[name] = fields
        elif name in COMPUTING:
            passes.append(registers | {"OP": fields | {"name": name}})
    return passes
