"""`delegate explain` and `delegate check`, through a real server."""

import json
from pathlib import Path

import pytest

from delegate.testing import ModelBuilder

NAME = "\x1b[2J[bold]\n\u202e\x9b"


@pytest.fixture
def cli(cli, tmp_path, monkeypatch, address):
    """Runs a command on ABS then TANH, both with odd names. NPU stands for a server."""
    monkeypatch.chdir(tmp_path)
    b = ModelBuilder()
    first = b.op("ABS", b.input("x", [1, 4]), name=f"a{NAME}")
    Path("m.tflite").write_bytes(b.build(b.op("TANH", first, name=NAME)))

    def call(line):
        command, *words = (address if word == "NPU" else word for word in line.split())
        return cli(command, "m.tflite", *words)

    return call


def test_devices_side_by_side(cli):
    status, out, _ = cli("explain --device cpu --device NPU")
    assert (status, out.split()[:2]) == (0, ["cpu", "reference"])
    both = json.loads(cli("explain --device cpu --device NPU --json")[1])["devices"]
    assert [each["summary"]["device_nodes"] for each in both] == [0, 2]
    trails = json.loads(cli("explain --device cpu --device NPU --json --node 1")[1])["devices"]
    assert [trail["node"]["placement"] for trail in trails] == ["cpu", "device"]


def test_exit_statuses_of_check(cli):
    Path("printed.json").write_text(cli("explain --device NPU --json")[1])
    Path("both.json").write_text(cli("explain --device NPU --device cpu --json")[1])
    for line, wanted, words in [
        ("--expect p.json", 2, "p.json: there is no such plan file"),
        ("--expect both.json", 2, "compares devices"),
        ("--expect .", 2, "cannot read it"),
        ("--update", 2, "needs --expect"),
        ("--expect p.json --update", 0, "written"),
        ("--expect p.json --require-full --max-memory 32", 0, "within the budget of 32"),
        ("--expect p.json --exclude TANH", 1, "is now on the CPU"),
        ("--expect printed.json --exclude TANH --json", 1, '"passed": false'),
        ("--require-full --exclude TANH", 1, "is on the CPU"),
        ("--max-memory 1", 1, "above the budget of 1"),
        ("--max-cycles 1000000", 2, "cannot be checked"),
    ]:
        status, out, err = cli(f"check --device NPU {line}")
        assert (status, words in (err if wanted == 2 else out)) == (wanted, True), line


def test_names_stay_text(cli):
    cli("check --device NPU --expect p.json --update")
    assert Path("p.json").read_text("ascii").replace("\n", "").isprintable()
    for line in [
        "explain",
        "explain --node 1",
        "explain --device cpu",
        "check --expect p.json",
        "check --require-full",
    ]:
        _, out, _ = cli(f"{line} --device NPU --exclude TANH")
        assert r"\x1b[2J[bold]\n\u202e\x9b" in out, line
        assert out.replace("\n", "").isprintable(), line
    assert json.loads(cli("explain --device NPU --node 1 --json")[1])["node"]["name"] == NAME


@pytest.mark.parametrize(
    ("line", "op", "compiler"),
    [
        ("explain --device NPU", "ethos-u", "by Vela"),
        ("explain --device cpu --json", "edgetpu-custom-op", "for the Edge TPU"),
        ("check --device NPU --expect p.json --update", "ethos-u", "by Vela"),
        ("estimate --device NPU", "ethos-u", "by Vela"),
        ("estimate --device cpu", "ethos-u", "by Vela"),
    ],
)
def test_a_compiled_file_is_bad_input(cli, line, op, compiler):
    b = ModelBuilder()
    (hidden,) = b.custom(op, [b.input("x", [1])], [b.tensor([1])])
    Path("m.tflite").write_bytes(b.build(b.op("TANH", hidden)))
    words = f"the file is already compiled {compiler}; give the original model instead"
    assert cli(line) == (2, "", f"error: m.tflite: {words}\n")
    assert not Path("p.json").exists()
