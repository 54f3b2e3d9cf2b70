"""What `compare` finds: each node's error against a reference, and the first that is too large.

The partitions that a `Session` would prepare are run with `execute(capture=...)`. A device that
cannot capture gets the inner tensors as further outputs, or else runs growing prefixes, so any
`Device` or server will do.

Each node has three errors:

- `error` is the error so far: its outputs in the run, against those of the reference's run.
- `own_error_in_run` compares the same outputs with what the reference makes of the node's inputs
  in that run.
- `own_error` feeds both the node and the reference the reference's inputs.

A node `diverges` if either own error is beyond its tolerance. The first catches faults that show
only in the real run. The second sees past a NaN upstream. For it, each partition that has gone
astray is prepared once more, with the same operations but with every node reading inputs of the
model. If a device has no room for that, a note says so.

A node does not answer for an overflow that it inherits. One in float16 is not fed reference inputs
beyond that type's range, so its `own_error` is null. One that reads a NaN or an infinity that the
reference's run lacks has its `own_error_in_run` taken against the CPU path, since runtimes disagree
on such values.

Each error has these figures, over all of the node's outputs and all inputs:

- `max_abs`, `relative`: the largest finite difference, dequantized, and its share of the
  reference's peak. If a quiet `part` has more error beside its own size, `relative` is that.
- `steps`: the largest difference between stored integers; null for floats.
- `sqnr_db`: the reference's power over the error's; null if either is 0.
- `saturation`, `reference_saturation`: the share of 8-bit or 16-bit values at a limit of their
  type.
- `nans`, `infinities`: places where only one side has one.
- `same_shape`: false if shapes that depend on data came out differently.

Where one side alone has a NaN or an infinity, the table gives `NaN` or `inf` as the largest
difference, and no SQNR.

`first_divergence` goes by the order of execution, so a loop's body comes before the nodes after the
loop. A fused ONNX group answers by its first float node, such as the `Conv`, which its other
members name in `fused_into`. Those, and nodes that were folded or never reached, have null errors.

An output's `sqnr_db` is that of its `worst_part`, and `worst_samples` tells how single inputs fare.

`top1_agreement` is the share of examples whose best class is the reference's. If several outputs
have one score for each class it is the lowest, and if none has it is null.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import msgspec

from delegate.data.noise import WorstSamples
from delegate.files import PathName
from delegate.graph.graph import OriginalNode, came_from, describe, written_in
from delegate.graph.scopes import short_name
from delegate.planner.placement import Placement
from delegate.planner.plan import Plan
from delegate.reports.estimating.figures import Estimate
from delegate.reports.wiring import Wiring
from delegate.text import counted, printable, table

FORMAT_VERSION = 1
Against = Literal["cpu", "litert", "onnxruntime"]
REFERENCES = {"cpu": "the CPU path", "litert": "LiteRT", "onnxruntime": "ONNX Runtime"}

_MOST_ROWS = 40


@dataclass(frozen=True, kw_only=True)
class Difference:
    """How values differ from the reference's, over all inputs. Every figure is finite."""

    max_abs: float
    """The largest difference between finite values, dequantized if they have a scale."""
    relative: float
    """That as a share of the reference's peak. It is 1 where the reference is all zeros."""
    part: str | None = None
    """If `relative` is instead a quiet part's error over its own signal, that part."""
    steps: int | None
    """The largest difference between stored integers. None for floats."""
    sqnr_db: float | None
    """The reference's power over the error's. None if either is 0."""
    saturation: float | None
    """The share of an 8-bit or 16-bit tensor's values that are at a limit of its type."""
    reference_saturation: float | None
    nans: int
    """Places where only one side has NaN."""
    infinities: int
    """Other places where one side has an infinity that the other lacks."""
    same_shape: bool = True
    """Tensors of different shapes add nothing to the other figures."""

    @property
    def is_comparable(self) -> bool:
        """False for a difference that no tolerance allows."""
        return self.same_shape and not self.nans and not self.infinities

    @property
    def is_zero(self) -> bool:
        return self.is_comparable and not self.max_abs and not self.steps

    def __str__(self) -> str:
        if not self.same_shape:
            return "another shape"
        if self.nans or self.infinities:
            counts = ((self.nans, "NaN"), (self.infinities, "infinite"))
            return ", ".join(f"{count:,} {kind}" for count, kind in counts if count)
        if self.is_zero:
            return "0"
        if self.steps:
            return counted(self.steps, "step")
        return f"{self.relative:.2g} of {'a quiet part' if self.part else 'peak'}"


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """The own error that a node may have."""

    steps: int | None
    """For integer outputs."""
    relative: float | None
    """For float outputs, as a share of the reference's peak."""
    reason: str

    def __str__(self) -> str:
        steps = [] if self.steps is None else [counted(self.steps, "step")]
        share = [] if self.relative is None else [f"{self.relative:.2g} of peak"]
        return ", ".join(steps + share)


