"""Channels-first graphs reach a device with their transposes cancelled, or left to the host."""

import os

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session
from delegate.formats import load_model
from delegate.graph.shape_inference import ShapeInference
from delegate.planner.assembly import Assembler
from delegate.planner.edges import conversions
from delegate.runtime import Program
from delegate.testing import ModelBuilder
from tests.planner.devices import Picky, emitted, placements, without
from tests.support.onnx_graphs import OnnxGraph, operations, run_onnxruntime

SEEDS = int(os.environ.get("DELEGATE_SEEDS", "40"))


def values(*shape):
    return np.random.default_rng(sum(shape)).uniform(-1, 1, shape).astype(np.float32)


def conv(g, x, channels=4, outputs=4, axes=2):
    weights = values(outputs, channels, *[3] * axes) / 3
    return g.op("Conv", x, weights, values(outputs), pads=[1] * 2 * axes)


def checked(model, device, *shapes):
    """The plan, once the device and the CPU agree with ONNX Runtime at each shape."""
    sessions = Session(model, Delegate(device, on_error="raise")), Session(model)
    for shape in shapes:
        inputs = {"x": values(*shape)}
        wanted = run_onnxruntime(model, inputs)
        for session in sessions:
            for found, expected in zip(session.run(inputs).values(), wanted, strict=True):
                np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4, strict=True)
    return sessions[0].plan


BETWEEN = {
    "per channel": lambda g, x: g.op("Mul", x, values(4, 1, 1)),
    "per column": lambda g, x: g.op("PRelu", x, values(1)),
    "residual": lambda g, x: g.op("Add", "x", x),
    "normalization": lambda g, x: g.op("BatchNormalization", x, *[abs(values(4))] * 4),
    "instance": lambda g, x: g.op("InstanceNormalization", x, values(4), values(4)),
    "pool": lambda g, x: g.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]),
    "gate": lambda g, x: g.op("Mul", x, g.op("Sigmoid", conv(g, g.op("GlobalAveragePool", x)))),
    "dense gate": lambda g, x: g.op(
        "Mul",
        g.op(
            "Unsqueeze",
            g.op("Gemm", g.op("Flatten", g.op("GlobalMaxPool", x)), values(4, 4)),
            [2, 3],
        ),
        x,
    ),
    "split": lambda g, x: g.op(
        "Concat", *g.op("Split", x, [1, 3], axis=1, outputs=2)[::-1], axis=1
    ),
    "pad": lambda g, x: g.op("Pad", x, [0, 0, 1, 2, 0, 0, 0, 1], mode="reflect"),
    "slice": lambda g, x: g.op("Slice", x, [1], [99], [3], [2]),
    "resize": lambda g, x: g.op("Resize", x, "", np.float32([1, 1, 2, 2])),
    "cubic": lambda g, x: g.op("Resize", x, "", np.float32([1, 1, 2, 3]), mode="cubic"),
    "softmax": lambda g, x: g.op("Softmax", x, axis=1),
    "mean": lambda g, x: g.op("Sub", x, g.op("ReduceMean", x, [1])),
    "gather": lambda g, x: g.op("Gather", x, [3, 1, 0, 2], axis=1),
    "there and back": lambda g, x: g.op(
        "Transpose", g.op("Tanh", g.op("Transpose", x, perm=[0, 2, 3, 1])), perm=[0, 3, 1, 2]
    ),
}


@pytest.mark.parametrize("declared", [[2, 4, 6, 5], ["n", 4, "h", "w"]], ids=["static", "symbolic"])
@pytest.mark.parametrize("between", BETWEEN)
def test_a_device_without_transpose_takes_the_whole_network(between, declared):
    g = OnnxGraph()
    x = g.op("Sub", g.input("x", declared), values(1, 4, 1, 1))
    model = g.build(g.op("Relu", conv(g, BETWEEN[between](g, conv(g, x)))))
    shapes = [(2, 4, 6, 5), (1, 4, 4, 7)][: 1 + ("n" in declared)]
    plan = checked(model, without("TRANSPOSE"), *shapes)
    (partition,) = plan.partitions
    assert set(placements(plan)) == {"device"}
    assert [(c.edge, c.permutation) for c in partition.conversions] == [
        ("input", (0, 2, 3, 1)),
        ("output", (0, 3, 1, 2)),
    ]


@pytest.mark.parametrize("declared", [[2, 4, 6], ["n", 4, "w"], [1, 4, 3, 4, 5]], ids=str)
def test_one_and_three_axes(declared):
    g, axes = OnnxGraph(), len(declared) - 2
    y = conv(g, g.op("Relu", conv(g, g.input("x", declared), axes=axes)), axes=axes)
    shape = [3 if isinstance(dim, str) else dim for dim in declared]
    plan = checked(g.build(y), Picky(), shape)
    assert "TRANSPOSE" not in operations(plan)
    assert set(placements(plan)) == {"device"}


def classifier():
    g = OnnxGraph()
    flat = g.op("Flatten", conv(g, g.input("x", [1, 4, 3, 2])))
    return g.build(g.op("Gemm", flat, values(24, 5)))


def test_a_real_reordering_is_traced_to_the_node_that_needs_it():
    plan = checked(classifier(), Picky(), (1, 4, 3, 2))
    assert emitted(plan) == [
        [("CONV_2D", 0), ("TRANSPOSE", 1), ("RESHAPE", 1), ("FULLY_CONNECTED", 2)]
    ]
    assert plan.partitions[0].operations[1].inserted == "an operand in another layout"
    assert "to float32[1, 3, 2, 4], transposing by [0, 2, 3, 1]." in str(plan)


