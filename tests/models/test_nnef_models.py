"""Public NNEF models agree with Khronos's executor, or with the file that they came from."""

import tarfile

import numpy as np
import pytest
from PIL import Image

from delegate import Delegate, ModelError, Session, UnsupportedError
from delegate.testing import assert_delegated
from tests.support.data import model_file, random_inputs, tflite_path
from tests.support.khronos import execute
from tests.support.litert import LiteRt, assert_all_close


def picture(name, size):
    with Image.open(model_file(f"inputs/{name}")) as image:
        return np.asarray(image.convert("RGB").resize((size, size)))[np.newaxis]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "nodes"),
    [("mnist_cntk", 14), ("vww_float", 59), ("ultraface_slim.nnef.tgz", 95)],
)
def test_float_models_agree_with_the_executor(npu, tmp_path, name, nodes):
    folder = path = model_file(f"nnef/converted_{name}")
    if path.is_file():
        with tarfile.open(path) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                (tmp_path / member.name.split("/")[-1]).write_bytes(
                    archive.extractfile(member).read()
                )
        folder = tmp_path
    with Session(path, npu) as session:
        assert_delegated(session.plan, partitions=1)
        assert len(session.plan.nodes) == nodes
        inputs = random_inputs(session, np.random.default_rng(0))
        assert_all_close(session.run(inputs), execute(folder, inputs.values()))


def test_scores_of_pictures_agree_with_the_original(npu):
    original, scores = LiteRt(tflite_path("mlperf_vww_float")), []
    with Session(model_file("nnef/converted_vww_float"), npu) as session:
        for name in ("person.bmp", "cat.bmp"):
            pixels = np.float32(picture(name, 96) / 255)
            assert_all_close(session.run(pixels), wanted := original.run([pixels]))
            scores.append(wanted[0])
    assert np.abs(scores[0] - scores[1]).max() > 0.01


def test_the_quantized_model_is_bit_exact_with_the_original(npu):
    original = LiteRt(tflite_path("mobilenet_v1_025_128_uint8"))
    with Session(model_file("nnef/converted_mobilenet_v1_025_128_uint8"), npu) as session:
        assert_delegated(session.plan, partitions=1)
        assert sum(node.op == "relu6" for node in session.plan.nodes) == 27
        for name in ("cat.bmp", "person.bmp"):
            pixels = picture(name, 128)
            (got,) = session.run(np.float32(pixels) / 128 - 1).values()
            np.testing.assert_array_equal(got * 256, original.run([pixels])[0])


@pytest.mark.slow
def test_the_quantized_model_runs_on_an_integer_device():
    with Delegate("ethos-u55") as ethos:
        plan = ethos.plan(model_file("nnef/converted_mobilenet_v1_025_128_uint8"))
    assert_delegated(plan, "conv", "relu6", "avg_pool", partitions=1)


def test_a_graph_without_weights_is_explained_but_not_run(npu):
    plan = npu.plan(model_file("nnef/khronos_googlenet_no_weights"))
    assert_delegated(plan, partitions=1)
    assert len(plan.nodes) == 138
    with pytest.raises(ModelError, match="lacks the weights of 116 variables"):
        Session(model_file("nnef/khronos_googlenet_no_weights"))


def test_a_model_for_tract_names_its_extension():
    with pytest.raises(UnsupportedError, match="tract_registry tract_core"):
        Session(model_file("nnef/tract_gru_states.nnef.tgz"))
