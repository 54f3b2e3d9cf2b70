"""The tutorial, from its second block to its last, as it is written."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from delegate import evaluate
from tests.integration.test_code_blocks import BLOCKS
from tests.support.data import data_file
from tests.support.hub import hub_file
from tests.support.vela import compile_all


@pytest.mark.timeout(600)
def test_it_ends_in_firmware_that_fits_the_board(cli, tmp_path, monkeypatch):
    hub_file("timm/mobilenetv3_small_100.lamb_in1k", "model.safetensors")
    monkeypatch.chdir(tmp_path)
    for folder, source in (("photos", "calibration"), ("others", "test")):
        Path(folder).mkdir()
        for picture in sorted(data_file(f"data/imagenet/{source}").iterdir())[:50]:
            Path(folder, picture.name).symlink_to(picture)
    _, export, *consoles = (block for block in BLOCKS if block.place.startswith("tutorial.md"))
    Path("export.py").write_text(export.text)
    runpy.run_path("export.py")
    for block in consoles:
        ((_, *words),) = block.commands
        status, out, err = cli(*words)
        assert status == 0, out + err
        shown = block.text.replace("\\\n", "").splitlines()[1:]
        assert set(shown) - {"..."} <= set(out.splitlines())

    manifest = json.loads(Path("firmware/manifest.json").read_text())
    content = Path("mobilenet.tflite").read_bytes()
    (compiled,) = compile_all(sys.executable, [content], "ethos-u55-128", *manifest["options"])
    assert not compiled.cpu_ops
    assert len(compiled.content) <= 2 * 2**20
    assert compiled.sram_bytes < manifest["arena_bytes"] <= 2**20
    scores = evaluate("mobilenet.tflite", data="others", against="mobilenet.onnx")
    assert scores.against.agreement >= 0.9
    subprocess.run(["gcc", "-std=c99", "-Wall", "-Werror", "-c", "firmware/net.c"], check=True)
