"""If, Loop and Scan run on the host, and their graphs on the device."""

import numpy as np
import pytest

from delegate import Delegate, InputError, ModelError, Session, UnsupportedError
from tests.support.onnx_models import agrees, floats, model_bytes, placements

NESTED = model_bytes(
    """g (float[n, 3] x, bool c, bool d) => (float[] y) {
        axes = Constant <value = int64[1] {1}> ()
        t = Transpose(w)
        h = Tanh(x)
        y = If (c) <
            then_branch = a () => (float[] p) {
                p = If (d) <then_branch = aa () => (float[] r) { r = MatMul(h, t) },
                            else_branch = ab () => (float[] s) { s = ReduceSum(x, axes) }>
            },
            else_branch = b () => (float[] q) { q = Identity(h) }>
    }""",
    w=floats(2, 3),
)
LOOP = model_bytes(
    """g (float[n] x, int64 most, bool go, float limit) => (float[] y, float[] z, int64[] i) {
        y, z, i = Loop (most, go, x) <body = b (int64 k, bool c, float[] v) =>
                (bool more, float[] longer, float[] scaled, int64 number) {
            longer = Concat <axis = 0> (v, x)
            f = Cast <to = 1> (k)
            scaled = Mul(x, f)
            more = Less(f, limit)
            number = Identity(k)
        }>
    }"""
)
SQUEEZING = """g (float[n, m] x) => (float[] y) {
    s = Shape <start = 1> (x)
    c = Equal(s, one)
    r = If (c) <then_branch = a () => (float[] p) { p = Squeeze(x, one) },
                else_branch = b () => (float[] q) { q = Identity(x) }>
    y = %s
}"""


@pytest.fixture(params=[True, False], ids=["dynamic", "static"])
def device(request, profile):
    with Delegate(profile(dynamic_shapes=request.param), require_full=True) as delegate:
        yield delegate


def test_branches_capture_from_every_outer_scope(device):
    feeds = [
        {"x": floats(n, 3), "c": np.array(c), "d": np.array(d)}
        for n, c, d in [(2, True, True), (5, True, False), (1, False, True)]
    ]
    session = agrees(NESTED, device, *feeds)
    found = placements(session)
    assert found["If"] == {"host"}
    assert found["MatMul"] == {"device"}
    assert [node.id for node in session.plan.nodes] == list(range(8))
    assert [node.subgraph for node in session.plan.nodes[:4]] == [0] * 4
    assert session.outputs[0].shape[0] == "n"
    assert found["ReduceSum"] == {"device"}
    assert found["Transpose"] == {"folded"}


def test_a_loop_carries_a_growing_value_and_stacks_the_rest(device):
    feeds = [
        {
            "x": floats(2),
            "most": np.array(most),
            "go": np.array(True),
            "limit": np.array(limit, "f"),
        }
        for most, limit in [(4, 9), (9, 2), (1, 0)]
    ]
    session = agrees(LOOP, device, *feeds)
    assert placements(session)["Loop"] == {"host"}
    assert placements(session)["Concat"] == {"device"}
    _, stacked, numbers = (info.shape for info in session.outputs)
    assert stacked == (*numbers, "n")


@pytest.mark.parametrize(("most", "go"), [(0, True), (-1, True), (3, False)])
def test_a_loop_that_never_runs_gives_empty_stacks(most, go):
    y, z, i = Session(LOOP).run([floats(2), most, go, 9.0]).values()
    np.testing.assert_array_equal(y, floats(2))
    assert (z.shape, z.dtype, i.shape, i.dtype) == ((0, 2), np.float32, (0,), np.int64)


def test_an_endless_loop_is_stopped():
    with pytest.raises(InputError, match="max_loop_iterations"):
        Session(LOOP, max_loop_iterations=20).run([floats(1), 2**62, True, np.inf])


def test_a_scan_walks_any_axis_in_either_direction(device):
    model = model_bytes(
        """g (float[n] start, float[n, t] x) => (float[] total, float[] sums) {
            total, sums = Scan <num_scan_inputs = 1, scan_input_axes = [-1],
                scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
                body = b (float[] v, float[] row) => (float[] w, float[] out) {
                    w = Add(v, row)
                    out = Mul(w, start)
                }> (start, x)
        }"""
    )
    session = agrees(model, device, *({"start": floats(n), "x": floats(n, 4)} for n in (2, 3)))
    assert [info.shape for info in session.outputs] == [("n",), ("n", "t")]


def test_a_rank_in_doubt_is_the_one_that_the_rest_of_the_graph_takes(npu):
    model = model_bytes(SQUEEZING % "Concat <axis = 0> (r, w)", one=[1], w=floats(2))
    assert agrees(model, npu, {"x": floats(3, 1)}).outputs[0].shape == ("n+2",)
    with pytest.raises(InputError, match="differ in rank"):
        Session(model).run(floats(3, 2))


def test_if_either_rank_would_do_the_shapes_must_be_fixed(npu):
    model = model_bytes(SQUEEZING % "Neg(r)", one=[1])
    with pytest.raises(UnsupportedError, match=r"rank 1 in one branch.*input_shapes"):
        Session(model)
    session = agrees(model, npu, {"x": floats(3, 2)}, input_shapes={"x": (3, 2)})
    assert placements(session)["Squeeze"] == {"folded"}


def test_a_branch_that_cannot_take_the_shapes_fails_only_when_it_is_picked(npu):
    text = """g (float[6] x, bool c) => (y) {
        y = If (c) <then_branch = a () => (p) { p = Neg(x) },
                    else_branch = b () => (q) { q = Reshape(x, five) }>
    }"""
    with Session(model_bytes(text, five=[5]), npu) as session:
        np.testing.assert_array_equal(session.run([floats(6), True])["y"], -floats(6))
        with pytest.raises(InputError, match=r"\(If\).*\(Reshape\).*cannot take the shape"):
            session.run([floats(6), False])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("() => (q) { q = Cast <to = 7> (x) }", "float32 in one branch and int64 in another"),
        ("() => (q, x) { q = Neg(x) }", "else_branch must have 0 inputs and 1 output"),
        ("() => (q) { q = Neg(p) }", '"p" is read'),
    ],
)
def test_branches_that_do_not_fit_are_refused(other, message):
    text = f"""g (float[2] x, bool c) => (y) {{
        y = If (c) <then_branch = a () => (p) {{ p = Neg(x) }}, else_branch = b {other}>
    }}"""
    with pytest.raises(ModelError, match=message):
        Session(model_bytes(text))