@dataclass(frozen=True, kw_only=True)
class ComparedNode:
    """Its figures are None if it was folded, never reached, or has no tensor of its own."""

    id: int
    subgraph: int
    op: str
    name: str
    originals: tuple[OriginalNode, ...] = ()
    module: str | None = None
    source: str | None = None
    placement: Placement
    depth: int
    """How many nodes lie on the longest path to it."""
    error: Difference | None = None
    """The error so far: its outputs in the run, against those in the reference's run."""
    own_error: Difference | None = None
    """The same when it is fed the reference's inputs. None if the device cannot take those."""
    own_error_in_run: Difference | None = None
    """Its outputs in the run, against what the reference makes of its inputs in that run."""
    tolerance: Tolerance | None = None
    diverges: bool = False
    """Whether either own error is beyond the tolerance."""
    inexact: bool = False
    """Whether its lowering changes its results, be that within the tolerance or not."""
    fused_into: int | None = None
    """The id of the node that answers for it, if they run as one operation."""

    def __str__(self) -> str:
        whence = came_from(self.originals) or written_in(self.module, self.source)
        return describe(self.id, self.name, self.op) + whence


@dataclass(frozen=True, kw_only=True)
class ComparedOutput:
    name: str
    error: Difference
    worst_part: str | None = None
    """The part that the SQNR is of, if that is not the whole output."""


@dataclass(frozen=True, kw_only=True)
class SweptArithmetic:
    """The same plan and inputs, computed in this process with other arithmetic."""

    arithmetic: str
    """A rounding rule, which is "reference", "single" or "double", or else "float16"."""
    changed_nodes: int
    """How many nodes have any error of their own."""
    first_change: int | None
    first_divergence: int | None
    outputs: tuple[ComparedOutput, ...]
    top1_agreement: float | None


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """`str(comparison)` is for people, and `to_dict()` is what `--json` prints."""

    device: str
    against: Against
    inputs: int
    """How many sets of inputs were run."""
    first_divergence: int | None
    """The id of the first node, in the order of execution, that diverges."""
    top1_agreement: float | None
    """The share of inputs given the reference's top class. None if no output is class scores."""
    outputs: tuple[ComparedOutput, ...]
    worst_samples: WorstSamples | None = None
    """None if there is one input, or no difference."""
    nodes: tuple[ComparedNode, ...]
    """Every source node. An id is its position."""
    sweep: tuple[SweptArithmetic, ...] = ()
    notes: tuple[str, ...] = ()
    plan: Plan = field(repr=False)
    """What ran where. It is not part of `to_dict()`."""
    _wiring: Wiring = field(repr=False, compare=False)
    _data_name: str = field(repr=False, compare=False)

    @property
    def passed(self) -> bool:
        return self.first_divergence is None

    def to_dict(self) -> dict[str, Any]:
        own = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        return {
            "format_version": FORMAT_VERSION,
            "passed": self.passed,
            **msgspec.json.decode(msgspec.json.encode(own)),
        }

    def write_html(
        self, path: PathName, *, estimate: Estimate | None = None, data_name: str = ""
    ) -> None:
        """Saves the graph and the findings as a page.

        Args:
            estimate: Adds the time of a run, and each node's cost.
            data_name: What the page calls the inputs, in place of the names of their files.
        """
        from delegate.reports.html.graph_page import write_graph_page  # it imports this module

        write_graph_page(self, self._wiring, path, estimate, data_name or self._data_name)

    def summary(self) -> str:
        """One line: the first divergence, or else the worst inexact lowering, if any."""
        if self.against == "cpu" and not self.plan.partitions:
            return "Nothing was compared: no node runs on the device."
        if self.first_divergence is None:
            judged = sum(node.tolerance is not None for node in self.nodes)
            if not (inexact := [node for node in self.nodes if node.inexact and _own(node)]):
                return f"No divergence in {counted(judged, 'compared node')}."
            worst = max(inexact, key=lambda node: own.relative if (own := _own(node)) else 0)
            return (
                f"Inexact lowerings change {len(inexact):,} of {counted(judged, 'compared node')},"
                f" each within its tolerance. The worst is {worst}: {_own(worst)}."
            )
        node = self.nodes[self.first_divergence]
        assert node.tolerance
        own = _own(node)
        where = f", {printable(own.part)}" if own and own.part else ""
        return (
            f"First divergence: {node}. Own error: {own}{where};"
            f" tolerance: {node.tolerance} ({printable(node.tolerance.reason)})."
        )

    def __str__(self) -> str:
        lines = [
            f"{printable(self.device)} against {REFERENCES[self.against]},"
            f" on {counted(self.inputs, 'input')}. {self.plan.summary()}.",
            self.summary(),
        ]
        if self.top1_agreement is not None:
            lines.append(f"Top-1 agreement: {self.top1_agreement:.1%}.")
        rows = [(o.name, *_figures(o.error)) for o in self.outputs]
        lines += ["", *table([("Output", "Error", "Largest", "SQNR", "Saturated"), *rows])]
        parts = (output.worst_part for output in self.outputs if output.worst_part)
        lines += (f"The SQNR is that of {printable(part)}." for part in parts)
        if self.worst_samples:
            lines.append(f"Among the inputs, {printable(str(self.worst_samples))}.")
        if differing := [node for node in self.nodes if _differs(node)]:
            lines += ["", *table(_node_rows(self._worst(differing)))]
            if (rest := len(differing) - _MOST_ROWS) > 0:
                lines.append(f"{rest:,} more differ; --json and --html have every node.")
        if self.sweep:
            lines += ["", *table(_sweep_rows(self.sweep))]
        if self.notes:
            lines += ["", *(f"Note: {printable(note)}." for note in self.notes)]
        return "\n".join(lines)

    def _worst(self, nodes: Sequence[ComparedNode]) -> list[ComparedNode]:
        def rank(node: ComparedNode) -> tuple[bool, bool, float]:
            own = _own(node)
            return node.id != self.first_divergence, not node.diverges, -own.relative if own else 0

        return sorted(sorted(nodes, key=rank)[:_MOST_ROWS], key=lambda node: node.id)


