"""The Ethos-U family: memory under a limit, the host's share, loops, and the choice."""

import json

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate
from delegate.reports import Choice, check, choose_chip, estimate, explain
from delegate.testing import ModelBuilder
from delegate.text import duration
from tests.support.data import tflite_path
from tests.support.onnx_models import model_bytes

INT8 = {"dtype": "int8", "scale": 0.05}


def on(chip, **options):
    return Delegate(SimulatedDevice(chip), **options)


def test_less_sram_costs_cycles_until_nodes_do_not_fit():
    path, npu = tflite_path("mlperf_resnet_int8"), on("ethos-u55")
    free = estimate(path, npu)
    tight, short = (estimate(path, npu, sram=free.min_sram_bytes - less) for less in (0, 100))
    assert tight.sram_bytes <= free.min_sram_bytes < free.sram_bytes
    assert tight.estimated_cycles / free.estimated_cycles == pytest.approx(1.68, rel=0.01)
    assert not tight.unfit_nodes
    assert set(short.unfit_nodes) == {1, 2}  # the first residual block, on the largest images


def test_a_cache_of_any_size_serves_and_a_small_one_is_slower():
    path, npu = tflite_path("mlperf_vww_int8"), on("ethos-u65")
    small = estimate(path, npu, sram=4096)
    assert not small.unfit_nodes
    assert small.sram_bytes <= 4096
    assert small.estimated_cycles > estimate(path, npu).estimated_cycles


def three_convolutions():
    b = ModelBuilder()
    x = b.input("x", [1, 32, 32, 16], **INT8)
    for _ in range(3):
        weights = b.constant(np.ones((16, 3, 3, 16)), **INT8)
        x = b.op("CONV_2D", x, weights, None, padding="SAME", **INT8)
    return b.build(x)


@pytest.mark.parametrize("chip", ["ethos-u55", "ethos-u65", "ethos-u85"])
def test_the_least_sram_is_where_the_curve_starts_whatever_the_limit(chip):
    found = [
        choose_chip(three_convolutions(), on(chip), sram=limit, sram_curves=True).estimates[0]
        for limit in (None, 2048, 8192, 40_000, 2**20)
    ]
    (least,) = {each.min_sram_bytes for each in found}
    is_cache = chip != "ethos-u55"
    for each in found:
        curve = dict(each.sram_curve)
        assert each.sram_is_cache == is_cache
        assert min(curve) < least if is_cache else min(curve) == least
        assert bool(each.unfit_nodes) == (not is_cache and (each.sram_limit or least) < least)
        if each.sram_limit and not each.unfit_nodes:
            assert curve[each.sram_limit] == each.total_seconds
    assert (", cache " in str(Choice(tuple(found)))) == is_cache


def test_the_hosts_tensors_count_where_it_shares_the_sram():
    found = estimate(tflite_path("yamnet_int8"), on("ethos-u55"))
    assert found.min_sram_bytes == 394_752  # set by the FFT


def test_the_u85_takes_what_the_u55_refuses():
    b = ModelBuilder()
    x, y = (b.input(name, [1, 8], **INT8) for name in "xy")
    model = b.build(b.op("SELECT", b.op("LESS", x, y), x, y))
    for chip, placement in (("ethos-u55", "cpu"), ("ethos-u65", "cpu"), ("ethos-u85", "device")):
        assert {node.placement for node in on(chip).plan(model).nodes} == {placement}


def with_two_islands():
    """The matrix product does more work, and the sines take the host longer."""
    b = ModelBuilder()
    x, y, z = b.input("x", [1, 8], **INT8), b.input("y", [40, 8], **INT8), b.input("z", [1000])
    weights = b.constant(np.ones((8, 8)), **INT8)
    product = b.op("FULLY_CONNECTED", y, weights, None, **INT8)
    return b.build(b.op("RELU", x), product, b.op("SIN", z))


def test_the_host_is_in_totals_budgets_and_advice():
    model, npu = with_two_islands(), on("ethos-u55", exclude="FULLY_CONNECTED")
    found = estimate(model, npu)
    assert {n.op: n.estimated_cycles for n in found.host_nodes} == {
        "FULLY_CONNECTED": 1280,
        "SIN": 8000,
    }
    assert found.total_cycles == found.estimated_cycles + 9280
    assert check(model, npu, max_cycles=found.total_cycles).passed
    assert not check(model, npu, max_cycles=found.total_cycles - 1).passed
    first, second = explain(model, npu).blockers
    assert first.gained_work < second.gained_work
    assert first.gained_cycles > second.gained_cycles


