"""Run these after `pip install .` in this folder."""

import json
import struct
import subprocess
import sys

import numpy as np
import pytest

from delegate import Delegate, Session
from delegate.testing import ModelBuilder, assert_delegated

X = np.linspace(-3, 3, 8, dtype=np.float32)


def run_on(device):
    """The ops that the device ran, through gRPC."""
    b = ModelBuilder()
    (y,) = b.custom("AcmeSnake", [b.input("x", [8])], [b.tensor([8])], struct.pack("<f", 2))
    with Delegate(device, on_error="raise") as npu:
        session = Session(b.build(y), npu)
        assert session.run(X)[y.name] == pytest.approx(X + (1 - np.cos(4 * X)) / 4, abs=1e-5)
    assert_delegated(session.plan, "AcmeSnake")
    return [operation.op for operation in session.plan.partitions[0].operations]


def test_the_chip_runs_the_op_whole():
    assert run_on("acme") == ["SNAKE"]


def test_another_chip_gets_the_lowering(tmp_path):
    (tmp_path / "plain.toml").write_text('extends = "reference"\nwithout = ["SNAKE"]')
    assert run_on(tmp_path / "plain.toml") == ["MUL", "SIN", "MUL", "DIV", "ADD"]


def test_a_file_of_the_added_format_runs():
    layers = [["scale", ["x", "w"], "scaled"], ["sine", ["scaled"], "y"]]
    net = {"width": 8, "weights": {"w": [2] * 8}, "layers": layers}
    session = Session(b"ACME" + json.dumps(net).encode())
    assert session.run(X[np.newaxis])["y"][0] == pytest.approx(np.sin(2 * X), abs=1e-6)


def test_conform_checks_the_lowering():
    command = [sys.executable, "-m", "delegate", "conform", "--device", "acme"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "passed   lowering_snake_by_sine" in printed
