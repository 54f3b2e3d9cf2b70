"""Each public model that TFLite Micro runs, in the real runtime and against the generated C."""

import pytest

import delegate
from accelerator_server.backends.tflite_micro.trials import MicroTrials
from accelerator_server.backends.tflite_micro.worker import open_runtime
from accelerator_server.backends.worker_process import WorkerProcess
from tests.firmware.building import BuiltSelfTest
from tests.support.data import manifest, tflite_path

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trials(micro):
    """In a child process, since the runtime may abort."""
    worker = WorkerProcess("TFLite Micro", open_runtime)
    yield MicroTrials(worker, None)
    worker.close()


@pytest.mark.parametrize("name", manifest())
def test_it_needs_the_stated_arena_and_passes_the_self_test(name, micro, trials, tmp_path):
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    content = tflite_path(name).read_bytes()
    if trials.objection(content):
        pytest.skip("TFLite Micro does not run it")
    firmware = delegate.compile(content, micro)
    assert firmware.files["net.tflite"] == content
    assert isinstance(trials.attempt(content, arena=firmware.arena_bytes * 9 // 10), str)
    interpreter = Interpreter.from_bytes(content, arena_size=firmware.arena_bytes)
    facts = firmware.to_dict()
    if any(op.startswith("Signal") for op in facts["ops"]):  # we have no kernels for those
        assert "no self-test" in str(firmware)
        return
    built = BuiltSelfTest(firmware, tmp_path)
    for index, x in enumerate(built.inputs()):
        interpreter.set_input(x, index)
    interpreter.invoke()
    outputs = [interpreter.get_output(each["index"]) for each in facts["outputs"]]
    # The runtime dequantizes weights by their first scale alone, and reports nothing.
    is_miscomputed = name == "mnist_weight_only_int8"
    assert ("which the device refuses" in str(firmware)) == is_miscomputed
    assert any(built.mismatches(outputs)) == is_miscomputed
