"""Exports a model, and runs the file in LiteRT."""

import tempfile
from pathlib import Path

from delegate import export
from delegate.formats.tflite.flatbuffer import unpack
from delegate.formats.tflite.schema import OPERATORS


def exported(model, *arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        return export(model, Path(folder, "m.tflite"), *arguments, **options).path.read_bytes()


def operators(content, subgraph=0):
    model = unpack(content)
    codes = [OPERATORS[code.builtinCode] for code in model.operatorCodes]
    return [codes[operator.opcodeIndex] for operator in model.subgraphs[subgraph].operators]
