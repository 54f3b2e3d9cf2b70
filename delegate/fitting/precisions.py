"""The precisions that the user has fixed, for the whole model and for some nodes."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import cast, get_args

from delegate.device.protocol import FileFormat
from delegate.errors import ConfigError
from delegate.graph.graph import Graph
from delegate.planner.options import selects
from delegate.planner.planning import Planning
from delegate.rules.quantization.schemes import (
    INTEGERS,
    WIDE,
    Precision,
    WeightType,
    is_float32,
)
from delegate.text import listed, quoted, suggestion

Settings = Mapping[str | int, str] | Iterable[str] | str
"""Precisions by pattern, or as "PATTERN=PRECISION"."""

_FOR_A_NODE = ("int8", "uint8", "int16", "uint16", "float32")


@dataclass(frozen=True)
class FixedPrecisions:
    default: Precision | None
    """None leaves it to the search."""
    by_node: Mapping[int, Precision]
    """By the id of the source's node."""
    weights: WeightType | None

    @classmethod
    def parsed(
        cls, precision: str, settings: Settings, weights: str, planning: Planning
    ) -> "FixedPrecisions":
        """Of two settings for a node, the later holds."""
        default = _known("precision", precision, ("auto", *get_args(Precision)))
        by_node: dict[int, Precision] = {}
        for pattern, name in _pairs(settings):
            own = cast(Precision, _known(f"set {quoted(pattern)}", name, _FOR_A_NODE))
            by_node |= dict.fromkeys(_matching(pattern, planning), own)
        kind = _known("weights", weights, ("auto", *get_args(WeightType)))
        return cls(
            None if default == "auto" else cast(Precision, default),
            by_node,
            None if kind == "auto" else cast(WeightType, kind),
        )

    @property
    def are_set(self) -> bool:
        return bool(self.default or self.by_node or self.weights)

    @property
    def wide(self) -> Precision | None:
        """The first 16-bit type that is named."""
        return next((p for p in (self.default, *self.by_node.values()) if p in WIDE), None)

    def check_format(self, file_format: FileFormat) -> None:
        named = {self.default, *self.by_node.values()}
        if file_format == "tflite" and "uint16" in named:
            raise ConfigError("TFLite has no uint16; take int16, or write ONNX")
        if file_format == "tflite" and self.weights == "uint8" and self.default != "uint8":
            raise ConfigError("TFLite has uint8 weights only with --precision uint8")
        if (
            file_format == "tflite"
            and self.default == "uint8"
            and self.weights not in (None, "uint8")
        ):
            raise ConfigError("TFLite has only uint8 weights beside uint8 activations")
        if self.weights and self.default and self.default not in INTEGERS:
            raise ConfigError(f"weights: a file of {self.default} has no integer layers")

    def with_wide(self, wide: Precision) -> "FixedPrecisions":
        """A file has one 16-bit type, which is the one that its device takes."""
        by_node = {node_id: wide if own in WIDE else own for node_id, own in self.by_node.items()}
        default = wide if self.default in WIDE else self.default
        return replace(self, default=default, by_node=by_node)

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
