"""`serve` and the `accelerator-server` command: addresses, several devices, and refusals."""

import re
import signal
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import ConfigError, Delegate, Session
from tests.server.samples import X, relu_file

COMMAND = [sys.executable, "-m", "accelerator_server"]


@pytest.fixture
def folder():
    """Short enough for a socket's path, which `tmp_path` may not be."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def assert_serves(address, **options):
    with Delegate(address, require_full=True, **options) as npu:
        assert Session(relu_file(), npu).run(X)["y"].tolist() == [0, 0, 0.5, 2]


def test_several_devices_need_a_name(profile):
    with serve(SimulatedDevice(), SimulatedDevice(profile(only=[]))) as server:
        assert_serves(server.address, device_name="reference")
        with Delegate(server.address, device_name="SMALL") as npu:
            plan = npu.plan(relu_file())
        assert (plan.device, plan.nodes[0].placement) == ("small", "cpu")
        with pytest.raises(ConfigError, match='"reference", "small"; choose one with device_name'):
            Delegate(server.address)
        with pytest.raises(ConfigError, match='did you mean "small"'):
            Delegate(server.address, device_name="smal")


@pytest.mark.parametrize("names", [[], ["a", "a"], ["a", "A"]])
def test_devices_need_names_of_their_own(profile, names):
    with pytest.raises(ConfigError, match="a name of its own"):
        serve(*(SimulatedDevice(profile(name)) for name in names))


@pytest.mark.parametrize("name", ["socket", "a b%41?#é"])
def test_a_unix_socket_is_private_and_removed(folder, name):
    path = folder / name
    with serve(SimulatedDevice(), listen=f"unix:{path}") as server:
        assert server.address == f"unix:{path}"
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert_serves(server.address)
    assert not path.exists()


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "unix:{}/socket"])
def test_an_address_in_use_stays_with_its_server(folder, listen):
    with serve(SimulatedDevice(), listen=listen.format(folder)) as first:
        with pytest.raises(ConfigError, match="cannot listen on"):
            serve(SimulatedDevice(), listen=first.address)
        assert_serves(first.address)


def test_a_name_is_refused_if_any_of_its_addresses_is_taken():
    with serve(SimulatedDevice(), listen="127.0.0.1:0") as first:
        with pytest.raises(ConfigError, match="cannot listen on"):
            serve(SimulatedDevice(), listen=f"localhost:{first.address.rpartition(':')[2]}")
        assert_serves(first.address)


def test_a_stale_socket_is_replaced_but_a_file_is_not(folder):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(folder / "stale"))
    with serve(SimulatedDevice(), listen=f"unix:{folder}/stale") as server:
        assert_serves(server.address)
    (folder / "notes").write_text("keep")
    for name in ("notes", "no/folder"):
        with pytest.raises(ConfigError, match="cannot listen on"):
            serve(SimulatedDevice(), listen=f"unix:{folder}/{name}")
    assert (folder / "notes").read_text() == "keep"


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0", "192.0.2.1:0", "localhost.invalid:0"])
def test_beyond_loopback_is_refused(mocker, listen):
    server = mocker.patch(
        "accelerator_server.rpc.server.Server"
    )  # even a broken guard binds nothing
    with pytest.raises(ConfigError, match="--insecure"):
        serve(SimulatedDevice(), listen=listen)
    server.assert_not_called()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_command_announces_its_address_and_stops_quietly(profile, stop):
    command = [*COMMAND, "--device", "reference", "--device", profile(), "--log-level", "error"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            line = process.stdout.readline()
            assert re.fullmatch(r"listening on grpc://127\.0\.0\.1:[1-9]\d*\n", line)
            assert_serves(line.split()[-1], device_name="small")
            process.send_signal(stop)
            assert (*process.communicate(timeout=60), process.returncode) == ("", "", 0)
        finally:
            process.kill()


def test_the_command_reports_a_port_in_use_in_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        done = subprocess.run(
            [*COMMAND, "--listen", listen], capture_output=True, text=True, timeout=60
        )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"error: cannot listen on {listen}: it is in use, or not allowed\n"
