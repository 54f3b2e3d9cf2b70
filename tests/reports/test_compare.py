"""`delegate.reports.compare` on small models."""

import json

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import ConfigError, Delegate, Device, DeviceError, InputError, ResultCode
from delegate.ir.tensors import Quantization
from delegate.reports import compare
from delegate.reports.comparing import tracing
from delegate.reports.comparing.tally import Tally
from delegate.testing import ModelBuilder
from tests.reports.planted import Planted

X = np.array([[1, -2, 4, 3]], np.float32)


def chain(shape=(1, 4), name="twice"):
    builder = ModelBuilder()
    twice = builder.op(
        "MUL", builder.op("ABS", builder.input("x", shape)), np.float32([2]), name=name
    )
    return builder.build(builder.op("NEG", builder.op("ADD", twice, np.float32([1]))))


def mean_by_sum():
    builder = ModelBuilder()
    total = builder.op("SUM", builder.input("x", [1, 32, 32, 1]), [1, 2])
    return builder.build(builder.op("MUL", total, np.float32([1 / 1024])))


def near_a_tie():
    """Double rounding gives 12, and single rounding 11."""
    builder, scale = ModelBuilder(), 0.0014402703931141053
    x = builder.input("x", [1, 1, 1, 1], np.int8, scale=1)
    weight = builder.constant(np.ones((1, 1, 1, 1), np.int8), scale=scale)
    bias = builder.constant(np.int32([7984]), scale=scale)
    return builder.build(builder.op("CONV_2D", x, weight, bias, scale=1))


def profile(tmp_path, text):
    (path := tmp_path / "chip.toml").write_text(f'name = "chip"\nextends = "reference"\n{text}')
    return path


def diverging(result):
    return [node.id for node in result.nodes if node.diverges]


@pytest.mark.parametrize("against", ["cpu", "litert"])
def test_an_overflow_in_float16_is_blamed_on_the_sum(tmp_path, against):
    x = np.full((1, 32, 32, 1), 128, np.float32)
    with Delegate(profile(tmp_path, 'float_precision = "float16"')) as npu:
        result = compare(mean_by_sum(), npu, x, against=against, tolerance=1e30)
    total, product = result.nodes
    assert (total.op, total.placement, result.first_divergence) == ("SUM", "device", 0)
    assert total.own_error.infinities == product.error.infinities == 1
    assert product.own_error_in_run.is_zero
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["first_divergence"] == 0
    assert (diverging(result), product.own_error) == ([0], None)


@pytest.mark.parametrize("against", ["cpu", "litert"])
def test_a_second_overflow_is_seen_behind_the_first(tmp_path, against):
    builder = ModelBuilder()
    y = builder.input("x", [1, 4])
    for factor in (2**15, 2**-15, 2**15, 2**-15):
        y = builder.op("MUL", y, np.float32([factor]))
    npu = Delegate(SimulatedDevice(profile(tmp_path, 'float_precision = "float16"')))
    assert diverging(compare(builder.build(y), npu, X, against=against)) == [0, 2]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_node_does_not_answer_for_what_litert_makes_of_a_value_it_inherits(value):
    builder = ModelBuilder()
    y = builder.op("MAXIMUM", builder.op("ABS", builder.input("x", [1, 4])), np.float32([2]))
    model = builder.build(builder.op("QUANTIZE", y, dtype=np.int8, scale=1))
    npu = Delegate(Planted("reference", 0, 3, lambda x: x * np.float32(value)))
    assert diverging(compare(model, npu, X, against="litert")) == [0]


@pytest.mark.parametrize(
    ("value", "cells"), [(np.inf, ["1", "infinite", "inf"]), (np.nan, ["1", "NaN", "NaN"])]
)
def test_the_table_gives_no_finite_figure_beside_a_value_that_is_not(value, cells):
    npu = Delegate(Planted("reference", 1, 4, lambda x: x + np.float32([value, 1, 0, 0])))
    rows = [line.split() for line in str(compare(chain(), npu, X)).splitlines()[4:] if line]
    output, _, source, *later = rows[-5:]
    assert source[-4:] == [*cells, "diverges"]
    assert [row[-3:] for row in (output, *later)] == [cells] * 3


@pytest.mark.parametrize("against", ["cpu", "litert"])
def test_an_error_spreads_but_only_its_source_owns_it(against):
    device = Planted("reference", 1, 4, lambda x: x + np.float32([0.5, 0, 0, 0]))
    result = compare(chain(), Delegate(device), X, against=against)
    assert diverging(result) == [result.first_divergence] == [1]
    assert [node.error.max_abs for node in result.nodes] == [0, 0.5, 0.5, 0.5]
    assert [node.own_error.max_abs for node in result.nodes] == [0, 0.5, 0, 0]
    assert [node.depth for node in result.nodes] == [0, 1, 2, 3]
    assert result.nodes[1].own_error.relative == 0.5 / 8
    assert result.nodes[1].own_error.sqnr_db == pytest.approx(10 * np.log10(120 / 0.25))


