"""Plan files, what counts as worse, and budgets."""

import json
from pathlib import Path

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import ConfigError, Delegate
from delegate.reports import check, estimate, explain
from delegate.testing import ModelBuilder
from tests.planner.devices import chain

SAMPLE = Path(__file__).parent / "samples" / "plan-v1.json"
"""As the first release wrote it. It is never regenerated: a new version gets a new sample."""
LACKING = ["LOGISTIC", "DEQUANTIZE"]


@pytest.fixture
def on(profile):
    def checked(model, without=(), **options):
        with Delegate(SimulatedDevice(profile(without=list(without)))) as npu:
            return check(model, npu, **options)

    return checked


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.json"


def trained(seed):
    rng, b = np.random.default_rng(seed), ModelBuilder()
    x = b.input("x", [1, 4], "int16", scale=rng.uniform(1e-4, 1e-3))
    weights = b.constant(rng.integers(-127, 127, (3, 4)), "int8", scale=rng.uniform(0.01, 0.1))
    x = b.op("FULLY_CONNECTED", x, weights, None, name="dense", scale=rng.uniform(2e-4, 9e-4))
    x = b.op("LOGISTIC", x, name="gate", scale=2**-15)
    return b.build(b.op("DEQUANTIZE", x, name="décode", dtype="float32"))


def named(line):
    """A chain from words such as "ABS:a"."""
    b = ModelBuilder()
    x = b.input("x", [1, 4])
    for op, name in (word.split(":") for word in line.split()):
        x = b.op(op, x, name=name)
    return b.build(x)


def codes(findings):
    return [(finding.code, finding.node) for finding in findings]


@pytest.mark.parametrize("seed", range(3))
def test_the_stored_sample_opens_and_retraining_changes_no_byte(on, path, seed):
    result = on(trained(seed), LACKING, expect=SAMPLE)
    assert (result.passed, result.improvements, result.notes) == (True, (), ())
    assert on(trained(seed), LACKING, expect=path, update=True).updated
    assert path.read_bytes() == SAMPLE.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_explain_printed_serves_as_a_plan_file(on, profile, path, encoding):
    with Delegate(SimulatedDevice(profile(without=LACKING))) as npu:
        path.write_text(json.dumps(explain(trained(0), npu).to_dict()), encoding)
    same = on(trained(1), LACKING, expect=path)
    assert (same.passed, same.notes) == (True, ())
    worse = on(trained(1), [*LACKING, "FULLY_CONNECTED"], expect=path)
    assert codes(worse.failures) == [("off_device", 0)]
    on(trained(1), LACKING, expect=path, update=True)
    assert path.read_bytes() == SAMPLE.read_bytes()


def test_a_node_newly_on_the_cpu_fails_until_it_is_accepted(on, path):
    model = chain("ABS", "TANH", "ABS")
    on(model, expect=path, update=True)
    before, result = path.read_bytes(), on(model, ["TANH"], expect=path)
    assert codes(result.failures) == [("more_partitions", None), ("off_device", 1)]
    assert '"n1" (TANH) was on the device, and is now on the CPU: small has no TANH' in str(result)
    assert path.read_bytes() == before
    accepted = on(model, ["TANH"], expect=path, update=True)
    assert (accepted.passed, accepted.notes) == (True, result.failures)
    assert on(model, ["TANH"], expect=path).passed
    better = on(model, expect=path)
    assert better.passed
    assert codes(better.improvements) == [("fewer_partitions", None), ("on_device", 1)]


def test_a_new_inexact_lowering_fails(on, path):
    on(trained(0), ["DEQUANTIZE"], expect=path, update=True)
    assert codes(on(trained(0), LACKING, expect=path).failures) == [("inexact", 1)]
    assert codes(on(trained(0), ["DEQUANTIZE"], expect=SAMPLE).improvements) == [("exact", 1)]


@pytest.mark.parametrize(
    ("line", "failing", "notes"),
    [
        ("EXP:new ABS:a RELU:b ABS:c TANH:t", [], ["added"]),
        ("ABS:a ABS:c TANH:t", [], ["removed"]),
        ("ABS:w RELU:x1 ABS:y TANH:z", [], ["renamed"]),
        ("ABS:b RELU:c ABS:t TANH:u", [], ["renamed"]),
        ("EXP:v ABS:w RELU:x1 ABS:y TANH:z", [], ["added", "renamed"]),
        ("ABS:a RELU:b ABS:c EXP:new TANH:other", [], ["added", "renamed"]),
        ("ABS:a RELU:b ABS:c TANH:new TANH:t", [3], ["added"]),
        ("TANH:new ABS:a RELU:b ABS:c", [0], ["added", "removed"]),
        ("ABS:v RELU:w ABS:x1 TANH:y TANH:z", [4], ["added", "renamed"]),
    ],
)
def test_nodes_are_matched_across_edits(on, path, line, failing, notes):
    on(named("ABS:a RELU:b ABS:c TANH:t"), ["TANH"], expect=path, update=True)
    result = on(named(line), ["TANH"], expect=path)
    assert [finding.node for finding in result.failures] == failing
    assert [finding.code for finding in result.notes] == notes


