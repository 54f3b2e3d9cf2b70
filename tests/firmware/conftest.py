import pytest

import delegate
from accelerator_server.backends.vela.compiler import installed_version
from tests.toolchain.samples import convolutions


@pytest.fixture(scope="session")
def u55():
    if installed_version() is None:
        pytest.skip("Vela is not installed")
    with delegate.Delegate("ethos-u55") as npu:
        yield npu


@pytest.fixture(scope="session")
def micro():
    pytest.importorskip("tflite_micro")
    with delegate.Delegate("tflite-micro") as runtime:
        yield runtime


@pytest.fixture(scope="session")
def firmware(u55):
    return delegate.compile(convolutions(), u55)
