"""Summaries, grouped reasons, trails, and blockers whose gains are held to real plans."""

import json
import random
from html.parser import HTMLParser

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import ConfigError, Delegate, Reason
from delegate.reports import SideBySide, explain
from delegate.reports.explaining import blockers
from delegate.reports.explaining.causes import cause_of
from delegate.testing import ModelBuilder
from tests.planner.devices import chain, without
from tests.support.data import model_file

UNARY = ["RELU", "TANH", "ABS", "EXP", "SIN", "FLOOR"]


@pytest.fixture
def on(profile):
    def explained(model, options=None, **keys):
        with Delegate(SimulatedDevice(profile(**keys)), **(options or {})) as npu:
            return explain(model, npu)

    return explained


@pytest.fixture(params=[True, False], ids=["replanned", "cut only"])
def replanned(request, monkeypatch):
    """Both ways to find a gain: that of a small model, and that of a very large one."""
    if not request.param:
        monkeypatch.setattr(blockers, "_NODES_TO_REPLAN", 0)
    return request.param


def lacking(blocker):
    return {reason.message.removeprefix("small has no ") for reason in blocker.reasons}


def assert_gained(before, blocker, after):
    assert after.device_work - before.device_work == blocker.gained_work
    assert len(after.plan.partitions) == blocker.partitions_after


def test_the_summary_counts_source_work_and_both_edges(on):
    b = ModelBuilder()
    dense = b.op("FULLY_CONNECTED", b.input("x", [1, 8]), np.ones((3, 8), np.float32), None)
    found = on(b.build(b.op("TANH", dense)), without=["TANH"])
    document, plan = json.loads(json.dumps(found.to_dict())), found.plan.to_dict()
    assert {key: document[key] for key in plan} == plan
    assert document["summary"] == {
        "device_nodes": 1,
        "computing_nodes": 2,
        "device_work": 8 * 3,
        "work": 8 * 3 + 3,
        "partitions": 1,
        "crossing_bytes": (8 + 3) * 4,
    }
    text = str(found)
    assert "50.0% of the nodes that compute and 88.9% of the work. 44 bytes cross" in text
    assert text.index("Why nodes") < text.index("Fix this first") < text.index("Partition 0: ")


@pytest.mark.slow
def test_a_large_model_fits_on_a_screen(monkeypatch):
    monkeypatch.setattr(blockers, "_NODES_TO_REPLAN", 0)
    ops = [*UNARY, "LOG", "SQRT", "CEIL", "ROUND", "RSQRT", "SIGN", "ELU"]
    model = chain(*random.Random(0).choices(ops, k=2000))
    with Delegate(without(*ops[1:])) as npu:
        found = explain(model, npu)
    lines = str(found).splitlines()
    assert (len(lines) <= 40, max(map(len, lines)) <= 120) == (True, True)
    assert "more reasons" in str(found)
    assert "n1999" in found.text(every_node=True)


STRIDE = {"quantity": "stride", "found": 5, "maximum": 3}
TYPE = {"quantity": "type", "found": "int64", "allowed": ["int8"]}


@pytest.mark.parametrize(
    ("code", "first", "second", "is_same"),
    [
        ("attribute", STRIDE, STRIDE | {"found": 1024}, True),
        ("attribute", STRIDE, STRIDE | {"maximum": 2}, False),
        ("attribute", STRIDE, STRIDE | {"quantity": "dilation"}, False),
        ("dtype", TYPE, TYPE, True),
        ("dtype", TYPE, TYPE | {"found": "int32"}, False),
    ],
)
def test_reasons_group_by_their_limits_whatever_their_words(code, first, second, is_same):
    causes = cause_of(Reason(code, "one", **first)), cause_of(Reason(code, "another", **second))
    assert (causes[0] == causes[1]) == is_same


def test_a_devices_own_reasons_group(on):
    b = ModelBuilder()
    sums = [b.op("ADD", b.input(f"a{n}", [n, 4]), b.input(f"b{n}", [1, 4])) for n in (2, 3, 7, 50)]
    deep = [b.op("ABS", b.input(f"c{rank}", [1] * rank)) for rank in (5, 6)]
    found = on(b.build(*sums, *deep), broadcast=False, max_rank=4)
    groups = [(group.code, group.nodes, group.varies) for group in found.reason_groups]
    assert groups == [("broadcast", (0, 1, 2, 3), True), ("rank", (4, 5), True)]


def test_of_equal_work_the_blocker_that_joins_partitions_comes_first(on, replanned):
    found = on(chain("EXP", "RELU", "TANH", "RELU"), without=["EXP", "TANH"])
    assert [(lacking(b), b.partitions_after, b.replanned) for b in found.blockers] == [
        ({"TANH"}, 1, replanned),
        ({"EXP"}, 2, replanned),
    ]


def test_a_node_with_two_blockers_needs_both_removed(on, replanned):
    b = ModelBuilder()
    model = b.build(b.op("TANH", b.input("x", [2] * 5)), b.op("TANH", b.input("y", [3])))
    both, one = on(model, without=["TANH"], max_rank=4).blockers
    assert ([r.code for r in both.reasons], both.gained_work) == (["op", "rank"], 35)
    assert ([r.code for r in one.reasons], one.gained_work, one.nodes) == (["op"], 3, (1,))


def test_a_prefix_grows_only_from_its_end(on, replanned):
    model = chain("RELU", "EXP", "TANH", "TANH", "TANH", "RELU")
    found = on(model, without=["EXP", "TANH"], prefix_only=True)
    gains = [(lacking(blocker), blocker.gained_nodes) for blocker in found.blockers]
    assert gains == [({"EXP", "TANH"}, 5), ({"EXP"}, 1)]


