"""Gives tensors names that can be found again in Vela's log and tables, which escape nothing."""

import re
from collections import Counter

from delegate.formats.tflite.editing import with_tensor_names
from delegate.formats.tflite.flatbuffer import unpack
from delegate.formats.tflite.schema import Table

_PLAIN = re.compile(rb"[\w./:;,+@# ()-]{1,4096}")


class PlainNames:
    """`content` is the file with a new name for each tensor whose own is odd, or not unique."""

    def __init__(self, content: bytes) -> None:
        tensors = _tensors(unpack(content))
        counts = Counter(tensor.name for tensor in tensors.values())
        prefix = b"tensor_"
        while any(name and name.startswith(prefix) for name in counts):
            prefix += b"_"
        new_names = {
            place: b"%s%d_%d" % (prefix, *place)
            for place, tensor in tensors.items()
            if counts[tensor.name] > 1 or not _PLAIN.fullmatch(tensor.name or b"")
        }
        self._old_names = {name: tensors[place].name for place, name in new_names.items()}
        self.content = with_tensor_names(content, new_names)

    def restored(self, compiled: bytes) -> bytes:
        """The compiled file with the names that the model had."""
        old_names = {
            place: self._old_names[tensor.name]
            for place, tensor in _tensors(unpack(compiled)).items()
            if tensor.name in self._old_names
        }
        return with_tensor_names(compiled, old_names)


def _tensors(model: Table) -> dict[tuple[int, int], Table]:
    return {
        (graph_index, index): tensor
        for graph_index, graph in enumerate(model.subgraphs or ())
        for index, tensor in enumerate(graph.tensors or ())
    }
