"""Every code block in the README and the docs is run, or is quoted from code that is."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from accelerator_server import Accelerator, SimulatedDevice
from accelerator_server.faults.data import load_faults
from accelerator_server.testing.fixture import unfired_faults
from delegate import Delegate, Session, reports
from delegate.testing import ModelBuilder
from tests.integration.surface import flags_by_command
from tests.integration.test_docs import PAGES
from tests.support.data import ROOT, model_file

NOT_RUN = {
    "make demo  ": "it builds an environment and runs these tests; test_project.py runs the demo",
    "import timm\n": "it needs PyTorch; tests/pytorch runs it",
    "accelerator-server --device litert": "it needs a vendor's library; its tests build one",
    "$ openssl rand": "it listens beyond loopback; test_access.py covers TLS and tokens",
    "delegate shrink": "it needs the reader's own faulty device; see test_shrink.py",
    "delegate probe": "it needs the reader's own device; see test_probe.py",
    "accelerator-server --listen 127.0.0.1:50051": "it takes fixed ports; see test_balancer.py",
    "file ─read─▶": "it is a diagram",
}
"""Reasons, by how a block begins. The flags in these blocks are still checked."""

PUBLIC_FILES = {
    "conformer_float.tflite": "tflite",
    "tflm_dtln_int8.tflite": "tflite",
    "mobilenet_v2_224_int8.tflite": "tflite",
    "cat.bmp": "inputs",
    "imagenet_labels.txt": "inputs",
}
X = np.zeros((1, 4, 4, 3), np.int8)
TEST_PRELUDE = f"""
import numpy as np, pytest
from delegate import Delegate, Session
x = np.zeros({X.shape}, np.int8)
pytestmark = pytest.mark.filterwarnings("ignore::delegate.FallbackWarning")
"""


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str

    @property
    def kind(self):
        # tests/pytorch runs the tutorial.
        if self.text.startswith(tuple(NOT_RUN)) or self.place.startswith("tutorial.md"):
            return "not run"
        if self.language == "python" and "def test_" in self.text:
            return "tests"
        if (
            self.language == "json"
            or self.text.startswith("[project.")
            or (
                self.language == "python"
                and self.text.startswith(("@", "class Snake", "CONVERTERS"))
            )
        ):
            return "quotation"
        if self.language == "text" and "never fired" in self.text:
            return "unfired"
        return {"python": "python", "toml": "toml", "sh": "shell", "console": "shell"}.get(
            self.language
        )

    @property
    def lines(self):
        """What is typed, as lists of words."""
        text = self.text.replace("\\\n", "")
        typed = re.findall(r"(?m)^\$ (.+)" if self.language == "console" else r".+", text)
        return [shlex.split(line, comments=True) for line in typed]

    @property
    def commands(self):
        if self.language not in ("sh", "console"):
            return []
        return [words for words in self.lines if words[0] in ("delegate", "accelerator-server")]


BLOCKS = [
    Block(f"{page.name}:{found.string.count(chr(10), 0, found.start()) + 1}", *found.groups())
    for page in PAGES
    for found in re.finditer(r"(?ms)^ *```(\w*)\n(.*?)^ *```$", page.read_text())
]


def each(blocks):
    return pytest.mark.parametrize("block", blocks, ids=[block.place for block in blocks])


def of_kind(kind):
    return [block for block in BLOCKS if block.kind == kind]


def public_files(block):
    return [name for name in PUBLIC_FILES if name in block.text]


def classifier(stride=1):
    """Thirteen nodes in int8, of which an integer chip refuses the last."""
    b = ModelBuilder()
    y = b.input("image", X.shape, "int8", scale=1 / 128)
    filters, bias = np.ones((8, 3, 3, 3), np.int8), np.zeros(8, np.int32)
    constants = b.constant(filters, scale=1 / 64), b.constant(bias, scale=1 / 8192)
    y = b.op("CONV_2D", y, *constants, stride=stride, padding="SAME", scale=1 / 128)
    for _ in range(9):
        y = b.op("MAX_POOL_2D", y, size=2, stride=1, padding="SAME")
    weights = b.constant(np.eye(8, dtype=np.int8), scale=1 / 64)
    y = b.op("FULLY_CONNECTED", b.op("MEAN", y, [1, 2]), weights, constants[1], name="head")
    return b.build(b.op("DEQUANTIZE", y))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the pages take the reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    for name in ("model.tflite", "detector.tflite"):
        (folder / name).write_bytes(classifier())
    runpy.run_path(ROOT / "examples" / "classify_shapes.py")["main"](folder)
    (folder / "strided.tflite").write_bytes(classifier(stride=5))
    b = ModelBuilder()
    scaled = b.custom("Scale", [b.input("x", [2]), 2.0], [b.tensor([2])])
    (folder / "custom.tflite").write_bytes(b.build(*scaled))
    (folder / "model.nnef").mkdir()
    (folder / "model.nnef" / "graph.nnef").write_text(
        "version 1.0; graph g(x) -> (y) { x = external(shape = [1, 4]); y = relu(x); }"
    )
    Path(shutil.make_archive(folder / "archive", "gztar", folder / "model.nnef")).rename(
        folder / "model.nnef.tgz"
    )
    (folder / "photos").mkdir()
    Image.new("RGB", (6, 6), "teal").save(folder / "photos" / "1.png")
    (profile,) = (block for block in of_kind("toml") if 'name = "my-npu"' in block.text)
    (folder / "my-npu.toml").write_text(profile.text)
    with Delegate(SimulatedDevice("ethos-u55")) as npu:
        reports.check(folder / "model.tflite", npu, expect=folder / "plan.json", update=True)
    return folder


@pytest.fixture
def folder(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "reader"))
    return Path.cwd()


def test_every_block_is_accounted_for():
    assert 2 * len(BLOCKS) == sum(page.read_text().count("```") for page in PAGES)
    assert [block.place for block in of_kind(None)] == []
    assert [s for s in NOT_RUN if sum(block.text.startswith(s) for block in BLOCKS) != 1] == []


@pytest.mark.slow
@each(of_kind("python"))
def test_python(block, folder, address):
    (folder / "block.py").write_text(block.text)
    with Delegate(address, on_error="raise") as npu, Session("model.tflite", npu) as session:
        names = {"Delegate": Delegate, "Session": Session, "npu": npu, "session": session}
        runpy.run_path("block.py", names | dict.fromkeys(["x", "first_inputs", "second_inputs"], X))


@pytest.mark.slow
def test_the_tests(folder):
    for number, block in enumerate(of_kind("tests")):
        (folder / f"test_{number}.py").write_text(TEST_PRELUDE + block.text)
    command = [sys.executable, "-m", "pytest", "-q", "-Werror", "-p", "accelerator"]
    alone = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the others are slow to load
    done = subprocess.run(command, env=alone, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


@each(of_kind("toml"))
def test_toml(block, tmp_path):
    (path := tmp_path / "block.toml").write_text(block.text)
    if faults := block.text.count("[[fault]]"):
        assert len(load_faults(path)) == faults
    else:
        assert SimulatedDevice(path).info().limits


@pytest.mark.slow
@each(of_kind("shell"))
def test_shell(block, folder, cli):
    for name in public_files(block):
        (folder / name).symlink_to(model_file(f"{PUBLIC_FILES[name]}/{name}"))
    assert block.commands == block.lines
    printed = set()
    for program, *words in block.commands:
        if program == "accelerator-server":
            start_and_stop(words)
            continue
        status, out, err = cli(*words)
        assert status == 0, out + err
        printed |= {" ".join(line.split()) for line in out.splitlines()}
    if block.language == "console":
        shown = [" ".join(line.split()) for line in block.text.splitlines() if line[:2] != "$ "]
        assert [line for line in shown if line not in {*printed, "..."}] == []


def start_and_stop(arguments):
    command = [sys.executable, "-m", "accelerator_server", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline().startswith("listening on grpc://127.0.0.1:")
        finally:
            server.kill()


def test_every_flag_exists():
    known = flags_by_command()
    for block in BLOCKS:
        for words in block.commands:
            flags = known.get(" ".join(words[:2])) or known["accelerator-server"]
            assert words[0] == "accelerator-server" or " ".join(words[:2]) in known, block.place
            assert set(re.findall(r"--[\w-]+", " ".join(words))) <= set(flags), block.place


@cache
def sources():
    paths = [
        *ROOT.glob("examples/**/*.py"),
        *ROOT.glob("examples/*/*.toml"),
        *ROOT.glob("tests/*/samples/*.json"),
    ]
    return [path.read_text() for path in paths]


@each(of_kind("quotation"))
def test_quotation(block):
    assert any(block.text in source for source in sources())


@each(of_kind("unfired"))
def test_the_report_of_an_unfired_fault(block):
    with Accelerator() as accelerator, Delegate(accelerator.address) as npu:
        accelerator.fail("execute", call=2)
        Session(classifier(), npu).run(X)
        assert block.text.strip() in unfired_faults(accelerator)
