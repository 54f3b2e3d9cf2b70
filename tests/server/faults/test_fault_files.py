"""Faults are read from TOML, and a bad file is refused by name and key."""

import re

import pytest

from accelerator_server.faults import Fault, load_faults
from delegate import ConfigError, ResultCode
from tests.support.data import ROOT


@pytest.fixture
def load(tmp_path):
    def write_and_load(text):
        path = tmp_path / "faults.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_faults(path)

    return write_and_load


def test_the_example_and_the_manual_s_sample_load(load):
    (sample,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.S)
    assert load(sample)[0] == Fault(kind="fail", on="prepare", op="GREATER")
    kinds = [fault.kind for fault in load_faults(ROOT / "examples/flaky-driver.toml")]
    assert kinds == ["refuse", "fail", "fail", "delay", "drop"]


@pytest.mark.parametrize(
    "text",
    [
        '[[fault]]\nkind = "fail"\non = "execute"\ncode = "BAD_DATA"\nop = "RELU"',
        '\ufeff[[Fault]]\r\nKind = "FAIL"\r\nON = "Execute "\r\ncode = "bad_data"\r\nop = "relu"',
        'fault = [{kind = "fail", call = "execute", code = "BAD_DATA", op = "RELU"}]',
    ],
)
def test_spellings(load, text):
    assert load(text) == (Fault(kind="fail", on="execute", code=ResultCode.BAD_DATA, op="RELU"),)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('on="execute"', "kind is missing"),
        ('kind="hnag"', 'kind: "hnag" is not one of .* did you mean "hang"'),
        ("kind=3", "kind: expected a name, but got int"),
        ('kind="hang"', "on is missing"),
        ('kind="hang", on="run"', 'on: "run" is not one of info, '),
        ('kind="hang", on="info", op="RELU"', "op does not apply to info"),
        ('kind="hang", on="execute", seconds=1', "seconds does not apply to hang"),
        ('kind="hang", on="execute", frist=1', 'unknown key: "frist" .* did you mean "first"'),
        ('kind="hang", on="execute", On="info"', "on is given twice"),
        ('kind="hang", on="execute", call=0', "call: .* >= 1"),
        ('kind="hang", on="execute", call=true', "call: .* got `bool`"),
        ('kind="hang", on="execute", call=1, first=2', "call and first exclude"),
        ('kind="hang", on="execute", probability=50', "probability: .* <= 1"),
        ('kind="hang", on="execute", probability=nan', "probability: "),
        ('kind="hang", on="execute", seed=1', "seed needs a probability"),
        ('kind="fail", on="execute", code="NO_ERROR"', 'code: "NO_ERROR" is not one of'),
        ('kind="delay", on="execute"', "seconds is missing"),
        ('kind="delay", on="execute", seconds=inf', "seconds: "),
        ('kind="refuse"', "op is missing"),
        ('kind="refuse", op="CONV2D"', 'op: "CONV2D" .* did you mean "CONV_2D"'),
        ('kind="corrupt", on="prepare"', "on: corrupt applies to execute alone"),
        ('kind="miscount", by=0', "by: 0"),
    ],
)
def test_a_bad_fault(load, keys, message):
    with pytest.raises(ConfigError, match=rf"faults\.toml: fault 2: {message}"):
        load(f'fault = [{{kind="miscount"}}, {{{keys}}}]')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it has no faults"),
        ('[fault]\nkind = "miscount"', r"it has no faults; begin each with \[\[fault\]\]"),
        ("fault = [1]", "fault 1: expected a table"),
        ("[[faults]]", 'unknown key: "faults" .* did you mean "fault"'),
        ("format_version = 2\nnovel = 1", "format_version is 2, and this release reads 1"),
        ("kind = ", "it is not valid TOML"),
        ("a = 1".encode("utf-16"), "it is not UTF-8"),
        pytest.param("a = " + "[" * 5000, "it is nested too deeply", id="deep"),
        pytest.param("#" * 2**21, "it must be a file of at most", id="large"),
    ],
)
def test_a_bad_file(load, text, message):
    with pytest.raises(ConfigError, match=rf"faults\.toml: {message}"):
        load(text)


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match=r"none\.toml: cannot read it"):
        load_faults(tmp_path / "none.toml")
