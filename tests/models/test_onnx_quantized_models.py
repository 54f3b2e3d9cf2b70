"""The public quantized ONNX models, beside ONNX Runtime."""

import numpy as np
import onnx
import pytest
from PIL import Image

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session, UnsupportedError, export
from tests.support.data import model_file
from tests.support.litert import LiteRt
from tests.support.onnx_graphs import operations
from tests.support.onnx_models import placements, runtime

ULTRAFACE = "onnx/derived_ultraface_slim_qdq_int8.onnx"


@pytest.mark.slow
@pytest.mark.parametrize("device", [None, "reference", "ethos-u55", "edgetpu"])
def test_ultraface_has_its_convolutions_on_integers(device, tmp_path):
    model = onnx.load(model_file(ULTRAFACE))
    quantized = [n.output[0] for n in model.graph.node if n.op_type == "QuantizeLinear"]
    model.graph.output.append(onnx.ValueInfoProto(name=quantized[8]))
    photo = Image.open(model_file("inputs/cat.bmp")).convert("RGB").resize((320, 240))
    inputs = {"input": (np.asarray(photo, np.float32).transpose(2, 0, 1)[np.newaxis] - 127) / 128}
    content = model.SerializeToString()
    session = Session(content, device and Delegate(SimulatedDevice(device), on_error="raise"))
    if device == "ethos-u55":  # it rounds a fused group as the exported file does, not to even
        export(content, tmp_path / "exported.tflite")
        wanted = LiteRt(tmp_path / "exported.tflite").run(inputs)
    else:
        wanted = runtime(content).run(None, inputs)
    for found, expected in zip(session.run(inputs).values(), wanted, strict=True):
        errors, expected = found.astype(float) - expected, expected.astype(float)
        assert np.linalg.norm(errors) <= 0.02 * np.linalg.norm(expected)
        assert abs(errors).max() <= 0.08 * abs(expected).max()
    if device:
        assert placements(session)["Conv"] == {"device"}
        (partition,) = session.plan.partitions
        convolutions = [o for o in partition.operations if o.op.endswith("CONV_2D")]
        assert [len(operation.nodes) for operation in convolutions] == [5] * 42
        assert "TRANSPOSE" not in operations(session.plan)


def test_the_dynamically_quantized_model_lacks_only_its_vendor_op():
    with pytest.raises(UnsupportedError, match="has 2 unsupported nodes") as raised:
        Session(model_file("onnx/derived_dtln_stage1_dynamic_quant.onnx"))
    assert all("DynamicQuantizeLSTM" in line for line in str(raised.value).splitlines()[1:])
