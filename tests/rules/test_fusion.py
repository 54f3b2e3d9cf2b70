"""Groups from DequantizeLinear to QuantizeLinear run on integers when that keeps their meaning."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session
from delegate.formats import load_model
from delegate.graph.shape_inference import ShapeInference
from delegate.planner.assembly import Assembler
from delegate.planner.edges import conversions
from delegate.runtime import Program
from tests.planner.devices import Picky, codes, emitted, placements
from tests.support.onnx_graphs import OnnxGraph, operations, run_onnxruntime

SHAPE = (1, 4, 6, 6)
SCALE = np.float32(0.02)
CHANNELS = np.float32([0.004, 0.006, 0.003, 0.005])


def integers(shape, dtype="int8"):
    limits = np.iinfo(dtype)
    rng = np.random.default_rng(sum(shape))
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


class Qdq(OnnxGraph):
    def __init__(self, dtype="int8", shape=SHAPE):
        super().__init__()
        self.dtype, self.middle = np.dtype(dtype), 128 * (dtype == "uint8")
        self.finer = np.float32(256 ** (1 - self.dtype.itemsize))
        self.x = self.dq(self.input("x", shape, dtype))

    def dq(self, x, scale=SCALE, zero_point=-3):
        return self.op("DequantizeLinear", x, *self._parameters(scale, zero_point))

    def q(self, x, scale=0.05, zero_point=5):
        return self.op("QuantizeLinear", x, *self._parameters(scale, zero_point))

    def weights(self, *shape, axis=0, scales=CHANNELS):
        return self.op("DequantizeLinear", integers(shape), scales, axis=axis)

    def bias(self, factor=1):
        scales = SCALE * self.finer * CHANNELS * np.float32(factor)
        return self.op("DequantizeLinear", np.int32([701, -3001, 0, 55]), scales, axis=0)

    def conv(self, **options):
        return self.op("Conv", self.x, self.weights(4, 4, 3, 3, **options), self.bias())

    def _parameters(self, scale, zero_point):
        return np.float32(scale) * self.finer, self.dtype.type(zero_point + self.middle)


def checked(model, device=None, dtype="int8", **options):
    """The plan, once the device and the CPU are within a step of ONNX Runtime, and mostly equal."""
    inputs = {"x": integers(SHAPE, dtype)}
    delegate = Delegate(device or SimulatedDevice("reference"), on_error="raise", **options)
    sessions, wanted = (Session(model, delegate), Session(model)), run_onnxruntime(model, inputs)
    for session in sessions:
        for found, expected in zip(session.run(inputs).values(), wanted, strict=True):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            assert len(np.unique(expected)) > 2
            errors = abs(found.astype(float) - expected)
            assert errors.max() <= (1 if found.dtype.kind != "f" else 1e-4)
            assert (errors > 1e-4).mean() <= 0.05
    return sessions[0].plan


def flat(g):
    return g.op("Flatten", g.x)


FUSED = {
    "conv": (lambda g: g.conv(), "CONV_2D"),
    "conv relu": (lambda g: g.op("Relu", g.conv()), "CONV_2D"),
    "conv relu6": (lambda g: g.op("Clip", g.conv(), np.float32(0), np.float32(6)), "CONV_2D"),
    "conv clip": (
        lambda g: g.op("Clip", g.conv(), np.float32(-0.33), np.float32(1.7)),
        "CONV_2D MAXIMUM MINIMUM",
    ),
    "doubled bias scale": (
        lambda g: g.op("Conv", g.x, g.weights(4, 4, 1, 1), g.bias(2)),
        "CONV_2D",
    ),
    "odd bias scale": (lambda g: g.op("Conv", g.x, g.weights(4, 4, 3, 3), g.bias(0.37)), "CONV_2D"),
    "float bias": (
        lambda g: g.op("Conv", g.x, g.weights(4, 4, 3, 3), CHANNELS + 0.1234),
        "CONV_2D",
    ),
    "depthwise": (
        lambda g: g.op("Conv", g.x, g.weights(4, 1, 3, 3), group=4, pads=[1, 0, 2, 1]),
        "DEPTHWISE_CONV_2D",
    ),
    "transposed": (
        lambda g: g.op(
            "ConvTranspose", g.x, g.weights(4, 4, 2, 2, axis=1), g.bias(), strides=[2, 2]
        ),
        "TRANSPOSE_CONV",
    ),
    "gemm": (
        lambda g: g.op("Gemm", flat(g), g.weights(4, 144), g.bias(), transB=1),
        "RESHAPE FULLY_CONNECTED",
    ),
    "matmul": (lambda g: g.op("MatMul", g.x, g.weights(6, 4, axis=1)), "FULLY_CONNECTED"),
    "square": (lambda g: g.op("MatMul", g.x, g.x), "BATCH_MATMUL"),
    "add": (lambda g: g.op("Relu", g.op("Add", g.x, g.dq("x", 0.013, 9))), "ADD"),
    "mul": (lambda g: g.op("Mul", g.x, g.dq(integers((4, 1, 1), g.dtype), 0.01)), "MUL"),
    "average": (lambda g: g.op("AveragePool", g.x, kernel_shape=[3, 3]), "AVERAGE_POOL_2D"),
    "global": (lambda g: g.op("GlobalAveragePool", g.x), "MEAN"),
    "max": (lambda g: g.op("MaxPool", g.x, kernel_shape=[2, 2]), "MAX_POOL_2D QUANTIZE"),
    "concat": (lambda g: g.op("Concat", g.x, g.dq("x", 0.03), axis=1), "CONCATENATION"),
    "pad": (lambda g: g.op("Pad", g.x, [0, 0, 1, 1, 0, 0, 1, 1]), "PAD QUANTIZE"),
    "relu": (lambda g: g.op("Relu", g.x), "RELU"),
    "sigmoid": (lambda g: g.op("Sigmoid", g.x), "LOGISTIC"),
    "leaky": (lambda g: g.op("LeakyRelu", g.x, alpha=0.3), "LEAKY_RELU"),
    "requantize": (lambda g: g.x, "QUANTIZE"),
}


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("case", FUSED)
def test_a_group_becomes_integer_operations_owned_by_all_its_nodes(case, dtype):
    g, (body, ops) = Qdq(dtype), FUSED[case]
    device, model = Picky(), g.build(g.q(body(g), 0.0517))
    plan = checked(model, device, dtype)
    assert emitted(plan) == [[(op, *range(len(g.nodes))) for op in ops.split()]]
    assert all(x.dtype.kind != "f" for x in device.queries[-1].operands)


@pytest.mark.parametrize(("scale", "fits"), [(1 / 256, True), (1 / 255, False)])
def test_softmax_is_lowered_only_to_the_scale_that_its_passes_give(scale, fits):
    g = Qdq()
    model = g.build(g.q(g.op("Softmax", g.x), scale, -128))
    assert operations(checked(model)) == ["SOFTMAX"]
    plan = checked(model, SimulatedDevice("ethos-u55"))
    assert placements(plan) == ["device" if fits else "cpu"] * 3
    assert plan.nodes[1].exact != fits
    said = [reason.message for reason in plan.nodes[1].reasons if reason.code == "no_lowering"]
    assert ["scale of 1/256" in text and "0.00392" in text for text in said] == [True] * (not fits)


UNFUSED = {
    "vast bias": lambda g: [
        g.q(g.op("Conv", g.x, g.weights(4, 4, 3, 3), np.float32([1e9, 0, 0, 0])))
    ],
    "scales on the inputs": lambda g: [g.q(g.conv(axis=1))],
    "float output": lambda g: [y := g.conv(), g.q(y)],
    "two readers": lambda g: [g.q(y := g.conv()), g.q(y, 0.03)],
    "clamped output": lambda g: [y := g.op("Relu", g.conv()), g.q(y)],
    "two roundings": lambda g: [g.q(g.op("Tanh", g.conv()))],
}


@pytest.mark.parametrize("case", UNFUSED)
def test_members_stand_alone_where_fusing_would_change_the_meaning(case):
    g, device = Qdq(), Picky()
    plan = checked(g.build(*UNFUSED[case](g)), device)
    assert emitted(plan)[0][:2] == [("DEQUANTIZE", 0), ("CONV_2D", position_of_conv(g))]


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("vast bias", "its bias is not an int32 multiple"),
        ("scales on the inputs", "one for each output channel"),
        ("float output", '"t3_0" is an output or has several readers'),
        ("two readers", '"t3_0" is an output or has several readers'),
        ("clamped output", '"t4_0" is an output or has several readers'),
        ("two roundings", "nothing is quantized between its CONV_2D and TANH"),
    ],
)
def test_an_op_that_is_refused_in_float_says_why_it_is_not_fused(case, cause):
    g = Qdq()
    plan = Delegate(SimulatedDevice("ethos-u55")).plan(g.build(*UNFUSED[case](g)))
    conv = plan.nodes[position_of_conv(g)]
    assert (conv.placement, conv.reasons[0].code) == ("cpu", "fusion")
    assert cause in conv.reasons[0].message


def test_fusion_is_not_blamed_for_a_float_op_or_an_excluded_one():
    g, device = Qdq(), SimulatedDevice("ethos-u55")
    y = g.op("Neg", g.input("real", SHAPE))
    model = g.build(y, g.q(y), *UNFUSED["vast bias"](g))
    plan = Delegate(device, exclude=["Conv"]).plan(model)
    assert set(placements(plan)) == {"cpu", "folded"}
    assert not any("fusion" in found for found in codes(plan))


def position_of_conv(g):
    return [node.op_type for node in g.nodes].index("Conv")


def test_a_shared_dequantize_belongs_to_each_group_unless_it_has_to_run():
    g = Qdq()
    results = g.q(g.op("Relu", g.x)), g.q(g.op("Tanh", g.x))
    assert emitted(checked(g.build(*results))) == [[("RELU", 0, 1, 2), ("TANH", 0, 3, 4)]]
    assert emitted(checked(g.build(*results, g.x))) == [
        [("DEQUANTIZE", 0), ("RELU", 1, 2), ("TANH", 3, 4)]
    ]


def is_integer_conv(model, operation):
    return operation.op == "CONV_2D" and model.operands[operation.inputs[0]].is_quantized


def test_a_refused_group_gives_way_to_its_members():
    g = Qdq()
    plan = checked(g.build(g.q(g.conv())), Picky(is_integer_conv))
    assert emitted(plan) == [[("DEQUANTIZE", 0), ("CONV_2D", 3), ("QUANTIZE", 4)]]
    assert plan.nodes[3].tried[0].lowering == ("fusion",)
    assert [node.id for node in plan.nodes if not node.exact] == [3]


def test_the_reasons_start_with_the_groups():
    g = Qdq()
    model = g.build(g.q(g.op("Conv", g.x, g.weights(4, 1, 2, 2), group=4, strides=[4, 4])))
    reason = checked(model, SimulatedDevice("ethos-u55")).nodes[2].reasons[0]
    assert reason.message.startswith("as an integer op: stride")


@pytest.mark.parametrize("excluded", [0, 3, 4])
def test_excluding_a_member_leaves_the_others_on_the_device(excluded):
    g = Qdq()
    plan = checked(g.build(g.q(g.conv())), exclude=[excluded])
    assert codes(plan)[excluded] == ["excluded"]
    assert [placements(plan)[i] for i in {0, 3, 4} - {excluded}] == ["device"] * 2


def test_a_group_in_a_dropped_partition_runs_on_the_cpu():
    g = Qdq()
    plan = checked(g.build(g.q(g.conv())), max_partitions=0)
    assert placements(plan) == ["cpu", "folded", "folded", "cpu", "cpu"]
    assert codes(plan)[0] == codes(plan)[4] == ["max_partitions"]


@pytest.mark.parametrize("device", ["reference", "ethos-u55", "edgetpu"])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_integers_mean_what_each_reader_says(device, dtype):
    g = Qdq(dtype)
    first = g.q(g.conv())
    model = g.build(g.q(g.op("Relu", g.dq(first, 0.07, -20))), g.op("Neg", g.dq(first)))
    assert {"CONV_2D"} <= set(operations(checked(model, SimulatedDevice(device), dtype)))


def test_symbolic_dims():
    g = Qdq(shape=["n", 4, "h", "w"])
    y = g.dq(g.q(g.op("Relu", g.conv())), 0.05, 5)
    plan = checked(g.build(g.q(g.op("AveragePool", y, kernel_shape=[3, 3]), 0.021)))
    assert operations(plan) == ["CONV_2D", "AVERAGE_POOL_2D"]


HALVED = {
    "conv": lambda g, x, one: g.op("Conv", x, one(1, 1, 1, 1)),
    "matmul": lambda g, x, one: g.op("MatMul", x, one(1, 1)),
    "batched": lambda g, x, one: g.op("MatMul", x, one(1, 1, 1)),
    "mul": lambda g, x, one: g.op("Mul", x, one(1)),
    "average": lambda g, x, one: g.op("AveragePool", x, kernel_shape=[1, 1]),
    "concat": lambda g, x, one: g.op("Concat", x, axis=1),
}


@pytest.mark.parametrize("case", HALVED)
@pytest.mark.parametrize("scale", [2, 6])
def test_ties_go_to_even_before_the_zero_point_is_added(case, scale, npu):
    g = OnnxGraph()
    x = g.op("DequantizeLinear", g.input("x", [1, 1, 256, 1], "int8"), np.float32(1))

    def one(*shape):
        return g.op("DequantizeLinear", np.ones(shape, np.int8), np.float32(1))

    model = g.build(g.op("QuantizeLinear", HALVED[case](g, x, one), np.float32(scale), np.int8(1)))
    every = np.arange(-128, 128, dtype=np.int8).reshape(1, 1, 256, 1)
    for session in (Session(model), on_device := Session(model, npu)):
        (y,) = session.run(every).values()
        np.testing.assert_array_equal(y, np.rint(every / scale) + 1)
    assert "DEQUANTIZE" not in operations(on_device.plan)
    assert set(placements(on_device.plan)) == {"device"}


def test_a_split_fuses_with_the_quantize_of_each_part():
    g = Qdq()
    first, second = g.op("Split", g.x, [1, 3], axis=1, outputs=2)
    early = g.op("Neg", g.dq(g.q(first, SCALE, -3)))
    plan = checked(g.build(early, g.q(second, 0.0517)))
    assert emitted(plan)[0][:2] == [("SPLIT_V", 0, 1, 2, 5), ("QUANTIZE", 0, 1, 2, 5)]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_ops_on_bare_integers_between_groups_keep_their_scale(dtype):
    g = Qdq(dtype)
    pooled = g.op("MaxPool", g.q(g.conv()), kernel_shape=[2, 2], pads=[1, 1, 0, 0])
    real = g.dq(g.op("Reshape", pooled, [1, 4, 2, 8]), 0.05, 5)
    plan = checked(g.build(g.q(g.op("Relu", real), 0.05, 5)), SimulatedDevice("ethos-u55"), dtype)
    assert operations(plan)[:2] == ["CONV_2D", "MAX_POOL_2D"]
    assert len(plan.partitions) == 1
    assert set(placements(plan)) == {"device"}


def test_padding_bare_integers_adds_stored_zeros():
    g = Qdq()
    checked(g.build(g.op("Pad", g.q(g.op("Relu", g.x), 0.0517), [0, 0, 1, 1, 0, 0, 1, 1])))


def test_only_the_integers_of_a_group_can_be_captured():
    g = Qdq("uint8")
    first = g.q(g.op("Clip", g.conv(), np.float32(-1), np.float32(2)))
    graph = load_model(g.build(g.q(g.op("Tanh", g.dq(first, 0.05, 5))))).graphs[0]
    assembler = Assembler(ShapeInference.solved(graph, {}))
    fragments = {node.id: assembler.native(node) for node in assembler.nodes}
    built = assembler.for_device(assembler.nodes, fragments, {"quint8"})
    assert sorted(built.forms) == [graph.nodes[i].operation.outputs[0] for i in (5, 8)]
    held, x = built.forms[min(built.forms)], integers(SHAPE, "uint8")
    given = conversions(built, assembler.inference)[0](x)
    captured = Program(built.model).run([given], [held.operand])[1][held.operand]
    (wanted,) = run_onnxruntime(g.build(first), {"x": x})
    assert captured.dtype == np.int8
    np.testing.assert_allclose(held.restore(captured), wanted, atol=1, strict=True)


@pytest.mark.parametrize("op", ["Add", "AveragePool", "GlobalAveragePool"])
def test_ties_are_exact_at_a_scale_that_is_no_power_of_two(op):
    g, x = Qdq(shape=[1, 200, 1, 2]), integers((1, 200, 1, 2))
    centred = x.astype(int) + 3
    if op == "Add":
        y, wanted = g.q(g.op(op, g.x, g.dq("x", SCALE, -4)), 2 * SCALE, -3), centred + 0.5
    else:
        window = {"kernel_shape": [1, 2]} if op == "AveragePool" else {}
        y, wanted = g.q(g.op(op, g.x, **window), SCALE, -3), centred.mean(3, keepdims=True)
    (found,) = Session(g.build(y)).run(x).values()
    np.testing.assert_array_equal(found, (np.rint(wanted) - 3).clip(-128, 127))