def test_the_host_reorders_between_partitions_if_the_device_cannot():
    plan = checked(classifier(), without("TRANSPOSE"), (1, 4, 3, 2))
    assert emitted(plan) == [[("CONV_2D", 0)], [("RESHAPE", 1), ("FULLY_CONNECTED", 2)]]


def test_a_channels_last_file_needs_no_conversion():
    g = OnnxGraph()
    y = conv(g, g.op("Transpose", g.input("x", [1, 5, 6, 4]), perm=[0, 3, 1, 2]))
    plan = checked(g.build(g.op("Transpose", y, perm=[0, 2, 3, 1])), Picky(), (1, 5, 6, 4))
    assert emitted(plan) == [[("RESHAPE", 0), ("CONV_2D", 1), ("RESHAPE", 2)]]
    assert not plan.partitions[0].conversions


def test_a_transpose_that_is_the_files_own_work_is_the_devices_to_refuse():
    g = OnnxGraph()
    model = g.build(g.op("Transpose", g.op("Relu", g.input("x", [2, 3]))))
    assert placements(checked(model, without("TRANSPOSE"), (2, 3))) == ["device", "cpu"]


def test_tflite_transposes_are_left_alone():
    b = ModelBuilder()
    there = b.op("TRANSPOSE", b.input("x", [2, 3]), [1, 0])
    plan = Delegate(SimulatedDevice("reference")).plan(b.build(b.op("TRANSPOSE", there, [1, 0])))
    assert operations(plan) == ["TRANSPOSE", "TRANSPOSE"]


def test_the_cpu_model_has_no_transpose_and_gives_back_inner_tensors():
    g = OnnxGraph()
    inner = conv(g, g.input("x", [1, 4, 5, 6]))
    y = conv(g, g.op("Relu", inner))
    (graph,) = load_model(g.build(y)).graphs
    inference = ShapeInference.solved(graph, {})
    assembler = Assembler(inference)
    built = assembler.for_cpu(assembler.nodes)
    assert [operation.op for operation in built.model.operations] == ["CONV_2D", "RELU", "CONV_2D"]
    held, x = built.forms[graph.nodes[0].operation.outputs[0]], values(1, 4, 5, 6)
    _, captured = Program(built.model).run([conversions(built, inference)[0](x)], [held.operand])
    (wanted,) = run_onnxruntime(g.build(inner), {"x": x})
    np.testing.assert_allclose(held.restore(captured[held.operand]), wanted, atol=1e-5, strict=True)


def random_step(g, rng, tensors):
    """Adds a node, and returns its output and an array of that shape."""
    x, like = tensors[-1 - min(rng.geometric(0.6) - 1, len(tensors) - 1)]
    shape, rank = like.shape, like.ndim
    axis, order = int(rng.integers(rank)), rng.permutation(rank).tolist()
    other, beside = tensors[rng.integers(len(tensors))]
    fits = all(b in (1, a) for a, b in zip(shape[::-1], beside.shape[::-1], strict=False))
    match int(rng.integers(16)):
        case 0 | 1 | 2 | 3 if 3 <= rank <= 5:
            return conv(g, x, shape[1], 3, rank - 2), np.empty((shape[0], 3, *shape[2:]))
        case 4:
            return g.op("Transpose", x, perm=order), like.transpose(order)
        case 5 if rank > 1:
            keep = bool(rng.integers(2))
            return g.op("ReduceMax", x, [axis - rank], keepdims=keep), like.max(axis, keepdims=keep)
        case 6 if axis:
            like = like.reshape(*shape[: axis - 1], -1, *shape[axis + 1 :])
            return g.op("Reshape", x, like.shape), like
        case 7 if rank < 5:
            parts = 2 - shape[axis] % 2
            like = like.reshape(*shape[:axis], parts, -1, *shape[axis + 1 :])
            return g.op("Reshape", x, like.shape), like
        case 8:
            return g.op("Concat", x, x, axis=axis), np.concatenate([like, like], axis)
        case 9:
            return g.op("Slice", x, [-1], [-99], [axis], [-2]), like[*[slice(None)] * axis, ::-2]
        case 10:
            pads = rng.integers(2, size=(2, rank))
            return g.op("Pad", x, pads.ravel()), np.pad(like, pads.T)
        case 11:
            return g.op("CumSum", g.op("Softmax", x, axis=axis), order[0]), like
        case 12 | 13 | 14 if fits and beside.ndim <= rank:
            return g.op("Sub", other, x), like
    return g.op("Mul", x, values(*shape[axis:])), like


def refuses_mixed_ranks(model, operation):
    ranks = {model.operands[index].rank for index in (*operation.reads, *operation.outputs)}
    return operation.op in ("SUB", "MUL") and ranks != {max(*ranks, 4)}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_graphs(seed):
    rng, g = np.random.default_rng(seed), OnnxGraph()
    shape = rng.integers(1, 5, rng.integers(3, 5)).tolist()
    tensors = [(g.input("x", shape), np.empty(shape))]
    for _ in range(12):
        name, like = random_step(g, rng, tensors)
        tensors.append((name, np.zeros(like.shape)))
    model = g.build(*(name for name, _ in tensors[1:-1] if rng.random() < 0.25), tensors[-1][0])
    lacking = rng.choice(["PAD", "MUL", "RESHAPE", "CONV_2D"])
    device = [Picky(), without("TRANSPOSE", lacking), Picky(refuses_mixed_ranks)][seed % 3]
    plan = checked(model, device, shape)
    assert seed % 3 or "cpu" not in placements(plan)
