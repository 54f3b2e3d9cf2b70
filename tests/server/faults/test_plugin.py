"""The plugin in a suite of a user's own, which knows it only through the installed package."""

import re
import subprocess
import sys

import pytest

SUITE = """
import numpy as np, pytest
from delegate import Delegate, Session
from delegate.testing import ModelBuilder

def relu():
    builder = ModelBuilder()
    return builder.build(builder.op("RELU", builder.input("x", [1])))

@pytest.fixture
def session(accelerator):
    with Delegate(accelerator.address) as npu, Session(relu(), npu) as session:
        yield session

@pytest.mark.parametrize("again", range(2))
def test_isolated(accelerator, again):
    assert accelerator.calls() == []
    Delegate(accelerator.address).close()
    accelerator.crash()

@pytest.mark.accelerator(profile="xnnpack")
def test_marked(accelerator):
    assert accelerator.device.info().name == "xnnpack"

@pytest.mark.accelerator("xnnpack", "reference")
def test_marked_twice(accelerator):
    pass

def test_too_few_calls(accelerator, session):
    accelerator.fail("execute", "OP_FAILED", call=2)
    session.run(np.zeros(1, "f"))

def test_no_such_op(accelerator):
    accelerator.refuse("RELU", "TANH")
    with Delegate(accelerator.address) as npu:
        npu.plan(relu())

def test_own_failure(accelerator):
    accelerator.hang("release")
    assert False

def test_skipped(accelerator):
    accelerator.hang("release")
    pytest.skip()

def test_released_in_teardown(accelerator, session):
    accelerator.fail("release")

def test_never_released(accelerator):
    accelerator.fail("release")
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-n2"]], ids=["plain", "xdist"])
def test_a_user_s_suite(tmp_path, flags):
    (tmp_path / "test_app.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "--strict-markers", "-rA", "-Werror", *flags]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert sorted(re.findall(r"^(PASSED|FAILED|ERROR) test_app.py::test_(\w+)", printed, re.M)) == [
        ("ERROR", "marked_twice"),
        ("ERROR", "never_released"),
        ("FAILED", "no_such_op"),
        ("FAILED", "own_failure"),
        ("FAILED", "too_few_calls"),
        ("PASSED", "isolated"),
        ("PASSED", "isolated"),
        ("PASSED", "marked"),
        ("PASSED", "never_released"),
        ("PASSED", "released_in_teardown"),
    ], printed
    assert "never fired:\n  fail(on='execute', call=2): it saw 1 matching call" in printed
    assert re.search(r"op='TANH'\): it saw 0 .* their ops were RELU", printed)


def test_loading_the_plugin_imports_nothing_heavy():
    code = "import sys, accelerator_server.testing.pytest_plugin; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "accelerator_server.testing.pytest_plugin" in loaded
    assert not loaded & {"grpc", "numpy", "msgspec", "google.protobuf"}
