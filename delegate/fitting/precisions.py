"""The precisions that the user has fixed, for the whole model and for some nodes."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import cast, get_args

from delegate.errors import ConfigError
from delegate.graph.graph import Graph
from delegate.planner.options import selects
from delegate.planner.planning import Planning
from delegate.rules.quantization.quantizer import Precision, is_float32
from delegate.text import listed, quoted, suggestion

Settings = Mapping[str | int, str] | Iterable[str] | str
"""Precisions by pattern, or as "PATTERN=PRECISION"."""

_FOR_A_NODE = ("int8", "uint8", "int16", "float32")


@dataclass(frozen=True)
class FixedPrecisions:
    default: Precision | None
    """None leaves it to the search."""
    by_node: Mapping[int, Precision]
    """By the id of the source's node."""

    @classmethod
    def parsed(cls, precision: str, settings: Settings, planning: Planning) -> "FixedPrecisions":
        """Of two settings for a node, the later holds."""
        default = _known("precision", precision, ("auto", *get_args(Precision)))
        by_node: dict[int, Precision] = {}
        for pattern, name in _pairs(settings):
            own = cast(Precision, _known(f"set {quoted(pattern)}", name, _FOR_A_NODE))
            by_node |= dict.fromkeys(_matching(pattern, planning), own)
        return cls(None if default == "auto" else cast(Precision, default), by_node)

    def by_step(self, graph: Graph) -> dict[Hashable, Precision]:
        """A step that does the work of several nodes gets the widest that was set for them."""
        fixed = {}
        for step in graph.steps:
            own = [self.by_node[origin] for origin in step.origins if origin in self.by_node]
            if own and any(map(is_float32, step.reads)):
                fixed[step.id] = max(own, key=_FOR_A_NODE.index)
        return fixed


def _known(where: str, given: object, names: tuple[str, ...]) -> str:
    name = str(given).strip().lower().replace("-", " ").replace("_", " ")
    name = "float32" if name == "float" else name
    if name not in names:
        raise ConfigError(f"{where}: {quoted(given)} is not {listed(names, 'or')}")
    return name


def _pairs(settings: Settings) -> Iterable[tuple[str | int, str]]:
    if isinstance(settings, Mapping):
        yield from settings.items()
        return
    for setting in [settings] if isinstance(settings, str) else settings:
        pattern, is_given, name = str(setting).rpartition("=")
        if not (pattern and is_given):
            raise ConfigError(f"set: expected PATTERN=PRECISION, but got {quoted(setting)}")
        yield int(pattern) if pattern.isdecimal() else pattern, name


def _matching(pattern: str | int, planning: Planning) -> list[int]:
    """A pattern is a node's id, an op, or a module's path or a node's name with wildcards."""
    nodes = [(each, node) for each in planning.inferences.values() for node in each.graph.nodes]
    found = [
        node.id
        for inference, node in nodes
        if selects(pattern, inference, node)
        or (isinstance(pattern, str) and (node.name == pattern or fnmatchcase(node.name, pattern)))
    ]
    if not found:
        names = {name for _, node in nodes for name in (node.op, node.module, node.name) if name}
        advice = suggestion(str(pattern), sorted(names))
        raise ConfigError(
            f"set: {quoted(pattern)} matches no node of {planning.model.name}{advice}"
        )
    return found
