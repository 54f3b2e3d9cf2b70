"""Blockwise weights and composites in TFLite files, beside LiteRT."""

import numpy as np
from flatbuffers import flexbuffers

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session, Verdict
from delegate.formats.tflite.flatbuffer import pack, unpack
from delegate.formats.tflite.schema import TABLES, schema
from delegate.testing import ModelBuilder
from tests.support.exported import exported
from tests.support.litert import XNNPACK, LiteRt
from tests.support.onnx_graphs import operations
from tests.support.onnx_models import floats

STEPS = np.random.default_rng(0).integers(-7, 8, (6, 64)).astype(np.int8)
SCALES = (abs(floats(6, 2)) / 9).astype(np.float16)


def blockwise():
    b = ModelBuilder()
    weights = b.constant(STEPS, scale=1, name="w")
    b.constant(SCALES, name="scales")
    model = unpack(
        b.build(b.op("FULLY_CONNECTED", b.input("x", [2, 64]), weights, floats(6), name="y"))
    )
    names = [tensor.name for tensor in model.subgraphs[0].tensors]
    tensor = model.subgraphs[0].tensors[names.index(b"w")]
    tensor.type = schema.TensorType.INT4
    model.buffers[tensor.buffer].data = (STEPS.ravel()[::2] & 15 | STEPS.ravel()[1::2] << 4).view(
        np.uint8
    )
    details = TABLES["BlockwiseQuantization"](
        scales=names.index(b"scales"), zeroPoints=-1, blockSize=32
    )
    tensor.quantization = TABLES["QuantizationParameters"](detailsType=2, details=details)
    return pack(model)


def test_blockwise_weights_stay_packed(npu):
    session, x = Session(blockwise(), npu), floats(2, 64)
    (y,) = session.run(x).values()
    assert operations(session.plan) == ["BLOCK_FULLY_CONNECTED"]
    np.testing.assert_allclose(
        y, x @ (STEPS * np.repeat(SCALES, 32, 1).astype("f")).T + floats(6), 1e-4, 1e-4
    )
    np.testing.assert_allclose(
        y, LiteRt(blockwise(), XNNPACK).run([x])[0], 0, 0.02 * abs(y).max()
    )  # it quantizes x


def composite():
    b = ModelBuilder()
    x, body = b.input("x", [2, 4]), b.subgraph()
    inner = body.input("x", [2, 4])
    body.output(body.op("MUL", body.op("TANH", inner), floats(4)))
    options = np.frombuffer(flexbuffers.Dumps({"gain": 2}), np.uint8)
    named = {"decomposition_subgraph_index": 1, "composite_attributes": options}
    model = unpack(
        b.build(*b.node("STABLEHLO_COMPOSITE", [x], [b.tensor([2, 4], "float32")], **named))
    )
    model.subgraphs[0].operators[0].builtinOptions2.name = b"acme.gate"
    return pack(model)


def test_a_composite_is_offered_whole_and_else_runs_as_its_decomposition(npu):
    class Knowing(SimulatedDevice):
        def supported_operations(self, model, **options):
            seen.extend(operation.attributes for operation in model.operations)
            return [Verdict() for _ in model.operations]

    seen, x = [], floats(2, 4)
    assert operations(Delegate(Knowing()).plan(composite())) == ["STABLEHLO_COMPOSITE"]
    assert seen[0] == {"composite": "acme.gate", "version": 0, "options": '{"gain": 2}'}
    session = Session(composite(), npu)
    assert [(o.op, o.nodes) for o in session.plan.partitions[0].operations] == [
        ("TANH", (0,)),
        ("MUL", (0,)),
    ]
    for y in (
        *session.run(x).values(),
        *Session(composite()).run(x).values(),
        *LiteRt(exported(composite())).run([x]),
    ):
        np.testing.assert_allclose(y, LiteRt(composite()).run([x])[0], 1e-5, 1e-6)
