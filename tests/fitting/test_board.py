"""Budgets of flash, SRAM and latency, held to the `vela` command."""

import functools
import sys

import numpy as np
import pytest

import delegate
from delegate import ConfigError, fit
from delegate.formats.tflite.op_map import without_op_map
from tests.fitting.networks import Network, chain, normal, two_branches
from tests.support.fitting import Scores
from tests.support.vela import compile_all
from tests.toolchain.samples import convolutions, on

pytest.importorskip("ethosu.vela")

U55 = "ethos-u55-128"
CLOCK_HZ = 500e6
ROWS, FRESH = normal(1, 2, 40, 1, 8, 128)
MAPS = normal(2, 12, 1, 3, 32, 32)


@functools.cache
def wide_in_the_middle():
    g = Network()
    x = g.op("Relu", g.conv(g.input("x", [1, 3, 32, 32]), 3, 32, 3))
    return g.build(g.conv(g.op("Relu", g.conv(x, 32, 32, 3)), 32, 2, 3))


@functools.cache
def unlimited():
    return fit(two_branches(), on(U55), ROWS)


def by_hand(fitted, chip=U55):
    """What the `vela` command makes of the file with the manifest's options, and the manifest."""
    manifest = delegate.compile(fitted, on(chip)).to_dict()
    assert fitted.failures == fitted.on_cpu == ()
    (compiled,) = compile_all(sys.executable, [fitted.content], chip, *manifest["options"])
    assert not compiled.cpu_ops
    return compiled, manifest


def levels(fitted):
    layers = (s for s in delegate.formats.load_model(fitted.content).graphs[0].steps)
    return [len(np.unique(s.reads[1].data)) for s in layers if s.op == "FULLY_CONNECTED"]


def test_flash_is_taken_from_the_layer_that_matters_least():
    flash = round(0.75 * unlimited().flash_bytes)
    fitted = fit(two_branches(), on(U55), ROWS, flash=flash)
    compiled, _ = by_hand(fitted)
    assert 0.95 * flash < len(compiled.content) == fitted.flash_bytes <= flash
    loud, quiet = levels(fitted)
    assert loud > 200 > 40 > quiet
    assert Scores(two_branches(), fitted.content, {"x": FRESH}).sqnr() > 28
    assert "with fewer levels for its weights" in str(fitted)


def test_fewer_levels_save_time_where_the_chip_waits_for_weights():
    seconds = 0.8 * unlimited().seconds
    fitted = fit(two_branches(), on(U55), ROWS, max_latency=seconds)
    assert by_hand(fitted)[0].cycles / CLOCK_HZ <= fitted.seconds <= seconds
    assert Scores(two_branches(), fitted.content, {"x": FRESH}).sqnr() > 25


def test_budgets_that_the_usual_file_meets_change_nothing():
    fitted = fit(two_branches(), on(U55), ROWS, flash=2**20, max_latency=1)
    assert without_op_map(fitted.content) == without_op_map(unlimited().content)
    assert "Flash: " in str(fitted)


@pytest.mark.parametrize("flash", [None, 2**20])
def test_the_op_map_reaches_the_manifest_and_takes_no_flash(flash):
    fitted = fit(two_branches(), on(U55), ROWS, flash=flash)
    firmware = delegate.compile(fitted.content, on(U55))
    assert b"MatMul" not in firmware.files["net.tflite"]
    assert len(firmware.files["net.tflite"]) == fitted.flash_bytes
    assert firmware.to_dict()["op_map"][0]["nodes"][0]["op"] == "MatMul"
    again = fit(fitted.content, on(U55), flash=flash)
    assert again.plan.nodes[0].originals[0].op == "MatMul"


def test_the_compilers_options_for_an_sram_budget_travel_in_the_file():
    fitted = fit(wide_in_the_middle(), on(U55), MAPS, channels_last=True, sram=40_000)
    compiled, manifest = by_hand(fitted)
    assert compiled.sram_bytes < manifest["arena_bytes"] == fitted.sram_bytes <= 40_000
    assert compile_all(sys.executable, [fitted.content], U55)[0].sram_bytes > 40_000


def test_a_quantized_model_gets_options_too():
    model = convolutions(3, side=32)
    fastest = fit(model, on(U55)).sram_bytes
    fitted = fit(model, on(U55), sram=fastest - 1)
    assert by_hand(fitted)[1]["arena_bytes"] < fastest
    assert fit(fitted, on(U55)).sram_bytes == fastest


