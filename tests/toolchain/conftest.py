"""These tests run Vela, which has no wheel for some Pythons and machines."""

import pytest

from accelerator_server.backends.vela import job
from accelerator_server.backends.vela.compiler import installed_version
from delegate import Delegate


@pytest.fixture(autouse=True)
def needs_vela():
    if installed_version() is None:
        pytest.skip("Vela is not installed")


@pytest.fixture(scope="session")
def u55():
    """Through gRPC."""
    with Delegate("ethos-u55") as npu:
        yield npu


@pytest.fixture(scope="session")
def micro():
    pytest.importorskip("tflite_micro")
    with Delegate("tflite-micro") as runtime:
        yield runtime


@pytest.fixture
def vela_runs(mocker, monkeypatch, tmp_path):
    """Counts the runs of Vela for devices in this process, which start with an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return mocker.spy(job, "run_vela")
