"""`estimate`, `check` and `explain` give Vela's own figures and placement, for any board."""

import json
import sys

import numpy as np
import pytest

from accelerator_server.backends.vela import compiler
from delegate import ConfigError, Delegate, PlacementError, export
from delegate.reports import check, choose_chip, estimate, explain
from delegate.testing import ModelBuilder
from tests.support.data import model_file, tflite_path
from tests.support.vela import CHIPS, compile_all, differences_from_the_command, vela_figures
from tests.toolchain.samples import (
    INT8,
    between_convolutions,
    convolutions,
    convolve,
    on,
    resnet18,
)

BOARD = """; A board whose flash is slow.
[System_Config.Base]
core_clock=160e6
axi0_port=Sram
axi1_port=OffChipFlash
Sram_clock_scale=1.0
Sram_burst_length=32
Sram_read_latency=32
Sram_write_latency=32
OffChipFlash_clock_scale=0.125
OffChipFlash_burst_length=128
OffChipFlash_read_latency=64

[System_Config.Mine]
inherit=System_Config.Base
OffChipFlash_clock_scale=0.02

[Memory_Mode.Shared_Sram]
const_mem_area=Axi1
arena_mem_area=Axi0
cache_mem_area=Axi0
"""


@pytest.fixture
def board(tmp_path):
    """Writes a profile that extends an Ethos-U, and gives a device for it."""

    def make(text, extends="ethos-u55", ini=BOARD):
        (tmp_path / "board.ini").write_bytes(ini.encode())
        (tmp_path / "board.toml").write_text(f'extends = "{extends}"\n{text}')
        return on(tmp_path / "board.toml")

    return make


def same_as_the_command(models, chip, npu, *options):
    return list(differences_from_the_command(models, chip, npu, *options)) == [{}] * len(models)


def test_the_figures_are_the_commands_through_grpc(u55):
    models = [convolutions(), between_convolutions("SIN", in_float=True)]
    assert same_as_the_command(models, "ethos-u55-128", u55)
    assert "Vela 5" in str(estimate(models[0], u55))


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(CHIPS)), ids=CHIPS)
def test_the_figures_of_public_models_are_the_commands(number):
    """Each chip gets a third of the models. `python -m benchmarks.vela` takes them all."""
    names = list(vela_figures())[number % 3 :: 3]
    models = [tflite_path(name).read_bytes() for name in names]
    differences = differences_from_the_command(models, CHIPS[number], on(CHIPS[number]))
    assert dict(zip(names, differences, strict=True)) == {name: {} for name in names}


def test_a_large_dilation_costs_what_vela_makes_of_it():
    plain, dilated = (
        estimate(convolutions(1, 64, 32, dilation_w_factor=n, dilation_h_factor=n), on("ethos-u55"))
        for n in (1, 9)
    )
    assert 20 <= dilated.estimated_cycles / plain.estimated_cycles <= 40


@pytest.mark.slow
def test_the_dilated_head_of_a_deeplab_takes_the_commands_memory():
    builder = ModelBuilder()
    x = builder.input("x", [1, 28, 28, 256], **INT8)
    branches = [
        convolve(builder, x, 128, dilation_w_factor=n, dilation_h_factor=n) for n in (12, 24, 36)
    ]
    model = builder.build(builder.op("CONCATENATION", *branches, axis=3))
    assert same_as_the_command([model], "ethos-u55-128", on("ethos-u55"))
    assert estimate(model, on("ethos-u55")).flash_bytes > 3 * len(model)


@pytest.mark.slow
def test_resnet18_fits_in_a_mebibyte():
    model = resnet18()
    choice = choose_chip(model, on("ethos-u55"), sram=2**20)
    (by_command,) = compile_all(
        sys.executable, [model], "ethos-u55-128", "--arena-cache-size=1048576"
    )
    assert choice.passed
    assert choice.smallest.sram_bytes == by_command.sram_bytes <= 2**20
    assert choice.smallest.estimated_cycles == by_command.cycles


