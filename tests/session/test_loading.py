"""A loaded model, with its options, in every function."""

import json
import pickle
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import delegate
from accelerator_server import SimulatedDevice
from delegate import (
    ConfigError,
    Delegate,
    DelegateError,
    InputError,
    ModelError,
    Session,
    load,
    reports,
)
from delegate.formats import load_model
from delegate.litert import LiteRtDelegate
from delegate.session import parsed
from delegate.testing import ModelBuilder, assert_delegated
from tests.support.litert import LiteRt
from tests.support.onnx_models import model_bytes

RNG = np.random.default_rng(0)
A, B = RNG.uniform(0, 1, (2, 40, 1, 8)).astype("f")
SAMPLES = [{"a": a, "b": b} for a, b in zip(A, B, strict=True)]


@pytest.fixture(scope="module")
def chip():
    with Delegate(SimulatedDevice("ethos-u55")) as opened:
        yield opened


def two_entry_points():
    """The main graph is tanh(x). "difference" is a - b, whose graph takes b first."""
    main = ModelBuilder()
    main.output(main.op("TANH", main.input("x", [1, 3]), name="y"))
    main.signature("main")
    other = main.subgraph()
    b, a = other.input("b", [None, 8]), other.input("a", [None, 8])
    other.output(other.op("SUB", a, b, name="gap"))
    other.signature("difference")
    return main.build()


def with_a_custom_op():
    builder = ModelBuilder()
    x = builder.op("RELU", builder.input("x", [1, 4]))
    return builder.build(*builder.custom("Double", [x], [builder.tensor([1, 4], name="y")]))


def double(x):
    return 2 * x


def test_every_function_uses_the_signature_and_shapes_and_parses_nothing(npu, mocker):
    shapes = {"a": (5, 8), "b": (5, 8)}
    model = load(two_entry_points(), signature="difference", input_shapes=shapes)
    parses = mocker.spy(parsed, "load_model")
    batch = {"a": A[:5, 0], "b": B[:5, 0]}

    assert [info.shape for info in Session(model, device=npu).inputs] == [(5, 8), (5, 8)]
    assert np.array_equal(delegate.run(model, npu, batch).outputs["gap"], A[:5, 0] - B[:5, 0])
    assert reports.explain(model, device=npu).plan == npu.plan(model)
    assert reports.explain(model, device=npu).node_work[1] == 40
    assert reports.check(model, device=npu, require_full=True).passed
    assert [each.name for each in reports.compare(model, device=npu).outputs] == ["gap"]
    assert "no cost figures" in reports.estimate(model, device=npu).summary()
    assert delegate.evaluate(model, npu, [batch], against=model).samples == 1
    assert_delegated(model, "SUB", device=npu)
    parses.assert_not_called()


def test_an_option_given_again_replaces_the_loaded_one():
    model = load(two_entry_points(), signature="difference")
    assert [info.name for info in Session(model, signature="main").inputs] == ["x"]
    assert load(model, input_shapes={"a": (2, 8), "b": (2, 8)}).outputs[0].shape == (2, 8)
    assert (model.signature, model.signatures) == ("difference", ("main", "difference"))


def test_a_model_that_has_no_file_runs():
    model = replace(load_model(two_entry_points()), tflite=None)
    assert np.array_equal(
        Session(model, signature="difference").run(SAMPLES[0])["gap"], A[0] - B[0]
    )


def test_export_writes_the_chosen_entry_point_alone(tmp_path):
    path = tmp_path / "out.tflite"
    shapes = {"a": (1, 8), "b": (1, 8)}
    delegate.export(load(two_entry_points(), signature="difference", input_shapes=shapes), path)
    assert load(path).signatures == ("difference",)
    assert [node.op for node in Session(path).plan.nodes] == ["SUB"]
    (gap,) = LiteRt(path.read_bytes()).run([B[0], A[0]])
    assert np.array_equal(gap, A[0] - B[0])


def test_fit_writes_the_chosen_entry_point_and_its_result_is_a_model(chip):
    model = load(two_entry_points(), signature="difference")
    fitted = delegate.fit(model, chip, SAMPLES, io="float")
    assert (fitted.passed, load(fitted).signatures) == (True, ("difference",))
    gap = Session(fitted, chip, signature="difference").run(SAMPLES[0])["gap"]
    np.testing.assert_allclose(gap, A[0] - B[0], atol=0.02)
    assert_delegated(fitted, "SUB", device=chip)
    assert reports.estimate(fitted, chip).estimated_cycles
    assert delegate.evaluate(fitted, None, SAMPLES, against=model).against


