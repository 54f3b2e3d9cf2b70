"""No output of any command goes over an input."""

import os
from pathlib import Path

import numpy as np
import pytest

from delegate import ConfigError, reports
from tests.planner.devices import chain

PRICED = 'extends = "reference"\n[cost]\nclock_hz = 1e6\nmacs_per_cycle = 8\n'


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("m.tflite", "m.html", "m.json", "m.npz"):
        Path(name).write_bytes(chain("RELU"))
    Path("link.html").symlink_to("m.tflite")
    os.link("m.tflite", "hard.html")
    Path("parent.toml").write_text(PRICED)
    Path("chip.toml").write_text('extends = "parent.toml"')
    Path("labels.txt").write_text("a\nb\nc\nd\n")
    np.savez("x.npz", x=np.ones((1, 4), np.float32))
    Path("set").mkdir()
    np.save("set/0.npy", np.ones((1, 4), np.float32))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*.*")}


@pytest.mark.parametrize(
    "line",
    [
        "explain m.tflite --device cpu --html m.tflite",
        "explain m.html --device cpu --html ./m.html",
        "explain m.tflite --device cpu --html link.html",
        "explain m.tflite --device cpu --html hard.html",
        "explain m.tflite --device chip.toml --html parent.toml",
        "compare m.tflite --device cpu --input set --html set/0.npy",
        "estimate m.json --device chip.toml --trace m.json",
        "estimate m.tflite --device chip.toml --trace chip.toml",
        "check m.json --device cpu --expect m.json --update",
        "run m.npz --device cpu --output m.npz",
        "run m.tflite --device cpu --input x=x.npz --output x.npz",
        "run m.tflite --device cpu --labels labels.txt --output labels.txt",
    ],
)
def test_an_input_is_never_replaced(cli, line):
    before = contents()
    status, _, err = cli(line)
    assert (status, f"{line.removesuffix(' --update').split()[-1].lstrip('./')}:" in err) == (
        2,
        True,
    )
    assert contents() == before


def test_nor_from_python():
    with pytest.raises(ConfigError, match=r"m\.html: cannot write it: it is an input"):
        reports.write_html(reports.explain("m.html", None), "m.html")


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", ["explain --html", "run --output", "estimate --trace", "check --update --expect"]
)
def test_an_earlier_output_is_replaced_whatever_its_name(cli, line):
    command, *flags = line.split()
    for _ in range(2):
        assert cli(command, "m.tflite", "--device", "chip.toml", *flags, "out")[0] == 0
    assert Path("out").stat().st_size
