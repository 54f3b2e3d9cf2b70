"""Our own JSON entries in an ONNX file's `metadata_props`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal, TypeVar

import msgspec
from onnx import GraphProto, ModelProto

from delegate.errors import ModelError
from delegate.formats.tflite import channels_last, op_map, pixel_scaling
from delegate.graph.graph import ChannelsLast, Model, OriginalNode, PixelScaling

_Entry = TypeVar("_Entry", bound=msgspec.Struct)


class _OpMapByOutput(msgspec.Struct):
    format_version: Literal[1]
    nodes: list[OriginalNode]
    outputs: dict[str, list[int]]
    """By the name of each node's first output, the ids of its originals."""


def metadata_of(model: Model, originals: Mapping[str, Sequence[OriginalNode]]) -> dict[str, str]:
    """`originals` go by the name of each written node's first output."""
    nodes = {node.id: node for each in originals.values() for node in each}
    ids = {name: [node.id for node in each] for name, each in originals.items()}
    entries: dict[bytes, msgspec.Struct] = {
        op_map.NAME: _OpMapByOutput(1, [nodes[i] for i in sorted(nodes)], ids)
    }
    if model.pixel_scaling:
        entries[pixel_scaling.NAME] = pixel_scaling.StoredScaling(1, *model.pixel_scaling)
    if (moved := model.channels_last) != ChannelsLast():
        entries[channels_last.NAME] = channels_last.StoredLayout(1, moved.inputs, moved.outputs)
    return {name.decode(): msgspec.json.encode(entry).decode() for name, entry in entries.items()}


def read_scaling(proto: ModelProto) -> PixelScaling | None:
    stored = _read_entry(proto, pixel_scaling.NAME, pixel_scaling.StoredScaling)
    return PixelScaling(stored.mean, stored.std) if stored else None


def read_channels_last(proto: ModelProto) -> ChannelsLast:
    stored = _read_entry(proto, channels_last.NAME, channels_last.StoredLayout)
    return ChannelsLast(stored.inputs, stored.outputs) if stored else ChannelsLast()


def read_originals(proto: ModelProto) -> dict[str, tuple[OriginalNode, ...]]:
    """By the name of each node's first output. Empty unless there is a map that fits the file."""
    with suppress(ModelError, KeyError):
        found = _read_entry(proto, op_map.NAME, _OpMapByOutput)
        if found and found.outputs.keys() == set(_first_outputs(proto.graph)):
            nodes = {node.id: node for node in found.nodes}
            return {name: tuple(nodes[i] for i in ids) for name, ids in found.outputs.items()}
    return {}


def _first_outputs(graph: GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from node.output[:1]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _first_outputs(attribute.g)


def _read_entry(proto: ModelProto, name: bytes, kind: type[_Entry]) -> _Entry | None:
    entry = next((each for each in proto.metadata_props if each.key == name.decode()), None)
    if entry is None:
        return None
    try:
        return msgspec.json.decode(entry.value, type=kind)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        raise ModelError(f"its metadata {name.decode()!r} is damaged, or too new") from None
