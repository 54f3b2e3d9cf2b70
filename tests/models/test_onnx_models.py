"""The public ONNX models in float, on the device, beside ONNX Runtime."""

import numpy as np
import onnx
import pytest

from delegate import Delegate, Session
from tests.support.data import model_file, random_inputs
from tests.support.litert import assert_all_close
from tests.support.onnx_models import placements, runtime

TOLERANCES = {
    "mnist_cntk": 2e-4,
    "dtln_stage1": 2e-4,
    "ultraface_slim_320_simplified": 2e-4,
    "basic_pitch": 2e-3,
    "squeezenet_fp16": 1e-2,
}


def path(name):
    return model_file(f"onnx/{name}.onnx")


def with_inner_outputs(model):
    """A classifier may give one answer whatever its input, so some inner tensors are compared."""
    outputs = {info.name for info in model.graph.output}
    inner = [n.output[0] for n in model.graph.node if n.op_type in ("Conv", "MatMul", "LSTM")]
    for name in (name for name in inner[::4] if name not in outputs):
        model.graph.output.append(onnx.ValueInfoProto(name=name))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", TOLERANCES)
@pytest.mark.parametrize("form", [lambda model: model, with_inner_outputs], ids=["whole", "inner"])
def test_a_model_agrees_with_onnx_runtime(name, form, npu):
    model = form(onnx.load(path(name))).SerializeToString()
    with Session(model, npu) as session:
        inputs = random_inputs(session, np.random.default_rng(0))
        assert_all_close(session.run(inputs), runtime(model).run(None, inputs), TOLERANCES[name])
        assert [node.op for node in session.plan.nodes] == [
            node.op_type for node in onnx.load(path(name)).graph.node
        ]
        assert len(session.plan.partitions) == 1


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [True, False], ids=["dynamic", "static"])
def test_silero_streams_with_its_state_fed_back(dynamic, profile):
    oracle, rng = runtime(path("silero_vad")), np.random.default_rng(0)
    with (
        Delegate(profile(dynamic_shapes=dynamic), require_full=True) as delegate,
        Session(path("silero_vad"), delegate) as session,
    ):
        for rate, batch, length in [(16000, 1, 576), (8000, 3, 288)]:
            ours = theirs = np.zeros((2, batch, 128), np.float32)
            for step in range(8):
                tone = np.sin(np.arange(length) * (0.05 + 0.02 * step)) * (step % 3) / 3
                sound = (tone + rng.normal(0, 0.05, (batch, length))).astype(np.float32)
                got = session.run({"input": sound, "state": ours, "sr": rate})
                wanted = oracle.run(None, {"input": sound, "state": theirs, "sr": np.array(rate)})
                assert_all_close(got, wanted)
                ours, theirs = got["stateN"], wanted[1]
        found = placements(session)
    assert found["Conv"] == {"device"}
    assert "device" in found["LSTM"]
    assert "host" in found["If"]
