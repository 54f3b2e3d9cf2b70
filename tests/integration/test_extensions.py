"""Extensions, installed for one process at a time, and the mistakes that they can make."""

import os
import subprocess
import sys
from textwrap import dedent

import pytest

from delegate.testing import ModelBuilder
from tests.support.data import ROOT

HEADER = "import numpy as np\nfrom delegate import extend\nfrom delegate.extend import ops\n"


@pytest.fixture
def installed(tmp_path, profile):
    """Installs a module as the extension "mine", and runs `delegate` with it."""
    b = ModelBuilder()
    (tmp_path / "m.tflite").write_bytes(b.build(b.op("SQUARE", b.input("x", [2, 3]))))
    profile(without=["SQUARE"])
    (info := tmp_path / "site" / "mine-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[delegate.extensions]\nmine = my_module\n")

    def run(source, line="explain m.tflite --device small.toml"):
        (info.parent / "my_module.py").write_text(HEADER + dedent(source))
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [info.parent, ROOT]))}
        command = [sys.executable, "-m", "delegate", *line.split()]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Mine(extend.Op, name='RELU'): ...", "defines the op RELU, which npu-delegate"),
        ("extend.lowers(ops.Cos, name='cos')(lambda e, x: x)", "defines the lowering cos"),
        ("extend.converts_tflite('ADD')(lambda s: ops.Sub())", "defines a converter for ADD"),
        ("import missing_module", "cannot be loaded: ModuleNotFoundError"),
        (
            "extend.lowers(ops.Square, name='odd')(lambda emit, x: emit.reshape(x * x, [6]))",
            "failed: it gives float32[6] in place of float32[2, 3]",
        ),
    ],
)
def test_a_mistake_names_the_extension(installed, source, message):
    done = installed(source)
    assert done.returncode == 2
    assert 'the extension "mine"' in done.stderr
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_conform_fails_a_lowering_that_is_wrong(installed):
    done = installed(
        "extend.lowers(ops.Square, name='doubled')(lambda emit, x: x + x)",
        "conform --device small.toml",
    )
    assert done.returncode == 1
    assert "failed   lowering_doubled" in done.stdout


@pytest.mark.slow
def test_a_device_is_found_by_the_embedded_server(installed):
    source = """
        from accelerator_server import SimulatedDevice
        from delegate import DeviceError

        @extend.provides_device("hot")
        class Hot(SimulatedDevice):
            def execute(self, handle, inputs, **options):
                raise DeviceError("OP_FAILED", "too hot")
        """
    done = installed(source, "run m.tflite --device hot --on-error raise")
    assert (done.returncode, "too hot" in done.stderr) == (3, True)


def test_the_example_is_short():
    files = [p for kind in ("py", "toml") for p in ROOT.glob(f"examples/extension/**/*.{kind}")]
    assert 0 < sum(len(path.read_text().splitlines()) for path in files) < 150


@pytest.mark.slow
def test_devices_lists_an_extensions_devices_even_if_one_cannot_be_opened(installed):
    source = """
        from accelerator_server import SimulatedDevice

        extend.provides_device("acme")(SimulatedDevice)

        @extend.provides_device("unplugged")
        def unplugged():
            raise OSError("there is no board")
    """
    done = installed(source, "devices")
    rows = dict(line.split(None, 1) for line in done.stdout.splitlines())
    assert rows["acme"] == rows["reference"]
    assert "there is no board" in rows["unplugged"]
