"""ONNX Runtime's execution providers behind the Device protocol."""

import os
import signal
import subprocess
import sys
from contextlib import closing

import numpy as np
import onnxruntime
import pytest

from accelerator_server import serve
from accelerator_server.backends.onnxruntime.device import OnnxRuntimeDevice
from accelerator_server.backends.onnxruntime.worker import ProviderSetup
from accelerator_server.command import _provider
from accelerator_server.devices import open_device
from delegate import ConfigError, Delegate, DeviceError, Session, reports
from delegate.testing import assert_delegated
from tests.exporting.test_export import X, block
from tests.planner.devices import chain, codes
from tests.support import models
from tests.support.data import lacking, tflite_path
from tests.support.litert import LiteRt, assert_all_close
from tests.support.onnx_graphs import OnnxGraph, run_onnxruntime

SERVER = [sys.executable, "-m", "accelerator_server", "--device", "onnxruntime"]


@pytest.fixture(scope="module")
def device():
    with closing(open_device("onnxruntime")) as opened:
        yield opened


@pytest.fixture(scope="module")
def npu(device):
    with serve(device) as server, Delegate(server.address, on_error="raise") as connected:
        yield connected


def test_a_float_model_at_two_shapes_and_node_by_node(npu):
    session = Session(block(), npu)
    assert_delegated(session.plan)
    for x in (X, X[:1]):
        assert_all_close(session.run(x), run_onnxruntime(block(), {"x": x}))
    assert reports.compare(block(), npu).first_divergence is None


def test_an_int8_model_is_close_to_litert_after_one_question(npu, device, mocker):
    path = tflite_path("mlperf_kws_int8")
    oracle = LiteRt(path)
    inputs = models.sample_inputs(oracle.interpreter.get_input_details(), np.random.default_rng(0))
    objection = mocker.spy(device, "_objection")
    session = Session(path, npu)
    assert_delegated(session.plan)
    assert objection.call_count == 1
    (got,), (wanted,) = session.run(inputs).values(), oracle.run(inputs)
    np.testing.assert_allclose(got.astype(int), wanted, atol=2)
    assert reports.compare(path, npu).first_divergence is None


def test_the_node_that_fails_a_whole_graph_is_found_and_refused(npu):
    graph = OnnxGraph()
    x = graph.input("x", [3], "float64")
    for op in ("Abs", "Neg", "Atan", "Neg"):  # the CPU provider has no Atan of float64
        x = graph.op(op, x)
    session, values = Session(graph.build(x), npu), np.float64([-1, 2, 3])
    assert codes(session.plan) == [[], [], ["runtime"], []]
    assert "Could not find an implementation for Atan" in session.plan.nodes[2].reasons[0].message
    assert_all_close(session.run(values), [np.arctan(abs(values))])


@pytest.mark.slow
def test_a_crash_is_a_device_failure_and_the_next_run_recovers(npu, device):
    session, x = Session(chain("NEG"), npu), np.float32([[1, -2, 3, 4]])
    process, _ = device._worker._running
    os.kill(process.pid, signal.SIGKILL)
    process.join()
    with pytest.raises(DeviceError, match="ONNX Runtime crashed"):
        session.run(x)
    assert_all_close(session.run(x), [-x])


@pytest.mark.slow
def test_what_a_provider_leaves_never_runs_on_the_cpu_provider(mocker):
    name = "AzureExecutionProvider"  # it takes no standard op, and so calls no service
    if name not in onnxruntime.get_available_providers():
        lacking(f"this ONNX Runtime has no {name}")
    with (
        closing(OnnxRuntimeDevice(ProviderSetup(name))) as device,
        serve(device) as server,
        Delegate(server.address, on_error="raise") as npu,
    ):
        plan = npu.plan(chain("NEG", "ABS"))
        assert [node.reasons[0].message for node in plan.nodes] == [
            f"{name} does not take its Neg",
            f"{name} does not take its Abs",
        ]
        mocker.patch.object(device, "_objection", return_value=None)
        with pytest.raises(DeviceError, match="fallback to CPU EP has been explicitly disabled"):
            Session(chain("FLOOR"), npu)


@pytest.mark.slow
def test_conform(cli):
    status, out, _ = cli("conform --device onnxruntime")
    assert (status, "failed" in out) == (0, False), out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "no such provider, only"), (["--onnxruntime-library", "missing.so"], "missing.so")],
)
def test_a_provider_that_does_not_load_is_named(flags, message):
    command = [*SERVER, "--onnxruntime-provider", "Missing", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "error: Missing: " in done.stderr) == (2, True)
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((["litert"], "P", None, []), "needs --device onnxruntime"),
        ((["onnxruntime"], None, "p.so", []), "need --onnxruntime-provider"),
        ((["onnxruntime"], "P", None, ["key"]), "is KEY=VALUE"),
    ],
)
def test_flags_that_would_be_ignored_are_errors(flags, message):
    with pytest.raises(ConfigError, match=message):
        _provider(*flags)
