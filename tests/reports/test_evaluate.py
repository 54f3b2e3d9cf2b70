"""`evaluate` beside LiteRT and ONNX Runtime, on workers, and on label files as people save them."""

import json
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster
from PIL import Image

from accelerator_server import SimulatedDevice
from delegate import ConfigError, Delegate, FallbackWarning, InputError, evaluate, fit
from delegate.testing import ModelBuilder
from tests.support.data import data_file, model_file, tflite_path
from tests.support.litert import LiteRt
from tests.support.onnx_models import floats, runtime


def classifier():
    builder = ModelBuilder()
    x = builder.input("x", [1, 8])
    return builder.build(builder.op("FULLY_CONNECTED", x, floats(7, 8), name="scores"))


SAMPLES = floats(400, 8)
LABELS = np.where(np.arange(400) % 4, (SAMPLES @ floats(7, 8).T).argmax(1), 0)
PAIRS = list(zip(SAMPLES, LABELS, strict=True))
TOP1 = np.mean((SAMPLES @ floats(7, 8).T).argmax(1) == LABELS)


@pytest.mark.slow
def test_keywords_score_as_in_litert():
    path, data = tflite_path("mlperf_kws_int8"), data_file("data/keywords_test.npz")
    litert, arrays = LiteRt(path), np.load(data)
    answers = [litert.run([x.reshape(1, 49, 10, 1)])[0].argmax() for x in arrays["features"]]
    with Delegate("ethos-u55", require_full=True) as npu:
        found = evaluate(path, npu, data=data)
    assert [each.top1 for each in found.results] == [np.mean(answers == arrays["labels"])] * 2
    assert found.results[1].top1_interval == pytest.approx((0.8809, 0.9180), abs=1e-4)


def test_digits_score_as_in_onnx_runtime():
    path, data = model_file("onnx/mnist_cntk.onnx"), data_file("data/digits_test.npz")
    session, arrays = runtime(path), np.load(data)
    name = session.get_inputs()[0].name
    answers = [
        session.run(None, {name: x.reshape(1, 1, 28, 28)})[0].argmax() for x in arrays["images"]
    ]
    assert evaluate(path, data=data).results[0].top1 == np.mean(answers == arrays["labels"])


def test_a_fitted_model_is_scored_beside_its_original_with_a_metric():
    npu = Delegate(SimulatedDevice("ethos-u55"))
    content = fit(classifier(), npu, SAMPLES).content
    found = evaluate(
        content,
        npu,
        data=PAIRS,
        against=classifier(),
        metric=lambda y, label: y["scores"].argmax() == label,
    )
    assert (found.against.top1, found.against.metric) == (TOP1, TOP1)
    assert 30 < found.against.sqnr < 50
    assert len(found.against.changed) == round((1 - found.against.agreement) * 400) > 0
    assert (found.results[1].agreement, found.results[1].samples) == (1, 400)


def test_samples_that_fell_back_do_not_count(accelerator):
    accelerator.fail("execute", first=3)
    with Delegate(accelerator.address) as npu, pytest.warns(FallbackWarning):
        found = evaluate(classifier(), npu, data=PAIRS[:50], min_accuracy=1)
    assert (found.results[1].samples, found.results[1].fell_back, found.passed) == (47, 3, False)
    (_, untouched) = evaluate(
        classifier(), Delegate(SimulatedDevice("ethos-u55")), data=PAIRS
    ).results
    assert (untouched.top1, untouched.fell_back) == (None, 400)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_workers_give_the_serial_result(kind):
    spawning = multiprocessing.get_context("spawn")
    with (
        Delegate("gpu-fp16") as npu,
        ThreadPoolExecutor(2) if kind == "threads" else ProcessPoolExecutor(2, spawning) as pool,
    ):
        assert evaluate(classifier(), npu, data=PAIRS, executor=pool) == evaluate(
            classifier(), npu, data=PAIRS
        )
        chip = Delegate(SimulatedDevice("ethos-u55"))
        assert (
            fit(classifier(), chip, SAMPLES, executor=pool).content
            == fit(classifier(), chip, SAMPLES).content
        )


@pytest.mark.slow
def test_a_dask_cluster_gives_the_serial_result_although_a_worker_is_killed():
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**settings) as cluster, Client(cluster) as client:

        def samples():
            for number, pair in enumerate(PAIRS * 4):
                if number == 700:
                    os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
                yield pair

        npu = Delegate(SimulatedDevice("gpu-fp16"))
        spread = evaluate(
            classifier(), npu, data=samples(), executor=client.get_executor(pure=False)
        )
    assert spread == evaluate(classifier(), npu, data=PAIRS * 4)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(classifier())
    Path("names.txt").write_text("".join(f"kind {letter}\n" for letter in "abcdefg"))
    Path("set").mkdir()
    for number in range(12):
        np.save(f"set/s{number}", SAMPLES[number])
    return [(f"s{number}.npy", f"kind {'abcdefg'[LABELS[number]]}") for number in range(12)]


