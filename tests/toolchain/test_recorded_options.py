"""The compiler's options that a file records, and the arena that a compiler reports."""

import pytest

import delegate
from delegate import ModelError
from delegate.formats.tflite import compile_options
from delegate.formats.tflite.flatbuffer import pack, unpack
from delegate.formats.tflite.schema import schema
from delegate.reports import estimate
from delegate.session.delegate import target_of
from tests.support.exported import exported
from tests.toolchain.samples import convolutions

MODEL = convolutions(count=3, side=48)


def recording(entries, content=MODEL):
    model = unpack(content)
    for name, data in entries.items():
        model.buffers.append(schema.BufferT(data))
        model.metadata = [*(model.metadata or ()), schema.MetadataT(name, len(model.buffers) - 1)]
    return pack(model)


def test_recorded_options_are_the_default_and_a_size_replaces_them_all(u55):
    plain = estimate(MODEL, u55)
    model = recording(compile_options.metadata_for(None, least_sram=True))
    assert estimate(model, u55).sram_bytes == plain.min_sram_bytes < plain.sram_bytes
    assert estimate(model, u55, sram=2**20).sram_bytes == plain.sram_bytes
    limit = plain.sram_bytes - 1
    model = recording(compile_options.metadata_for(limit, least_sram=False))
    assert estimate(model, u55).sram_bytes <= limit


def test_a_file_that_is_written_again_has_none():
    model = recording(compile_options.metadata_for(4096, least_sram=False))
    names = [entry.name for entry in unpack(exported(model)).metadata]
    assert compile_options.NAME not in names


@pytest.mark.parametrize("size", [0, -1, 2**60])
def test_a_damaged_entry_is_an_error(size):
    with pytest.raises(ModelError, match=r"compile options.*damaged"):
        delegate.load(recording(compile_options.metadata_for(size, least_sram=False)))


def test_the_arena_crosses_the_wire_with_the_figures_alone(u55, micro):
    vela = target_of(u55).device.compile(MODEL, figures_only=True)
    assert vela.sram_bytes < vela.arena_bytes < vela.sram_bytes + 1024
    measured = target_of(micro).device.compile(MODEL, figures_only=True)
    assert measured.arena_bytes == measured.sram_bytes > 0
