"""A fit passes only if the written file is sound, as LiteRT and ONNX Runtime judge it."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import ConfigError, Delegate, InputError, Session, evaluate, export, fit, reports
from tests.support.fitting import decibels, in_litert
from tests.support.onnx_graphs import OnnxGraph
from tests.support.onnx_models import runtime


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


PICTURES, FRESH_PICTURES = normal(1, 60, 1, 3, 8, 8), normal(2, 40, 1, 3, 8, 8)


def device(name="ethos-u55"):
    return Delegate(SimulatedDevice(name))


def wanted_of(model, samples):
    session = runtime(model)
    return np.array([session.run(None, {"x": x})[0] for x in samples])


def outputs_of(model, content, samples):
    """The file's in LiteRT, and the model's in ONNX Runtime."""
    run = in_litert(content)
    return np.array([run(x)[0] for x in samples]), wanted_of(model, samples)


def detector(joined="concatenation"):
    """Four channels of boxes up to 640, then three of scores up to 1."""
    g = OnnxGraph()
    x = g.input("x", [1, 3, 8, 8])
    sizes = np.float32([640] * 4 + [1] * 3).reshape(7, 1, 1)
    if joined == "factors":
        return g.build(g.op("Mul", g.op("Sigmoid", g.op("Conv", x, normal(3, 7, 3, 1, 1))), sizes))
    if joined == "weights":
        return g.build(g.op("Conv", x, normal(3, 7, 3, 1, 1) * sizes[..., None]))
    boxes = g.op("Sigmoid", g.op("Conv", x, normal(3, 4, 3, 1, 1)))
    scores = g.op("Sigmoid", g.op("Conv", x, normal(4, 3, 3, 1, 1)))
    return g.build(g.op("Concat", g.op("Mul", boxes, np.float32(640)), scores, axis=1))


ALL_INT8 = {
    "concatenation": {"precision": "int8", "set": "Concat=int8"},
    "factors": {"precision": "int8", "set": "Mul=int8"},
    "weights": {"precision": "int8", "set": "Conv=int8"},
}


@pytest.mark.parametrize("joined", ALL_INT8)
def test_scores_that_round_to_nothing_fail_beside_sound_boxes(joined):
    fitted = fit(detector(joined), device(), PICTURES, **ALL_INT8[joined])
    got, wanted = outputs_of(detector(joined), fitted.content, FRESH_PICTURES)
    assert decibels(got, wanted) > 30
    assert not fitted.passed
    assert fitted.sqnr == pytest.approx(decibels(got[:, :, 4:], wanted[:, :, 4:]), abs=1)
    where = "[0:1, 4:7, 0:8, 0:8] from node 3" if joined == "concatenation" else "of axis 1"
    assert where in fitted.worst_part
    assert fitted.worst_part in fitted.failures[0]


@pytest.mark.parametrize("joined", ALL_INT8)
@pytest.mark.parametrize("least", [None, 25])
def test_each_part_keeps_its_accuracy(joined, least):
    fitted = fit(detector(joined), device(), PICTURES, min_sqnr=least)
    got, wanted = outputs_of(detector(joined), fitted.content, FRESH_PICTURES)
    assert min(decibels(got[:, :, c], wanted[:, :, c]) for c in (slice(4), slice(4, 7))) > 25
    on_cpu = {node.op for node in fitted.plan.nodes if node.placement == "cpu"}
    assert fitted.passed
    assert on_cpu == {"DEQUANTIZE", "CONCATENATION" if joined == "concatenation" else "MUL"}


def test_evaluate_names_the_ruined_part():
    content = fit(detector(), device(), PICTURES, **ALL_INT8["concatenation"]).content
    found = evaluate(content, data=FRESH_PICTURES, against=detector())
    assert found.against.sqnr < 1
    assert not found.passed
    assert "4:7" in found.against.worst_part
    assert found.against.worst_part in str(found)


def dense():
    g = OnnxGraph()
    x = g.op("Relu", g.op("Gemm", g.input("x", [1, 32]), normal(5, 32, 64) / 6))
    return g.build(g.op("Gemm", x, normal(6, 64, 8) / 8))


def with_loud_fifth(seed, first):
    samples = normal(seed, 200, 1, 32)
    samples[first::5] *= 30
    return samples


@pytest.mark.parametrize("first", [0, 4])
def test_loud_samples_count_and_do_not_hide_the_quiet_ones(first):
    samples, fresh = with_loud_fifth(7, first), with_loud_fifth(8, 0)
    fitted = fit(dense(), device(), samples, min_sqnr=30)
    measured = evaluate(fitted.content, data=samples, against=dense()).against.sqnr
    assert (fitted.passed, measured >= 30) == (True, True)
    assert fitted.sqnr == pytest.approx(measured, abs=1)
    got, wanted = outputs_of(dense(), fitted.content, fresh)
    is_loud = np.arange(200) % 5 == 0
    assert min(decibels(got[chosen], wanted[chosen]) for chosen in (is_loud, ~is_loud)) > 30


def test_the_report_says_how_the_worst_samples_fare():
    samples = normal(7, 100, 1, 32)
    samples[17] /= 100
    fitted = fit(dense(), device(), samples)
    got, wanted = outputs_of(dense(), fitted.content, samples[17:18])
    assert fitted.worst_samples.name.endswith("sample 17")
    assert fitted.worst_samples.sqnr == pytest.approx(decibels(got, wanted), abs=0.1)
    assert fitted.worst_samples.fifth_percentile > 25
    assert "sample 17" in str(fitted)


def test_one_corrupt_sample_leaves_the_ranges_sound_but_no_budget_is_promised_for_it():
    samples = normal(7, 200, 1, 32)
    samples[123] *= 1000
    plain, budgeted = (fit(dense(), device(), samples, min_sqnr=least) for least in (None, 30))
    assert (plain.passed, budgeted.passed) == (True, False)
    assert "sample 123" in plain.notes[0]
    assert "sample 123" in budgeted.failures[0]
    for fitted in (plain, budgeted):
        assert decibels(*outputs_of(dense(), fitted.content, normal(8, 50, 1, 32))) > 30


def hard_swishes():
    g = OnnxGraph()
    x = g.input("x", [1, 3, 8, 8])
    for layer in range(6):
        x = g.op("HardSwish", g.op("Conv", x, normal(70 + layer, 8, 8 if layer else 3, 1, 1) / 2))
    return g.build(x)


@pytest.mark.slow
def test_a_budget_holds_after_the_rewrites_for_the_device():
    least = fit(hard_swishes(), device(), PICTURES, precision="int8").sqnr - 0.1
    plain = fit(hard_swishes(), device("edgetpu"), PICTURES)
    assert plain.sqnr < least
    fitted = fit(hard_swishes(), device("edgetpu"), PICTURES, min_sqnr=least)
    assert fitted.passed
    assert fitted.sqnr >= least
    assert decibels(*outputs_of(hard_swishes(), fitted.content, FRESH_PICTURES)) > least


def test_float16_arithmetic_that_overflows_fails():
    g = OnnxGraph()
    total = g.op("ReduceSum", g.input("x", [1, 32, 32, 1]), np.int64([1, 2]))
    model = g.build(g.op("Mul", total, np.float32(1 / 1024)))
    fitted = fit(model, device("gpu-fp16"), 128 + normal(0, 10, 1, 32, 32, 1) * 10)
    assert fitted.after.cpu_nodes == 0
    assert not fitted.passed
    assert "float16" in fitted.failures[0]


def sequence_classifier(length):
    g = OnnxGraph()
    x = g.op("Relu", g.op("Conv", g.input("x", [1, 16, length]), normal(1, 8, 16, 3) / 7))
    return g.build(g.op("Gemm", g.op("Flatten", x), normal(2, 8 * (length - 2), 5) / 10))


@pytest.mark.parametrize("length", [16, 17])
def test_a_square_input_is_not_taken_for_one_with_its_channels_last(length):
    model, samples = sequence_classifier(length), normal(3, 100, 1, 16, length)
    pairs = list(zip(samples, wanted_of(model, samples).argmax(-1).ravel(), strict=True))
    fitted = fit(model, device(), samples, channels_last=True, data=pairs)
    run = in_litert(fitted.content)
    top1 = np.mean([run(x.transpose(0, 2, 1).copy())[0].argmax() == label for x, label in pairs])
    assert (fitted.before.top1, fitted.after.top1) == (1, top1)
    assert top1 > 0.95
    found = evaluate(fitted.content, data=pairs, against=model)
    assert (found.against.top1, found.results[0].top1) == (1, top1)


def test_a_file_records_its_layout_through_later_commands(tmp_path):
    g = OnnxGraph()
    model = g.build(g.op("Conv", g.input("x", [1, 6, 6, 6]), normal(1, 6, 6, 3, 3), pads=[1] * 4))
    samples, exported = normal(2, 30, 1, 6, 6, 6), tmp_path / "float.tflite"
    export(model, exported, channels_last=True)
    moved = np.moveaxis(samples, 2, -1)
    content = fit(exported, device(), moved).content
    assert evaluate(exported, data=samples, against=model).against.sqnr > 100
    assert evaluate(content, data=samples, against=model).against.sqnr > 30
    assert evaluate(content, data=moved, against=exported).against.sqnr > 30
    assert "channels last" in evaluate(content, data=moved).notes[0]


def offset_logits(offset):
    """The more that all logits share, the higher the SQNR, and the fewer steps for the rest."""
    g = OnnxGraph()
    x = g.input("x", [1, 32])
    return g.build(g.op("Gemm", x, normal(1, 32, 10) / 6, np.full(10, offset, "f")))


def test_changed_answers_fail_whatever_the_sqnr():
    samples = normal(2, 100, 1, 32)
    assert fit(offset_logits(0), device(), samples).passed
    fitted = fit(offset_logits(400), device(), samples, precision="int8")
    got, wanted = outputs_of(offset_logits(400), fitted.content, samples)
    assert (fitted.sqnr > 50, fitted.passed) == (True, False)
    assert fitted.agreement == np.mean(got.argmax(-1) == wanted.argmax(-1)) < 0.7


def fragile(offset):
    """Node 3 adds a large offset, which node 4 takes away."""
    g = OnnxGraph()
    x = g.input("x", [1, 3, 8, 8])
    for layer in range(8):
        mixing = np.linalg.qr(normal(layer, 3, 3))[0].reshape(3, 3, 1, 1)
        weights = np.eye(3, dtype="f")[..., None, None] if layer == 4 else mixing
        x = g.op("Conv", x, weights, np.full(3, {3: offset, 4: -offset}.get(layer, 0), "f"))
    return g.build(x)


def test_a_low_sqnr_fails_and_names_the_node_where_the_accuracy_goes():
    fitted = fit(fragile(400), device(), PICTURES, precision="int8")
    assert 5 < decibels(*outputs_of(fragile(400), fitted.content, FRESH_PICTURES)) < 10
    assert not fitted.passed
    assert "Most is lost at node 3 " in fitted.failures[0]
    assert "scaling" not in str(fitted)


def test_a_budget_for_top1_does_not_speak_for_other_outputs():
    g = OnnxGraph()
    x = g.input("x", [1, 32])
    logits = g.op("Gemm", x, normal(1, 32, 10) / 6)
    rows = g.op("Reshape", x, np.int64([1, 4, 8]))
    lost = g.op("Sub", g.op("Add", rows, np.float32(1e4)), np.float32(1e4))
    model, samples = g.build(logits, lost), normal(2, 60, 1, 32)
    pairs = list(zip(samples, wanted_of(model, samples).argmax(-1).ravel(), strict=True))
    fitted = fit(model, device(), samples, data=pairs, max_drop=10)
    run = in_litert(fitted.content)
    assert decibels(np.array([run(x)[1] for x in samples]), samples.reshape(-1, 1, 4, 8)) > 10
    assert fitted.passed


def small_classifier():
    g = OnnxGraph()
    x = g.op("Relu", g.op("Conv", g.input("x", [1, 3, 8, 8]), normal(1, 8, 3, 3, 3), normal(2, 8)))
    return g.build(g.op("Gemm", g.op("Flatten", x), normal(3, 288, 5) / 17))


ONES = np.ones_like(PICTURES)
BLANK = {
    "zeros": 0 * ONES,
    "one value": ONES,
    "one sample": PICTURES[:1],
    "one sample again and again": PICTURES[:1] * ONES,
    "one sample with a little noise": PICTURES[:1] + PICTURES * 1e-4,
    "blank but for two": np.concatenate([PICTURES[:2], 0 * ONES]),
    "shades of grey": ONES * normal(0, 60, 1, 1, 1, 1),
    "flat colours": ONES * normal(0, 60, 1, 3, 1, 1),
}


@pytest.mark.parametrize("kind", BLANK)
def test_blank_calibration_data_fails(kind):
    fitted = fit(small_classifier(), device(), BLANK[kind])
    assert not fitted.passed
    assert "calibration data" in fitted.failures[0]


def test_an_input_that_is_always_zero_has_no_range():
    g = OnnxGraph()
    model = g.build(g.op("Add", g.input("x", [1, 32]), g.input("state", [1, 32])))
    samples = [{"x": x, "state": 0 * x} for x in normal(0, 20, 1, 32)]
    assert '"state" is 0 in every sample' in fit(model, device(), samples).failures[0]


def test_few_samples_or_repeated_ones_do_not_flatter():
    g = OnnxGraph()
    model = g.build(g.op("Gemm", g.input("x", [1, 4]), normal(1, 4, 2)))
    few = normal(3, 2, 1, 4)
    for samples in (few, np.tile(few, (31, 1, 1))):
        fitted = fit(model, device(), samples, precision="int8")
        fresh = decibels(*outputs_of(model, fitted.content, normal(4, 50, 1, 4)))
        assert fresh < 15
        assert fitted.held_out_sqnr <= fitted.sqnr < 15


def test_a_model_that_gives_nan_is_told_so():
    g = OnnxGraph()
    model = g.build(g.op("Sqrt", g.op("Gemm", g.input("x", [1, 32]), normal(1, 32, 8))))
    with pytest.raises(InputError, match=r"sample \d+: the model itself gives NaN"):
        fit(model, device(), normal(0, 20, 1, 32))


def test_the_headline_counts_the_nodes_that_stay_in_float():
    g = OnnxGraph()
    x = g.op("Conv", g.input("x", [1, 3, 8, 8]), normal(1, 8, 3, 3, 3))
    for _ in range(3):
        x = g.op("Cos", g.op("Sin", x))
    fitted = fit(g.build(x), device(), PICTURES)
    assert str(fitted).startswith(
        "Fitted to ethos-u55 in float32 (6 nodes) and int8 (1 node), with"
    )
    assert fitted.precision == "float32"


@pytest.mark.slow
def test_the_share_of_the_work_counts_each_step_of_a_loop(monkeypatch):
    monkeypatch.setattr("delegate.rules.unrolling.loops.MOST_OPERATIONS", 0)
    g, steps = OnnxGraph(), 49
    x = g.op("MatMul", g.input("x", [steps, 1, 64]), normal(1, 64, 16) / 8)
    weights, recurrent = normal(2, 1, 128, 16) / 4, normal(3, 1, 128, 32) / 6
    model = g.build(g.op("LSTM", x, weights, recurrent, hidden_size=32))
    fitted = fit(model, device(), normal(4, 10, steps, 1, 64))
    most = (64 * 16 + 16 * 128) / (64 * 16 + 16 * 128 + 32 * 128)
    assert 0.1 < fitted.after.device_share < most
    found = reports.explain(fitted.content, device())
    assert found.device_work / found.work == pytest.approx(fitted.after.device_share)


def test_a_file_of_which_the_device_takes_nothing_is_no_fit():
    g = OnnxGraph()
    fitted = fit(g.build(g.op("Sin", g.input("x", [1, 3, 8, 8]))), device(), PICTURES)
    assert Session(fitted.content, device()).plan.partitions == ()
    assert not fitted.passed


def two_heads():
    g = OnnxGraph()
    embedding = g.op("Gemm", g.input("x", [1, 32]), normal(1, 32, 32) / 6)
    logits = g.op("Gemm", embedding, normal(2, 32, 5) / 6)
    samples = normal(3, 100, 1, 32)
    labels = (samples @ normal(1, 32, 32) @ normal(2, 32, 5)).argmax(-1).ravel()
    return g.build(embedding, logits), logits, samples, labels


def test_an_output_that_is_in_doubt_must_be_named():
    model, logits, samples, labels = two_heads()
    pairs = list(zip(samples, labels, strict=True))
    with pytest.raises(ConfigError, match="--scored"):
        fit(model, device(), samples, data=pairs, max_drop=1)
    with pytest.raises(ConfigError, match="--scored"):
        evaluate(model, data=pairs)
    assert evaluate(model, data=pairs, scored=logits).results[0].top1 == 1
    assert fit(model, device(), samples, data=pairs, scored=logits).before.top1 == 1
    with pytest.raises(ConfigError, match=f'no output "logits".*"{logits}"'):
        evaluate(model, data=pairs, scored="logits")


def test_a_baseline_near_chance_fails():
    samples = normal(2, 100, 1, 32)
    pairs = list(zip(samples, np.arange(100) % 10, strict=True))
    fitted = fit(offset_logits(0), device(), samples, data=pairs, max_drop=5)
    assert not fitted.passed
    assert "guessing gets 10.0%" in fitted.failures[0]


def beside_a_loud_feature(head):
    """The input's one scale leaves no step for the features that the output depends on."""
    g, units = OnnxGraph(), np.float32([1000, 1, 1]).reshape(3, 1, 1)
    samples = normal(0, 40, 1, 3, 8, 8) * units
    samples[:, :, 1, 4:6, 4] += 3.2
    return g.build(head(g, g.input("x", [1, 3, 8, 8]))), samples


