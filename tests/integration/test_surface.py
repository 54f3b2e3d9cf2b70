"""What the next release must honour: names, flags, field numbers and file formats."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import msgspec
import pytest

from accelerator_server import SimulatedDevice
from accelerator_server.faults.data import load_faults
from accelerator_server.profiles.profile import load_profile
from delegate import __version__
from delegate.reports.checking import planfile
from tests.integration.surface import listing

SAMPLES = Path(__file__).with_name("samples")
STORED = (SAMPLES / "public.txt").read_text().splitlines()


def test_nothing_public_is_removed_or_changed_by_accident():
    lost = sorted(set(STORED) - set(listing()))
    assert lost == [], "if users gain by this, edit public.txt and give the step in CHANGELOG.md"


def test_everything_public_is_listed():
    added = sorted(set(listing()) - set(STORED))
    assert added == [], "if these are meant to last, add them to public.txt"


@pytest.mark.slow
@pytest.mark.parametrize("program", ["delegate", "accelerator_server"])
def test_each_program_gives_its_version(program):
    command = [sys.executable, "-m", program, "--version"]
    assert (
        subprocess.check_output(command, text=True, timeout=60) == f"npu-delegate {__version__}\n"
    )


def test_the_first_profile_opens_whole():
    path = SAMPLES / "profile-v1.toml"
    written, profile = tomllib.loads(path.read_text()), load_profile(path)
    only, also, without = (set(written.pop(key)) for key in ("only", "also", "without"))
    assert profile.only == (only | also) - without
    figures, cost = msgspec.structs.asdict(profile.cost), written.pop("cost")
    assert holds(figures, {key: cost[key] for key in cost.keys() - profile.retired_keys})
    assert profile.retired_keys == cost.keys() - figures.keys()
    assert any(
        "no longer have an effect: acc" in line for line in SimulatedDevice(path).info().limits
    )
    assert profile.rules.keys() == written.pop("rules").keys()
    written |= {key: set(written[key]) for key in ("dtypes", "lowerings")}
    assert holds(msgspec.structs.asdict(profile), written)
    assert profile.rules["windows"].hint == "split the layer"
    assert SimulatedDevice(path).info().limits[-2:] == (
        "rule windows, for CONV_2D: stride at most 3; every stride equal; kernel 1 or 3; weights"
        " constant; output depth a multiple of 8, given padding SAME, except with dilation 2",
        "rule others, for all ops but CONV_2D: input rank at least 2; input depth not 7; input"
        " quantization equal to output quantization",
    )


def test_the_first_fault_file_opens_whole():
    path = SAMPLES / "faults-v1.toml"
    tables = tomllib.loads(path.read_text())["fault"]
    for fault, table in zip(load_faults(path), tables, strict=True):
        assert holds(msgspec.structs.asdict(fault), table)


def test_the_first_plan_file_opens_whole():
    path = SAMPLES.parents[1] / "reports" / "samples" / "plan-v1.json"
    opened = json.loads(msgspec.json.encode(planfile.read(path)))
    assert {"format": planfile.FORMAT, "format_version": 1, **opened} == json.loads(
        path.read_text()
    )


def holds(opened, written):
    return {key: opened[key] for key in written} == written


@pytest.mark.slow
def test_importing_the_package_is_enough_to_reach_its_public_modules():
    code = "import delegate; delegate.reports.explain, delegate.testing.ModelBuilder"
    subprocess.run([sys.executable, "-c", code], check=True)
