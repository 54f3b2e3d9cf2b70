"""The module and the source line that PyTorch's exporter records for a node."""

import re

from onnx import NodeProto

from delegate.formats.onnx.tensors import text
from delegate.graph.scopes import module_of

_FRAME = re.compile(r'(?m)^\s*File "([^"\n]{1,1000})", line (\d{1,9})')
_TORCH = re.compile(r"(^|/)torch/(nn|_\w+|onnx|export|fx|utils|autograd|amp)/|^<")
_MOST_CHARACTERS = 2**16


def provenance(node: NodeProto, name: str) -> tuple[str | None, str | None]:
    """The node's module and its `file:line`, which is the innermost outside PyTorch itself."""
    notes = {entry.key: text(entry.value)[-_MOST_CHARACTERS:] for entry in node.metadata_props}
    # The list of scopes ends with the node's own name.
    scopes = re.findall(r"'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))
    frames = [
        (path.replace("\\", "/"), line)
        for path, line in _FRAME.findall(notes.get("pkg.torch.onnx.stack_trace", ""))
    ]
    own = [frame for frame in frames if not _TORCH.search(frame[0])] or frames
    source = None
    if own:
        path, line = own[-1]
        source = f"{path.rpartition('/')[2]}:{line}"
    if len(scopes) < 2:
        return module_of(name), source
    return scopes[-2] or None, source
