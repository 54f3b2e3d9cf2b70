"""The embedded server never outlives its Delegate or its parent, and leaves nothing behind."""

import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from delegate import ConfigError, Delegate, DelegateError, DeviceError, Session
from tests.server.samples import X, relu_file

# The server inherits the pipe that the test passes, so the pipe ends when both processes have.
PARENT = """
import functools, subprocess, sys
from delegate import Delegate
subprocess.Popen = functools.partial(subprocess.Popen, pass_fds=[int(sys.argv[1])])
npu = Delegate()
print(npu.address, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def scratch(monkeypatch, tmp_path):
    """The temporary folder. `tmp_path` comes first, or pytest would put its own in there."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


@pytest.fixture
def popen(mocker):
    return mocker.spy(subprocess, "Popen")


def test_close_ends_the_child(scratch, popen):
    with Delegate() as npu:
        session = Session(relu_file(), npu)
        path = Path(npu.address.removeprefix("unix:"))
        assert path.is_socket()
        assert path.parent.stat().st_mode & 0o077 == 0
    assert popen.spy_return.returncode is not None
    assert not list(scratch.iterdir())
    npu.close()
    with pytest.raises(DelegateError, match="closed"):
        session.run(X)


def test_a_killed_child_is_a_device_error(scratch, popen):
    with Delegate(on_error="raise") as npu:
        session = Session(relu_file(), npu)
        popen.spy_return.kill()
        popen.spy_return.wait()
        with pytest.raises(DeviceError, match="DEAD_OBJECT"):
            session.run(X)
    assert not list(scratch.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("killed", [True, False])
def test_the_child_ends_with_its_parent(killed):
    ours, theirs = os.pipe()
    command = [sys.executable, "-c", PARENT, str(theirs)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [theirs]}
    with subprocess.Popen(command, text=True, **pipes) as parent:
        os.close(theirs)
        path = Path(parent.stdout.readline().strip().removeprefix("unix:"))
        assert path.is_socket()
        if killed:
            parent.kill()
    ended = select.select([ours], [], [], 30)[0]
    os.close(ours)
    assert ended
    assert not path.parent.exists()


def test_a_bad_profile_is_reported_as_the_child_saw_it(scratch, profile):
    with pytest.raises(ConfigError, match=r'small\.toml: unknown key "colour"'):
        Delegate(profile(colour="red"))
    assert not list(scratch.glob("npu-delegate-*"))


def test_a_child_that_cannot_start(scratch, monkeypatch):
    with pytest.raises(ConfigError, match=r"\\x00"):
        Delegate("a\0b")
    monkeypatch.setattr(sys, "executable", str(scratch / "gone"))
    with pytest.raises(DeviceError, match="did not start"):
        Delegate()
    assert not list(scratch.iterdir())


def test_what_is_no_device():
    with pytest.raises(ConfigError, match="not int"):
        Delegate(3)
