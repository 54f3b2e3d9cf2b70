"""`estimate` folds a device's costs onto source nodes, and trusts none of them unchecked."""

import itertools
import json
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import ConfigError, Cost, Delegate, Device, DeviceError, Reason, Timing, Verdict
from delegate.reports import estimate
from delegate.testing import ModelBuilder

TIMING = Timing(clock_hz=1e6, launch_cycles=1000, transfer_cycles_per_byte=0.5)
COSTS = {
    "RELU": Cost(compute_cycles=10, memory_cycles=3, memory_bytes=64),
    "ADD": Cost(compute_cycles=5, memory_cycles=20.5, memory_bytes=96),
    "DEQUANTIZE": Cost(compute_cycles=7, macs=3),
    "FULLY_CONNECTED": Cost(compute_cycles=100, macs=64),
}


@pytest.fixture
def device(mocker):
    """A device that charges a fixed price for each op, and refuses TANH."""

    def make(costs=COSTS, timing=TIMING, profile="reference"):
        real = SimulatedDevice(profile)
        mock = mocker.Mock(spec=Device, wraps=real)
        mock.info.return_value = replace(real.info(), name="priced", timing=timing)

        def verdicts(model, **options):
            if all(operation.op != "TANH" for operation in model.operations):
                real.supported_operations(model)  # raises if the model does not fit
            return [
                Verdict([Reason("op", "no")] if o.op == "TANH" else [], cost=costs.get(o.op))
                for o in model.operations
            ]

        mock.supported_operations.side_effect = verdicts
        return mock

    return make


def split_model(batch=1, name="first"):
    builder = ModelBuilder()
    x = builder.op("TANH", builder.op("RELU", builder.input("x", [batch, 8]), name=name))
    return builder.build(builder.op("ADD", x, x, name="second"))


def test_rows_and_partitions_add_up(device):
    mock = device()
    result = estimate(split_model(), Delegate(mock))
    rows = [(n.id, n.name, n.partition, n.estimated_cycles, n.bound) for n in result.nodes]
    assert rows == [(0, "first", 0, 10, "compute"), (2, "second", 1, 21, "memory")]
    edges = [(p.launch_cycles, p.input_cycles, p.output_cycles) for p in result.partitions]
    assert edges == [(1000, 16, 16)] * 2
    assert result.estimated_cycles == 2 * 1032 + 31
    assert result.estimated_seconds == pytest.approx(2095e-6)
    assert (result.memory_bytes, result.uncounted_nodes) == (160, (1,))
    assert "over 2.10 ms in all. The device's part is 2,095 cycles, 2.10 ms at 1 MHz" in str(result)
    assert "leaves out 1 node on the CPU" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["format_version"] == 1
    mock.prepare.assert_not_called()
    with pytest.raises(FrozenInstanceError):
        result.estimated_cycles = 0


def test_it_takes_one_more_query_for_each_partition(device):
    planned, estimated = device(), device()
    Delegate(planned).plan(split_model())
    estimate(split_model(), Delegate(estimated))
    assert estimated.supported_operations.call_count == planned.supported_operations.call_count + 2


def test_a_shared_operation_is_split_among_its_owners(device):
    builder = ModelBuilder()
    weights = builder.constant(np.ones((8, 8)), "int8", scale=0.5)
    first = builder.op("FULLY_CONNECTED", builder.input("x", [1, 8]), weights, None)
    model = builder.build(builder.op("FULLY_CONNECTED", first, weights, None))
    result = estimate(model, Delegate(device(), hybrid="dequantize"))
    assert [(node.estimated_cycles, node.macs) for node in result.nodes] == [(104, 66), (103, 65)]


def test_partitions_that_do_not_fit_together_are_asked_about_apart(device, tmp_path):
    profile = tmp_path / "small.toml"
    profile.write_text('extends = "reference"\nmax_constant_bytes = 300\n')
    builder = ModelBuilder()
    x = builder.input("x", [1, 8])
    for value in range(3):
        x = builder.op("FULLY_CONNECTED", x, np.full((8, 8), value, np.float32), None)
    result = estimate(builder.build(x), Delegate(device(profile=profile)))
    assert [partition.estimated_cycles for partition in result.partitions] == [1132] * 3


def test_shapes_are_the_callers_or_else_said_to_be_assumed(device):
    npu = Delegate(device())
    assumed = estimate(split_model(None), npu)
    given = estimate(split_model(None), npu, input_shapes={"x": (10, 8)})
    assert [r.partitions[0].transfer_bytes for r in (assumed, given)] == [64, 640]
    assert ["dynamic dims" in str(r) for r in (assumed, given)] == [True, False]


