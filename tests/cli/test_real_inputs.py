"""Images, label files and folders, through `delegate run` and `delegate compare`."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from accelerator_server import serve
from delegate.data import images
from delegate.testing import ModelBuilder
from tests.reports.planted import Planted
from tests.support.data import model_file, tflite_path

RGB = np.random.default_rng(0).integers(0, 256, (2, 5, 3), np.uint8)
GREY = RGB[..., 0]


@pytest.fixture
def cli(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(RGB).save("rgb.png")
    return cli


def identity(shape, dtype=np.float32, **quantization):
    builder = ModelBuilder()
    x = builder.input("x", shape, dtype, **quantization)
    Path("m.tflite").write_bytes(builder.build(builder.op("TRANSPOSE", x, list(range(len(shape))))))


def seen(cli, arguments):
    """What the model was given, and the messages."""
    status, _, err = cli(f"run m.tflite --device cpu --output out.npz --input {arguments}")
    assert status == 0, err
    with np.load("out.npz") as saved:
        return saved[saved.files[0]], err


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        ([1, 2, 5, 3], RGB[None]),
        ([1, 3, 2, 5], RGB.transpose(2, 0, 1)[None]),
        ([2, 2, 5, 3], np.stack([RGB, RGB])),
        ([2, 5, 3], RGB),
        ([None, None, None, 3], RGB[None]),
        ([None, 3, 2, None], RGB.transpose(2, 0, 1)[None]),
        ([1, 2, 5, 4], np.dstack([RGB, np.full((2, 5), 255)])[None]),
    ],
)
def test_layouts(cli, shape, wanted):
    identity(shape, np.uint8, scale=0.01)
    np.testing.assert_array_equal(seen(cli, "rgb.png")[0], wanted.astype(np.uint8), strict=True)


@pytest.mark.parametrize("shape", [[1, 4, 6, 1], [1, 1, 4, 6], [1, 4, 6], [4, 6]])
def test_resizing_to_grey(cli, shape):
    identity(shape)
    Image.new("RGB", (30, 50), (255, 0, 0)).save("red.bmp")
    np.testing.assert_array_equal(seen(cli, "red.bmp --std 1")[0], np.full(shape, 76))


def test_scaling_is_stated(cli):
    identity([1, 2, 5, 3])
    got, err = seen(cli, "rgb.png")
    np.testing.assert_allclose(got[0], RGB / 127.5 - 1, atol=1e-6)
    assert "(pixel - 127.5) / 127.5" in err
    got, err = seen(cli, "x=rgb.png --mean 10,20,30 --std 2")
    np.testing.assert_allclose(got[0], (RGB - [10.0, 20, 30]) / 2)
    assert "warning" not in err
    assert "multiply --mean and --std" in seen(cli, "rgb.png --mean 0.45 --std 0.22")[1]


def test_quantizing(cli):
    identity([1, 2, 5, 3], np.int8, scale=0.25, zero_point=-100)
    np.testing.assert_array_equal(seen(cli, "rgb.png")[0][0], RGB.astype(int) - 128)
    np.testing.assert_array_equal(seen(cli, "rgb.png --std 5")[0][0], np.rint(RGB * 0.8) - 100)
    got, err = seen(cli, "rgb.png --std 1")
    np.testing.assert_array_equal(got[0], np.minimum(RGB * 4.0 - 100, 127))
    assert "many pixels do not fit int8" in err


def test_kinds_of_image(cli):
    identity([1, 2, 5, 3], np.uint8, scale=1)
    exif, grey = Image.Exif(), np.dstack([GREY] * 3)
    exif[0x0112] = 6  # a viewer turns it clockwise
    Image.fromarray(np.rot90(RGB)).save("turned.png", exif=exif)
    Image.fromarray(GREY).save("grey.png")
    Image.fromarray(GREY.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(RGB).quantize(16).save("palette.gif")
    alpha = np.where(GREY > 128, 255, 0).astype(np.uint8)
    Image.fromarray(np.dstack([RGB, alpha])).save("alpha", "PNG")
    wanted = {"turned.png": RGB, "grey.png": grey, "deep.png": grey, "palette.gif": RGB}
    for name, pixels in (wanted | {"alpha": np.where(alpha[..., None], RGB, 255)}).items():
        np.testing.assert_array_equal(seen(cli, name)[0][0], pixels, err_msg=name)


@pytest.mark.parametrize(
    ("shape", "arguments", "words"),
    [
        ([1, 10], "rgb.png", "no image of 1, 3 or 4 channels"),
        ([1, 2, 5, 3], "rgb.png --mean 1,2", "--mean has 2 values"),
        ([1, 2, 5, 3], "rgb.png --std 0", "above 0"),
        ([1, 2, 5, 3], "rgb.png --mean nan", "expected a number"),
        ([1, 2, 5, 3], "y=rgb.png", 'no input "y"'),
        ([1, 2, 5, 3], "cut.png", "cut.png: cannot read the image"),
        ([1, 2, 5, 3], "large.png", "large.png: the image is above the limit"),
        ([1, 2, 5, 3], "x.npy --mean 3", "apply to images"),
    ],
)
def test_bad_images(cli, monkeypatch, shape, arguments, words):
    identity(shape)
    monkeypatch.setattr(images, "MAX_PIXELS", 100)
    Image.new("1", (11, 10)).save("large.png")
    Path("cut.png").write_bytes(Path("rgb.png").read_bytes()[:55])
    np.save("x", np.zeros(shape, np.float32))
    status, out, err = cli(f"run m.tflite --device cpu --input {arguments}")
    assert (status, out, words in err) == (2, "", True), err


def labelled(cli, content, name="labels.txt"):
    identity([1, 3], np.uint8, scale=0.5, zero_point=2)
    np.save("x", np.uint8([[4, 3, 9]]))
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    status, out, err = cli(f"run m.tflite --device cpu --input x.npy --labels {name}")
    return status, [line.split(maxsplit=2) for line in out.splitlines()[2:]], err


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("ant\nbee\nblack cat", None),
        ("\ufeffant \r\nbee\r\n\r\nblack cat\r\n\r\n", None),
        ("0 ant\n1  bee\n2\tblack cat\n", None),
        ("2: black cat\n0: ant\n1: bee\n", None),
        ('id,name\n0,ant\n1,"bee"\n2,"black cat"\n', None),
        ("{0: 'ant',\n 1: 'bee',\n 2: 'black cat'}\n", None),
        ('["ant", "bee", "black cat"]', None),
        ('{"0": ["n1", "ant"], "1": ["n2", "bee"], "2": ["n3", "black cat"]}', None),
        ("1. ant\n2. bee\n3. black cat\n", "its numbers start at 1"),
        ("background\nant\nbee\nblack cat\n", '"background" is left out'),
        ("0 ???\n1 ant\n2 bee\n3 black cat\n", '"???" is left out'),
    ],
)
def test_label_files(cli, content, warning):
    name = "labels.json" if content.startswith(("[", '{"')) else "labels.txt"
    status, rows, err = labelled(cli, content, name)
    assert (status, rows) == (
        0,
        [["2", "3.5", "black cat"], ["0", "1", "ant"], ["1", "0.5", "bee"]],
    )
    assert warning in err if warning else "warning" not in err


def test_labels_that_only_look_numbered_or_lack_a_background(cli):
    assert labelled(cli, "1 euro\n2 euros\n5 euros")[1][0] == ["2", "3.5", "5 euros"]
    _, rows, err = labelled(cli, "bee\n\x1b[31mcat")
    assert [row[2] for row in rows] == [r"\x1b[31mcat", "background", "bee"]
    assert "2 labels for 3 classes" in err


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a\nb\nc\nd\n", "has 4 labels, but no output"),
        (" \n", "holds no labels"),
        ("a\nb\nc".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_label_files(cli, content, words):
    status, rows, err = labelled(cli, content)
    assert (status, rows, words in err) == (2, [], True), err


def test_mobilenet_names_a_cat(cli):
    files = (
        "--input",
        model_file("inputs/cat.bmp"),
        "--labels",
        model_file("inputs/imagenet_labels.txt"),
    )
    status, out, _ = cli("run", tflite_path("mobilenet_v2_224_int8"), *files)
    assert (status, out.splitlines()[2].split(maxsplit=2)[2]) == (0, "Egyptian cat")


def test_compare_takes_a_folder_and_sets_the_status(cli):
    identity([1, 3])
    Path("set/more").mkdir(parents=True)
    Path("set/notes.txt").touch()
    Path("set/.hidden.npy").touch()
    for name, best in (("a", 1), ("b", 1), ("c", 1), ("more/d", 0)):
        np.save(f"set/{name}", np.eye(3, dtype=np.float32)[[best]])
    with serve(Planted("reference", 0, 1, lambda y: y[:, ::-1].copy())) as server:
        status, out, err = cli(f"compare m.tflite --input set --json --device {server.address}")
        text = cli(f"compare m.tflite --input x=set/a.npy --sweep --device {server.address}")
    found = json.loads(out)
    assert (status, found["first_divergence"], found["top1_agreement"]) == (1, 0, 0.75)
    assert {"id": 0, "op": "TRANSPOSE"}.items() <= found["nodes"][0].items()
    assert ("4/4" in err, "skipping 1 file" in err) == (True, True)
    assert (text[0], "No divergence" in text[1], "single rounding" in text[1]) == (0, True, True)


def test_compare_names_the_file_that_does_not_fit(cli):
    identity([1, 3])
    Path("set").mkdir()
    status, _, err = cli("compare m.tflite --device cpu --input set")
    assert (status, "holds no .npy" in err) == (2, True)
    np.save("set/1", np.zeros((1, 3), np.float32))
    np.save("set/2", np.zeros((1, 4), np.float32))
    status, out, err = cli("compare m.tflite --device cpu --input set")
    assert (status, out, "2.npy: input" in err) == (2, "", True)
