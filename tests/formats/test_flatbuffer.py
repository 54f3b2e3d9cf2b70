"""Our reader and writer of TFLite's flatbuffer, against the code that flatc made for LiteRT."""

import json
from importlib.metadata import version

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as generated

from delegate.formats.tflite.flatbuffer import pack, start_of, unpack
from delegate.formats.tflite.schema import TABLES, schema
from tools.tflite_schema import TARGET, layout

NEWEST_LITERT = "2.4.1"


def plain(value):
    if isinstance(value, list | np.ndarray):
        return [plain(each) for each in value]
    if hasattr(value, "__dict__"):
        return type(value).__name__, {key: plain(field) for key, field in vars(value).items()}
    return value.encode() if isinstance(value, str) else value


def filled(name, rng):
    """A table of the generated code with a random value in every field."""
    table = getattr(generated, f"{name}T")()
    for field in TABLES[name].layout:
        kind, element = field.kind, field.kind.strip("[]")
        if hasattr(schema, kind):
            number, member = rng.choice(list(enumerate(vars(getattr(schema, kind))))[1:])
            setattr(table, f"{field.name}Type", int(number))
            value = filled(member, rng)
        elif element in TABLES:
            value = filled(kind, rng) if kind == element else [filled(element, rng)] * 2
        elif kind == "string":
            value = f"é{rng.integers(99)}"
        else:
            value = rng.integers(0, 99, 3).astype(element)
            value = value[0].item() if kind == element else value
        setattr(table, field.name, value)
    return table


newest_litert = pytest.mark.skipif(
    version("ai-edge-litert") != NEWEST_LITERT, reason="the layout is that of the newest LiteRT"
)


@newest_litert
def test_the_committed_layout_equals_a_regeneration():
    assert json.loads(TARGET.read_text()) == layout(), "run `make generated`"


@newest_litert
@pytest.mark.parametrize("seed", range(25))
def test_every_field_is_read_and_written_as_the_generated_code_does(seed):
    model = filled("Model", np.random.default_rng(seed))
    model.version = 3
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    ours = unpack(bytes(builder.Output()))
    assert plain(ours) == plain(model)
    assert plain(generated.ModelT.InitFromPackedBuf(pack(ours))) == plain(model)


def test_buffers_are_aligned():
    buffers = [schema.BufferT(np.arange(size, dtype=np.uint8)) for size in (1, 7, 18, 33)]
    content = pack(schema.ModelT(3, buffers=buffers))
    starts = [start_of(content, buffer, "data") for buffer in unpack(content).buffers]
    assert [start % 16 for start in starts] == [0] * 4
    assert content[starts[1] : starts[1] + 7] == bytes(range(7))