def test_a_model_in_another_format_gets_the_figures_of_its_export(tmp_path):
    path, npu = model_file("onnx/derived_ultraface_slim_qdq_int8.onnx"), on("ethos-u55")
    export(path, tmp_path / "out.tflite", npu)
    (by_command,) = compile_all(sys.executable, [(tmp_path / "out.tflite").read_bytes()])
    found = estimate(path, npu)
    assert sum(node.estimated_cycles for node in found.nodes) == by_command.cycles
    assert max(found.nodes, key=lambda node: node.macs).op == "Conv"


def test_other_shapes_are_compiled_as_such():
    builder = ModelBuilder()
    model = builder.build(convolve(builder, builder.input("x", [1, None, None, 16], **INT8), 16))
    found = estimate(model, on("ethos-u55"), input_shapes={"x": [1, 16, 16, 16]})
    assert found.estimated_cycles == estimate(convolutions(1), on("ethos-u55")).estimated_cycles


@pytest.mark.parametrize(
    "saved", [BOARD, "\ufeff" + BOARD.replace("\n", "\r\n")], ids=["lf", "bom"]
)
def test_a_users_config_gives_the_commands_figures_and_its_clock(board, tmp_path, saved):
    npu = board('[vela]\nconfig = "board.ini"\nsystem_config = "mine"', ini=saved)
    (tmp_path / "clean.ini").write_text(BOARD)
    options = (
        f"--config={tmp_path / 'clean.ini'}",
        "--system-config=Mine",
        "--memory-mode=Shared_Sram",
    )
    model = convolutions(side=4, channels=64)
    assert same_as_the_command([model], "ethos-u55-128", npu, *options)
    assert estimate(model, npu).clock_hz == 160e6
    assert estimate(model, npu).estimated_cycles > estimate(model, on("ethos-u55")).estimated_cycles


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "system", "mode"),
    [
        ("ethos-u55-64", "Ethos_U55_Deep_Embedded", "Sram_Only"),
        ("ethos-u65-256", "Ethos_U65_Embedded", "Shared_Sram"),
        ("ethos-u85-512", "Ethos_U85_SYS_DRAM_Low", "Dedicated_Sram_256KB"),
    ],
)
def test_arms_other_systems_can_be_named(board, chip, system, mode):
    npu = board(f'[vela]\nsystem_config = "{system}"\nmemory_mode = "{mode}"', chip)
    options = "--config=Arm/vela.ini", f"--system-config={system}", f"--memory-mode={mode}"
    assert same_as_the_command([convolutions(3, 64)], chip, npu, *options)
    assert estimate(convolutions(3, 64), npu).sram_is_cache == mode.startswith("Dedicated")


@pytest.mark.parametrize(("chip", "usual"), [("ethos-u55", 1), ("ethos-u85", 12)])
def test_the_clock_and_the_flashs_speed_keep_their_effect(board, chip, usual):
    model = convolutions(1, side=1, channels=256, size=1)
    plain = estimate(model, on(chip))
    restated, slow = (
        estimate(model, board(f"[cost]\nclock_hz = 1e8\nflash_bytes_per_cycle = {rate}", chip))
        for rate in (usual, 0.125)
    )
    assert restated.estimated_cycles == plain.estimated_cycles
    assert restated.estimated_seconds == plain.estimated_cycles / 1e8
    assert slow.estimated_cycles == pytest.approx(8 * slow.flash_bytes, rel=0.1)


def test_a_profiles_size_chooses_the_chip_and_one_that_vela_lacks_is_the_users_own(board):
    model = convolutions()
    smaller = estimate(model, board("[cost]\nmacs_per_cycle = 32"))
    assert smaller.estimated_cycles == estimate(model, on("ethos-u55-32")).estimated_cycles
    for text in ("[cost]\nmacs_per_cycle = 100", "vela = false"):
        assert estimate(model, board(text)).compiler is None
        assert check(model, board(text), max_cycles=10**9).passed