def test_an_excluded_node_that_the_device_would_refuse_gains_nothing(on):
    model, options = chain("RELU", "TANH"), {"exclude": ["TANH"]}
    assert [blocker.gained_nodes for blocker in on(model, options).blockers] == [1]
    assert on(model, options, without=["TANH"]).blockers == ()


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ({}, {}),
        ({"prefix_only": True}, {}),
        ({"max_partitions": 2}, {}),
        ({}, {"max_partitions": 1, "min_partition_nodes": 3}),
    ],
)
def test_gains_come_true_on_random_graphs(on, replanned, keys, options):
    rng, refused, checked = random.Random(1), {"TANH", "EXP", "SIN"}, 0
    for _ in range(4):
        b = ModelBuilder()
        tensors = [b.input("x", [1, 4])]
        for op in rng.choices([*UNARY, "ADD", "MUL"], k=25):
            tensors.append(b.op(op, *rng.choices(tensors[-3:], k=1 if op in UNARY else 2)))
        model = b.build(*tensors[-3:])
        before = on(model, options, without=sorted(refused), **keys)
        for blocker in before.blockers:
            after = on(model, options, without=sorted(refused - lacking(blocker)), **keys)
            assert_gained(before, blocker, after)
            checked += 1
    assert checked >= 4


@pytest.mark.parametrize(
    ("path", "refused", "keys", "first"),
    [
        ("tflite/mlperf_vww_int8.tflite", "DEPTHWISE_CONV_2D AVERAGE_POOL_2D", {}, "DEPTHWISE"),
        ("tflite/mlperf_resnet_int8.tflite", "ADD FULLY_CONNECTED", {"prefix_only": True}, "ADD"),
        ("tflite/conformer_float.tflite", "BATCH_MATMUL MEAN", {"max_partitions": 3}, ""),
        ("onnx/derived_ultraface_slim_qdq_int8.onnx", "DEPTHWISE_CONV_2D SOFTMAX", {}, "DEPTH"),
    ],
)
def test_allowing_the_first_blocker_of_a_real_model_gains_what_was_said(
    on, path, refused, keys, first
):
    model, refused = model_file(path), set(refused.split())
    before = on(model, without=sorted(refused), **keys)
    blocker = before.blockers[0]
    (op,) = lacking(blocker)
    after = on(model, without=sorted(refused - {op}), **keys)
    assert (op.startswith(first), blocker.gained_work > 0) == (True, True)
    assert_gained(before, blocker, after)
    placed = [each.to_dict()["summary"]["device_nodes"] for each in (before, after)]
    assert placed[1] - placed[0] == blocker.gained_nodes
    for other in refused - {op}:
        assert on(model, without=sorted(refused - {other}), **keys).device_work <= after.device_work


def test_a_bar_on_a_lowering_does_not_hide_a_blocker():
    b = ModelBuilder()
    x = b.input("x", [1, 16, 16, 1], "int8", scale=0.5)
    model = b.build(b.op("MAX_POOL_2D", x, size=5, stride=4, padding="SAME"))
    (blocker,) = explain(model, Delegate(SimulatedDevice("ethos-u55"))).blockers
    assert (blocker.gained_nodes, blocker.replanned) == (1, True)


def test_a_trail_has_each_lowering_and_verdict(on):
    b = ModelBuilder()
    x = b.input("x", [1, 4])
    model = b.build(b.op("SQUARED_DIFFERENCE", x, b.op("ABS", x, name="abs"), name="gap"))
    trail = on(model, without=["SQUARED_DIFFERENCE"]).follow("gap")
    assert str(trail).splitlines()[2:] == [
        "1. As it is: refused",
        "     [op] small has no SQUARED_DIFFERENCE",
        "2. Lowered by squared_difference: accepted",
        "     SUB",
        "     MUL",
        "Placement: device, partition 0",
    ]
    refused = on(model, without=["SQUARED_DIFFERENCE", "SUB"]).follow(1)
    assert "squared_difference: refused\n     [op] small has no SUB\nPlacement: cpu" in str(refused)
    assert "[max_partitions] its partition" in str(on(model, {"max_partitions": 0}).follow(0))


def test_a_node_that_cannot_be_found():
    b = ModelBuilder()
    x = b.input("x", [1])
    found = explain(b.build(*(b.op("ABS", x, name=n) for n in ("twin", "twin", "dense"))), None)
    for wanted, message in [("twin", "id: 0, 1"), ("dence", 'mean "dense"'), (3, "id below 3")]:
        with pytest.raises(ConfigError, match=message):
            found.follow(wanted)


def test_side_by_side_counts_ops_of_a_large_model(on):
    model = chain(*["RELU", "TANH"] * 30)
    text = str(SideBySide((explain(model, None), on(model, without=["TANH"]))))
    rows = [line.split() for line in text.splitlines()]
    assert rows[0] == ["cpu", "small"]
    assert ["Partitions", "0", "30"] in rows
    assert ["RELU", "30", "cpu", "device"] in rows
    with pytest.raises(ConfigError, match="same model"):
        SideBySide((explain(model, None), explain(chain("ABS"), None)))


def test_a_plan_is_an_escaped_table_in_notebooks(on):
    name, b = "<script>alert(1)</script>&amp", ModelBuilder()
    html = on(
        b.build(b.op("TANH", b.input("x", [1]), name=name)), without=["TANH"]
    ).plan._repr_html_()
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(html)
    assert tags == {"div", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert {name, "cpu", "small has no TANH"} <= set(texts)


def test_a_long_table_in_a_notebook_keeps_the_nodes_off_the_device(on):
    html = on(chain(*["ABS"] * 520, "TANH"), without=["TANH"]).plan._repr_html_()
    assert (html.count("<tr>"), "n520" in html, "leaves out 21 nodes" in html) == (501, True, True)
