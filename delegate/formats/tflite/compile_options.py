"""The compiler's options with which a fitted model meets its SRAM budget.

It is JSON in the metadata entry "npu-delegate compile options", with `format_version` 1,
`sram_bytes` (or null) and `least_sram`. `compile`, `check` and `estimate` use them unless they are
given a size of their own. An entry that cannot be read is an error. `export`, and another `fit`,
leave it out.
"""

from typing import Annotated, Literal

import msgspec

from delegate.formats.tflite.metadata import encoded, read_entry
from delegate.formats.tflite.schema import Table
from delegate.graph.graph import SramChoice
from delegate.ir.tensors import Array

NAME = b"npu-delegate compile options"


class _StoredOptions(msgspec.Struct):
    format_version: Literal[1]
    sram_bytes: Annotated[int, msgspec.Meta(gt=0, lt=2**48)] | None
    least_sram: bool


def metadata_for(sram_bytes: int | None, least_sram: bool) -> dict[bytes, Array]:
    return {NAME: encoded(_StoredOptions(1, sram_bytes, least_sram))}


def read_compile_options(model: Table) -> SramChoice:
    stored = read_entry(model, NAME, _StoredOptions)
    return SramChoice(stored.sram_bytes, stored.least_sram) if stored else SramChoice()
