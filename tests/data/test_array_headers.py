"""An array that the model cannot take is refused from its header, before it is read."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

from delegate.testing import ModelBuilder


def model_of_input(name):
    builder = ModelBuilder()
    return builder.build(builder.op("RELU", builder.input(name, [1, 3])))


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(model_of_input("x"))
    Path("set").mkdir()


def save_header(path, shape):
    """Leaves the values out, so whatever reads them finds the file cut short."""
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    if path.endswith(".npy"):
        Path(path).write_bytes(header.getvalue())
        return
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", header.getvalue())


COMMANDS = [
    "run m.tflite --device cpu --input set/big.{}",
    "compare m.tflite --device cpu --input set",
    "compare m.tflite --device cpu --data set/big.{}",
    "evaluate m.tflite --data set/big.{}",
    "evaluate m.tflite --data set",
    "fit m.tflite --device ethos-u55 -o out.tflite --calibration set/big.{}",
]


@pytest.mark.parametrize("suffix", ["npy", "npz"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_sample_of_1_gb_is_refused_for_its_shape(cli, command, suffix):
    save_header(f"set/big.{suffix}", (1, 250_000_000))
    status, _, err = cli(command.format(suffix))
    assert status == 2
    assert f"big.{suffix}" in err
    assert "[1, 3]" in err


def test_an_array_that_is_not_asked_for_is_not_read(cli):
    save_header("both.npz", (1, 250_000_000))
    Path("m.tflite").write_bytes(model_of_input("y"))
    with zipfile.ZipFile("both.npz", "a") as archive, archive.open("y.npy", "w") as member:
        np.save(member, np.float32([[1, -2, 3]]))
    status, out, _ = cli("run m.tflite --device cpu --input y=both.npz")
    assert (status, "[[1. 0. 3.]]" in out) == (0, True)


@pytest.mark.parametrize("shape", [(1, -3), (1, 0, 2**70), (1, 2**40)])
@pytest.mark.parametrize("command", COMMANDS[3:5])
def test_a_shape_that_no_array_has(cli, command, shape):
    save_header("set/big.npy", shape)
    status, _, err = cli(command.format("npy"))
    assert (status, "big.npy" in err) == (2, True)