def _own(node: ComparedNode) -> Difference | None:
    """The worse of its two own errors."""
    both = filter(None, (node.own_error_in_run, node.own_error))
    return max(both, key=lambda d: (not d.is_comparable, d.steps or 0, d.relative), default=None)


def _differs(node: ComparedNode) -> bool:
    return any(d and not d.is_zero for d in (node.error, node.own_error, node.own_error_in_run))


def _figures(error: Difference | None) -> tuple[str, ...]:
    if error is None:
        return ("",) * 4
    saturation = "" if error.saturation is None else f"{error.saturation:.1%}"
    if not error.is_comparable:  # `max_abs` and the SQNR leave out the very values that went wrong
        largest = ""
        if error.nans:
            largest = "NaN"
        elif error.infinities:
            largest = "inf"
        return str(error), largest, "", saturation
    sqnr = "" if error.sqnr_db is None else f"{error.sqnr_db:.1f} dB"
    return str(error), f"{error.max_abs:.3g}", sqnr, saturation


def _node_rows(nodes: Sequence[ComparedNode]) -> Iterator[Sequence[str]]:
    yield (
        "Node",
        "Op",
        "Name",
        "Own error",
        "Tolerance",
        "So far",
        "Largest",
        "SQNR",
        "Saturated",
        "",
    )
    for node in nodes:
        name = short_name(node.name, node.module, node.source)
        own = str(_own(node) or ""), str(node.tolerance or "")
        verdict = ""
        if node.diverges:
            verdict = "diverges"
        elif node.inexact:
            verdict = "inexact"
        yield str(node.id), node.op, name, *own, *_figures(node.error), verdict


def _sweep_rows(sweep: Sequence[SweptArithmetic]) -> Iterator[Sequence[str]]:
    yield "Arithmetic", "Nodes changed", "First", "Diverges at", "Worst output", "SQNR", "Top-1"
    for row in sweep:
        errors = (output.error for output in row.outputs)
        worst = max(errors, key=lambda d: (not d.is_comparable, d.relative), default=None)
        error, _, sqnr, _ = _figures(worst)
        ids = ("" if i is None else f"node {i}" for i in (row.first_change, row.first_divergence))
        top1 = "" if row.top1_agreement is None else f"{row.top1_agreement:.1%}"
        name = "float16" if row.arithmetic == "float16" else f"{row.arithmetic} rounding"
        yield name, f"{row.changed_nodes:,}", *ids, error, sqnr, top1
