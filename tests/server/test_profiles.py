"""Profiles: what each key refuses, how they extend one another, and their errors."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from accelerator_server.profiles.profile import built_in_names, load_profile
from accelerator_server.tomlfile import MAX_FILE_BYTES
from delegate import ConfigError, Delegate, DeviceError
from delegate.ir import dims
from delegate.ir.tensors import Operand, Quantization, TensorType
from delegate.ops import OPS
from delegate.testing import ModelBuilder
from tests.server.samples import add_then_relu, tensor, unary


def chain():
    builder = ModelBuilder()
    x = builder.op("ADD", builder.input("x", [2, 3]), [1.0, 2.0, 3.0])
    x = builder.op("RESHAPE", builder.op("RELU", x), [1, 2, 3])
    return builder.build(builder.op("QUANTIZE", x, dtype="int8", scale=0.5))


@pytest.mark.parametrize(
    ("keys", "refused", "words"),
    [
        ({}, {}, ""),
        ({"without": ["quantize"]}, {"QUANTIZE": "op"}, "small has no QUANTIZE"),
        ({"only": ["Add", "RELU", "reshape"]}, {"QUANTIZE": "op"}, "small has no QUANTIZE"),
        (
            {"only": ["ADD", "RESHAPE", "QUANTIZE"], "without": ["QUANTIZE"], "max_rank": 3},
            {"RELU": "op", "QUANTIZE": "op"},
            "small has no",
        ),
        ({"dtypes": ["Float32"]}, {"QUANTIZE": "dtype"}, "no int8 tensors, only float32"),
        ({"max_rank": 2}, {"RESHAPE": "rank", "QUANTIZE": "rank"}, "rank 3 is above small's limit"),
    ],
)
def test_keys_decide_placement(profile, keys, refused, words):
    nodes = Delegate(SimulatedDevice(profile(**keys))).plan(chain()).nodes
    reasons = {node.op: node.reasons[0] for node in nodes if node.placement != "device"}
    assert {op: reason.code for op, reason in reasons.items()} == refused
    assert all(words in reason.message for reason in reasons.values())


def test_broadcast_and_dynamic_shapes(profile):
    device = SimulatedDevice(profile(broadcast=False, dynamic_shapes=False))
    model = add_then_relu()
    assert all(verdict.accepted for verdict in device.supported_operations(model))
    wider = type(model)((tensor(1), *model.operands[1:]), model.operations, (0,), (3,))
    dynamic = unary(OPS["RELU"](), tensor(dims.symbol("n")))
    codes = [device.supported_operations(m)[0].reasons[0].code for m in (wider, dynamic)]
    assert codes == ["broadcast", "dynamic_shape"]
    assert not device.info().dynamic_shapes


def test_16_bit_signedness_follows_the_types_unless_it_is_given(profile):
    assert SimulatedDevice(profile(dtypes=["int16"])).info().signedness16 == "signed"
    device = SimulatedDevice(profile(signedness16="unsigned"))
    assert (device.info().signedness, device.info().signedness16) == ("any", "unsigned")
    signed = Operand(TensorType(np.dtype(np.int16), (4,), Quantization((0.5,), (0,))))
    (verdict,) = device.supported_operations(unary(OPS["ABS"](), signed))
    assert "takes unsigned 16-bit tensors only, not int16" in verdict.reasons[0].message


def test_memory_limits(profile):
    model = add_then_relu(np.ones(1000, np.float32))
    SimulatedDevice(profile(max_constant_bytes=4000)).prepare(model)
    with pytest.raises(DeviceError, match=r"4,000 bytes of constants .* 3,999 \[OUT_OF_MEMORY"):
        SimulatedDevice(profile(max_constant_bytes=3999)).prepare(model)
    device = SimulatedDevice(profile(max_working_bytes=1000))
    handle = device.prepare(unary(OPS["RELU"](), tensor(dims.symbol("n"))))
    assert device.execute(handle, [np.ones(10, np.float32)]).outputs[0].sum() == 10
    with pytest.raises(DeviceError, match=r"working memory .*OUT_OF_MEMORY"):
        device.execute(handle, [np.ones(1000, np.float32)])


def test_extends_is_relative_to_the_file_and_adds_up(profile, tmp_path):
    profile("base", without=["TANH"], max_rank=2, dtypes=["int8"], description="the base")
    (tmp_path / "sub").mkdir()
    child = tmp_path / "sub" / "child.toml"
    child.write_text('extends = "../base.toml"\nwithout = ["ADD"]\nmax_rank = 5')
    loaded = load_profile(child)
    assert (loaded.name, loaded.description) == ("child", "")
    assert (loaded.max_rank, loaded.dtypes) == (5, {"int8"})
    assert OPS.keys() - loaded.only == {
        "TANH",
        "ADD",
        "ATTENTION",
        "LAYER_NORM",
        "MISH",
        "RMS_NORM",
    }


@pytest.mark.slow
def test_built_in_profiles_load_in_any_letter_case():
    assert [load_profile(name.upper()).name for name in built_in_names()] == built_in_names()
    assert load_profile("reference").only == OPS.keys()
    with pytest.raises(ConfigError, match='did you mean "reference"'):
        load_profile("refrence")


def test_a_file_saved_on_windows(tmp_path):
    path = tmp_path / "NPU.TOML"
    path.write_bytes('name = "né"\r\nmax_rank = 4\r\n'.encode("utf-8-sig"))
    assert (load_profile(path).name, load_profile(path).max_rank) == ("né", 4)


ERRORS = [
    (b"max_rnk = 4", 'unknown key "max_rnk"; did you mean "max_rank"'),
    (b'max_rank = "4"', "Expected `int.*`max_rank`"),
    (b"max_rank = -1", ">= 0.*`max_rank`"),
    (b'name = ""', "`name`"),
    (b'only = "ADD"', "Expected `array`.*`only`"),
    (b'without = ["CONV2D"]', 'without: unknown op "CONV2D"; did you mean "CONV_2D"'),
    (b'dtypes = ["int7"]', 'dtypes: unknown type "int7"'),
    (b'"\\u001b[2J" = 1', r'unknown key "\\x1b\[2J"'),
    (b"", "it has no keys"),
    (b'format_version = "1"', "Expected `int`.*`format_version`"),
    (b"format_version = 3", "format_version is 3"),
    (b'only = ["Sigmod"]', 'only: unknown op "Sigmod"; did you mean "Sigmoid"'),
    (b'file_format = "onx"', 'file_format: unknown value "onx"; did you mean "onnx"'),
    (b'extends = "ethos-u55"\nfile_format = "onnx"', "Vela takes only .* vela = false"),
    (b'signedness16 = "yes"', 'signedness16: unknown value "yes"'),
    (b"tolerance = 3", "Expected `object`.*`tolerance`"),
    (b"tolerance.step = 3", 'tolerance: unknown key "step"; did you mean "steps"'),
    (b"tolerance.steps = 256", "tolerance's steps is 256"),
    (b"sram = 4", 'unknown key "sram"; did you mean "max_working_bytes"'),
    (b"clock_hz = 1e9", r'"clock_hz" belongs in the \[cost\] table'),
    (b'extends = "refrence"', 'extends: .*did you mean "reference"'),
    (b'extends = "gone.toml"', r"extends: .*gone\.toml"),
    (b'extends = "a\\u0000.toml"', "extends: "),
    (b'extends = "bad.toml"', "in a circle"),
    (b"\nname = my-npu", "not valid TOML.*line 2"),
    (b"a = " + b"[" * 100_000, "nested too deeply|not valid TOML"),
    ('name = "a"'.encode("utf-16"), "save it as UTF-8"),
    (b"#" * (MAX_FILE_BYTES + 1), "at most 1,048,576 bytes"),
    (None, "cannot read it"),
]


@pytest.mark.parametrize(("content", "pattern"), ERRORS, ids=[pattern for _, pattern in ERRORS])
def test_errors_name_the_file_and_the_key(tmp_path, content, pattern):
    path = tmp_path / "bad.toml"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ConfigError, match=pattern) as caught:
        SimulatedDevice(path)
    assert str(caught.value).startswith(f"{path}: ")
