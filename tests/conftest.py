"""Fixtures for every test: a real server, the command, and ad hoc profiles."""

import gc
import json
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from delegate import Delegate
from delegate.cli import main

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure():
    # By default they are loaded once the kernels have run for long enough, in whichever test.
    os.environ.setdefault("DELEGATE_FUSED_LOOPS", "never")
    # A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    threadpool_limits(1)  # each core has a worker, and idle BLAS threads would spin on the others
    gc.freeze()  # or every full collection walks thousands of test items


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test reads a compiler's answers from an earlier run, or leaves any behind."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def address():
    """The address of a `reference` server in a child process."""
    with Delegate("reference") as owner:
        yield owner.address


@pytest.fixture(scope="session")
def npu(address):
    """`reference` through gRPC. Planning fails if any node would run on the CPU, and no run
    falls back."""
    with Delegate(address, require_full=True, on_error="raise") as delegate:
        yield delegate


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs `delegate` in this process, on the words of a line and then on whole arguments.
    Gives the exit status, stdout and stderr."""

    def call(line, *more):
        monkeypatch.setattr(sys, "argv", ["delegate", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def profile(tmp_path):
    """Writes a profile that extends `reference` with the given keys, and returns its path."""

    def write(name="small", **keys):
        path = tmp_path / f"{name}.toml"
        keys = {"name": name, "extends": "reference", **keys}
        path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
        return path

    return write