def test_the_first_line_has_the_time_of_the_whole_run():
    found = estimate(with_two_islands(), on("ethos-u55", exclude="FULLY_CONNECTED"))
    assert found.summary().startswith(f"Estimate for ethos-u55: {duration(found.total_seconds)}")


def test_a_latency_that_leaves_something_out_is_shown_as_a_lower_bound():
    found = estimate(counting("LESS", None, 9, 1), on("ethos-u55"))
    for text in (found.summary(), str(Choice((found,)))):
        assert f"over {duration(found.total_seconds)}" in text


def counting(comparison, start, limit, step):
    b = ModelBuilder()
    condition, body = b.subgraph(), b.subgraph()
    i, _ = condition.input("i", [], "int32"), condition.input("x", [1, 64], **INT8)
    condition.output(condition.op(comparison, i, np.int32(limit)))
    i, x = body.input("i", [], "int32"), body.input("x", [1, 64], **INT8)
    body.output(body.op("ADD", i, np.int32(step)), body.op("RELU", x))
    first = b.input("i", [], "int32") if start is None else np.int32(start)
    graphs = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    outputs = [b.tensor([], "int32"), b.tensor([1, 64], **INT8)]
    return b.build(b.node("WHILE", [first, b.input("x", [1, 64], **INT8)], outputs, **graphs)[1])


@pytest.mark.parametrize(
    ("comparison", "start", "limit", "step", "trips"),
    [
        ("LESS", 0, 10, 1, 10),
        ("LESS", 1, 10, 4, 3),
        ("LESS_EQUAL", 2, 10, 4, 3),
        ("LESS", None, 9, 1, None),
    ],
)
def test_a_loop_counts_by_its_trips(comparison, start, limit, step, trips):
    npu = on("ethos-u55")
    once, found = (
        estimate(counting(*form), npu)
        for form in (("LESS", 0, 1, 1), (comparison, start, limit, step))
    )
    assert [loop.trips for loop in found.loops] == [trips]
    assert found.estimated_cycles == (trips or 1) * once.estimated_cycles
    assert "cycles per iteration" in str(found)
    assert check(counting(comparison, start, limit, step), npu, max_cycles=10**9).passed == bool(
        trips
    )


@pytest.mark.parametrize(("goes_on", "trips"), [("Identity(c)", 7), ("Less(top, limit)", None)])
def test_a_loop_that_may_break_has_no_known_trips(goes_on, trips, tmp_path):
    (chip := tmp_path / "chip.toml").write_text("[cost]\nclock_hz = 1e9\nmacs_per_cycle = 8")
    text = f"""g (float[2] x) => (y) {{
        y = Loop <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w) {{
            w = Add(v, v) top = ReduceMax <keepdims = 0> (w) d = {goes_on}
        }}> (most, yes, x) }}"""
    model = model_bytes(text, most=np.int64(7), yes=np.True_, limit=np.float32(9))
    assert [loop.trips for loop in estimate(model, on(chip)).loops] == [trips]


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_limit_that_cannot_be_checked_is_bad_usage(cli, device):
    assert cli(f"estimate --device {device} --sram 1K", tflite_path("mlperf_kws_int8"))[0] == 2


@pytest.mark.slow
def test_the_command_marks_the_smallest_chip_that_serves(cli, tmp_path):
    path, page = tflite_path("mlperf_kws_int8"), tmp_path / "chips.html"
    line = "estimate --device ethos-u[56]5* --sram 32K --max-latency 0.25ms --json --html"
    code, out, _ = cli(line, page, path)
    found = json.loads(out)
    assert (code, found["smallest"]) == (0, "ethos-u55-128")
    assert [each["device"][6:] for each in found["devices"] if not each["serves"]] == [
        "u55-32",
        "u55-64",
    ]
    assert len(found["devices"]) == 6
    assert page.read_text().count('<svg class="axes"') == 2
    code, out, _ = cli("estimate --device ethos-u55 --sram 1K", path)
    assert code == 1
    assert "does not fit in 1.0 KiB" in out


@pytest.mark.parametrize(
    "flags", ["--sram lots", "--sram 0", "--max-latency 20", "--device nothing*"]
)
def test_a_bad_limit_or_pattern_is_bad_usage(cli, flags):
    code, out, err = cli(f"estimate {flags}", tflite_path("mlperf_kws_int8"))
    assert (code, out) == (2, "")
    assert "expected a" in err or "no built-in device matches" in err
