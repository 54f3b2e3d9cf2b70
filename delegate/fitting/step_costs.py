"""What each step of a quantized graph costs a device, in its cycles or else in work."""

from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from delegate.fitting.corrections import Corrections
from delegate.graph.graph import Graph, SramChoice, Step
from delegate.graph.host.base import HostOp
from delegate.graph.linking import model_of
from delegate.graph.value import Value
from delegate.ir.tensors import Operand, Quantization, TensorType
from delegate.kernels.context import PrepareContext
from delegate.ops.quantization import Quantize
from delegate.planner.planning import Planning
from delegate.planner.toolchain.compiling import CompilerFailedError, compiled_model
from delegate.planner.writing.acceptance import with_stored_rules
from delegate.reports.estimating.estimation import estimate_cycles
from delegate.reports.estimating.figures import EstimatedNode, HostNode

_CONVERTED_SHAPE = (1, 32, 32, 32)
WORK_TO_CONVERT = 4
"""An element, where a multiply-add of bytes is 1."""


def cycles_by_step(
    graph: Graph, corrections: Corrections, choice: SramChoice | None = None
) -> Counter[Hashable] | None:
    """By id, on the device or its host. None if the device has no figures for the graph."""
    if not corrections.real.info.timing:
        return None
    model = replace(model_of(graph), compile_options=choice or SramChoice())
    planning = Planning(model, with_stored_rules(corrections.target))
    try:
        estimate = estimate_cycles(planning, planning.schedules())
    except CompilerFailedError:
        return None
    if estimate.estimated_cycles is None:
        return None
    cycles: Counter[Hashable] = Counter()
    rows: list[EstimatedNode | HostNode] = [*estimate.nodes, *estimate.host_nodes]
    for node in rows:
        if node.id < len(graph.steps):  # the rest are in graphs that it calls
            cycles[graph.steps[node.id].id] += node.estimated_cycles
    return cycles


def least_sram_by_step(graph: Graph, corrections: Corrections) -> Counter[Hashable]:
    """By id, all that is in use while it runs, if the compiler aims for the least."""
    planning = Planning(model_of(graph), with_stored_rules(corrections.target))
    needs: Counter[Hashable] = Counter()
    if compiled := compiled_model(planning, planning.schedules()):
        with suppress(CompilerFailedError):
            for node_id, verdict in enumerate(compiled.compile(least_sram=True).verdicts):
                origins = (i for i in compiled.origins(node_id) if i < len(graph.steps))
                need = verdict.cost.sram_bytes if verdict.cost else 0
                needs |= Counter({graph.steps[origin].id: need for origin in origins})
    return needs


def work_by_step(graph: Graph) -> Counter[Hashable]:
    """Multiply-adds or element visits, times the bytes of an element."""
    work: Counter[Hashable] = Counter()
    for step in (step for step in graph.steps if not isinstance(step.definition, HostOp)):
        operands = [x and x.operand for x in step.inputs], [y.operand for y in step.outputs]
        width = max((x.dtype.itemsize for x in (*step.reads[:1], *step.outputs)), default=1)
        work[step.id] = step.definition.work(PrepareContext(*operands)) * width
    return work


def cycles_to_convert(corrections: Corrections) -> float | None:
    """For an element, from 8 bits to 16."""
    narrow, wide = (
        Value(
            dtype, Operand(TensorType(np.dtype(dtype), _CONVERTED_SHAPE, Quantization((s,), (0,))))
        )
        for dtype, s in (("int8", 2.0**-4), ("int16", 2.0**-11))
    )
    step = Step(Quantize(), (narrow,), (wide,), origins=frozenset([0]))
    cycles = cycles_by_step(Graph.of([narrow], [step], [wide]), corrections)
    return cycles[step.id] / narrow.operand.expected_size if cycles else None
