"""Where nodes go: partitions, the options that steer them, and the plan that reports them."""

import json

import numpy as np
import pytest

from delegate import ConfigError, Delegate, PlacementError, Session, UnsupportedError
from delegate.testing import ModelBuilder
from tests.planner.devices import Picky, chain, codes, emitted, placements, without
from tests.support.litert import LiteRt, assert_all_close

X = [np.float32([[-1, 0.5, 2, 7]])]
UNEVEN = chain("RELU", "TANH", "RELU", "RELU6", "RELU", "TANH", "RELU", "RELU")


def groups(plan):
    return [list(partition.nodes) for partition in plan.partitions]


def test_a_partition_never_depends_on_itself(address):
    b = ModelBuilder()
    a = b.op("RELU", b.input("x", [1, 4]))
    rounded = b.op("DEQUANTIZE", b.op("QUANTIZE", a, dtype="int8", scale=0.3))
    model = b.build(b.op("ADD", a, rounded))
    with Delegate(address, exclude=["QUANTIZE", "DEQUANTIZE"]) as delegate:
        session = Session(model, delegate)
        assert_all_close(session.run(X), LiteRt(model).run(X))
    assert placements(session.plan) == ["device", "cpu", "cpu", "device"]
    assert groups(session.plan) == [[0], [3]]


def test_file_order_does_not_split_independent_nodes():
    b = ModelBuilder()
    x = b.input("x", [1, 4])
    model = b.build(*(b.op("RELU", b.op("TANH", x)) for _ in range(3)))
    assert groups(Delegate(without("TANH")).plan(model)) == [[1, 3, 5]]


def test_the_number_of_queries_does_not_grow_with_the_graph():
    def queries(blocks):
        b = ModelBuilder()
        x, weights = b.input("x", [1, 4]), b.constant(np.eye(4), "int8", scale=1)
        for _ in range(blocks):
            x = b.op("FULLY_CONNECTED", b.op("TANH", x), weights)
            x = b.op("FULLY_CONNECTED", x, b.op("DEQUANTIZE", weights))
        device = without("TANH", "DEQUANTIZE")
        assert len(Delegate(device).plan(b.build(x)).partitions) == blocks
        return len(device.queries)

    assert queries(1) == queries(50) == 3


@pytest.mark.parametrize(
    ("options", "kept", "given_up"),
    [
        ({}, [[0], [2, 3, 4], [6, 7]], {}),
        ({"exclude": "relu6"}, [[0], [2], [4], [6, 7]], {3: "excluded"}),
        ({"exclude": 0}, [[2, 3, 4], [6, 7]], {0: "excluded"}),
        ({"exclude": iter([np.int64(2), "RELU6"])}, [[0], [4], [6, 7]], {2: "excluded"}),
        ({"max_partitions": 3}, [[0], [2, 3, 4], [6, 7]], {}),
        ({"max_partitions": 1}, [[2, 3, 4]], {0: "max_partitions", 7: "max_partitions"}),
        ({"max_partitions": 0}, [], {3: "max_partitions"}),
        ({"min_partition_nodes": 2}, [[2, 3, 4], [6, 7]], {0: "min_partition_nodes"}),
        (
            {"min_partition_nodes": 2, "max_partitions": np.int64(1)},
            [[2, 3, 4]],
            {0: "min_partition_nodes", 6: "max_partitions"},
        ),
    ],
)
def test_options_move_nodes_to_the_cpu(options, kept, given_up):
    device = without("TANH")
    session = Session(UNEVEN, Delegate(device, **options))
    assert groups(session.plan) == kept
    assert len(device.held) == len(kept)
    for node, code in {1: "picky", **given_up}.items():
        assert (placements(session.plan)[node], codes(session.plan)[node]) == ("cpu", [code])
    assert_all_close(session.run(X), LiteRt(UNEVEN).run(X))


def test_partitions_are_ranked_by_work_not_by_nodes():
    b = ModelBuilder()
    x = b.op("TANH", b.op("RELU", b.op("RELU", b.input("x", [1, 4]))))
    model = b.build(b.op("FULLY_CONNECTED", x, np.ones((64, 4), np.float32)))
    assert groups(Delegate(without("TANH"), max_partitions=1).plan(model)) == [[3]]


@pytest.mark.parametrize(("room", "kept"), [(2, [[0, 1], [2, 3], [4]]), (0, [])])
def test_a_partition_that_does_not_fit_is_split(room, kept):
    plan = Delegate(Picky(room=room)).plan(chain(*["RELU"] * 5))
    assert groups(plan) == kept
    assert codes(plan) == [[] if kept else ["memory"]] * 5


@pytest.mark.parametrize("options", [{}, {"exclude": [0]}, {"max_partitions": 1}])
def test_require_full_lists_every_node_on_the_cpu_and_prepares_nothing(options):
    device = without("TANH")
    plan = Delegate(device, **options).plan(UNEVEN)
    strict = Delegate(device, require_full=True, **options)
    for attempt in (strict.plan, lambda model: Session(model, strict)):
        with pytest.raises(PlacementError) as caught:
            attempt(UNEVEN)
        lines = str(caught.value).splitlines()[1:]
        assert lines == [f"  {node}" for node in plan.nodes if node.placement == "cpu"]
    assert not device.held


