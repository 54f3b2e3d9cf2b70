"""LiteRT behind the Device protocol: with its own kernels, and with a real shared library."""

import shutil
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

from accelerator_server.backends.litert.device import LiteRtDevice
from accelerator_server.backends.litert.worker import LiteRtSetup
from delegate import Delegate, DeviceError, Session, reports
from delegate.testing import assert_delegated
from delegate.testing.contract.device_checks import DEVICE_CHECKS
from delegate.testing.contract.subject import DeviceUnderTest
from tests.exporting.test_export import X, block
from tests.planner.devices import chain
from tests.support import models
from tests.support.data import lacking, tflite_path
from tests.support.litert import LiteRt, assert_all_close
from tests.support.onnx_graphs import OnnxGraph, run_onnxruntime

SERVER = [sys.executable, "-m", "accelerator_server", "--device", "litert", "--log-level", "off"]


@pytest.fixture(scope="module", params=["xnnpack", "reference"])
def device(request):
    with closing(LiteRtDevice(LiteRtSetup(request.param))) as opened:
        yield opened


@contextmanager
def served(*flags):
    with subprocess.Popen([*SERVER, *map(str, flags)], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("check", DEVICE_CHECKS, ids=lambda check: check.__name__)
def test_contract(device, check):
    check(DeviceUnderTest(device))


@pytest.mark.slow
def test_conform(cli):
    status, out, _ = cli("conform --device litert")
    assert (status, "failed" in out) == (0, False), out


def test_an_onnx_model_at_two_shapes_and_node_by_node(device):
    npu = Delegate(device, require_full=True)
    session = Session(block(), npu)
    for x in (X, X[:1]):
        assert_all_close(session.run(x), run_onnxruntime(block(), {"x": x}))
    assert reports.compare(block(), npu).first_divergence is None


def test_the_reference_kernels_give_their_own_bits_through_grpc():
    path = tflite_path("mlperf_kws_int8")
    oracle = LiteRt(path)
    inputs = models.sample_inputs(oracle.interpreter.get_input_details(), np.random.default_rng(0))
    with (
        served("--litert-kernels", "reference") as address,
        Delegate(address, require_full=True) as npu,
    ):
        assert_all_close(Session(path, npu).run(inputs), oracle.run(inputs))


@pytest.mark.slow
def test_a_library_takes_what_it_claims_and_its_crash_is_a_device_failure(tmp_path):
    compiler = shutil.which("cc") or lacking("there is no C compiler")
    source, library = Path(__file__).with_name("neg_delegate.c"), tmp_path / "neg.so"
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source], check=True)
    x = np.float32([[1, -2, 3, 4]])
    with (
        served("--litert-delegate", library, "--litert-option", "bias=100") as address,
        Delegate(address, on_error="raise") as npu,
    ):
        session = Session(chain("RELU", "NEG", "ABS"), npu)
        assert_delegated(session.plan, "NEG", allow_cpu=["RELU", "ABS"])
        assert "library does not take its RELU" in session.plan.nodes[0].reasons[0].message
        with pytest.raises(DeviceError, match="LiteRT crashed") as caught:
            session.run(x * 13)
        assert caught.value.nodes == (1,)
        assert_all_close(session.run(x), [100 - x.clip(0)])


@pytest.mark.slow
def test_a_library_that_does_not_load_is_named():
    done = subprocess.run(
        [*SERVER, "--litert-delegate", "missing.so"], capture_output=True, text=True
    )
    assert (done.returncode, "error: missing.so" in done.stderr) == (2, True)
    assert "Traceback" not in done.stderr


def test_a_prepare_does_not_put_its_query_to_the_runtime_again(device, mocker):
    objection = mocker.spy(device, "_objection")
    with Delegate(device) as npu, Session(chain("NEG", "ABS", "NEG", "ABS"), npu) as session:
        assert_delegated(session.plan)
    assert objection.call_count == 1


def test_an_empty_slice_is_kept_from_xnnpack():
    graph = OnnxGraph()
    model = graph.build(graph.op("Slice", graph.input("x", [3, 4]), np.int64([1]), np.int64([0])))
    with Delegate("litert", on_error="raise") as npu, Session(model, npu) as session:
        (result,) = session.run(np.ones((3, 4), "f")).values()
    assert result.shape == (0, 4)
