"""What a device's own toolchain says of a model, where that differs from its verdicts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from delegate.device.protocol import Reason
from delegate.errors import ModelError, UnsupportedError
from delegate.graph.graph import Node, OriginalNode
from delegate.planner.placement import Schedule
from delegate.planner.plan import Plan, PlannedNode
from delegate.planner.planning import Planning
from delegate.planner.toolchain.compiling import CompiledModel, CompilerFailedError, compiled_model
from delegate.text import counted, listed, printable

_MOST_LISTED = 8
_MOST_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class Disagreement:
    """A node that the compiler places otherwise than the plan does."""

    node: int
    on_device: bool
    """By the compiler."""
    message: str


@dataclass(frozen=True, kw_only=True)
class ToolchainFindings:
    compiler: str
    """Its name and version."""
    failure: str | None = None
    """Why the model does not compile, if it does not."""
    failed_nodes: tuple[int, ...] = ()
    disagreements: tuple[Disagreement, ...] = ()
    unrunnable: tuple[str, ...] = ()
    """What the compiler leaves to a host that cannot run it, in words."""

    def lines(self) -> Iterator[str]:
        compiler = printable(self.compiler)
        if self.failure:
            yield f"{compiler} cannot compile this model: {printable(self.failure)}"
            return
        if self.disagreements:
            count = counted(len(self.disagreements), "node")
            yield f"{compiler} places {count} otherwise, and the chip will do as it says:"
        else:
            yield f"{compiler} compiles this model, and places every node the same."
        yield from (f"  {printable(each.message)}" for each in self.disagreements[:_MOST_LISTED])
        if rest := self.disagreements[_MOST_LISTED:]:
            yield f"  and {len(rest):,} more, which --json lists"
        yield from (f"{printable(sentence)}." for sentence in self.unrunnable)


def toolchain_findings(
    planning: Planning, forecast: Mapping[int, Schedule], plan: Plan
) -> ToolchainFindings | None:
    """None if there is no compiler to ask, or nothing to ask it."""
    compiler = planning.target.info.compiler if planning.target else ""
    try:
        compiled = compiled_model(planning, forecast)
        if compiled is None:
            return None
        disagreements = compiled.disagreements
    except (ModelError, UnsupportedError) as error:
        return ToolchainFindings(compiler=compiler, failure=" ".join(str(error).split()))
    except CompilerFailedError as error:
        return ToolchainFindings(compiler=compiler, failure=error.message, failed_nodes=error.nodes)
    return ToolchainFindings(
        compiler=compiler,
        disagreements=tuple(
            _disagreement(plan.nodes[node_id], reason)
            for node_id, reason in sorted(disagreements.items())
        ),
        unrunnable=tuple(cannot_run(compiled)),
    )


def _disagreement(node: PlannedNode, reason: Reason | None) -> Disagreement:
    what = reason.message if reason else "it runs on the device"
    return Disagreement(node=node.id, on_device=reason is None, message=f"{node.title()}: {what}")


def cannot_run(compiled: CompiledModel) -> Iterator[str]:
    refusals = (
        (compiled.source_nodes([node_id]), reason)
        for node_id, reason in compiled.unrunnable.items()
    )
    return host_sentences(compiled.target.info.host_runtime, list(refusals))


def host_sentences(
    runtime: str, refusals: Sequence[tuple[Sequence[Node | OriginalNode], Reason]]
) -> Iterator[str]:
    """One for each kind of op that the host's runtime cannot run."""
    by_op: dict[tuple[str, str], tuple[Reason, dict[str, None]]] = {}
    for nodes, reason in refusals:
        _, names = by_op.setdefault((nodes[-1].op, reason.code), (reason, {}))
        names.update(dict.fromkeys(map(str, nodes)))
    for reason, names in list(by_op.values())[:_MOST_LISTED]:
        shown = list(names)[:_MOST_NAMED]
        if len(names) > _MOST_NAMED:
            shown.append(f"{len(names) - _MOST_NAMED:,} more")
        yield f"{runtime} cannot run {listed(shown, 'and')}: {reason.message}"
