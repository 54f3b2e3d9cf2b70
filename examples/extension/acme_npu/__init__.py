"""Adds the snake activation, a chip that has it, and a model format."""

import json
import struct
from pathlib import Path

import numpy as np

from delegate import ModelError, extend
from delegate.extend import Builder, Signatures, Source, Value, ops


class Snake(extend.Elementwise, name="SNAKE"):
    """x + sin(alpha * x)^2 / alpha"""

    signatures = Signatures("T -> T", T="float32")
    alpha: float = 1.0

    def compute(self, x):
        return x + np.sin(self.alpha * x) ** 2 / self.alpha


@extend.converts_tflite("AcmeSnake")
def from_tflite(source: Source) -> Snake:
    if len(source.options) != 4:
        raise ModelError("its options must be one float32")
    return Snake(alpha=struct.unpack("<f", source.options)[0])


@extend.converts_onnx("Snake", domain="com.acme")
def from_onnx(emit: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return emit(Snake(alpha=alpha), x)


@extend.lowers(Snake)
def snake_by_sine(emit: Builder, x: Value) -> Value:
    wave = emit(ops.Sin(), x * emit.source.alpha)
    return x + wave * wave / emit.source.alpha


CONVERTERS = {"scale": lambda emit, x, w: x * w, "sine": lambda emit, x: emit(ops.Sin(), x)}


@extend.reads_format("AcmeNet", recognizes=lambda start: start[:4] == b"ACME", suffixes=[".acme"])
def read_acme(content: bytes, graph: extend.GraphBuilder) -> None:
    net = json.loads(content[4:])
    graph.input("x", ["batch", net["width"]], "float32")
    for name, values in net["weights"].items():
        graph.constant(name, np.float32(values))
    for op, inputs, output in net["layers"]:
        graph.node(op, CONVERTERS.get(op), inputs, [output])
    graph.output("y")


extend.add_profile(Path(__file__).with_name("acme.toml"))