def test_a_stored_profile_that_tuned_the_old_model_gets_velas_figures(board):
    npu = board("[cost]\ndense_factor = 2\nBlock_Outputs = 4")
    assert same_as_the_command([convolutions()], "ethos-u55-128", npu)
    with pytest.raises(ConfigError, match='unknown key "dense_factor"'):
        board("format_version = 2\n[cost]\ndense_factor = 2")


@pytest.mark.parametrize(
    ("keys", "ini", "words"),
    [
        ('config = "none.ini"', BOARD, r"none\.ini: cannot read it"),
        ('system_config = "Ethos_U55_Deep_Embeded"', BOARD, 'did you mean "Ethos_U55_Deep_Emb'),
        ('config = "board.ini"', "[System_Config.Mine]", 'It has "System_Config.Mine"'),
        ('config = "board.ini"', "core_clock=1", r"board\.ini: it is not a valid \.ini"),
        (
            'config = "board.ini"\nsystem_config = "Mine"',
            BOARD.replace("160e6", "fast"),
            'core_clock is "fast"',
        ),
        (
            'config = "board.ini"\nsystem_config = "Mine"',
            BOARD.replace("=System_Config.Base", "=System_Config.Mine"),
            "inherits from itself",
        ),
        ("chip = 3", BOARD, 'vela: unknown key "chip"'),
    ],
)
def test_a_bad_board_is_named(board, keys, ini, words):
    with pytest.raises(ConfigError, match=rf"board\.toml: .*{words}"):
        board(f"[vela]\n{keys}", ini=ini)


def test_without_vela_an_ethos_u_is_rough_and_vouches_for_no_budget(mocker):
    mocker.patch.object(compiler, "PACKAGE", "not-installed")
    npu, model = on("ethos-u55"), convolutions()
    assert "These figures are rough" in str(estimate(model, npu))
    (failure,) = check(model, npu, max_cycles=10**12).failures
    assert "only Vela can vouch" in failure.message
    assert not check(model, npu, max_memory=2**30).passed
    assert not choose_chip(model, npu, sram=2**30).passed
    assert not choose_chip(model, npu, max_latency=100).passed
    assert explain(model, npu).toolchain is None


@pytest.mark.parametrize("op", ["SQRT", "POW", "TOPK_V2"])
def test_what_tflite_micro_cannot_run_meets_no_budget(op, profile):
    builder = ModelBuilder()
    x = convolve(builder, builder.input("x", [1, 8, 8, 4], **INT8), 8)
    if op == "TOPK_V2":
        results = [builder.tensor([1, 8, 8, 2], **kind) for kind in (INT8, {"dtype": "int32"})]
        model = builder.build(*builder.node(op, [x, np.int32(2)], results))
    elif op == "POW":
        model = builder.build(builder.op(op, builder.op("DEQUANTIZE", x), np.float32(3)))
    else:
        model = builder.build(builder.op(op, x, **INT8))
    (failure,) = check(model, on("ethos-u55"), max_cycles=10**9).failures
    assert "TFLite Micro cannot run node" in failure.message
    assert f"({op})" in failure.message
    assert "TFLite Micro cannot run node" in str(explain(model, on("ethos-u55")))
    assert not choose_chip(model, on("ethos-u55"), sram=2**20).passed
    with_linux = on(profile(extends="ethos-u55", host_kernels="any"))
    assert check(model, with_linux, max_cycles=10**9).passed


def test_explain_shows_where_the_profile_and_the_compiler_disagree(profile):
    model = between_convolutions("SQRT")
    assert "places every node the same" in str(explain(model, on("ethos-u55")))
    wrong = on(profile(extends="ethos-u55", also=["SQRT"], without=["CONV_2D"]))
    found = explain(model, wrong)
    assert [(each.node, each.on_device) for each in found.toolchain.disagreements] == [
        (0, True),
        (1, False),
        (2, True),
    ]
    assert "(SQRT): Vela leaves it to the CPU" in str(found)
    assert len(found.to_dict()["toolchain"]["disagreements"]) == 3
    assert [node.id for node in estimate(model, wrong).nodes] == [0, 2]