def test_require_full_allows_folded_and_dead_nodes():
    b = ModelBuilder()
    x = b.input("x", [1, 4])
    b.op("TANH", x)
    model = b.build(b.op("ADD", x, b.op("TANH", X[0])))
    plan = Delegate(without("TANH"), require_full=True).plan(model)
    assert placements(plan) == ["folded", "folded", "device"]
    assert codes(plan) == [["dead"], ["constant"], []]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hybrid", "int8"),
        ("hybrid", None),
        ("on_error", "ignore"),
        ("max_partitions", -1),
        ("max_partitions", 1.5),
        ("max_partitions", True),
        ("max_partitions", np.arange(2)),
        ("min_partition_nodes", 0),
        ("require_full", "no"),
        ("exclude", [1.5]),
        ("exclude", [["ADD"]]),
        ("exclude", b"ADD"),
        ("device_name", object()),
        ("prepare_timeout", 0),
        ("execute_timeout", float("nan")),
    ],
)
def test_a_bad_option_is_named(key, value):
    with pytest.raises(ConfigError, match=f"option {key}"):
        Delegate(Picky(), **{key: value})


@pytest.mark.parametrize("seconds", [1e30, float("inf")])
def test_a_timeout_may_be_endless(address, seconds):
    with Delegate(address, prepare_timeout=seconds, execute_timeout=seconds) as delegate:
        assert Session(chain("RELU"), delegate).run(X)["n0"].tolist() == [[0, 0.5, 2, 7]]


@pytest.mark.parametrize(
    ("entry", "message"),
    [("CONV2D", 'did you mean "CONV_2D"'), (8, "no node 8"), (-1, "no node -1")],
)
def test_an_exclusion_that_can_match_nothing_is_an_error(entry, message):
    with pytest.raises(ConfigError, match=message):
        Delegate(Picky(), exclude=[entry]).plan(UNEVEN)


def test_unsupported_nodes_are_planned_and_then_listed_in_one_error():
    b = ModelBuilder()
    x = b.op("RELU", b.input("x", [1, 4]))
    for name in ("First", "Sec\x1b\nond"):
        x = b.op("RELU", *b.custom(name, [x], [b.tensor([1, 4], name=name.lower())]))
    model, device = b.build(x), Picky()
    plan = Delegate(device).plan(model)
    assert placements(plan) == ["device", "unsupported", "device", "unsupported", "device"]
    assert codes(plan)[1] == ["unsupported"]
    assert "\x1b" not in str(plan)
    assert plan.to_dict()["nodes"][3]["name"] == "sec\x1b\nond"
    assert {op.op for query in device.queries for op in query.operations} == {"RELU"}
    for delegate in (None, Delegate(device, require_full=True)):
        with pytest.raises(UnsupportedError) as caught:
            Session(model, delegate)
        heading, first, second = str(caught.value).splitlines()
        assert "2 unsupported nodes" in heading
        assert first.startswith('  node 1 "first" (First): ')
        assert second.startswith(r'  node 3 "sec\x1b\nond" (Sec\x1b\nond): ')
    assert not device.held


def test_the_plan_as_data():
    data = Delegate(without("TANH")).plan(chain("RELU", "TANH")).to_dict()
    assert json.loads(json.dumps(data)) == data
    assert (data["format_version"], data["device"]) == (1, "reference")
    keys = ("id", "subgraph", "op", "name", "placement", "partitions", "reasons")
    for node in data["nodes"]:
        node["reasons"] = [{key: r[key] for key in ("code", "message")} for r in node["reasons"]]
    assert [[node[key] for key in keys] for node in data["nodes"]] == [
        [0, 0, "RELU", "n0", "device", [0], []],
        [1, 0, "TANH", "n1", "cpu", [], [{"code": "picky", "message": "no TANH"}]],
    ]
    (partition,) = data["partitions"]
    assert partition["nodes"] == [0]
    assert partition["operations"] == [{"op": "RELU", "nodes": [0], "inserted": None}]


def test_the_plan_as_text():
    text = str(Delegate(without("TANH")).plan(chain("RELU", "TANH")))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[0] == "2 nodes: 1 on reference in 1 partition, 1 on the CPU"
    assert {"0 RELU n0 [1, 4] device 0", "1 TANH n1 [1, 4] cpu", "RELU 0"} <= set(lines)
    assert lines[-2:] == ["Not on the device:", 'node 1 "n1" (TANH): no TANH']


def test_without_a_delegate_every_node_is_on_the_cpu():
    plan = Session(chain("RELU")).plan
    assert (plan.device, codes(plan), emitted(plan)) == ("cpu", [["no_delegate"]], [])
    assert "Not on the device" not in str(plan)


def test_node_ids_run_on_through_later_graphs():
    b = ModelBuilder()
    for graph in (b, b.subgraph()):
        graph.output(graph.op("RELU", graph.op("RELU", graph.input("x", [4]))))
        graph.signature("main" if graph is b else "other")
    plan = Delegate(Picky(), exclude=[2]).plan(b.build())
    assert [(n.id, n.subgraph, n.partitions) for n in plan.nodes] == [
        (0, 0, (0,)),
        (1, 0, (0,)),
        (2, 1, ()),
        (3, 1, (1,)),
    ]
