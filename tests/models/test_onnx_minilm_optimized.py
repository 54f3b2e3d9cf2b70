"""MiniLM as ONNX Runtime's optimizer and quantizers leave it."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session, reports
from tests.support.hub import hub_file
from tests.support.onnx_models import runtime

pytestmark = pytest.mark.slow
IDS = np.array([[101, 1996, 4937, 2938, 2006, 1996, 13523, 102], [101, 2748, 102, 0, 0, 0, 0, 0]])
FEED = {"input_ids": IDS, "attention_mask": (IDS > 0).astype(np.int64), "token_type_ids": IDS * 0}


def optimized(source, path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(source, "bert", 12, 384, opt_level=0).save_model_to_file(str(path))


def fused_at_load(source, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options)


def in_four_bits(source, path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        onnx.version_converter.convert_version(onnx.load(source), 21),
        block_size=32,
        op_types_to_quantize=("MatMul", "Gather"),
        quant_axes=(("MatMul", 0), ("Gather", 1)),
    )
    quantizer.process()
    onnx.save(quantizer.model.model, path)


@pytest.mark.parametrize("rewrite", [optimized, fused_at_load, quantize_dynamic, in_four_bits])
def test_it_matches_onnx_runtime(npu, tmp_path, rewrite):
    rewrite(hub_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path := tmp_path / "m.onnx")
    (wanted,) = runtime(path).run(None, FEED)
    with Session(path, npu) as session:
        (got,) = session.run(FEED).values()
    if rewrite is not quantize_dynamic:
        np.testing.assert_allclose(got, wanted, 0, 2e-4 * abs(wanted).max())
        return
    # A value on the edge of a step may fall to either side, and later layers spread that.
    assert np.linalg.norm(got - wanted) < 0.1 * np.linalg.norm(wanted)
    shapes = dict.fromkeys(FEED, IDS.shape)
    plan = reports.explain(path, Delegate(SimulatedDevice("xnnpack")), input_shapes=shapes).plan
    assert {n.lowering for n in plan.nodes if n.op == "MatMulInteger"} == {("qd8",)}
