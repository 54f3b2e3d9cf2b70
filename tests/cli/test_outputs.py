"""No output of any command goes over an input."""

import os
from pathlib import Path

import numpy as np
import pytest

from delegate import ConfigError, export, reports
from delegate.files import TFLITE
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


PLAN = (Path(__file__).parents[1] / "reports/samples/plan-v1.json").read_text()
OTHERS = {
    "package.json": '{\n  "name": "app"\n}\n',
    "list.json": "[1, 2]",
    "versioned.json": '{"format_version": 7}',
    "conflict.json": '{\n<<<<<<< HEAD\n  "name": "app"\n',
    "profiler.json": '{"traceEvents": [{"name": "main", "ph": "X"}]}',
    "padded.json": " " * 100 + "[1]",
    "package": '{"name": "app"}',
}


@pytest.mark.parametrize(
    ("line", "name", "content"),
    [
        *(("estimate --trace", *other) for other in OTHERS.items()),
        *(("check --update --expect", *other) for other in OTHERS.items()),
        pytest.param("estimate --trace", "plan.json", PLAN, id="plan"),
        ("explain --html", "index.html", "<!doctype html>\n<title>Mine</title>"),
        ("export -o", "locked.tflite", "an encrypted model"),
    ],
)
def test_a_file_that_only_has_the_right_name_is_kept(cli, address, line, name, content):
    Path(name).write_text(content)
    command, *flags = line.split()
    device = "chip.toml" if command == "estimate" else address
    status, _, err = cli(command, "m.tflite", "--device", device, *flags, name)
    assert Path(name).read_text() == content
    assert (status, f"{name}: cannot write it: it exists and is not" in err) == (2, True)


def test_a_data_set_is_not_taken_for_earlier_outputs(cli):
    before = contents()
    assert cli("run m.tflite --device cpu -o x.npz")[0] == 2
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "export -o new.nnef",
        "export -o new.cc",
        "export -o new.H",
        "export -o new.tflite.gz",
        "fit -o new.nnef",
        "run -o new.npy",
        "explain --html new.pdf",
    ],
)
def test_a_name_that_promises_another_format_is_refused(cli, address, line):
    command, flag, name = line.split()
    status, _, err = cli(command, "m.tflite", "--device", address, flag, name)
    assert (status, "names another format" in err, Path(name).exists()) == (2, True, False)


@pytest.mark.parametrize("name", ["new", "new.bin", "new.v2", "new.TFLITE"])
def test_a_name_that_promises_nothing_is_taken(name):
    assert export("m.tflite", name).path.read_bytes()[4:8] == b"TFL3"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
@pytest.mark.parametrize("line", ["export -o", "run -o", "check --update --expect"])
def test_a_replaced_file_keeps_its_mode_and_gets_a_new_time(cli, line, mode):
    Path("out").touch()
    Path("out").chmod(mode)
    os.utime("out", (0, 0))
    command, *flags = line.split()
    assert cli(command, "m.tflite", "--device", "cpu", *flags, "out")[0] == 0
    written = Path("out").stat()
    assert (written.st_mode & 0o777, written.st_mtime > 0) == (mode, True)


def test_no_other_user_can_reach_a_draft():
    with TFLITE.replacing("new.tflite") as draft:
        draft.touch()
        assert draft.parent.stat().st_mode & 0o077 == 0
