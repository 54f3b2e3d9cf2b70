"""The module that a node belongs to, as far as its name tells."""

import fnmatch


def own_name(name: str) -> str:
    """TFLite's converter joins the names of all that it fuses with ";". The node's own is first."""
    return name.partition(";")[0]


def short_name(
    name: str, module: str | None = None, source: str | None = None, most: int = 40
) -> str:
    """What a table calls a node. An exporter that records lines gives names such as node_conv_7,
    so the module says more. A long name keeps its end, where it differs from its neighbours'."""
    text = module if source and module else own_name(name)
    return text if len(text) <= most else "..." + text[3 - most :]


def module_of(name: str) -> str | None:
    """A TFLite scope keeps its slashes. An ONNX name such as /layer1/layer1.0/conv/Conv, which
    PyTorch's older exporter writes, gives layer1.0.conv."""
    scope = own_name(name).rpartition("/")[0]
    if not scope.startswith("/"):
        return scope or None
    parts: list[str] = []
    for part in scope[1:].split("/"):
        if parts and part.startswith(f"{parts[-1]}."):  # an item repeats its container's name
            parts.pop()
        parts.append(part)
    return ".".join(parts) or None


def is_within(module: str | None, pattern: str) -> bool:
    """Whether the pattern, which may have * and ?, is the module or one of its ancestors."""
    path = (module or "").replace("/", ".").lower()
    wanted = pattern.replace("[", "[[]").replace("/", ".").lower()
    return bool(module) and any(fnmatch.fnmatchcase(path, wanted + end) for end in ("", ".*"))
