"""`probe` writes a profile that answers as the device does."""

import pytest

from accelerator_server import SimulatedDevice
from accelerator_server.devices import open_device
from delegate import Delegate, DeviceTolerance, probe
from delegate.testing import ModelBuilder
from tests.support.data import FILES, data_file
from tests.support.placements import differences
from tests.support.unsigned_ops import accepted, quantized_ops

CHIP = """
extends = "reference"
only = ["MAX_POOL_2D", "ADD", "RELU"]
dtypes = ["int8", "uint8", "float32"]
max_rank = 4
max_partitions = 2
rules.stride = { ops = ["MAX_POOL_2D"], when.input.type = "int8", require.stride.max = 3 }
rules.sum = { ops = ["ADD"], require = { broadcasts = false, activation.not = "RELU6" } }
rules.relu = { ops = ["RELU"], require.input.type = "quint8" }
"""


UNSIGNED_CHIP = """
only = ["CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL", "ADD", "TANH"]
dtypes = ["int8", "uint8", "uint16", "int32"]
signedness16 = "unsigned"
file_format = "onnx"
tolerance = { steps = 2, wide_steps = 40 }

[rules]
add = { ops = ["ADD"], require.input.type = "quint8" }
strides = { ops = ["CONV_2D"], when.input.type = "quint16", require.stride = 1 }
signed = { ops = ["CONV_2D"], when.input.type = "quint16", require.weights.type = "int8" }
packed = { ops = ["CONV_2D"], when.input.type = "quint8", require.weights.source_type.not = "int4" }
dense = { ops = ["FULLY_CONNECTED"], require.weights.type.not = "qint8/channel" }
"""


def uses():
    def model(op, shapes, dtype="float32", **options):
        b, scale = ModelBuilder(), None if dtype == "float32" else 0.1
        inputs = (b.input(f"x{i}", shape, dtype, scale=scale) for i, shape in enumerate(shapes))
        return b.build(b.op(op, *inputs, **options))

    for dtype in ("float32", "int8", "uint8"):
        yield model("RELU", [[7]], dtype)
        yield model("ABS", [[7]], dtype)
        for stride in (3, 4):
            yield model(
                "MAX_POOL_2D", [[1, 20, 20, 3]], dtype, size=2, stride=stride, padding="SAME"
            )
    for shapes in ([[3, 5]] * 2, [[3, 5], [5]], [[1, 2, 2, 2, 2]] * 2):
        for activation in ("RELU", "RELU6"):
            yield model("ADD", shapes, activation=activation)


@pytest.mark.slow
def test_the_command_learns_a_chips_limits_and_spares_its_profile(cli, tmp_path):
    chip, learnt = tmp_path / "chip.toml", tmp_path / "learnt.toml"
    chip.write_text(CHIP)
    assert cli("probe --device", chip, "-o", chip)[0] == 2
    code, out, _ = cli("probe --device", chip, "-o", learnt)
    assert (code, chip.read_text()) == (0, CHIP)
    assert "it takes 3 ops" in out
    real, imitation = (
        [Delegate(SimulatedDevice(path)).plan(m).nodes[0].placement for m in uses()]
        for path in (chip, learnt)
    )
    assert imitation == real
    assert set(real) == {"device", "cpu"}
    assert SimulatedDevice(learnt).info().max_partitions == 2


@pytest.mark.slow
def test_it_learns_unsigned_16_bits_the_types_of_weights_and_the_traits(tmp_path):
    (tmp_path / "chip.toml").write_text(UNSIGNED_CHIP)
    chip = SimulatedDevice(tmp_path / "chip.toml")
    probe(Delegate(chip)).save(tmp_path / "learnt.toml")
    learnt = SimulatedDevice(tmp_path / "learnt.toml")
    names = ["CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL", "ADD", "TANH"]
    cases = list(quantized_ops(range(5), names))
    assert accepted(learnt, cases) == accepted(chip, cases)
    assert 0.3 < sum(accepted(chip, cases)) / len(cases) < 0.8
    info = learnt.info()
    assert (info.file_format, info.signedness16) == ("onnx", "unsigned")
    assert info.tolerance == DeviceTolerance(steps=2, wide_steps=40)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nnapi-1.2", "litert"])
def test_a_probed_profile_places_the_public_models_alike(name, tmp_path):
    paths = [data_file(e["file"]) for e in FILES if e["file"].endswith((".tflite", ".onnx"))]
    with Delegate(open_device(name)) as real:
        probe(real).save(profile := tmp_path / "probed.toml")
        count, wrong = differences(real, Delegate(SimulatedDevice(profile)), paths)
    assert wrong.total() <= 0.02 * count