@pytest.mark.parametrize(
    ("title", "row", "encoding"),
    [
        ("", "{},{}\n", "utf-8"),
        ("File;Class\r\n", "{};{}\r\n\r\n", "utf-8-sig"),
        ("My labels\n", "{}\t{}\n", "utf-8"),
        ("", "{} {}\n", "utf-8"),
    ],
)
def test_label_files_as_people_save_them(folder, title, row, encoding):
    Path("truth").write_bytes(
        (title + "".join(row.format(f, c.upper()) for f, c in folder)).encode(encoding)
    )
    found = evaluate("m.tflite", data="set", labels="names.txt", truth="truth")
    assert found.results[0].top1 == evaluate("m.tflite", data=PAIRS[:12]).results[0].top1


def test_a_label_that_is_no_class_is_named(folder):
    Path("truth").write_text("".join(f"{file},kind z\n" for file, _ in folder))
    with pytest.raises(InputError, match='"kind z" matches none'):
        evaluate("m.tflite", data="set", labels="names.txt", truth="truth")


def test_the_command(cli, folder):
    np.savez("d", x=SAMPLES, labels=LABELS)
    status, out, _ = cli(
        "evaluate m.tflite --data d.npz --device gpu-fp16 --json --html r.html --min-accuracy 70"
    )
    report = json.loads(out)
    assert (status, report["samples"], [r["device"] for r in report["results"]]) == (
        0,
        400,
        ["cpu", "gpu-fp16"],
    )
    assert "Confusion on gpu-fp16" in Path("r.html").read_text()
    assert cli("evaluate m.tflite --data d.npz --min-accuracy 99")[0] == 1
    assert "on 1 input" in cli("compare m.tflite --data d.npz --sample 399")[1]
    assert cli("compare m.tflite --data d.npz --sample 400")[0] == 2


def test_an_output_of_indices_is_not_taken_for_scores():
    b = ModelBuilder()
    scores = b.op("FULLY_CONNECTED", b.input("x", [1, 8]), floats(7, 8))
    model = b.build(b.op("CAST", b.op("NEG", scores), dtype="int64"), scores)
    assert evaluate(model, data=PAIRS).results[0].top1 == TOP1


def test_a_sample_is_one_example():
    b = ModelBuilder()
    model = b.build(b.op("FULLY_CONNECTED", b.input("x", [None, 8]), floats(7, 8)))
    with pytest.raises(InputError, match="batch of 1"):
        evaluate(model, data=[(SAMPLES[:2], 0)])


def test_a_share_is_not_taken_for_a_percentage():
    with pytest.raises(ConfigError, match="write 99"):
        evaluate(classifier(), data=PAIRS, min_accuracy=0.99)


def test_a_linked_class_folder_counts_and_a_loop_of_links_is_named(tmp_path):
    for folder in ("set/0", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
        np.save(tmp_path / folder / "a.npy", SAMPLES[0])
    (tmp_path / "set/1").symlink_to(tmp_path / "elsewhere")
    assert evaluate(classifier(), data=tmp_path / "set").samples == 2
    (tmp_path / "elsewhere/up").symlink_to(tmp_path / "set")
    with pytest.raises(InputError, match="by a link"):
        evaluate(classifier(), data=tmp_path / "set")


def test_nan_scores_are_wrong_answers_and_a_failure():
    b = ModelBuilder()
    model = b.build(b.op("SQRT", b.input("x", [1, 8])))
    samples = [np.abs(SAMPLES[0]), *(-np.abs(SAMPLES[1:4]))]
    found = evaluate(model, data=[(x, np.abs(x).argmax() * (x[0] > 0)) for x in samples])
    assert found.results[0].top1 == 0.25
    assert (found.results[0].with_nan, found.passed) == (3, False)
    assert "The first is the data, sample 1" in found.failures[0]


@pytest.mark.parametrize(
    ("factor", "failure"), [(1, None), (255, "clipped"), (1 / 255, "4 of its steps or fewer")]
)
def test_samples_that_an_integer_input_cannot_hold_fail(factor, failure):
    content = fit(classifier(), Delegate(SimulatedDevice("ethos-u55")), SAMPLES).content
    found = evaluate(content, data=[(x * factor, label) for x, label in PAIRS])
    assert found.passed == (failure is None)
    assert all(failure in each and "scaling" in each for each in found.failures)


@pytest.mark.parametrize(("std", "passes"), [(128, True), (1, False), (255 * 128, False)])
def test_so_do_images(std, passes, tmp_path):
    b = ModelBuilder()
    model = b.build(b.op("RELU", b.input("x", [1, 4, 4, 3], "int8", scale=1 / 128, zero_point=0)))
    pixels = np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert evaluate(model, data=tmp_path, mean=128, std=std).passed == passes


def test_the_command_fails_if_the_device_ran_nothing(cli, folder):
    status, out, _ = cli("evaluate m.tflite --data set --device ethos-u55")
    assert status == 1
    assert "12 samples did not run on ethos-u55" in out


def test_labels_that_say_nothing_are_pointed_out():
    shuffled = list(zip(SAMPLES, np.roll(LABELS, 1), strict=True))
    assert "Guessing would get" in evaluate(classifier(), data=shuffled).notes[0]
    b = ModelBuilder()
    one_score = b.build(b.op("FULLY_CONNECTED", b.input("x", [1, 8]), floats(1, 8)))
    assert "labels were not used" in evaluate(one_score, data=PAIRS).notes[0]


def test_the_page_names_the_model_and_the_data(cli, folder):
    assert cli("evaluate m.tflite --data set --html r.html")[0] == 0
    page = Path("r.html").read_text()
    assert "Model: m.tflite" in page
    assert "Data: set/" in page
