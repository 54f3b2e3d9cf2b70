"""Which inputs and outputs of a written file have their channels last, unlike the original's.

It is JSON in the metadata entry "npu-delegate channels last", with `format_version` 1 and lists
`inputs` and `outputs` of positions in the main graph. In each of those, the original's second axis
is now the last. An entry that cannot be read is an error, since a guess would change results.
"""

from typing import Annotated, Literal

import msgspec

from delegate.formats.tflite.metadata import encoded, read_entry
from delegate.formats.tflite.schema import Table
from delegate.graph.graph import ChannelsLast
from delegate.ir.tensors import Array

NAME = b"npu-delegate channels last"
_Positions = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]


class StoredLayout(msgspec.Struct):
    format_version: Literal[1]
    inputs: _Positions
    outputs: _Positions


def metadata_for(moved: ChannelsLast) -> dict[bytes, Array]:
    stored = StoredLayout(1, moved.inputs, moved.outputs)
    return {NAME: encoded(stored)}


def read_channels_last(model: Table) -> ChannelsLast:
    stored = read_entry(model, NAME, StoredLayout)
    return ChannelsLast(stored.inputs, stored.outputs) if stored else ChannelsLast()