def test_a_second_fault_is_seen_behind_nan():
    class Twice(Planted):
        def prepare(self, model, **options):
            operations = list(model.operations)
            operations[3] = type(operations[3])(
                operations[0].definition, operations[3].inputs, operations[3].outputs
            )  # NEG is computed as ABS
            return super().prepare(
                type(model)(model.operands, tuple(operations), model.inputs, model.outputs)
            )

    result = compare(chain(), Delegate(Twice("reference", 1, 4, lambda x: x * np.nan)), X)
    assert (diverging(result), result.nodes[1].own_error.nans) == ([1, 3], 4)
    assert result.nodes[3].own_error_in_run.is_zero
    assert (result.nodes[3].own_error.max_abs, result.top1_agreement) == (18, 0)


@pytest.mark.parametrize(("tolerance", "first"), [(None, 1), (0.009, 1), (0.011, None)])
def test_a_given_tolerance(tolerance, first):
    npu = Delegate(Planted("reference", 1, 4))
    assert compare(chain(), npu, X, tolerance=tolerance).first_divergence == first


def test_declared_rounding_is_allowed_but_no_more(tmp_path):
    path, x = profile(tmp_path, 'rounding = "single"'), np.zeros((1, 1, 1, 1), np.int8)
    npu = Delegate(SimulatedDevice(path))
    (node,) = compare(near_a_tie(), npu, x, against="litert").nodes
    assert (node.own_error.steps, node.tolerance.steps, node.diverges) == (1, 1, False)
    assert "single rounding" in node.tolerance.reason
    assert compare(near_a_tie(), npu, x, tolerance=0).first_divergence == 0
    assert (
        compare(near_a_tie(), Delegate(Planted(path, 0, 1, lambda y: y - 1)), x).nodes[0].diverges
    )
    undeclared = Delegate(Planted("reference", 0, 1, lambda y: y - 1))
    assert compare(near_a_tie(), undeclared, x).first_divergence == 0


def test_a_small_error_is_seen_beside_a_hybrids_allowance():
    builder, rng = ModelBuilder(), np.random.default_rng(0)
    weights = builder.constant(rng.integers(-127, 128, (16, 64), np.int8), scale=0.01)
    model = builder.build(builder.op("FULLY_CONNECTED", builder.input("x", [1, 64]), weights, None))
    (sound,) = compare(model, Delegate(SimulatedDevice(), hybrid="dequantize")).nodes
    assert (sound.own_error.relative > 2e-4, sound.diverges) == (True, False)
    assert "computes in float" in sound.tolerance.reason
    npu = Delegate(Planted("reference", 1, 2, lambda y: y * 1.03), hybrid="dequantize")
    assert compare(model, npu).first_divergence == 0


def test_a_sweep_shows_what_each_arithmetic_changes():
    npu = Delegate(SimulatedDevice())
    rows = compare(near_a_tie(), npu, np.zeros((1, 1, 1, 1), np.int8), sweep=True).sweep
    steps = {row.arithmetic: row.outputs[0].error.steps for row in rows}
    assert steps == {"reference": 0, "single": 1, "double": 0, "float16": 0}
    result = compare(mean_by_sum(), npu, np.full((1, 32, 32, 1), 128, np.float32), sweep=True)
    assert [row.first_divergence for row in (result, *result.sweep)] == [None] * 4 + [0]


@pytest.mark.parametrize("against", ["cpu", "litert"])
def test_each_shape_on_a_static_device_and_top1_by_example(tmp_path, against):
    device = Planted(profile(tmp_path, "dynamic_shapes = false"), 3, 4, lambda y: y[::-1].copy())
    batches = [X, np.concatenate([X, X[:, ::-1]]), np.concatenate([X] * 5)]
    result = compare(chain((None, 4)), Delegate(device), iter(batches), against=against)
    assert (result.inputs, result.first_divergence, result.top1_agreement) == (3, 3, 6 / 8)
    assert device._prepared.keys() == {rest for _, rest in device._victims.values()}


def counting_loop():
    builder = ModelBuilder()
    condition, body = builder.subgraph(), builder.subgraph()
    condition.output(condition.op("LESS", condition.input("i", [1]), np.float32([150])))
    body.output(body.op("NEG", body.op("SUB", np.float32([-1]), body.input("i", [1]))))
    (last,) = builder.node(
        "WHILE", [builder.input("x", [1])], 1, cond_subgraph_index=1, body_subgraph_index=2
    )
    return builder.build(builder.op("ABS", last))


