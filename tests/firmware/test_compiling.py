"""What `compile` takes and refuses, and what its manifest says."""

import hashlib
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import delegate
from accelerator_server import SimulatedDevice
from delegate import Compilation, ConfigError, Delegate, DeviceError, Verdict
from delegate.formats.tflite import compile_options
from delegate.formats.tflite.flatbuffer import unpack
from delegate.reports import estimate
from delegate.testing import ModelBuilder
from tests.support.host_models import HOST_MODELS
from tests.support.onnx_graphs import OnnxGraph
from tests.toolchain.samples import INT8, between_convolutions, convolutions, on
from tests.toolchain.test_recorded_options import MODEL, recording

pytestmark = pytest.mark.usefixtures("u55")

NAMES = ["manifest.json", "net.c", "net.h", "net.tflite", "net_example.cc", "net_resolver.h"]
LEAST_ARENAS = {
    "float_island": 4848,
    "float_kernels": 63632,
    "many_host_nodes": 7792,
    "running_sum": 3136,
    "tiny": 816,
    "wide_host_convolution": 8032,
    "transposed_convolution": 55472,
}
"""On an Ethos-U55, in which the real runtime works: from `python -m benchmarks.firmware`."""


def float_onnx(batch=1):
    g, weights = OnnxGraph(), np.arange(-3, 3, dtype="f").reshape(2, 3, 1, 1) / 4
    return g.build(g.op("Conv", g.input("x", [batch, 3, 4, 5]), weights, name="mix"))


def test_the_command_writes_what_the_function_gives(cli, firmware, u55, tmp_path):
    model = tmp_path / "model.tflite"
    model.write_bytes(convolutions())
    status, out, _ = cli("compile --json --device", u55.address, model, "-o", tmp_path / "out")
    assert status == 0
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == firmware.files
    assert sorted(firmware.files) == NAMES
    manifest = json.loads(out)
    assert manifest == firmware.to_dict()
    assert manifest["source"]["sha256"] == hashlib.sha256(convolutions()).hexdigest()
    assert manifest["cycles"] == estimate(model, u55).estimated_cycles
    assert manifest["memory"]["sram_bytes"] == manifest["arena_bytes"] == firmware.arena_bytes


@pytest.mark.parametrize(("name", "least"), LEAST_ARENAS.items())
@pytest.mark.slow
def test_the_arena_is_enough_and_tight(u55, name, least):
    assert least <= delegate.compile(HOST_MODELS[name](), u55).arena_bytes <= 1.1 * least + 384


@pytest.mark.slow
def test_velas_command_gives_the_same_file_in_the_folder(tmp_path):
    profile = tmp_path / "board.toml"
    profile.write_text('name = "board"\nextends = "ethos-u65"\n[cost]\nsram_cache_bytes = 9000\n')
    firmware = delegate.compile(MODEL, on(profile))
    firmware.save(folder := tmp_path / "out")
    manifest = firmware.to_dict()
    (tmp_path / "model.tflite").write_bytes(MODEL)
    command = [sys.executable, "-m", "ethosu.vela", "../model.tflite", *manifest["options"]]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=60)
    assert (folder / "output/model_vela.tflite").read_bytes() == firmware.files["net.tflite"]
    memory = manifest["memory"]
    assert memory["dram_bytes"] == manifest["arena_bytes"] + manifest["model_bytes"]
    assert 0 < memory["sram_bytes"] <= 9000
    assert f"NET_SRAM_CACHE_BYTES {memory['sram_bytes']}\n".encode() in firmware.files["net.h"]


@pytest.mark.slow
def test_a_limit_counts_the_whole_arena_and_replaces_the_recorded_options(cli, u55, tmp_path):
    fastest = delegate.compile(MODEL, u55).arena_bytes
    model = recording(compile_options.metadata_for(None, least_sram=True))
    least = delegate.compile(model, u55).arena_bytes
    assert least < fastest == delegate.compile(model, u55, sram=fastest).arena_bytes
    within = delegate.compile(MODEL, u55, sram=fastest - 16)
    assert within.passed
    assert within.arena_bytes < fastest
    (path := tmp_path / "model.tflite").write_bytes(MODEL)
    status, out, _ = cli("compile --sram 1K --device", u55.address, path, "-o", tmp_path / "out")
    assert status == 1
    assert f"FAILED: it needs at least {least:,} bytes" in out


