"""What works without the extras, and what the error says when one is needed."""

import os
import subprocess
import sys

import pytest
from onnx import parser

from delegate.testing import ModelBuilder

OPTIONAL = [
    *("ai_edge_litert", "cffi", "onnx", "onnxruntime", "onnxruntime_qnn", "nnef"),
    *("jinja2", "fast_sugiyama", "numba", "prometheus_client", "tflite_micro"),
]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Runs Python, and the servers that it starts, as if no extra were installed."""
    folder = tmp_path_factory.mktemp("bare")
    for name in OPTIONAL:
        (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    b = ModelBuilder()
    (folder / "m.tflite").write_bytes(b.build(b.op("RELU", b.input("x", [4]))))
    text = '<ir_version: 8, opset_import: ["": 18]> g (float[4] x) => (float[4] y) { y = Relu(x) }'
    (folder / "m.onnx").write_bytes(parser.parse_model(text).SerializeToString())
    (folder / "graph.nnef").write_text("version 1.0;")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}

    def run(line):
        command = [sys.executable, "-m", *line.split()]
        return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)

    return run


def test_a_model_runs_through_grpc(bare):
    done = bare("delegate run m.tflite --device reference --require-full --on-error raise")
    assert done.returncode == 0, done.stderr
    assert "1 on reference" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "line"),
    [
        ("onnx", "delegate run m.onnx --device cpu"),
        ("nnef", "delegate run graph.nnef --device cpu"),
        ("html", "delegate explain m.tflite --device cpu --html m.html"),
        ("litert", "delegate compare m.tflite --device cpu --against litert"),
        ("tflite-micro", "delegate explain m.tflite --device tflite-micro"),
        ("onnxruntime", "delegate explain m.tflite --device onnxruntime"),
        ("qnn", "delegate explain m.tflite --device hexagon-v75"),
        ("metrics", "accelerator_server --listen 127.0.0.1:0 --metrics 127.0.0.1:0"),
    ],
)
def test_the_error_names_the_extra(bare, extra, line):
    done = bare(line)
    assert done.returncode == 2
    assert f"pip install 'npu-delegate[{extra}]'" in done.stderr
    assert "Traceback" not in done.stderr
