"""The op map that travels in an exported file: the original nodes behind each of its operators.

It is JSON in the metadata entry "npu-delegate op map". It has `format_version` 1, the original
`nodes`, and for each of `subgraphs` a list with each operator's `nodes`, its first `output` and, if
it was `inserted`, why. A map that no longer fits the file's operators is ignored.
"""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from delegate.formats.tflite.schema import Table
from delegate.graph.graph import OriginalNode

NAME = b"npu-delegate op map"
"""That of its entry in the file's metadata."""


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


def read_originals(model: Table) -> Sequence[Sequence[tuple[OriginalNode, ...]]] | None:
    """By subgraph and operator. None if there is no map, or none that we know to fit the file."""
    for entry in (entry for entry in model.metadata or () if entry.name == NAME):
        with suppress(msgspec.MsgspecError, LookupError, TypeError, ValueError, RecursionError):
            found = msgspec.json.decode(model.buffers[entry.buffer].data.tobytes(), type=OpMap)
            outputs = [
                [first_output(o) for o in graph.operators or ()] for graph in model.subgraphs
            ]
            mapped = [[operator.output for operator in graph] for graph in found.subgraphs]
            if found.format_version == 1 and mapped == outputs:
                nodes = {node.id: node for node in found.nodes}
                return [[tuple(nodes[i] for i in o.nodes) for o in g] for g in found.subgraphs]
    return None
