"""`fit` on small models: what each device gets, budgets, bad data and the command."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from accelerator_server import SimulatedDevice
from delegate import ConfigError, Delegate, InputError, Session, evaluate, fit, reports
from delegate.data.arrays import read_inputs
from delegate.data.feeds import adapted, real_values
from delegate.data.images import ImageReader
from tests.support.litert import LiteRt
from tests.support.onnx_graphs import OnnxGraph, run_onnxruntime
from tests.support.onnx_models import floats

SAMPLES = floats(60, 1, 3, 8, 8)


def device(name="ethos-u55"):
    return Delegate(SimulatedDevice(name))


def classifier(change=lambda weights, bias: None, extra=None):
    g, weights, bias = OnnxGraph(), floats(48, 3, 3, 3) / 4, floats(48) / 4
    change(weights, bias)
    x = g.op("Relu", g.op("Conv", g.input("x", [1, 3, 8, 8]), weights, bias, pads=[1] * 4))
    x = g.op("Relu", g.op("Conv", x, floats(32, 48, 1, 1) / 6))
    x = g.op("Flatten", g.op("GlobalAveragePool", g.op(extra, x) if extra else x))
    return g.build(g.op("Softmax", g.op("Gemm", x, floats(32, 40) / 2, floats(40))))


def sqnr_in_litert(model, content):
    """Against ONNX Runtime, on samples that the fit has not seen."""
    session, litert, signal, noise = Session(content), LiteRt(content), 0, 0
    for x in floats(20, 1, 3, 8, 8):
        (got,) = litert.run(list(adapted({"x": x}, session.inputs).values()))
        if q := session.outputs[0].quantization:
            got = (got.astype(float) - q.zero_point) * q.scale
        (wanted,) = run_onnxruntime(model, {"x": x})
        signal, noise = signal + np.square(wanted).sum(), noise + np.square(got - wanted).sum()
    return 10 * np.log10(signal / noise)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("ethos-u55", "int8"),
        ("edgetpu", "int8"),
        ("nnapi-1.2", "uint8"),
        ("xnnpack", "int8"),
        ("gpu-fp16", "float16"),
    ],
)
def test_each_device_gets_a_file_that_it_takes_whole(name, precision):
    fitted = fit(classifier(), device(name), SAMPLES)
    assert (fitted.precision, fitted.passed, fitted.after.device_share) == (precision, True, 1)
    whole = Delegate(SimulatedDevice(name), require_full=True)
    assert len(Session(fitted.content, whole).plan.partitions) == 1
    assert sqnr_in_litert(classifier(), fitted.content) > 20


def test_an_invented_chip_is_learnt_from_its_answers_through_grpc(tmp_path):
    (tmp_path / "wide.toml").write_text(
        'name = "wide"\nextends = "reference"\n[rules.wide]\nrequire.activations.type = "qint16"\n'
    )
    with Delegate(tmp_path / "wide.toml") as npu:
        fitted = fit(classifier(), npu, SAMPLES)
    assert (fitted.precision, fitted.after.cpu_nodes) == ("int16", 0)
    assert sqnr_in_litert(classifier(), fitted.content) > 25


def test_float_edges_and_the_layout_are_choices():
    (x,) = Session(
        fit(classifier(), device(), SAMPLES, io="float", channels_last=True).content
    ).inputs
    assert (x.dtype, x.shape) == (np.float32, (1, 8, 8, 3))


def dead(weights, bias):
    weights[:8], bias[:4] = 0, 0


def huge_bias(weights, bias):
    weights[0], bias[0] = 1e-9, 2


@pytest.mark.parametrize("change", [dead, huge_bias])
def test_odd_weights_do_no_harm(change):
    assert (
        sqnr_in_litert(classifier(change), fit(classifier(change), device(), SAMPLES).content) > 20
    )


def test_an_outlier_sample_does_no_harm():
    fitted = fit(classifier(), device(), [SAMPLES[0] * 1000, *SAMPLES])
    assert "left out 1 sample" in str(fitted)
    assert sqnr_in_litert(classifier(), fitted.content) > 20


@pytest.mark.slow
def test_memory_does_not_grow_with_the_samples():
    def peak(count):
        tracemalloc.start()
        fit(classifier(), device(), (SAMPLES[i % 60] + i / 1e4 for i in range(count)))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1200) < 1.2 * peak(400)


def with_a_fragile_layer():
    """Among 16 layers, one adds a large offset that the next takes away."""
    g = OnnxGraph()
    x = g.input("x", [1, 3, 8, 8])
    for layer in range(16):
        mixing = np.linalg.qr(floats(3, 3, layer + 1)[..., 0])[0].reshape(3, 3, 1, 1)
        weights = np.eye(3, dtype="f")[..., None, None] if layer == 8 else mixing
        x = g.op("Conv", x, weights, np.full(3, {7: 400, 8: -400}.get(layer, 0), "f"))
    return g.build(x)


def test_a_budget_raises_only_the_nodes_that_cost_accuracy():
    model = with_a_fragile_layer()
    assert fit(model, device(), SAMPLES, precision="int8").sqnr < 12
    fitted = fit(model, device(), SAMPLES, min_sqnr=20)
    raised = {node.id for note in fitted.changes if "raised" in note.text for node in note.nodes}
    assert (fitted.passed, raised, fitted.after.cpu_nodes) == (True, {7, 8}, 0)
    assert sqnr_in_litert(model, fitted.content) > 19


def test_what_stays_on_the_cpu_is_named_in_the_users_nodes():
    fitted = fit(classifier(extra="Sin"), device(), SAMPLES)
    assert {node.op for note in fitted.on_cpu for node in note.nodes} >= {"Sin"}
    found = reports.explain(classifier(extra="Sin"), device())
    assert str(found).startswith("The model needs quantizing to int8")
    assert [(g.message, g.nodes) for g in found.reason_groups] == [("ethos-u55 has no SIN", (4,))]
    assert [blocker.nodes for blocker in found.blockers] == [(4,)]


def test_a_wrong_softmax_scale_is_named_and_mended_without_data():
    g = OnnxGraph()
    x = g.op("DequantizeLinear", g.input("x", [1, 9], "int8"), np.float32(0.1), np.int8(0))
    scale = np.float32(1 / 255), np.int8(-128)
    model = g.build(
        g.op("DequantizeLinear", g.op("QuantizeLinear", g.op("Softmax", x), *scale), *scale)
    )
    found = reports.explain(model, device())
    assert "1/256" in found.blockers[0].reasons[0].message
    assert "has no SOFTMAX" not in str(found).split("Node  Op")[0]
    assert fit(model, device()).after.cpu_nodes == 0


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no samples"),
        (SAMPLES.transpose(0, 1, 3, 4, 2), "channels first"),
        ([SAMPLES[0], SAMPLES[1] * np.nan], "sample 1: .*NaN"),
        (SAMPLES.astype(np.uint8), "pass float32"),
    ],
)
def test_bad_samples_are_refused(samples, message):
    with pytest.raises(InputError, match=message):
        fit(classifier(), device(), samples)


def test_an_integer_chip_needs_samples():
    with pytest.raises(ConfigError, match="--calibration"):
        fit(classifier(), device())


@pytest.mark.slow
def test_the_command(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.onnx").write_bytes(classifier())
    labels = [run_onnxruntime(classifier(), {"x": x})[0].argmax() for x in SAMPLES]
    np.savez("data", x=SAMPLES[:, 0], labels=labels)
    line = "fit m.onnx --device ethos-u55 --calibration data.npz -o"
    status, out, _ = cli(f"{line} out.tflite --data data.npz --max-drop 20 --json --html r.html")
    report = json.loads(out)
    assert (status, report["before"]["top1"], report["after"]["device_share"]) == (0, 1, 1)
    page = Path("r.html").read_text()
    assert all(text in page for text in ("Each node", "Model: m.onnx", "Calibration: data.npz"))
    good = Path("out.tflite").read_bytes()
    status, out, _ = cli(f"{line} out.tflite --min-sqnr 90")
    assert (status, Path("out.tflite").read_bytes()) == (1, good)
    assert "cannot be met" in out
    assert "node " in out.splitlines()[1]
    for output in ("m.onnx", "data.npz", "nowhere/out.tflite", "out.tflite --exclude Conv"):
        assert cli(f"{line} {output}")[0] == 2


def test_require_full_fails_a_fit_that_leaves_a_node():
    npu = Delegate(SimulatedDevice("ethos-u55"), require_full=True)
    assert fit(classifier(), npu, SAMPLES).passed
    assert "--require-full" in fit(classifier(extra="Sin"), npu, SAMPLES).failures[0]


def test_samples_may_share_one_buffer():
    def reusing():
        buffer = np.empty_like(SAMPLES[0])
        for sample in SAMPLES:
            buffer[...] = sample
            yield buffer

    one, other = (fit(classifier(), device(), samples) for samples in (reusing(), SAMPLES))
    assert (one.sqnr, one.content) == (other.sqnr, other.content)


@pytest.mark.parametrize("scaling", [{}, {"mean": (90, 100, 110), "std": 40}])
def test_a_fitted_file_takes_images_as_it_was_calibrated_on_them(scaling, tmp_path):
    pixels = np.random.default_rng(0).integers(60, 160, (10, 8, 8, 3), np.uint8)
    for number, each in enumerate(pixels):
        Image.fromarray(each).save(tmp_path / f"{number}.png")
    content = fit(classifier(), device(), tmp_path, **scaling).content
    (info,) = inputs = Session(content).inputs
    got = read_inputs([str(tmp_path / "0.png")], inputs, ImageReader())["x"]
    wanted = (pixels[0] - np.array(scaling.get("mean", 127.5))) / scaling.get("std", 127.5)
    error = np.abs(real_values(got, info)[0] - wanted.transpose(2, 0, 1))
    assert np.median(error) <= info.quantization.scale
    scores = [
        evaluate(content, data=tmp_path, metric=lambda y, _: max(map(np.max, y.values())), **more)
        for more in ({}, {"against": classifier()})
    ]
    assert scores[0].results[0].metric == pytest.approx(scores[1].results[0].metric, rel=0.01)


def test_a_padded_max_pool_overflows_nothing():
    g = OnnxGraph()
    x = g.op("Relu", g.op("Conv", g.input("x", [1, 3, 8, 8]), floats(8, 3, 3, 3), pads=[1] * 4))
    x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    fitted = fit(g.build(g.op("Conv", x, floats(4, 8, 1, 1))), device(), SAMPLES)
    assert (fitted.on_cpu, fitted.sqnr > 25) == ((), True)
