"""The parts of a fit's page that its text has not: the trade, and the graph."""

from collections.abc import Iterator, Mapping, Sequence

from delegate.fitting.board import BoardBudget
from delegate.fitting.measured_file import MeasuredFile
from delegate.graph.graph import Graph, Node, OriginalNode
from delegate.graph.host.base import HostOp
from delegate.planner.plan import Plan, PlannedNode
from delegate.planner.workload import OFF_DEVICE
from delegate.reports.sheet import Curves, Diagram, DiagramBox, PlotPoint, Section
from delegate.text import duration, size

_MOST_SQNR = 120.0
"""An exact result has no place on the axis."""
_MOST_DRAWN = 5000
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_ONNX_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")


def trade_sections(files: Sequence[MeasuredFile], budget: BoardBudget) -> Iterator[Section]:
    if not files:
        return
    latencies = [each.seconds and 1e3 * each.seconds for each in files]
    most_latency = budget.max_latency and 1e3 * budget.max_latency
    yield _plot("Accuracy against latency", "Latency, ms", files, latencies, most_latency)
    sizes = [each.flash_bytes / 1024 for each in files]
    most_flash = budget.flash and budget.flash / 1024
    yield _plot("Accuracy against flash", "Flash, KiB", files, sizes, most_flash)
    titles = "File", "SQNR", "Latency", "Flash", "SRAM", "Activations", "Bits cut"
    rows = (_row(number, each) for number, each in enumerate(files, 1))
    flags = [f"File {n}: {each.flags}" for n, each in enumerate(files, 1) if not each.is_chosen]
    yield Section("The files that were measured; the chosen one has a ring", [titles, *rows])
    yield Section("Flags for the others, in place of --precision and all budgets", items=flags)


def _plot(
    title: str,
    x_title: str,
    files: Sequence[MeasuredFile],
    xs: Sequence[float | None],
    limit: float | None,
) -> Section:
    series: dict[str, list[PlotPoint]] = {}
    for number, (each, x) in enumerate(zip(files, xs, strict=True), 1):
        if x:
            sqnr = min(max(each.sqnr, -_MOST_SQNR), _MOST_SQNR)
            point = PlotPoint(x, sqnr, each.flags, str(number), each.is_chosen)
            series.setdefault(f"{each.activations} activations", []).append(point)
    y_title = "SQNR on held-out samples, dB"
    series = dict(sorted(series.items()))
    curves = Curves(x_title, y_title, series, has_lines=False, y_is_linear=True, x_limit=limit)
    return Section(title, curves=curves if series else None)


def _row(number: int, file: MeasuredFile) -> tuple[str, ...]:
    verdict = ", chosen" if file.is_chosen else ""
    verdict += "" if file.is_within_budgets else ", over"
    return (
        f"{number}{verdict}",
        f"{file.sqnr:.1f} dB",
        duration(file.seconds) if file.seconds else "-",
        size(file.flash_bytes),
        size(file.sram_bytes) if file.sram_bytes else "-",
        file.activations,
        f"{file.bits_cut:.1f}",
    )


def graph_section(graph: Graph, plan: Plan, errors: Mapping[OriginalNode, float]) -> Section:
    """`errors` has each original node's share."""
    title = "The graph, by precision and by error"
    if not 0 < len(graph.nodes) <= _MOST_DRAWN:
        return Section(title, items=[f"Only a graph of 1 to {_MOST_DRAWN:,} nodes is drawn."])
    unplaced = dict(errors)
    shares = {}
    for node in sorted(graph.nodes, key=_computes, reverse=True):
        shares[node.id] = sum(unplaced.pop(original, 0) for original in node.originals)
    planned = _planned_nodes(graph, plan)
    boxes = [_box(graph, node, planned[node.id], shares[node.id]) for node in graph.nodes]
    writers = {i: at for at, node in enumerate(graph.nodes) for i in node.operation.outputs}
    edges = (
        (writers[index], position)
        for position, node in enumerate(graph.nodes)
        for index in node.operation.reads
        if index in writers
    )
    key = (
        "Each node has its precision at the top right. 16 bits have a thick outline, and floats a"
        " dashed one. A bar and a percentage give a node's estimated share of the error."
    )
    return Section(title, items=[key], diagram=Diagram(boxes, list(dict.fromkeys(edges))))


def _planned_nodes(graph: Graph, plan: Plan) -> list[PlannedNode]:
    """For each operation, its node in the file's plan.

    An ONNX file has a group of nodes for each. The one that says most stands for it.
    """
    if [node.op for node in graph.nodes] == [node.op for node in plan.nodes[: len(graph.nodes)]]:
        return list(plan.nodes)

    def importance(node: PlannedNode) -> tuple[bool, bool]:
        return node.op not in _ONNX_CONVERSIONS, node.placement in OFF_DEVICE

    standing_for: dict[OriginalNode, PlannedNode] = {}
    for planned in sorted(plan.nodes, key=importance):
        standing_for.update(dict.fromkeys(planned.originals, planned))
    planned_nodes = []
    for node in graph.nodes:
        found = (standing_for[each] for each in node.originals if each in standing_for)
        planned_nodes.append(max(found, key=importance, default=plan.nodes[0]))
    return planned_nodes


def _computes(node: Node) -> bool:
    op = node.operation.definition
    return not (isinstance(op, HostOp) or op.moves_data or node.op in _CONVERSIONS)


def _box(graph: Graph, node: Node, planned: PlannedNode, share: float) -> DiagramBox:
    results = (graph.tensors[index].dtype for index in node.operation.outputs)
    dtype = next(results, None)
    tag = f"{dtype.kind}{8 * dtype.itemsize}" if dtype else ""
    original = node.originals[0] if node.originals else node
    box = DiagramBox(
        title=f"CPU: {node.op}" if planned.placement in OFF_DEVICE else node.op,
        detail=original.module or original.name,
        label=planned.title(),
        kind="narrow",
        tag=tag,
        share=share,
    )
    if dtype and dtype.itemsize > 1:
        return box._replace(kind="float" if dtype.kind == "f" else "wide")
    return box