def test_only_the_chosen_signature_counts_and_branches_count_once(device):
    builder = ModelBuilder()
    branches, other = [builder.subgraph(), builder.subgraph()], builder.subgraph()
    for graph in branches:
        graph.output(graph.op("RELU", graph.input("x", [8])))
    y = other.input("y", [8])
    other.output(other.op("ADD", y, y))
    other.signature("other")
    inputs = [builder.input("flag", [1], "bool"), builder.input("x", [8])]
    indices = {"then_subgraph_index": 1, "else_subgraph_index": 2}
    builder.output(*builder.node("IF", inputs, [builder.tensor([8])], **indices))
    builder.signature("main")
    npu, model = Delegate(device()), builder.build()

    main = estimate(model, npu, signature="main")
    assert [(p.id, p.subgraph) for p in main.partitions] == [(0, 1), (1, 2)]
    for words in ("1 node on the host", "counted once", "left out: 1 subgraph"):
        assert words in str(main)
    chosen = estimate(model, npu, signature="other")
    assert [(node.op, node.partition) for node in chosen.nodes] == [("ADD", 2)]
    assert "counted once" not in str(chosen)


@pytest.mark.parametrize(
    ("traits", "options", "why"),
    [
        ({"timing": None}, {}, "no cost figures"),
        ({"costs": {"RELU": COSTS["RELU"]}}, {}, "no cost for 1 of 2 operations"),
        ({}, {"exclude": ["RELU", "ADD"]}, "no node of this model runs on it"),
    ],
)
def test_there_may_be_no_estimate(device, tmp_path, traits, options, why):
    result = estimate(split_model(), Delegate(device(**traits), **options))
    assert result.to_dict()["estimated_cycles"] is None
    assert str(result).startswith("priced has no estimate")
    with pytest.raises(ConfigError, match=why):
        result.write_trace(tmp_path / "trace.json")


@pytest.mark.parametrize("figure", [float("nan"), float("inf"), -1, 10**400, "9", None])
def test_a_figure_that_is_no_amount_is_malformed(device, figure):
    for traits in (
        {"costs": {**COSTS, "ADD": Cost(compute_cycles=figure)}},
        {"costs": {**COSTS, "ADD": Cost(compute_cycles=1, macs=figure)}},
        {"timing": replace(TIMING, launch_cycles=figure)},
    ):
        with pytest.raises(DeviceError, match=r"malformed: (compute_cycles|macs|launch_cycles)"):
            estimate(split_model(), Delegate(device(**traits)))


@pytest.mark.parametrize(
    "traits", [{"timing": Timing(clock_hz=0)}, {"timing": 5e8}, {"costs": {"ADD": 12}}]
)
def test_other_malformed_answers(device, traits):
    with pytest.raises(DeviceError, match="malformed"):
        estimate(split_model(), Delegate(device(**traits)))


def test_numpy_figures_still_give_json(device):
    cost = Cost(compute_cycles=np.float32(4), macs=np.int64(2))
    timing = Timing(clock_hz=np.float32(100))
    result = estimate(split_model(), Delegate(device({"RELU": cost, "ADD": cost}, timing)))
    assert json.loads(json.dumps(result.to_dict()))["macs"] == 4


def test_the_trace_lays_the_run_end_to_end(device, tmp_path):
    name = 'a "b"\n\x1b[31m é'
    result = estimate(split_model(name=name), Delegate(device()))
    assert "\x1b" not in str(result)
    result.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = [[e for e in events if e["ph"] == "X" and e["tid"] == tid] for tid in (1, 2)]
    assert [e["name"] for e in tracks[1][:4]] == ["launch", "inputs", f"RELU {name}", "outputs"]
    for track in tracks:
        assert all(a["ts"] + a["dur"] == b["ts"] for a, b in itertools.pairwise(track))
        assert sum(event["dur"] for event in track) == 2095  # microseconds, at 1 MHz


def test_a_failed_write_leaves_the_old_trace(device, tmp_path, mocker):
    path = tmp_path / "trace.json"
    result = estimate(split_model(), Delegate(device()))
    result.write_trace(path)
    path.write_text(old := path.read_text() + "\n")
    mocker.patch("pathlib.Path.replace", side_effect=OSError(28, "No space left on device"))
    with pytest.raises(ConfigError, match=r"trace\.json: cannot write it: No space"):
        result.write_trace(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == [old]
