"""The server that a command starts before its imports."""

import subprocess
import sys

import pytest

from delegate import ConfigError, Delegate
from delegate.cli.start import likely_server


@pytest.fixture
def started(mocker):
    return mocker.spy(subprocess, "Popen")


@pytest.mark.parametrize("flags", [["--device", "ethos-u55"], ["--device=ethos-u55"]])
def test_the_delegate_takes_the_server_that_was_started_for_it(started, flags):
    with likely_server(["run", "model.tflite", *flags]):
        assert started.call_count == 1
        with Delegate("ethos-u55"):
            assert started.call_count == 1
        assert started.spy_return.poll() is not None


def test_a_wrong_guess_is_not_used_and_is_ended(started):
    with likely_server(["run", "model.tflite"]), Delegate("ethos-u55"):
        guessed, wanted = started.spy_return_list
        assert "ethos-u55" in wanted.args
    assert guessed.poll() is not None


def test_a_bad_device_is_reported_only_when_it_is_wanted():
    with (
        likely_server(["run", "model.tflite", "--device=nonesuch"]),
        pytest.raises(ConfigError, match="nonesuch"),
    ):
        Delegate("nonesuch")


@pytest.mark.parametrize(
    "line", ["", "run", "run --help", "devices x", "run m --device CPU", "run m --device=unix:s"]
)
def test_no_server_starts_for_a_command_that_needs_none(started, line):
    with likely_server(line.split()):
        started.assert_not_called()


@pytest.mark.parametrize(
    ("module", "slow"),
    [
        ("delegate.cli.commands, delegate.cli.run", "delegate.reports"),
        ("delegate.session.session, accelerator_server.simulator.device", "ml_dtypes"),
    ],
)
def test_a_start_waits_for_no_slow_import(module, slow):
    code = f"import sys, {module}; sys.exit({slow!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