@pytest.mark.slow
def test_the_op_map_leads_back_through_a_fit(u55):
    samples = np.random.default_rng(0).normal(size=(8, 3, 4, 5)).astype("f")
    fitted = delegate.fit(float_onnx(), u55, calibration=samples)
    op_map = delegate.compile(fitted, u55).to_dict()["op_map"]
    (entry,) = (each for each in op_map if each["op"] == "CONV_2D")
    assert entry["placement"] == "device"
    assert [(node["op"], node["name"]) for node in entry["nodes"]] == [("Conv", "mix")]


def test_an_onnx_model_is_exported_and_needs_fixed_shapes(micro):
    with pytest.raises(delegate.InputError, match='--shape "x=Nx3x4x5"'):
        delegate.compile(float_onnx("batch"), micro)
    firmware = delegate.compile(float_onnx("batch"), micro, input_shapes={"x": (2, 3, 4, 5)})
    assert firmware.to_dict()["inputs"][0]["shape"] == [2, 3, 4, 5]


@pytest.mark.slow
def test_limits_on_partitions_change_nothing(u55):
    model = between_convolutions("SIN", in_float=True)
    with Delegate(u55.address, max_partitions=1, min_partition_nodes=2) as limited:
        assert delegate.compile(model, limited).files == delegate.compile(model, u55).files


def test_what_cannot_be_firmware_is_refused(firmware, u55):
    island = between_convolutions("SIN", in_float=True)
    cases = [
        (float_onnx(), u55, "delegate fit"),
        (between_convolutions("GELU", in_float=True), u55, r"TFLite Micro cannot run.*\n.*GELU"),
        (firmware.files["net.tflite"], u55, "by Vela"),
        (island, on("reference"), "has no compiler"),
        (island, on("ethos-u55", exclude=[0]), "exclude"),
        (island, on("ethos-u55", require_full=True), r"(?s)require_full.*SIN"),
    ]
    for model, device, words in cases:
        with pytest.raises(delegate.DelegateError, match=words):
            delegate.compile(model, device)


@pytest.mark.parametrize("name", ["", "1st", "a-b", "../a", "a__b", "é", "a\n", "string", "a" * 33])
def test_a_name_that_c_cannot_take(u55, name):
    with pytest.raises(ConfigError, match="name: "):
        delegate.compile(convolutions(), u55, name=name)


def test_the_cpu_never_stands_in_for_the_self_test(mocker):
    device = SimulatedDevice("ethos-u55")
    mocker.patch.object(device, "execute", side_effect=DeviceError("OP_FAILED", "it broke"))
    with pytest.raises(DeviceError, match="it broke"):
        delegate.compile(convolutions(), Delegate(device))


def test_a_node_that_only_the_compiler_takes_gets_a_note(tmp_path):
    profile = tmp_path / "strict.toml"
    profile.write_text('name = "strict"\nextends = "ethos-u55"\nwithout = ["MUL"]\n')
    builder = ModelBuilder()
    x = builder.op("ADD", *[builder.input("x", [1, 4], **INT8)] * 2, **INT8)
    model = builder.build(builder.op("MUL", x, x, **INT8))
    (note,) = delegate.compile(model, on(profile)).to_dict()["notes"]
    assert note.startswith('the compiler takes node 1 "mul')


class OtherChip(SimulatedDevice):
    def info(self):
        return replace(super().info(), compiler="its own 1.0")

    def compile(self, content, **options):
        return Compilation(verdicts=[Verdict()] * 2, content=b"machine code", sram_bytes=7)


def test_a_chip_without_tflite_micro_gets_its_file_and_the_manifest():
    firmware = delegate.compile(convolutions(), Delegate(OtherChip("reference")))
    assert list(firmware.files) == ["net.bin", "manifest.json"]
    assert firmware.arena_bytes is None
    assert "7 bytes of SRAM" in str(firmware)


def test_inputs_and_outputs_of_one_shape_keep_their_order_in_velas_file(u55):
    builder = ModelBuilder()
    b, _, a = (builder.input(name, [1, 4], **INT8) for name in ("b", "unused", "a"))
    first = builder.op("ADD", a, a, name="first", **INT8)
    second = builder.op("SUB", first, b, name="second", **INT8)
    firmware = delegate.compile(builder.build(second, first), u55)
    (graph,) = unpack(firmware.files["net.tflite"]).subgraphs
    for key in ("inputs", "outputs"):
        in_the_file = [graph.tensors[index].name.decode() for index in getattr(graph, key)]
        assert in_the_file == [each["name"] for each in firmware.to_dict()[key]]