def two_classes(g, x):
    weights = np.float32([[0, 0, 0], [0, 1.5, 0]]).reshape(2, 3, 1, 1)
    return g.op("Conv", x, weights, np.float32([0, -4.5]))


def one_sum(g, x):
    weights = np.float32([0, 1, 1]).repeat(64).reshape(-1, 1) / 20
    return g.op("Gemm", g.op("Flatten", x), weights)


CONSTANT_ONCE_FITTED = {
    "a regression about a large mean": lambda g, x: g.op("Add", one_sum(g, x), np.float32(1013)),
    "a single probability": lambda g, x: g.op("Sigmoid", one_sum(g, x)),
    "a map of probabilities": lambda g, x: g.op("Softmax", two_classes(g, x), axis=1),
    "a map of classes": lambda g, x: g.op("ArgMax", two_classes(g, x), axis=1),
}


@pytest.mark.parametrize("kind", CONSTANT_ONCE_FITTED)
def test_an_output_that_no_longer_follows_the_input_fails_whatever_its_sqnr(kind):
    model, samples = beside_a_loud_feature(CONSTANT_ONCE_FITTED[kind])
    is_mended = kind != "a map of classes"  # LiteRT's ARG_MAX takes only 8 bits
    assert fit(model, device(), samples).passed == is_mended
    fitted = fit(model, device(), samples, precision="int8")
    got, wanted = outputs_of(model, fitted.content, samples)
    assert np.square(got - wanted).mean() > wanted.var(0).mean() / 2
    assert fitted.sqnr > 10
    assert not fitted.passed
    assert "has lost most of what changes" in fitted.failures[0]
    assert not evaluate(fitted.content, data=samples, against=model).passed


