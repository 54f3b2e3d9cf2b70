"""Turns a TFLite file into a Model: its subgraphs and its signatures."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from delegate.errors import ModelError
from delegate.formats.tflite.channels_last import read_channels_last
from delegate.formats.tflite.compile_options import read_compile_options
from delegate.formats.tflite.flatbuffer import unpack
from delegate.formats.tflite.op_map import read_originals
from delegate.formats.tflite.pixel_scaling import read_scaling
from delegate.formats.tflite.schema import OPERATORS, Table
from delegate.formats.tflite.subgraph import Code, TfliteFile, import_subgraph
from delegate.formats.tflite.tensors import TensorReader, text
from delegate.graph.graph import Graph, Model, Signature
from delegate.graph.host.custom import CustomOps
from delegate.text import quoted

MAX_NESTING = 16


def import_tflite(content: bytes, name: str, custom_ops: CustomOps) -> Model:
    model = unpack(content)
    if not model.subgraphs:
        raise ModelError("it holds no graph")
    subgraphs = _Subgraphs(model, content, custom_ops)
    graphs = tuple(map(subgraphs.get, range(len(model.subgraphs))))
    subgraphs.close()
    signatures = {text(s.signatureKey): _signature(s, graphs) for s in model.signatureDefs or []}
    return Model(
        name,
        graphs,
        signatures,
        op_names=frozenset(OPERATORS.values()),
        tflite=content,
        pixel_scaling=read_scaling(model),
        channels_last=read_channels_last(model),
        compile_options=read_compile_options(model),
    )


class _Subgraphs:
    """Imports each subgraph once, when it is first asked for."""

    def __init__(self, model: Table, content: bytes, custom_ops: CustomOps) -> None:
        self._tables = model.subgraphs
        self._first_ids = [0, *accumulate(len(table.operators or []) for table in self._tables)]
        codes = [Code(code) for code in model.operatorCodes or []]
        entries = frozenset({0, *(s.subgraphIndex for s in model.signatureDefs or [])})
        reader = TensorReader(model, content)
        self._file = TfliteFile(content, codes, reader, self.get, custom_ops, entries)
        self._originals = read_originals(model, content)
        self._graphs: dict[int, Graph] = {}
        self._depths: dict[int, int] = {}  # how many levels of calls lie below each graph
        self._callers: list[int] = []

    def get(self, index: int) -> Graph:
        if not 0 <= index < len(self._tables):
            raise ModelError(f"subgraph {index} does not exist")
        if index in self._callers:
            raise ModelError(f"subgraph {index} calls itself, which is not supported")
        if len(self._callers) + self._depths.setdefault(index, 0) > MAX_NESTING:
            raise ModelError(f"subgraphs are nested more than {MAX_NESTING} deep")
        if index not in self._graphs:
            self._callers.append(index)
            table, first_id = self._tables[index], self._first_ids[index]
            graph = import_subgraph(table, index, first_id, self._file)
            if self._originals:
                pairs = zip(graph.nodes, self._originals[index], strict=True)
                graph = replace(
                    graph, nodes=tuple(node.with_originals(each) for node, each in pairs)
                )
            self._graphs[index] = graph
            self._callers.pop()
        if self._callers:
            caller = self._callers[-1]
            self._depths[caller] = max(self._depths[caller], self._depths[index] + 1)
        return self._graphs[index]

    def close(self) -> None:
        """Breaks the reference cycle with `_file`, which would delay freeing the file's bytes."""
        del self._file


def _signature(definition: Table, graphs: Sequence[Graph]) -> Signature:
    inputs, outputs = (
        {text(entry.name): entry.tensorIndex for entry in entries or []}
        for entries in (definition.inputs, definition.outputs)
    )
    if (index := definition.subgraphIndex) >= len(graphs):
        raise ModelError(f"the signature {quoted(text(definition.signatureKey))} has no graph")
    return Signature(index, inputs, outputs)