@pytest.mark.parametrize("against", ["cpu", "litert"])
def test_an_error_late_in_a_loop_is_blamed_on_the_body(against):
    x = np.zeros(1, np.float32)
    device = Planted("reference", 0, 2, lambda y: y - np.float32(0.5) * (y == -140))
    result = compare(counting_loop(), Delegate(device), x, against=against)
    assert (result.nodes[result.first_divergence].op, result.nodes[1].own_error.max_abs) == (
        "SUB",
        0,
    )
    assert result.outputs[0].error.max_abs == 0.5
    assert any("past the first 100" in note for note in result.notes)


def test_large_captures_come_in_parts(mocker):
    mocker.patch.object(tracing, "_MOST_CAPTURED_BYTES", 2 * X.nbytes)
    device = mocker.Mock(spec=Device, wraps=Planted("reference", 2, 4))
    assert compare(chain(), Delegate(device), X).first_divergence == 2
    assert max(len(call.kwargs.get("capture", ())) for call in device.execute.call_args_list) == 2


def test_a_device_failure_never_falls_back(mocker):
    device = mocker.Mock(spec=Device, wraps=SimulatedDevice())
    device.execute.side_effect = DeviceError(ResultCode.OP_FAILED, "broken", operations=[1])
    with pytest.raises(DeviceError, match='node 1 "twice"'):
        compare(chain(), Delegate(device, on_error="fallback"), X)
    assert device.release.call_count == device.prepare.call_count == 1


def test_a_device_too_small_to_feed_every_node_still_gets_a_verdict():
    class Small(Planted):
        def prepare(self, model, **options):
            if len(model.inputs) > 1:
                raise DeviceError(ResultCode.OUT_OF_MEMORY, "it does not fit")
            return super().prepare(model)

    result = compare(chain(), Delegate(Small("reference", 1, 4)), X)
    assert (result.first_divergence, result.nodes[2].own_error) == (1, None)
    assert "does not fit" in result.notes[0]


def test_names_stay_text():
    name = "\x1b[31m[bold]<b>\n"
    result = compare(chain(name=name), Delegate(Planted("reference", 1, 4)), X)
    assert result.to_dict()["nodes"][1]["name"] == name
    assert "\x1b" not in str(result)
    assert str(result).count(r"\x1b[31m[bold]<b>\n") == 2


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"against": "gpu"}, ConfigError, "against must be one of"),
        ({"against": "onnxruntime"}, ConfigError, "use litert"),
        ({"tolerance": -1}, ConfigError, "tolerance"),
        ({"tolerance": float("nan")}, ConfigError, "tolerance"),
        ({"sweep": True}, ConfigError, "needs one"),
        ({"inputs": []}, InputError, "no inputs"),
        ({"inputs": X.T}, InputError, "expected float32"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        compare(chain(), None, **options)


def test_figures_of_integers():
    tally = Tally()
    tally.add(np.int8([127, -128, 10, 0]), np.int8([-128, -128, 10, 0]), Quantization((0.5,), (0,)))
    found = tally.difference()
    assert (found.steps, found.max_abs, found.relative) == (255, 127.5, 255 / 128)
    assert (found.saturation, found.reference_saturation) == (0.5, 0.5)
    tally = Tally()
    tally.add(np.int64([2**62 + 1]), np.int64([2**62]), None)
    assert tally.difference().steps == 1


def test_nan_and_infinity_count_only_where_the_sides_differ():
    tally, inf, nan = Tally(), np.inf, np.nan
    tally.add(np.float32([nan, inf, nan, -inf, 1, 3]), np.float32([nan, inf, 1, inf, nan, 2]), None)
    found = tally.difference()
    assert (found.nans, found.infinities, found.max_abs, found.relative) == (2, 1, 1, 0.5)


def test_an_inexact_lowering_is_a_finding(profile):
    """A table of 512 words is off by tens of steps on a steep 16-bit curve."""
    builder = ModelBuilder()
    x = builder.input("x", [1, 4096], "int16", scale=2**-9)
    model = builder.build(builder.op("TANH", x, scale=2**-15))
    npu = Delegate(SimulatedDevice(profile(without=["TANH"])))
    result = compare(model, npu, np.arange(-2048, 2048, dtype=np.int16)[None])
    (node,) = result.nodes
    assert (result.first_divergence, node.inexact, node.tolerance.steps) == (0, True, 1)
    assert result.plan.nodes[0].note in result.summary()


def test_so_is_one_within_its_tolerance(profile):
    builder = ModelBuilder()
    model = builder.build(builder.op("COS", builder.input("x", [1, 999])))
    result = compare(model, Delegate(SimulatedDevice(profile(without=["COS"]))))
    assert (result.first_divergence, result.nodes[0].inexact) == (None, True)
    assert result.summary().startswith("Inexact lowerings change 1 of 1")
