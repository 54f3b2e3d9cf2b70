"""The options that steer placement."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import msgspec
import numpy as np

from delegate.device.protocol import Preference, Priority
from delegate.errors import ConfigError
from delegate.graph.graph import Model, Node
from delegate.graph.scopes import is_within
from delegate.graph.shape_inference import ShapeInference
from delegate.ops.names import all_op_names, answers_to, ops_named
from delegate.rules.lowerings.hybrid import Hybrid
from delegate.text import nearest, quoted, suggestion

_Seconds = Annotated[float, msgspec.Meta(gt=0)]
_Path = Annotated[str, msgspec.Meta(min_length=1)]
OnError = Literal["fallback", "raise"]

_CHOICES = {"hybrid": Hybrid, "on_error": OnError, "preference": Preference, "priority": Priority}


@dataclass(frozen=True)
class Options:
    device_name: str | None = None
    max_partitions: Annotated[int, msgspec.Meta(ge=0)] | None = None
    min_partition_nodes: Annotated[int, msgspec.Meta(ge=1)] = 1
    exclude: frozenset[str | int] = frozenset()
    """Node ids, op names and module paths."""
    require_full: bool = False
    hybrid: Hybrid = "auto"
    on_error: OnError = "fallback"
    allow_fp16: bool = False
    prepare_timeout: _Seconds = 300
    execute_timeout: _Seconds = 60
    run_timeout: _Seconds | None = None
    preference: Preference | None = None
    priority: Priority | None = None
    cache_dir: _Path | None = None
    ca_file: _Path | None = None

    @property
    def may_fall_back(self) -> bool:
        return self.on_error == "fallback" and not self.require_full

    @classmethod
    def checked(cls, exclude: Any, **given: Any) -> "Options":
        """Raises ConfigError for a bad value. `exclude` is one entry, several, or None."""
        is_several = np.iterable(exclude) and not isinstance(exclude, str | bytes)
        listed = exclude if is_several else [exclude]
        plain = {key: _plain(value) for key, value in given.items()}
        plain["exclude"] = [_plain(entry) for entry in listed if entry is not None]
        try:
            return msgspec.convert(plain, cls)
        except msgspec.ValidationError as error:
            problem, _, key = str(error).partition(" - at `$.")
            key = key.rstrip("`")
            if key in _CHOICES:
                *others, last = get_args(_CHOICES[key])
                problem += f"; use {', '.join(others)} or {last}"
            raise ConfigError(f"option {key}: {problem}") from None

    def excludes(self, inference: ShapeInference, node: Node) -> bool:
        return any(selects(entry, inference, node) for entry in self.exclude)

    def check_against(self, model: Model, inferences: Iterable[ShapeInference]) -> None:
        """Raises ConfigError for an exclusion that can only be a slip.

        One that this model has no node for is a warning, since a Delegate may serve other models.
        """
        if not self.exclude:
            return
        used = [node.op for graph in model.graphs for node in graph.nodes]
        known = {name.upper(): name for name in (*all_op_names(), *model.op_names, *used)}
        nodes = [(inference, node) for inference in inferences for node in inference.graph.nodes]
        for entry in sorted(self.exclude, key=str):
            if isinstance(entry, int):
                if not 0 <= entry < len(used):
                    raise ConfigError(
                        f"exclude: {model.name} has no node {entry}; its ids are below {len(used)}"
                    )
            elif any(selects(entry, *pair) for pair in nodes):
                continue
            elif entry.upper() not in known:
                modules = {node.module for _, node in nodes if node.module}
                advice = suggestion(entry, [*known.values(), *modules])
                if not set(entry) & set("./*?"):
                    raise ConfigError(f"exclude: there is no op {quoted(entry)}{advice}")
                warnings.warn(
                    f"exclude: {model.name} has no module {quoted(entry)}{advice}", stacklevel=5
                )
            else:
                present = {name for a, node in nodes for name in (node.op, *a.own_ops(node))}
                near = ", ".join(map(quoted, nearest(entry, present, 3, cutoff=0)))
                warnings.warn(
                    f"exclude: {quoted(known[entry.upper()])} matches no node of {model.name};"
                    f" its nearest ops are {near}",
                    stacklevel=5,
                )


def selects(entry: str | int, inference: ShapeInference, node: Node) -> bool:
    if isinstance(entry, int):
        return entry == node.id
    if answers_to(entry, node.op, inference.own_ops(node)):
        return True
    # The name of an op is never taken for that of a module.
    modules = (node.module, *(each.module for each in node.originals))
    return not ops_named(entry) and any(is_within(module, entry) for module in modules)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value
