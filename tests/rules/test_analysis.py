"""Dimension analysis: what it proves, what it leaves unproven, and that its claims hold."""

import numpy as np
import pytest

from delegate import Session
from delegate.formats import load_model
from delegate.graph.shape_inference import ShapeInference
from delegate.ir import dims
from delegate.testing import ModelBuilder
from tests.rules.random_graphs import RUNS, RandomGraph

ANY = None


@pytest.mark.parametrize("seed", range(100, 200))
def test_every_claim_holds_for_random_concrete_shapes(seed):
    graph = RandomGraph(seed)
    inference = ShapeInference.solved(load_model(graph.model).graphs[0], {})
    claimed = {tensor.name: tensor.shape for tensor in inference.tensors}
    for run in range(RUNS):
        pairs = [
            pair
            for tensor, arrays in graph.values.items()
            for pair in zip(claimed[tensor.name], arrays[run].shape, strict=True)
        ]
        values = {str(dim): length for dim, length in pairs}
        for dim, length in pairs:
            assert values[str(dim)] == length, "equal names are equal dims"
            if not any(name.startswith("e") for name in dims.symbols(dim)):  # a hash has no value
                assert dims.substitute(dim, values) == length


def leading(b, x, axis=0):
    return b.op("STRIDED_SLICE", b.op("SHAPE", x), [axis], [axis + 1], [1], shrink_axis_mask=1)


def joined(b, *parts, axis=0):
    return b.op("CONCATENATION", *parts, axis=axis)


PROOFS = {
    "pass-through": ([[ANY, 3]], lambda b, x: b.op("TANH", x), [("d0", 3), ("d0", 3)]),
    "contraction": (
        [[2, ANY], [ANY, ANY]],
        lambda b, x, y: b.op("BATCH_MATMUL", x, y),
        [(2, "d0"), ("d0", "d2"), (2, "d2")],
    ),
    "contraction with a known dim": (
        [[2, ANY], [5, 3]],
        lambda b, x, y: b.op("BATCH_MATMUL", x, y),
        [(2, 5), (5, 3), (2, 3)],
    ),
    "concatenation": (
        [[ANY, ANY], [3, ANY]],
        joined,
        [("d0", "d1"), (3, "d1"), ("d0+3", "d1")],
    ),
    "an offset between inputs": (
        [[ANY, 1], [ANY, 1]],
        lambda b, x, y: joined(b, x, joined(b, y, np.ones((2, 1), np.float32)), axis=1),
        [("d1+2", 1), ("d1", 1), ("d1+2", 2)],
    ),
    "a broadcast of equals": (
        [[ANY, 3]],
        lambda b, x: b.op("ADD", x, b.op("RELU", x)),
        [("d0", 3), ("d0", 3)],
    ),
    "a broadcast of two unknowns": (
        [[ANY, 3], [ANY, 1]],
        lambda b, x, y: b.op("ADD", x, y),
        [("d0", 3), ("d1", 1), ("broadcast(d0,d1)", 3)],
    ),
    "a reshape with -1": (
        [[ANY, 6, ANY]],
        lambda b, x: b.op("RESHAPE", x, [-1, 3]),
        [("d0", 6, "d1"), ("2*d0*d1", 3)],
    ),
    "a shape computed in the graph": (
        [[ANY, ANY, 4]],
        lambda b, x: b.op("RESHAPE", x, b.op("PACK", leading(b, x, 1), 2, -1)),
        [("d0", "d1", 4), ("d1", 2, "2*d0")],
    ),
}


@pytest.mark.parametrize(("inputs", "body", "wanted"), PROOFS.values(), ids=PROOFS)
def test_a_session_shows_what_is_proven(inputs, body, wanted):
    b = ModelBuilder()
    session = Session(b.build(body(b, *(b.input(f"x{i}", s) for i, s in enumerate(inputs)))))
    assert [info.shape for info in (*session.inputs, *session.outputs)] == wanted
    assert session.plan.to_dict()["nodes"][-1]["output_shapes"] == [list(wanted[-1])]


def test_a_reshape_keeps_the_unknown_dim_out_of_static_products(npu):
    b = ModelBuilder()
    x = b.input("x", [8, ANY, 16, 4])
    model = b.build(b.op("BATCH_MATMUL", x, b.op("RESHAPE", x, [-1, 4, 128])))
    with Session(model, npu) as session:
        dim = session.inputs[0].shape[1]
        assert session.plan.nodes[0].output_shapes == ((dim, 4, 128),)
        assert session.outputs[0].shape == (8, dim, 16, 128)
        for count in (3, 1):
            values = np.random.default_rng(0).integers(0, 9, (8, count, 16, 4)).astype(np.float32)
            (got,) = session.run(values).values()
            np.testing.assert_array_equal(got, values @ values.reshape(-1, 4, 128))


@pytest.mark.parametrize(
    ("shape", "axis", "placement"),
    [([5, 4], 0, "folded"), ([ANY, 4], 1, "folded"), ([ANY, 4], 0, "device")],
)
def test_shape_arithmetic_on_known_dims_is_folded(npu, shape, axis, placement):
    b = ModelBuilder()
    x = b.input("x", shape)
    model = b.build(b.op("RESHAPE", x, b.op("PACK", b.op("MUL", leading(b, x, axis), 1), -1)))
    with Session(model, npu) as session:
        assert [node.placement for node in session.plan.nodes] == [placement] * 4 + ["device"]
        (got,) = session.run(np.ones((5, 4), np.float32)).values()
        assert got.shape == [(5, 4), (4, 5)][axis]
