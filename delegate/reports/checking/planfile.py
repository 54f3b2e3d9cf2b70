"""The plan file: what a project commits of a plan. Every later release must open it.

It holds nothing that retraining changes, so no messages and no notes. It holds no node ids or
partition numbers either, so that a new node is one new line in a diff.

Nodes are in the order of their ids, one a line. `reasons` holds sorted codes. `subgraph` is left
out where it is 0, `exact` where it is true, and lists where they are empty. `--expect` also takes
the output of `explain --json`. `--update` replaces either, or a damaged plan file that still has
its `format` line, as after a failed merge. It never replaces a newer one, or any other file.
"""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from delegate.errors import ConfigError
from delegate.files import OutputKind, matching
from delegate.planner import plan as printed
from delegate.planner.placement import Placement
from delegate.planner.plan import Plan
from delegate.text import printable

FORMAT = "npu-delegate plan"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**28


class NewerFormatError(ConfigError):
    pass


class StoredNode(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    subgraph: int = 0
    op: str
    name: str
    placement: Placement
    reasons: tuple[str, ...] = ()
    """Their codes, sorted."""
    lowering: tuple[str, ...] = ()
    exact: bool = True


class StoredPlan(msgspec.Struct, frozen=True, kw_only=True):
    device: str
    partitions: Annotated[int, msgspec.Meta(ge=0)]
    nodes: tuple[StoredNode, ...]
    """In the order of their ids."""


class _Header(msgspec.Struct):
    format_version: Annotated[int, msgspec.Meta(ge=1)]
    format: Literal["npu-delegate plan"] | None = None
    devices: Any = None


class _PrintedReason(msgspec.Struct):
    code: str


class _PrintedNode(msgspec.Struct):
    subgraph: int
    op: str
    name: str
    placement: Placement
    reasons: tuple[_PrintedReason, ...]
    lowering: tuple[str, ...] | None = None
    exact: bool = True


class _PrintedPlan(msgspec.Struct):
    """The part of `Plan.to_dict()` that is compared."""

    device: str
    nodes: tuple[_PrintedNode, ...]
    partitions: tuple[Any, ...]


def stored(plan: Plan | _PrintedPlan) -> StoredPlan:
    nodes = (
        StoredNode(
            subgraph=node.subgraph,
            op=node.op,
            name=node.name,
            placement=node.placement,
            reasons=tuple(sorted({reason.code for reason in node.reasons})),
            lowering=node.lowering or (),
            exact=node.exact,
        )
        for node in plan.nodes
    )
    return StoredPlan(device=plan.device, partitions=len(plan.partitions), nodes=tuple(nodes))


def _is_plan(path: Path) -> bool:
    try:
        read(path)
    except NewerFormatError:
        return True  # `read` says why it is not replaced
    except ConfigError:
        return _has_format_line(path)
    return True


_has_format_line = matching(rb'.{0,1024}\n  "format": "%s",\r?\n' % FORMAT.encode())
PLAN = OutputKind("a plan file", (".json",), _is_plan)


def write(path: str | os.PathLike[str], plan: StoredPlan) -> None:
    """JSON in ASCII, so that no name can disturb a terminal that shows a diff."""
    head = {"format": FORMAT, "format_version": FORMAT_VERSION, **msgspec.to_builtins(plan)}
    nodes = ",".join(f"\n    {json.dumps(node)}" for node in head.pop("nodes"))
    fields = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in head.items())
    with PLAN.replacing(path) as draft:
        draft.write_bytes(f'{{\n{fields}  "nodes": [{nodes}\n  ]\n}}\n'.encode())


def read(path: str | os.PathLike[str]) -> StoredPlan:
    """Opens a plan file, or what `explain --json` printed. Unknown keys are ignored."""
    shown = printable(os.fspath(path))
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            content = b"" if size > MAX_FILE_BYTES else file.read(MAX_FILE_BYTES + 1)
        if max(size, len(content)) > MAX_FILE_BYTES:
            raise ConfigError(f"{shown}: it holds more than {MAX_FILE_BYTES:,} bytes")
        # The standard parser takes UTF-16 and byte-order marks, as PowerShell's `>` writes them.
        document = json.loads(content)
        header = msgspec.convert(document, _Header)
        is_plan = header.format or "nodes" in document
        newest = FORMAT_VERSION if header.format else printed.FORMAT_VERSION
        if is_plan and header.format_version > newest:
            raise NewerFormatError(
                f"{shown}: its format_version is {header.format_version}, and this release reads up"
                f" to {newest}; upgrade npu-delegate"
            )
        if header.devices:
            raise ConfigError(f"{shown}: it compares devices; give the plan of one")
        if header.format:
            return msgspec.convert(document, StoredPlan)
        return stored(msgspec.convert(document, _PrintedPlan))
    except FileNotFoundError:
        raise ConfigError(f"{shown}: there is no such plan file; --update writes one") from None
    except OSError as error:
        raise ConfigError(f"{shown}: cannot read it: {error.strerror}") from None
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ConfigError(
            f"{shown}: it is not a whole plan file: {printable(str(error))[:200]}"
        ) from None