def test_a_loaded_model_outlives_its_file_and_is_never_written_over(chip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "m.tflite"
    path.write_bytes(two_entry_points())
    model = load("m.tflite", signature="difference")
    monkeypatch.chdir(tmp_path.parent)
    with pytest.raises(ConfigError, match="it is an input"):
        delegate.export(model, path)
    with pytest.raises(ConfigError, match="it is an input"):
        delegate.fit(model, chip, SAMPLES).save(path)
    path.unlink()
    assert delegate.fit(model, chip, SAMPLES).before.file_bytes == len(two_entry_points())
    assert reports.compare(model, None, against="litert").passed


def test_a_file_that_has_changed_is_not_taken_for_the_loaded_one(tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(model_bytes("g (float[4] x) => (float[4] y) { y = Relu(x) }"))
    model = load(path)
    path.write_bytes(model_bytes("g (float[4] x) => (float[4] y) { y = Sigmoid(x) }"))
    with pytest.raises(ModelError, match="has changed since it was loaded"):
        reports.compare(model, None, against="onnxruntime")


def test_custom_ops_reach_every_function(address, chip, tmp_path):
    model = load(with_a_custom_op(), custom_ops={"Double": double})
    x = np.float32([[-1, 1, 3, 2]])
    with Delegate(address) as npu:
        assert delegate.run(model, npu, x).outputs["y"].tolist() == [[0, 2, 6, 4]]
        assert [node.placement for node in npu.plan(model).nodes] == ["device", "cpu"]
        assert reports.check(model, npu).passed
        assert reports.compare(model, npu, x).passed
        evaluation = delegate.evaluate(model, npu, [(x, 2)], against=model)
        assert [each.top1 for each in (*evaluation.results, evaluation.against)] == [1, 1, 1]
        with pytest.raises(ConfigError, match="runs custom ops itself"):
            LiteRtDelegate(model, npu)
        for write in (
            lambda: delegate.export(model, tmp_path / "out.tflite"),
            lambda: delegate.fit(model, chip, [x]),
            lambda: delegate.shrink(model, npu, x),
        ):
            with pytest.raises(DelegateError, match="Double"):
                write()


@pytest.mark.parametrize("form", ["tflite", "onnx"])
def test_a_worker_gets_the_file_and_the_options(form, tmp_path):
    content = with_a_custom_op()
    if form == "onnx":
        content = model_bytes("g (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }")
    (tmp_path / "m").write_bytes(content)
    model = load(tmp_path / "m", custom_ops={"Double": double}, input_shapes={"x": (3, 4)})
    sent = pickle.dumps(model)
    (tmp_path / "m").unlink()
    outputs = Session(pickle.loads(sent)).run(np.ones((3, 4), "f"))  # noqa: S301
    assert outputs["y"].tolist() == [[2 if form == "tflite" else 1] * 4] * 3


def test_a_function_that_cannot_reach_a_worker_is_an_error():
    model = load(with_a_custom_op(), custom_ops={"Double": lambda x: 2 * x})
    with ProcessPoolExecutor(1) as pool, pytest.raises(ConfigError, match="top level of a module"):
        delegate.evaluate(model, None, [np.ones((1, 4), "f")], executor=pool)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"signature": "other"}, ConfigError, 'no signature "other"'),
        ({"input_shapes": {"z": (1, 3)}}, InputError, 'no input "z"'),
        ({"custom_ops": {"Double": 2}}, ConfigError, "names of ops to functions"),
        ({"example_inputs": A}, ConfigError, "torch.nn.Module"),
    ],
)
def test_a_bad_option_is_refused_at_load(options, error, words):
    with pytest.raises(error, match=words):
        load(two_entry_points(), **options)


@pytest.mark.parametrize("options", [{"custom_ops": {"Double": double}}, {"example_inputs": A}])
def test_what_acts_on_reading_cannot_be_given_later(options):
    with pytest.raises(ConfigError, match=f"give {next(iter(options))} to delegate.load"):
        Session(load(with_a_custom_op()), **options)


def test_every_result_prints_and_gives_json_and_its_page(chip, tmp_path):
    model = load(two_entry_points(), signature="difference")
    fitted = delegate.fit(model, chip, SAMPLES)
    with_pages = [
        fitted,
        reports.explain(fitted, chip),
        reports.compare(fitted, chip),
        reports.estimate(fitted, chip),
        reports.choose_chip(fitted, chip, max_latency=1),
        delegate.evaluate(fitted, chip, SAMPLES, against=model),
    ]
    others = [
        model,
        chip.plan(fitted),
        delegate.run(fitted, chip),
        reports.check(fitted, chip),
        delegate.export(model, tmp_path / "out.tflite"),
    ]
    for result in (*with_pages, *others):
        assert not str(result).startswith((type(result).__name__ + "(", "<"))
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["format_version"] == 1
    for number, result in enumerate(with_pages):
        result.write_html(tmp_path / f"{number}.html")
        assert "ethos-u55" in (tmp_path / f"{number}.html").read_text()
