"""Exports a model as ONNX, holds the file to the checker, and runs it in ONNX Runtime."""

import tempfile
from pathlib import Path

import onnx

from delegate import export
from tests.support.onnx_models import runtime


def exported_onnx(model, *arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        content = export(model, Path(folder, "m.onnx"), *arguments, **options).path.read_bytes()
    onnx.checker.check_model(content, full_check=True)
    return content


def run_in_order(content, inputs):
    session = runtime(content)
    names = [info.name for info in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def node_types(content):
    return [node.op_type for node in onnx.load_from_string(content).graph.node]
