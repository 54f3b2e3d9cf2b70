"""Whatever is wrong with a model's file, the error is one of ours."""

import os
from collections import Counter

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from delegate import DelegateError, ModelError, Session, formats
from delegate.formats import load_model
from delegate.session.samples import random_inputs
from delegate.session.session import engine_of
from delegate.testing import ModelBuilder
from tests.support.rewrites import edited


def classifier():
    builder = ModelBuilder()
    x = builder.input("x", [None, 4, 4, 1], "int8", scale=0.5)
    weights = builder.constant(np.ones((2, 2, 2, 1), np.int8), scale=[0.5, 0.25])
    bias = builder.constant([1, 2], scale=[0.25, 0.125])
    x = builder.op("CONV_2D", x, weights, bias, scale=1.0)
    x = builder.op("RESHAPE", builder.op("MAX_POOL_2D", x, size=2, stride=2), [-1, 8])
    x = builder.op("DEQUANTIZE", x, dtype="float32")
    x = builder.op("FULLY_CONNECTED", x, np.ones((2, 8), np.float32), None)
    builder.output(builder.op("SOFTMAX", x))
    builder.signature("main")
    return builder.build()


MODEL = classifier()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot read it: No such file"),
        (b"", "empty"),
        (MODEL[:7], "not a TFLite model"),
        (MODEL[:8], "cut short"),
        (MODEL[: len(MODEL) // 2], "cut short"),
        (b"just some text", "not a TFLite model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"\x1f\x8b\x08\0", "gzip"),
        (b"PK\x03\x04", "zip archive"),
        (edited(MODEL, lambda model: setattr(model, "version", 2)), "schema version is 2"),
        (edited(MODEL, lambda model: model.subgraphs.clear()), "no graph"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_file_and_the_cause(tmp_path, content, words):
    path = tmp_path / "model.tflite"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelError, match=words) as caught:
        Session(path)
    assert str(caught.value).startswith(f"{path}: ")


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for source in (tmp_path, tmp_path / "pipe", "a\0b", "a" * 5000, "", None, 3):
        with pytest.raises(ModelError, match=r"not a file|cannot read it|a path or the bytes"):
            Session(source)


def test_a_file_above_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 100)
    (tmp_path / "model").write_bytes(MODEL)
    with pytest.raises(ModelError, match="above the limit of 100"):
        Session(tmp_path / "model")


def test_every_truncation_that_loses_data_is_refused():
    for size in range(len(MODEL.rstrip(b"\0"))):
        with pytest.raises(ModelError):
            load_model(MODEL[:size])


@pytest.mark.slow
def test_mutations_run_or_raise_our_errors():
    rng, outcomes = np.random.default_rng(0), Counter()
    for _ in range(600):
        content = np.frombuffer(MODEL, np.uint8).copy()
        places = rng.integers(len(MODEL), size=rng.integers(1, 4))
        content[places] = rng.choice([0, 1, 2, 3, 9, 127, 128, 255], len(places))
        try:
            session = Session(content.tobytes())
            shapes = [[e for e in info.shape if isinstance(e, int)] for info in session.inputs]
            if all(np.prod(shape, dtype=float) < 1e5 for shape in shapes):
                session.run(random_inputs(engine_of(session).planning, 0))
                outcomes["ran"] += 1
        except DelegateError as error:
            outcomes[type(error).__name__] += 1
    assert min(outcomes["ran"], outcomes["ModelError"]) > 50


class Shared:
    """A table that is written once, however often a file lists it."""

    def __init__(self, table):
        self.table, self.offset = table, None

    def Pack(self, builder):
        self.offset = self.offset or self.table.Pack(builder)
        return self.offset


def repeat_signatures(model):
    (signature,) = model.signatureDefs
    signature.outputs = [Shared(signature.outputs[0])] * 500
    model.signatureDefs = [Shared(signature)] * 500


def repeat_operators(model):
    model.subgraphs[0].operators = [Shared(schema.OperatorT(0, [0] * 2000, []))] * 2000


def repeat_scales(model):
    tensors = model.subgraphs[0].tensors
    scales = schema.QuantizationParametersT(scale=[1.0] * 2000)
    tensors += [Shared(schema.TensorT([2000], schema.TensorType.INT8, quantization=scales))] * 2000


@pytest.mark.parametrize("edit", [repeat_signatures, repeat_operators, repeat_scales])
def test_a_small_file_cannot_unpack_to_a_vast_model(edit):
    with pytest.raises(ModelError, match="cut short or damaged"):
        load_model(edited(MODEL, edit))
