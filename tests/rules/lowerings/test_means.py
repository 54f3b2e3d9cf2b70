"""A MEAN that changes quantization, on devices that want it equal."""

import numpy as np
import pytest
from onnx import parser

from delegate import Delegate, Session
from delegate.testing import ModelBuilder
from tests.ops.draw import Draw
from tests.planner.devices import Picky
from tests.rules.lowerings.checks import ops, run, steps_apart
from tests.support.litert import LiteRt


def same_scales(*lacking):
    def refuses(model, operation):
        x, out = (model.operands[i].type for i in (operation.inputs[0], operation.outputs[0]))
        rescales = operation.op == "MEAN" and x.quantization != out.quantization
        return rescales or operation.op in lacking

    return Picky(refuses)


@pytest.mark.parametrize(
    ("kinds", "ratios", "axes", "emitted"),
    [
        ("qint8 quint8 qint16", (0.2, 1), [1, 2], ["MEAN", "ADD"]),
        ("qint8 quint8", (2, 40), [1, 2], ["DEPTHWISE_CONV_2D"]),
        ("qint8 quint8", (2, 40), [-2], ["DEPTHWISE_CONV_2D"]),
        ("qint8 quint8 qint16", (2, 40), [2, 3], ["DEQUANTIZE", "MEAN", "QUANTIZE"]),
    ],
)
def test_it_is_within_one_step(kinds, ratios, axes, emitted):
    for seed in range(12):
        d = Draw("MEAN", kinds.split()[seed % len(kinds.split())], np.random.default_rng(seed))
        given = d.type() | {"zero_point": 120 * (d.kind == "quint8")}
        x = d.input([20, *d.pair(1, 7), 9], given)
        out = d.type() | {"scale": given["scale"] / d.scale(*ratios) * 1.001}
        model = d.builder.build(d.emit(x, axes, keep_dims=d.flag(), **out))
        plan, (got,) = run(model, same_scales(), d.inputs)
        assert [op for op in ops(plan) if op != "RESHAPE"] == emitted
        assert "up to 1 step" in plan.nodes[0].note
        assert steps_apart(got, LiteRt(model).run(d.inputs)[0]) <= 1


def test_it_stays_on_the_cpu_if_the_device_has_no_accurate_way():
    b = ModelBuilder()
    model = b.build(b.op("MEAN", b.input("x", [4, 9], "int8", scale=0.1), [1], scale=0.01))
    assert Delegate(same_scales("DEQUANTIZE")).plan(model).nodes[0].placement == "cpu"


@pytest.mark.slow
@pytest.mark.parametrize("device", ["nnapi-1.2", "nnapi-1.3"])
def test_a_quantized_onnx_global_average_pool(device):
    model = parser.parse_model("""
        <ir_version: 9, opset_import: ["": 19]>
        pool (int8[1, 64, 7, 7] x) => (int8[1, 64, 1, 1] y)
        <float coarse = {0.12}, float fine = {0.01}, int8 zero = {0}> {
            real = DequantizeLinear(x, coarse, zero)
            mean = GlobalAveragePool(real)
            y = QuantizeLinear(mean, fine, zero)
        }
    """).SerializeToString()
    x = np.random.default_rng(0).integers(-60, 60, [1, 64, 7, 7], np.int8)
    with Delegate(device, require_full=True) as npu, Session(model, npu) as session:
        (got,) = session.run([x]).values()
    assert steps_apart(got, np.rint(x.mean((2, 3), keepdims=True) * 12).clip(-128, 127)) <= 1
