"""`Device.compile` on the Ethos-U devices: its answer, its failures and its cache."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from accelerator_server.backends.vela import compiler
from delegate import Compilation, Delegate, DeviceError, Verdict
from delegate.device.protocol import Device
from delegate.formats.tflite.editing import with_tensor_names
from delegate.formats.tflite.flatbuffer import unpack
from delegate.reports import check, estimate
from delegate.reports.estimating.estimation import estimate_cycles
from delegate.session.delegate import target_of
from delegate.session.loading import parse
from delegate.testing import ModelBuilder
from tests.support.vela import compile_all
from tests.toolchain.samples import INT8, between_convolutions, convolutions, convolve, on


def test_the_file_that_crosses_the_wire_is_the_commands(u55, tmp_path):
    model = between_convolutions("SIN", in_float=True)
    compilation = target_of(u55).device.compile(model)
    (tmp_path / "model.tflite").write_bytes(model)
    command = [sys.executable, "-m", "ethosu.vela", "model.tflite", *compilation.arguments]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=60)
    assert compilation.content == (tmp_path / "output" / "model_vela.tflite").read_bytes()
    assert compilation.file_bytes == len(compilation.content)
    assert [each.accepted for each in compilation.verdicts] == [True, False, False, False, True]
    assert "Unsupported opType" in compilation.verdicts[2].reasons[0].message


@pytest.mark.parametrize("name", [b"", b"same", b'a,"b"\n]]><', "入力".encode(), b"\xff\xfe"])
def test_any_names_give_the_same_answer_and_are_kept(name):
    model = between_convolutions("SIN", in_float=True)
    places = [(0, index) for index in range(len(unpack(model).subgraphs[0].tensors))]
    device = SimulatedDevice("ethos-u55")
    plain, odd = map(device.compile, (model, with_tensor_names(model, dict.fromkeys(places, name))))
    assert [(v.cost, len(v.reasons)) for v in odd.verdicts] == [
        (v.cost, len(v.reasons)) for v in plain.verdicts
    ]
    assert "Unsupported opType" in odd.verdicts[2].reasons[0].message
    (graph,) = unpack(odd.content).subgraphs
    assert graph.tensors[graph.inputs[0]].name == name


def narrowing_ids():
    builder = ModelBuilder()
    x = convolve(builder, builder.input("x", [1, 8, 8, 4], **INT8), 8)
    ids = builder.op("CAST", builder.input("ids", [1, 16], "int64"), dtype="int32")
    return builder.build(x, builder.op("GATHER", np.ones((10, 4), "f"), ids))


def with_a_bool_input():
    builder = ModelBuilder()
    x = builder.op("RELU", builder.op("ABS", builder.input("x", [1, 8], **INT8), **INT8))
    return builder.build(builder.op("SELECT", builder.input("mask", [1, 8], "bool"), x, x))


@pytest.mark.parametrize(
    ("chip", "make", "node", "words"),
    [
        ("ethos-u85", narrowing_ids, 1, r"\(CAST\): Vela crashes \(Segmentation fault\)"),
        ("ethos-u55", with_a_bool_input, 2, r"\(SELECT\): Vela refuses the file"),
        (
            "ethos-u55",
            lambda: between_convolutions("HARD_SWISH", in_float=True),
            2,
            r"\(HARD_SWISH\): Vela refuses the file: .*8bit",
        ),
    ],
)
def test_a_failure_names_the_node_and_the_device_goes_on(chip, make, node, words, vela_runs):
    npu = on(chip)
    planning = parse(make()).planning(target_of(npu))
    for _ in range(2):
        vela_runs.reset_mock()
        with pytest.raises(DeviceError, match=f"^node {node} .*{words}") as caught:
            estimate_cycles(planning, planning.schedules())
        assert caught.value.nodes == (node,)
    vela_runs.assert_not_called()
    assert estimate(convolutions(), npu).compiler


def test_a_failure_crosses_the_wire_and_fails_a_budget(u55):
    model = between_convolutions("HARD_SWISH", in_float=True)
    with pytest.raises(DeviceError, match=r"^node 2 .*HARD_SWISH"):
        estimate(model, u55)
    assert [each.code for each in check(model, u55, max_cycles=10**9).failures] == [
        *("max_cycles", "compiler")
    ]
    (failure,) = check(model, u55).failures
    assert failure.node == 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_compile_leaves_no_model_and_no_process(tmp_path, number):
    path, scratch = tmp_path / "slow.tflite", Path(tempfile.mkdtemp(prefix="t"))
    path.write_bytes(convolutions(8, 64, 256, dilation_w_factor=24, dilation_h_factor=24))
    command = [sys.executable, "-m", "delegate", "estimate", path, "--device=ethos-u55"]

    def is_compiling():
        with suppress(OSError):
            return any(str(scratch) in str(cwd.resolve()) for cwd in Path("/proc").glob("*/cwd"))
        return True

    try:
        with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}) as client:
            wait_until(lambda: list(scratch.rglob("stdout")))
            client.send_signal(number)
        wait_until(lambda: not is_compiling() and not list(scratch.iterdir()), seconds=5)
    finally:
        shutil.rmtree(scratch)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_what_is_no_model_is_bad_data(u55):
    with pytest.raises(DeviceError, match="not a TFLite model") as caught:
        target_of(u55).device.compile(b"no model at all")
    assert caught.value.code == "BAD_DATA"


def test_a_compile_ends_at_its_deadline_or_when_nobody_waits(tmp_path, vela_runs):
    slow = convolutions(60, channels=256)
    path = tmp_path / "hasty.toml"
    path.write_text('extends = "ethos-u55"\n[vela]\ntimeout_seconds = 0.01\n')
    with pytest.raises(DeviceError, match=r"did not finish within 0\.01 s"):
        SimulatedDevice(path).compile(slow)
    with pytest.raises(DeviceError, match="nobody waits"):
        SimulatedDevice("ethos-u55").compile(slow, abandoned=lambda: True)
    assert vela_runs.call_count == 2
    assert estimate(convolutions(), on("ethos-u55")).compiler


def test_a_repeat_needs_no_compile_but_another_model_board_or_version_does(vela_runs, mocker):
    def runs(model, chip="ethos-u55"):
        vela_runs.reset_mock()
        return estimate(model, on(chip)), vela_runs.call_count

    first, count = runs(convolutions())
    assert count == 2
    assert runs(convolutions()) == (first, 0)
    assert runs(convolutions(3))[1] == 2
    assert runs(convolutions(), "ethos-u55-64")[1] == 2
    mocker.patch.object(compiler.metadata, "version", return_value="99")
    assert runs(convolutions())[1] == 2


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache by XDG_CACHE_HOME")
def test_the_cache_is_private_holds_no_weights_and_is_rebuilt(vela_runs, tmp_path):
    model = convolutions(channels=64)
    first = estimate(model, on("ethos-u55"))
    folder = tmp_path / "cache" / "npu-delegate"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    entries = list(folder.rglob("*.json"))
    assert 0 < sum(entry.stat().st_size for entry in entries) < len(model) / 10
    for entry in entries:
        entry.write_bytes(entry.read_bytes().replace(b'"macs":', b'"macs":1'))
    assert estimate(model, on("ethos-u55")) == first
    assert vela_runs.call_count == 4


def test_a_cache_that_cannot_be_made_is_no_error(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert estimate(convolutions(), on("ethos-u55")).compiler


def test_a_script_with_no_main_guard_can_compile_in_its_own_process(tmp_path):
    (tmp_path / "model.tflite").write_bytes(convolutions(5))
    (tmp_path / "script.py").write_text(
        "from accelerator_server import SimulatedDevice\n"
        "model = open('model.tflite', 'rb').read()\n"
        "print(len(SimulatedDevice('ethos-u55').compile(model).verdicts))"
    )
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("5\n", "")
    assert {path.name for path in tmp_path.iterdir()} == {"model.tflite", "script.py"}


def test_a_wrapper_of_five_methods_gives_rough_figures_that_meet_no_budget(mocker):
    npu = Delegate(mocker.Mock(spec=Device, wraps=SimulatedDevice("ethos-u55")))
    found = estimate(convolutions(), npu)
    assert (found.compiler, found.estimated_cycles > 0) == (None, True)
    assert not check(convolutions(), npu, max_cycles=10**12).passed


@pytest.mark.parametrize(
    "answer",
    [None, Compilation(verdicts=[]), Compilation(verdicts=[Verdict()] * 2, sram_bytes=-1)],
)
def test_a_malformed_compilation_is_named(mocker, answer):
    device = SimulatedDevice("ethos-u55")
    mocker.patch.object(device, "compile", return_value=answer)
    with pytest.raises(DeviceError, match="malformed"):
        estimate(convolutions(), Delegate(device))


@pytest.mark.accelerator("ethos-u55")
def test_a_scripted_fault_strikes_a_compile(accelerator):
    accelerator.fail("compile", "RESOURCE_EXHAUSTED_PERSISTENT")
    with Delegate(accelerator.address) as npu, pytest.raises(DeviceError, match="scripted fault"):
        estimate(convolutions(), npu)


def test_every_graph_of_a_file_has_its_cycles():
    builder = ModelBuilder()
    branches = builder.subgraph(), builder.subgraph()
    for branch, size in zip(branches, (5, 1), strict=True):
        branch.output(convolve(branch, branch.input("x", [1, 8, 8, 8], **INT8), 8, size))
    x = convolve(builder, builder.input("x", [1, 8, 8, 8], **INT8), 8)
    condition = builder.op("LESS", builder.input("n", [1], "int32"), np.int32([0]))
    graphs = {"then_subgraph_index": 1, "else_subgraph_index": 2}
    (result,) = builder.node("IF", [condition, x], [builder.tensor(x.shape, **INT8)], **graphs)
    model = builder.build(result)
    verdicts = SimulatedDevice("ethos-u55").compile(model).verdicts
    (by_command,) = compile_all(sys.executable, [model])
    assert [each.cost.macs // 8**4 for each in verdicts] == [9, 0, 0, 25, 1]
    assert sum(each.cost.cycles for each in verdicts) == by_command.cycles