def test_a_plan_file_and_estimate_follow_the_compiler(profile, tmp_path):
    path, model = profile(extends="ethos-u55", also=["SQRT"]), between_convolutions("SQRT")
    assert not check(model, on(path), expect=tmp_path / "plan.json", update=True).passed
    assert [note.node for note in check(model, on(path)).notes] == [1]
    with pytest.raises(PlacementError, match="Vela leaves it to the CPU"):
        estimate(model, on(path, require_full=True))


def test_the_memory_budget_is_on_what_vela_needs():
    builder = ModelBuilder()
    x = convolve(builder, builder.input("x", [1, 16, 16, 4], **INT8), 32)
    model = builder.build(builder.op("SOFTMAX", x, scale=1 / 256, zero_point=-128))
    (least,) = compile_all(sys.executable, [model], "ethos-u55-128", "--optimise=Size")
    assert check(model, on("ethos-u55"), max_memory=least.sram_bytes).passed
    assert not check(model, on("ethos-u55"), max_memory=least.sram_bytes - 1).passed


def test_constants_in_sram_count_against_its_limit_and_have_no_flash_speed(board):
    model, text = convolutions(1, 8, 64), '[vela]\nmemory_mode = "Sram_Only"\n'
    found = estimate(model, board(text))
    assert "Constants, in SRAM too" in str(found)
    assert estimate(model, board(text), sram=found.min_sram_bytes + 100).unfit_nodes == (0,)
    assert not estimate(model, board(text), sram=found.sram_bytes + found.flash_bytes).unfit_nodes
    assert estimate(model, board(text + "[cost]\nflash_bytes_per_cycle = 0.01")) == found


def test_a_late_inherit_is_read_as_vela_reads_it(board, tmp_path):
    line = "inherit=System_Config.Base\n"
    ini = BOARD.replace(line, "").replace("=0.02\n", f"=0.02\n{line}")
    npu = board('[vela]\nconfig = "board.ini"\nsystem_config = "Mine"', ini=ini)
    options = "--system-config=Mine", "--memory-mode=Shared_Sram"
    model = convolutions(side=4, channels=64)
    assert same_as_the_command(
        [model], "ethos-u55-128", npu, f"--config={tmp_path}/board.ini", *options
    )


def test_require_full_follows_the_compiler(profile):
    hopeful = on(profile(extends="ethos-u55", also=["SQRT"]))
    (failure,) = check(between_convolutions("SQRT"), hopeful, require_full=True).failures
    assert (failure.code, failure.node) == ("compiler", 1)


def test_explain_and_its_page_say_that_a_model_does_not_compile(cli, tmp_path):
    path, page = tmp_path / "model.tflite", tmp_path / "page.html"
    path.write_bytes(between_convolutions("HARD_SWISH", in_float=True))
    status, out, _ = cli("explain --device ethos-u55", path, "--html", page)
    assert status == 0
    assert "cannot compile this model: node 2" in out
    assert "cannot compile this model: node 2" in page.read_text()


@pytest.mark.slow
def test_a_sweep_shows_progress_and_goes_on_past_a_chip_that_fails(cli, tmp_path):
    builder = ModelBuilder()
    x = builder.op("ABS", builder.input("x", [1, 8], **INT8), **INT8)
    path = tmp_path / "masked.tflite"
    path.write_bytes(builder.build(builder.op("SELECT", builder.input("m", [1, 8], "bool"), x, x)))
    status, out, err = cli("estimate --json --sram 1M --device ethos-u?5-256", path)
    assert (status, json.loads(out)["smallest"]) == (0, "ethos-u85-256")
    assert "(SELECT): Vela refuses" in json.loads(out)["devices"][0]["notes"][0]
    assert "3/3" in err


@pytest.mark.parametrize(("chip", "placement"), [("ethos-u55", "host"), ("ethos-u85", "device")])
def test_the_u85_keeps_variables(chip, placement):
    with Delegate(chip) as npu:
        found = explain(tflite_path("microwakeword_okay_nabu_int8"), npu)
    assert {node.placement for node in found.plan.nodes if "VAR" in node.op} == {placement}
    assert found.toolchain.disagreements == ()
