"""WHILE and IF: how their graphs are placed, what is proved of their shapes, and their limits."""

import numpy as np
import pytest

from delegate import ConfigError, Delegate, InputError, ModelError, Session
from delegate.testing import ModelBuilder
from tests.ops.cases.control import counting_loop


def loop(step, shape=(2, 3)):
    builder = ModelBuilder()
    x, count = builder.input("x", shape), builder.input("count", [], np.int32)
    return builder.build(counting_loop(builder, x, count, step))


def doubled(body, x):
    return body.op("RELU", body.op("TANH", body.op("CONCATENATION", x, x)))


def test_a_body_is_partitioned_like_any_graph(address):
    with Delegate(address, exclude=["TANH"]) as npu:
        session = Session(loop(doubled), npu)
        (result,) = session.run([np.ones((2, 3), np.float32), 2]).values()
    assert [(n.subgraph, n.op, n.placement) for n in session.plan.nodes] == [
        (0, "WHILE", "host"),
        (1, "GREATER", "device"),
        (2, "ADD", "device"),
        (2, "CONCATENATION", "device"),
        (2, "TANH", "cpu"),
        (2, "RELU", "device"),
    ]
    np.testing.assert_allclose(result, np.full((8, 3), np.tanh(np.tanh(1))), rtol=1e-6)


def test_dims_that_a_loop_keeps_stay_proven():
    session = Session(loop(doubled, (None, None)))
    (rows, columns), (new_rows, new_columns) = session.inputs[0].shape, session.outputs[0].shape
    assert new_columns == columns
    assert new_rows not in (rows, columns)


def test_a_growing_loop_runs_on_a_static_only_device(profile):
    with Delegate(profile(dynamic_shapes=False), require_full=True) as npu:
        (result,) = Session(loop(doubled), npu).run([np.zeros((2, 3), np.float32), 3]).values()
    assert result.shape == (16, 3)


def test_nested_loops_count_towards_one_limit():
    def inner(body, x):
        return counting_loop(body, x, body.constant(3), lambda b, x: b.op("ADD", x, 1.0))

    session, zeros = Session(loop(inner), max_loop_iterations=12), np.zeros((2, 3), np.float32)
    with pytest.raises(InputError, match=r"WHILE\).*limit of 12 iterations"):
        session.run([zeros, 4])
    np.testing.assert_array_equal(next(iter(session.run([zeros, 3]).values())), zeros + 9)
    with pytest.raises(ConfigError, match="max_loop_iterations"):
        Session(loop(inner), max_loop_iterations=-1)


def test_a_graph_that_nothing_calls_is_dead_whatever_it_holds(npu):
    builder = ModelBuilder()
    spare = builder.subgraph()
    spare.output(*spare.custom("Unknown", [spare.input("x", [1])], [spare.tensor([1])]))
    session = Session(builder.build(builder.op("RELU", builder.input("x", [1]))), npu)
    assert [node.placement for node in session.plan.nodes] == ["device", "folded"]


def chain_of_branches(targets):
    """Graph i is an IF whose branches are both graph `targets[i]`. The last graph is a RELU."""
    graphs = [ModelBuilder()]
    graphs += [graphs[0].subgraph() for _ in targets]
    for graph, target in zip(graphs, [*targets, None], strict=True):
        flag, x = graph.input("flag", [], bool), graph.input("x", [2])
        if target is None:
            graph.output(graph.op("RELU", x))
        else:
            branches = {"then_subgraph_index": target, "else_subgraph_index": target}
            graph.output(*graph.node("IF", [flag, flag, x], [graph.tensor([2])], **branches))
    return graphs[0].build()


def test_deep_nesting_within_the_limit_runs(npu):
    (result,) = Session(chain_of_branches(range(1, 17)), npu).run([True, [-1, 2]]).values()
    assert result.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([0], "subgraph 0 calls itself"),
        ([1, 2, 1], "subgraph 1 calls itself"),
        ([7], "subgraph 7 does not exist"),
        (range(1, 18), "nested more than 16 deep"),
        ([19, *range(18)], "nested more than 16 deep"),
    ],
)
def test_bad_calls_are_refused(targets, message):
    with pytest.raises(ModelError, match=message):
        Session(chain_of_branches(targets))


def test_a_body_of_the_wrong_type_is_refused():
    model = loop(lambda body, x: body.op("QUANTIZE", x, dtype=np.int8, scale=1))
    with pytest.raises(ModelError, match=r"WHILE\): subgraph 2 gives \(int32, int8\), not"):
        Session(model)
