"""The generated C and C++, as compilers see them."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import delegate
from delegate.firmware.c_text import byte_initializer, in_comment, macro_words
from delegate.firmware.resolver import METHODS
from delegate.formats.tflite.pixel_scaling import metadata_for
from delegate.graph.graph import PixelScaling
from delegate.testing import ModelBuilder
from tests.firmware.building import STRICT_C, BuiltSelfTest, tool
from tests.support.host_models import running_sum
from tests.support.micro import Micro
from tests.toolchain.samples import INT8, between_convolutions, convolutions
from tests.toolchain.test_recorded_options import recording

ODD_NAMES = [
    "a*/\n#error x\n/*",
    "a/*/",
    "??/",
    "end\\",
    "入力",
    "\u202eabc",
    "a b",
    "a-b",
    "A_B_1",
    "{x}",
]


@pytest.mark.parametrize(
    ("prefix", "target"), [("", ()), ("arm-none-eabi-", ("-mcpu=cortex-m55",))]
)
def test_the_model_is_read_back_from_its_section(firmware, tmp_path, prefix, target):
    firmware.save(tmp_path)
    section = '-DNET_MODEL_SECTION=".weights"'
    tool(f"{prefix}gcc", *STRICT_C, *target, section, "-c", "net.c", cwd=tmp_path)
    tool(f"{prefix}objcopy", "-Obinary", "-j.weights", "net.o", "model", cwd=tmp_path)
    assert (tmp_path / "model").read_bytes() == firmware.files["net.tflite"]
    listing = tool(f"{prefix}objdump", "-ht", "net.o", cwd=tmp_path)
    assert re.search(r"\.weights .* 2\*\*4\n.*READONLY", listing)
    assert re.search(r"\.weights\t\w+ net_model", listing)
    assert "net_self_test_load" in listing
    tool(f"{prefix}gcc", *STRICT_C, *target, "-DNET_NO_SELF_TEST", "-c", "net.c", cwd=tmp_path)
    assert "self_test" not in tool(f"{prefix}objdump", "-t", "net.o", cwd=tmp_path)


def test_the_header_describes_tensors_of_any_name(micro, tmp_path):
    builder = ModelBuilder()
    for number, name in enumerate(ODD_NAMES):
        x = builder.input(name, [1, number + 1], "int8", scale=0.1 + number, zero_point=-number)
        builder.output(builder.op("RELU", x))
    content = recording(metadata_for(PixelScaling((1.5, 2, 3), (58.0,))), builder.build())
    firmware = delegate.compile(content, micro, name="my_Net2")
    firmware.save(tmp_path)
    assert firmware.files["my_Net2.h"].isascii()
    macros = [each["macro"] for each in firmware.to_dict()["inputs"]]
    prints = "".join(
        f'{{ int shape[] = {m}_SHAPE; printf("%d %d %d %.9g %d\\n", {m}_INDEX, shape[{m}_RANK - 1],'
        f" (int)sizeof({m}_TYPE) * {m}_ELEMENTS, {m}_SCALE, 0-{m}_ZERO_POINT); }}\n"
        for m in macros
    )
    (tmp_path / "main.c").write_text(
        f'#include <stdio.h>\n#include "my_Net2.h"\nint main(void) {{\n{prints}'
        "float mean[] = MY_NET2_PIXEL_MEAN, std[] = MY_NET2_PIXEL_STD;\n"
        'printf("%g %g %d %d %d", mean[0], std[2], MY_NET2_PIXEL_VALUES, MY_NET2_ARENA_BYTES,\n'
        "(int)sizeof my_Net2_model); }\n"
    )
    tool("gcc", *STRICT_C, "main.c", "my_Net2.c", "-o", "main", cwd=tmp_path)
    *rows, last = np.float32(tool(str(tmp_path / "main"), cwd=tmp_path).split()).reshape(-1, 5)
    wanted = [[n, n + 1, n + 1, 0.1 + n, n] for n in range(len(ODD_NAMES))]
    np.testing.assert_array_equal(rows, np.float32(wanted))
    assert list(last) == [1.5, 58, 3, firmware.arena_bytes, len(content)]


def test_random_names_stay_text_and_give_distinct_macros():
    rng = np.random.default_rng(0)
    for _ in range(200):
        names = ["".join(rng.choice(list("*/?\\\n_1aé "), rng.integers(6))) for _ in range(8)]
        words = macro_words(names)
        assert len(set(words)) == len(names)
        assert all(re.fullmatch(r"[A-Z0-9]+(_[A-Z0-9]+)*", word) for word in words)
        assert not re.search(r"\*/|/\*|\?\?|[^ -~]", " ".join(map(in_comment, names)))


@pytest.mark.parametrize("count", [1, 15, 16, 17, 256])
def test_an_array_of_any_length(count):
    data = bytes(range(count))
    assert bytes.fromhex("".join(re.findall("0x(..),", byte_initializer(data).decode()))) == data


def test_the_self_test_of_integers_sees_one_step(firmware, u55, tmp_path):
    built = BuiltSelfTest(firmware, tmp_path)
    (y,) = delegate.run(convolutions(), u55, built.inputs()).outputs.values()
    assert built.mismatches([y]) == [0]
    y.flat[-1] ^= 1
    assert built.mismatches([y]) == [1]


def test_the_self_test_has_the_given_input_and_a_tolerance_for_host_nodes(u55, tmp_path):
    model = between_convolutions("SIN", in_float=True)
    x = np.random.default_rng(5).integers(-99, 99, [1, 8, 8, 4], np.int8)
    np.save(tmp_path / "x.npy", x)
    firmware = delegate.compile(model, u55, inputs=tmp_path / "x.npy")
    assert firmware.to_dict()["self_test"] == {"seed": None, "tolerances": [4]}
    built = BuiltSelfTest(firmware, tmp_path / "out")
    np.testing.assert_array_equal(built.inputs(), [x])
    (y,) = delegate.run(model, u55, x).outputs.values()
    towards_zero = np.where(y > 0, -1, 1).astype(np.int8)
    assert built.mismatches([y + 4 * towards_zero]) == [0]
    assert built.mismatches([y + 5 * towards_zero]) == [y.size]


def test_the_self_test_of_floats_tells_rounding_from_faults(micro, tmp_path):
    builder = ModelBuilder()
    model = builder.build(builder.op("LOG", builder.input("x", [3])))
    built = BuiltSelfTest(delegate.compile(model, micro, inputs=np.float32([-1, 0, 9])), tmp_path)
    (y,) = Micro(model).run(built.inputs())
    assert built.mismatches([y * np.float32(1.0001)]) == [0]
    assert built.mismatches([y * np.float32(1.01)]) == [1]
    assert built.mismatches([y[::-1].copy()]) == [2]


def test_the_resolver_and_the_example_follow_the_compiled_file(u55):
    files = delegate.compile(running_sum(), u55).files
    resolver = files["net_resolver.h"].decode()
    wanted = ["AssignVariable", "CallOnce", "ReadVariable", "VarHandle", "EthosU"]
    assert re.findall(r"resolver\.Add(\w+)", resolver) == wanted
    assert "MicroMutableOpResolver<5>" in resolver
    assert b"MicroResourceVariables::Create(allocator, 1)" in files["net_example.cc"]


@pytest.mark.parametrize("custom_ops", [None, {"my */ op": np.negative}])
def test_an_op_that_the_runtime_lacks_gets_room_and_a_hook(u55, custom_ops, tmp_path):
    builder = ModelBuilder()
    x = builder.op("RELU", builder.input("x", [1, 4], **INT8))
    model = builder.build(*builder.custom("my */ op", [x], [builder.tensor([1, 4], **INT8)]))
    firmware = delegate.compile(delegate.load(model, custom_ops=custom_ops), u55)
    resolver = firmware.files["net_resolver.h"].decode()
    assert "MicroMutableOpResolver<2>" in resolver
    assert "return net_add_missing_ops(resolver);" in resolver
    assert 'no kernel for "my */ op"' in str(firmware)
    assert ("no self-test" in str(firmware)) == (custom_ops is None)
    firmware.save(tmp_path)
    tool("gcc", *STRICT_C, "-c", "net.c", cwd=tmp_path)


def test_each_call_adds_its_op_in_tflite_micros_own_header():
    """No package carries that header."""
    if not (checkout := os.environ.get("TFLITE_MICRO_CHECKOUT")):
        pytest.skip("TFLITE_MICRO_CHECKOUT names no checkout of tensorflow/tflite-micro")
    header = Path(checkout, "tensorflow/lite/micro/micro_mutable_op_resolver.h").read_text()
    header = header.replace("tflite::GetString_ETHOSU()", '"ethos-u"')
    added = r'(?:AddBuiltin\(\s*BuiltinOperator_|AddCustom\(\s*")([\w-]+)'
    found = re.findall(rf"TfLiteStatus (Add(?!Custom|Builtin)\w+)\(.*?{added}", header, re.DOTALL)
    assert {op: method for method, op in found} == METHODS


def test_a_16_bit_layer_is_expected_to_round_as_its_64_bit_bias_says(micro, tmp_path):
    builder, rng = ModelBuilder(), np.random.default_rng(0)
    x = builder.input("x", [1, 16, 16, 4], "int16", scale=0.001)
    weights = builder.constant(rng.integers(-127, 127, [4, 1, 1, 4]), "int8", scale=0.0031)
    bias = builder.constant([0, 1, 2, 3], "int64", scale=0.0000031)
    model = builder.build(builder.op("CONV_2D", x, weights, bias, dtype="int16", scale=0.00137))
    built = BuiltSelfTest(delegate.compile(model, micro), tmp_path)
    assert built.mismatches(Micro(model).run(built.inputs())) == [0]


@pytest.mark.parametrize("namespace", ["tflite", "tflite::micro"])
def test_the_resolver_builds_in_either_namespace_of_the_runtime(firmware, tmp_path, namespace):
    firmware.save(tmp_path)
    header = tmp_path / "tensorflow/lite/micro/micro_mutable_op_resolver.h"
    header.parent.mkdir(parents=True)
    header.write_text(
        "enum TfLiteStatus { kTfLiteOk };\n#define TF_LITE_ENSURE_STATUS(call) call\n"
        f"namespace {namespace} {{ template <int> struct MicroMutableOpResolver {{"
        " TfLiteStatus AddEthosU(); }; }"
    )
    flags = ("-std=c++17", "-Wall", "-Werror", "-I.", "-fsyntax-only", "-xc++")
    tool("arm-none-eabi-g++", *flags, "net_resolver.h", cwd=tmp_path)