@pytest.mark.slow
def test_a_latency_budget_leaves_16_bits_only_where_there_is_time():
    model = chain(16, fragile=4, side=12, size=3)
    maps = normal(1, 20, 1, 16, 12, 12)
    usual = fit(model, on(U55), maps, channels_last=True)
    seconds = 0.97 * usual.seconds
    fitted = fit(model, on(U55), maps, channels_last=True, max_latency=seconds)
    assert by_hand(fitted)[0].cycles / CLOCK_HZ <= seconds
    assert 2 <= fitted.precisions["int16"] < usual.precisions["int16"]
    assert fitted.sqnr > 22


@pytest.mark.slow
def test_too_little_sram_names_the_peak_and_a_chip_that_serves():
    fitted = fit(wide_in_the_middle(), on(U55), MAPS, channels_last=True, sram=6000)
    (failure,) = fitted.failures
    assert "of SRAM, not 5.9 KiB. The peak of" in failure
    assert "(Conv)" in failure
    assert failure.endswith("is the smallest chip that would serve, with its tensors in DRAM.")
    (least,) = compile_all(sys.executable, [fitted.content], U55, "--optimise=Size")
    assert least.sram_bytes < fitted.sram_bytes < least.sram_bytes + 2048
    assert fitted.sqnr > 28


@pytest.mark.slow
def test_too_little_time_names_the_smallest_chip_that_serves():
    usual = fit(wide_in_the_middle(), on("ethos-u55-32"), MAPS, channels_last=True)
    seconds = usual.seconds / 1.6
    fitted = fit(
        wide_in_the_middle(), on("ethos-u55-32"), MAPS, channels_last=True, max_latency=seconds
    )
    (failure,) = fitted.failures
    assert "The most time goes to node 2 " in failure
    assert failure.endswith("ethos-u55-64 is the smallest chip that would serve.")
    (compiled,) = compile_all(sys.executable, [fitted.content], "ethos-u55-64")
    assert compiled.cycles / CLOCK_HZ < seconds


def test_too_little_flash_gives_the_nearest_file_that_is_not_ruined():
    fitted = fit(two_branches(), on(U55), ROWS, flash=4000, precision="int8")
    (failure,) = fitted.failures
    assert failure.startswith("The budget cannot be met: the nearest file that is accurate enough")
    assert "The most weights are in node" in failure
    assert 4000 < fitted.flash_bytes < 0.6 * unlimited().flash_bytes
    assert Scores(two_branches(), fitted.content, {"x": FRESH}).sqnr() > 9


def test_accuracy_and_flash_that_cannot_both_be_had():
    flash = round(0.5 * unlimited().flash_bytes)
    fitted = fit(two_branches(), on(U55), ROWS, flash=flash, min_sqnr=33)
    assert not fitted.passed
    assert (fitted.sqnr >= 33, fitted.flash_bytes > flash) == (True, True)


@pytest.mark.parametrize(
    ("chip", "options", "words"),
    [
        ("edgetpu", {"flash": 1000}, "a compiler judges .* and edgetpu has none"),
        (U55, {"flash": "2M"}, "flash: expected a number of bytes above 0"),
        (U55, {"sram": 0}, "sram: expected a number of bytes"),
        (U55, {"max_latency": float("nan")}, "max_latency: expected seconds"),
    ],
)
def test_a_budget_that_cannot_be_judged_is_refused(chip, options, words):
    with pytest.raises(ConfigError, match=words):
        fit(two_branches(), on(chip), ROWS, **options)


@pytest.mark.slow
def test_a_file_that_misses_its_sram_loses_only_the_bits_that_its_flash_needs():
    flash = round(0.9 * unlimited().flash_bytes)
    fitted = fit(two_branches(), on(U55), ROWS, flash=flash, sram=1000)
    assert "of SRAM" in fitted.failures[0]
    assert 0.95 * flash < fitted.flash_bytes <= flash


def test_a_profiles_clock_reaches_the_config_that_the_firmware_has(tmp_path):
    (chip := tmp_path / "chip.toml").write_text('extends = "ethos-u55"\n[cost]\nclock_hz = 4e8')
    firmware = delegate.compile(convolutions(), on(chip))
    assert b"core_clock=400000000\n" in firmware.files["vela.ini"]
