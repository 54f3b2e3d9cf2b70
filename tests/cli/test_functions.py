"""Each command prints what its Python function returns, and lists only its own flags."""

import json

import numpy as np
import pytest
from typer.main import get_command

import delegate
from delegate import reports, testing
from delegate.cli.commands import build_app
from delegate.testing import ModelBuilder

COMMANDS = sorted(get_command(build_app()).commands)
OF_RUNS = {"--on-error", "--priority", "--prepare-timeout", "--execute-timeout", "--run-timeout"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    builder = ModelBuilder()
    (tmp_path / "log.tflite").write_bytes(builder.build(builder.op("LOG", builder.input("x", [4]))))
    builder = ModelBuilder()
    x = builder.input("x", [1, 4], "int8", scale=0.5)
    (tmp_path / "add.tflite").write_bytes(builder.build(builder.op("ADD", x, x, scale=1)))
    (tmp_path / "labels.txt").write_text("ant\nbee\ncat\ndog\n")
    np.save("floats.npy", np.float32([1, 0, -1, np.inf]))
    np.save("integers.npy", np.int8([[1, 2, 9, 3]]))


def flags_in_help(cli, command):
    return {word for word in cli(command, "--help")[1].split() if word.startswith("--")}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_json(cli, command):
    assert "--json" in flags_in_help(cli, command)


@pytest.mark.parametrize("command", ["fit", "export", "explain", "check", "estimate"])
def test_a_command_that_runs_nothing_on_the_device_lists_no_flag_for_runs(cli, command):
    listed = flags_in_help(cli, command)
    assert {"--signature", "--hybrid"} <= listed
    assert listed.isdisjoint({*OF_RUNS, "--cache-dir"})


def test_a_flag_that_is_not_listed_is_still_accepted(cli, address):
    assert cli("check log.tflite --on-error raise --run-timeout 5 --device", address)[0] == 0


def test_run_gives_json_for_values_that_are_not_finite(cli):
    status, out, _ = cli("run log.tflite --device cpu --input floats.npy --json")
    printed = json.loads(out, parse_constant=pytest.fail)
    assert (status, printed["outputs"][0]["values"]) == (0, [0, "-inf", "nan", "inf"])
    assert printed == delegate.run("log.tflite", None, "floats.npy").to_dict()


def test_run_names_the_top_classes(cli, npu):
    result = delegate.run("add.tflite", npu, ["x=integers.npy"], labels="labels.txt")
    (best, *_) = result.to_dict()["outputs"][0]["top_classes"]
    assert best == {"example": 0, "number": 2, "score": 9, "label": "cat"}
    line = "run add.tflite --input integers.npy --labels labels.txt --device"
    assert cli(line, npu.address)[1] == f"{result}\n"


def test_compare_reads_files_in_python_too(cli, npu):
    out = cli("compare add.tflite --input integers.npy --json --device", npu.address)[1]
    assert json.loads(out) == reports.compare("add.tflite", npu, "integers.npy").to_dict()


def test_devices(cli, address):
    found = delegate.devices(address)
    assert [info.name for info in found.devices] == ["reference"]
    assert json.loads(cli("devices --json", address)[1]) == found.to_dict()
    assert cli("devices", address)[1] == f"{found}\n"


@pytest.mark.slow
def test_the_chip_sweep(cli):
    choice = reports.choose_chip("add.tflite", "ethos-u55*", max_latency=1)
    assert [each.macs_per_cycle for each in choice.estimates] == [32, 64, 128, 256]
    out = cli("estimate add.tflite --device ethos-u55* --max-latency 1s --json")[1]
    assert json.loads(out) == choice.to_dict()


@pytest.mark.slow
def test_conform(cli, address, mocker):
    conform = mocker.spy(testing, "conform")
    status, out, _ = cli("conform --device", address)
    assert (status, out) == (0, f"{conform.spy_return}\n")
    assert conform.spy_return.to_dict()["passed"]
