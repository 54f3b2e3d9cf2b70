"""How a fitted model's images were scaled in calibration, which later commands then do too.

It is JSON in the metadata entry "npu-delegate pixel scaling", with `format_version` 1 and lists
`mean` and `std`. An entry that cannot be read is an error, since a guess would change results.
"""

from typing import Annotated, Literal

import msgspec

from delegate.formats.tflite.metadata import encoded, read_entry
from delegate.formats.tflite.schema import Table
from delegate.graph.graph import PixelScaling
from delegate.ir.tensors import Array

NAME = b"npu-delegate pixel scaling"
_CHANNELS = msgspec.Meta(min_length=1, max_length=4)


class StoredScaling(msgspec.Struct):
    format_version: Literal[1]
    mean: Annotated[tuple[float, ...], _CHANNELS]
    std: Annotated[tuple[Annotated[float, msgspec.Meta(gt=0)], ...], _CHANNELS]


def metadata_for(scaling: PixelScaling) -> dict[bytes, Array]:
    return {NAME: encoded(StoredScaling(1, *scaling))}


def read_scaling(model: Table) -> PixelScaling | None:
    stored = read_entry(model, NAME, StoredScaling)
    return PixelScaling(stored.mean, stored.std) if stored else None