def embedding(g, x):
    features = g.op("Relu", g.op("Conv", x, normal(1, 128, 3, 3, 3) / 5, normal(2, 128) - 1))
    return g.op("Flatten", g.op("GlobalAveragePool", features))


def forecast(g, x):
    """Twelve steps that share a level, so which of them is highest means nothing."""
    weights = normal(1, 192, 1) + normal(2, 192, 12) / 200
    return g.op("Gemm", g.op("Flatten", x), weights, np.full(12, 100, "f"))


def top_five(g, x):
    scores = g.op("Gemm", g.op("Flatten", x), normal(1, 192, 1000))
    return g.op("TopK", scores, np.int64([5]), outputs=2)[1]


@pytest.mark.parametrize("head", [embedding, forecast, top_five])
def test_a_sound_output_of_another_kind_is_not_called_ruined(head, profile):
    g = OnnxGraph()
    model = g.build(head(g, g.input("x", [1, 3, 8, 8])))
    with_top_k = profile(extends="ethos-u55", host_kernels="any")
    fitted = fit(model, Delegate(SimulatedDevice(with_top_k)), PICTURES)
    assert fitted.failures == ()
    assert evaluate(fitted.content, data=FRESH_PICTURES, against=model).failures == ()


def test_pauses_among_the_samples_are_no_failure():
    samples = normal(7, 80, 1, 32)
    samples[::7] /= 1000
    assert fit(dense(), device(), samples).failures == ()


@pytest.mark.parametrize("seed", range(6))
def test_a_budget_holds_on_fresh_samples_where_few_values_set_each_range(seed):
    g = OnnxGraph()
    x = g.op("Relu", g.op("Gemm", g.input("x", [1, 8]), normal(seed, 8, 32) / 3))
    model = g.build(g.op("Gemm", x, normal(seed + 10, 32, 3) / 6))
    fitted = fit(model, device(), normal(seed + 20, 80, 1, 8), min_sqnr=30)
    assert fitted.passed
    assert decibels(*outputs_of(model, fitted.content, normal(seed + 30, 300, 1, 8))) > 30


def test_a_scaling_for_pixels_up_to_1_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="pixels go up to 255"):
        fit(small_classifier(), device(), tmp_path, mean=0.485, std=0.229)
