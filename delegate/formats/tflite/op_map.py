"""The op map that travels in an exported file: the original nodes behind each of its operators.

It is JSON in the metadata entry "npu-delegate op map". It has `format_version` 1, the original
`nodes`, and for each of `subgraphs` a list with each operator's `nodes`, its first `output` and, if
it was `inserted`, why. A map that no longer fits the file's operators is ignored.

Vela copies metadata into the compiled file, so we take the map out before any compiler sees it. In
a file that was fitted to a flash budget, the map is instead "npu-delegate op map.json" in the zip
archive at the file's end, which Vela's own command drops too.
"""

import io
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from delegate.formats.tflite.editing import without_metadata
from delegate.formats.tflite.schema import Table
from delegate.graph.graph import OriginalNode

NAME = b"npu-delegate op map"
"""That of its entry in the file's metadata."""
ATTACHED_NAME = f"{NAME.decode()}.json"


class MappedOperator(msgspec.Struct, omit_defaults=True):
    output: int
    """Its first output tensor, by which we see whether another tool has rewritten the graph."""
    nodes: list[int]
    inserted: str | None = None


class OpMap(msgspec.Struct):
    format_version: int
    nodes: list[OriginalNode]
    subgraphs: list[list[MappedOperator]]


def first_output(operator: Table) -> int:
    return -1 if operator.outputs is None or not len(operator.outputs) else int(operator.outputs[0])


def read_originals(
    model: Table, content: bytes
) -> Sequence[Sequence[tuple[OriginalNode, ...]]] | None:
    """By subgraph and operator. None if there is no map, or none that we know to fit the file."""
    for text in _stored_maps(model, content):
        with suppress(msgspec.MsgspecError, LookupError, TypeError, ValueError, RecursionError):
            found = msgspec.json.decode(text, type=OpMap)
            outputs = [
                [first_output(o) for o in graph.operators or ()] for graph in model.subgraphs
            ]
            mapped = [[operator.output for operator in graph] for graph in found.subgraphs]
            if found.format_version == 1 and mapped == outputs:
                nodes = {node.id: node for node in found.nodes}
                return [[tuple(nodes[i] for i in o.nodes) for o in g] for g in found.subgraphs]
    return None


def _stored_maps(model: Table, content: bytes) -> Iterator[bytes]:
    for entry in (entry for entry in model.metadata or () if entry.name == NAME):
        with suppress(IndexError, TypeError):
            if (data := model.buffers[entry.buffer].data) is not None:
                yield data.tobytes()
    damage = zipfile.BadZipFile, KeyError, ValueError, OSError, EOFError, RuntimeError
    with suppress(*damage), zipfile.ZipFile(io.BytesIO(content)) as archive:
        member = archive.getinfo(ATTACHED_NAME)
        if member.compress_type == zipfile.ZIP_STORED:
            yield archive.read(member)


def without_op_map(content: bytes) -> bytes:
    """The map would take flash, and put the names of the model's source in the firmware."""
    return without_metadata(content, NAME)[0] if NAME in content else content


def attach_op_map(file: io.BytesIO, text: bytes) -> None:
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(zipfile.ZipInfo(ATTACHED_NAME), text)
