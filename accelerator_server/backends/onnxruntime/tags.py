"""Node names by which the nodes that ONNX Runtime makes lead back to those of the file.

A file's own names may be missing or repeated. ONNX Runtime puts a node's name into those of most
nodes that it makes from it.
"""

import re
from collections import Counter

from onnx import ModelProto, NodeProto

from delegate.formats.onnx.editing import nodes_by_id, parsed, parts_of
from delegate.formats.onnx.tensors import text

_TAG = re.compile(r"#(\d{1,9})#")


class NodeTags:
    def __init__(self, model: ModelProto) -> None:
        """Renames the model's nodes."""
        self.nodes = nodes_by_id(model.graph)
        self._names = [text(node.name) for node in self.nodes]
        for node_id, node in enumerate(self.nodes):
            node.name = f"#{node_id}#"

    def ids_in(self, name: str) -> list[int]:
        return [i for i in map(int, _TAG.findall(name)) if i < len(self.nodes)]

    def with_own_names(self, message: str) -> str:
        def own_name(tag: re.Match[str]) -> str:
            return "".join(self._names[node_id] for node_id in self.ids_in(tag[0]))

        return _TAG.sub(own_name, message)

    def restored(self, content: bytes) -> bytes:
        """A name that would be repeated keeps its tag, since ONNX Runtime refuses such a file."""
        model = parsed(content)
        nodes = list(parts_of(model.graph, NodeProto))
        names = [self.with_own_names(text(node.name)) for node in nodes]
        uses = Counter(names)
        for node, name in zip(nodes, names, strict=True):
            if not name:
                node.ClearField("name")
            else:
                node.name = name if uses[name] == 1 else name + node.name
        return model.SerializeToString(deterministic=True)