def test_a_gain_on_one_node_does_not_hide_a_loss_on_another(profile, path):
    model, device = chain("ABS", "ABS", "ABS"), SimulatedDevice(profile())
    with Delegate(device, exclude=[0]) as first, Delegate(device, exclude=[2]) as second:
        check(model, first, expect=path, update=True)
        result = check(model, second, expect=path)
    assert codes(result.failures + result.improvements) == [("off_device", 2), ("on_device", 0)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format_version is 2.*upgrade"),
        ('"format_version": 1,', "", "format_version"),
        ('"cpu"', '"gpu"', r"nodes\[2\].placement"),
        ('"partitions": 1', '"partitions": -1', "partitions"),
        ("\n  ]\n}", "", "not a whole plan file.*line"),
        ('"nodes": [', '"nodes": ' + "[" * 100_000, "not a whole plan file"),
    ],
    ids=["newer", "no version", "placement", "count", "cut", "deep"],
)
def test_a_bad_plan_file_is_an_error(on, path, old, new, message):
    path.write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(ConfigError, match=f"plan.json: .*{message}"):
        on(trained(0), expect=path)


def test_an_update_replaces_only_a_plan_file_that_it_may(on, path):
    conflict = '<<<<<<< HEAD\n  "partitions": 2,\n=======\n  "partitions"'
    path.write_text(SAMPLE.read_text().replace('  "partitions"', conflict))
    assert on(trained(0), LACKING, expect=path, update=True).updated
    newer = SAMPLE.read_text().replace('"format_version": 1', '"format_version": 2')
    for file, content in [(path, newer.encode()), (path.with_suffix(".tflite"), trained(0))]:
        file.write_bytes(content)
        with pytest.raises(ConfigError):
            on(trained(0), expect=file, update=True)
        assert file.read_bytes() == content


def test_a_failed_update_leaves_the_old_file(on, path, mocker):
    path.write_bytes(SAMPLE.read_bytes())

    def half(draft, content):
        draft.write_text(content[:9].decode())
        raise OSError(28, "No space left on device")

    mocker.patch.object(Path, "write_bytes", half)
    with pytest.raises(ConfigError, match="No space"):
        on(trained(0), expect=path, update=True)
    assert path.read_bytes() == SAMPLE.read_bytes()


def test_budgets_hold_to_the_byte_and_the_cycle(path):
    model = trained(0)
    with Delegate(SimulatedDevice("ethos-u55")) as npu:
        cost = estimate(model, npu)
        cycles, memory = cost.total_cycles, cost.min_sram_bytes
        check(model, npu, expect=path, update=True)
        met = check(model, npu, expect=path, max_cycles=cycles, max_memory=memory)
        missed = check(model, npu, max_cycles=cycles - 1, max_memory=memory - 1, require_full=True)
    assert (met.passed, "of them on the host" in str(met)) == (True, True)
    assert codes(missed.failures) == [
        ("max_memory", None),
        ("max_cycles", None),
        ("require_full", 2),
    ]


def test_a_budget_that_cannot_be_checked_is_an_error(on, path):
    with pytest.raises(ConfigError, match="cycle budget cannot be checked: small has no estimate"):
        on(chain("ABS"), max_cycles=10**9, expect=path, update=True)
    assert not path.exists()
    with pytest.raises(ConfigError, match="memory budget cannot be checked"):
        on(chain("ABS"), ["ABS"], max_memory=10**9)


def test_a_node_with_no_kernel_fails_unless_the_plan_file_has_it(on, path):
    b = ModelBuilder()
    b.custom("Mine", [b.input("x", [1])], [y := b.tensor([1])])
    model = b.build(y)
    assert codes(on(model).failures) == [("unsupported", 0)]
    on(model, expect=path, update=True)
    assert on(model, expect=path).passed
    assert not on(model, expect=path, require_full=True).passed


def test_a_plan_for_another_device_fails_until_it_is_accepted(on, path):
    model = chain("ABS")
    on(model, expect=path, update=True)
    with Delegate(SimulatedDevice("reference")) as npu:
        assert codes(check(model, npu, expect=path).failures) == [("device", None)]
        assert check(model, npu, expect=path, update=True).passed
        assert check(model, npu, expect=path).passed


def test_a_node_with_no_kernel_fails_the_cycle_budget_on_a_chip_with_a_host(path):
    b = ModelBuilder()
    x = b.op("RELU", b.input("x", [1, 4], "int8", scale=0.1), scale=0.1)
    b.custom("Mine", [x], [y := b.tensor([1])])
    with Delegate(SimulatedDevice("ethos-u55")) as npu:
        result = check(b.build(y), npu, expect=path, update=True, max_cycles=10**9)
    assert codes(result.failures) == [("max_cycles", None)]
