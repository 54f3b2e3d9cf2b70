"""What the runtime on a chip's host can run, and rewrites for what it cannot."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from delegate.device.client import checked
from delegate.device.protocol import Reason, Verdict, is_bar
from delegate.formats.tflite.support import obstacle
from delegate.graph.fragment import Fragment
from delegate.graph.graph import Node
from delegate.graph.host.base import HostOp
from delegate.graph.host.control_flow import While
from delegate.graph.shape_inference import ShapeInference
from delegate.graph.value import Value
from delegate.ir.dims import is_static
from delegate.ir.model import Operation
from delegate.planner.linker import alone, side_by_side
from delegate.planner.placement import Schedule
from delegate.planner.target import Target
from delegate.rules.legalize import Legalizer
from delegate.rules.unrolling.unroller import MOST_OPERATIONS
from delegate.text import quoted

FOR_THE_HOST = "host"
"""Stands for any rewrite that the host needs, among a node's lowerings."""


def host_refusals(
    inference: ShapeInference, nodes: Iterable[Node], target: Target
) -> dict[int, Reason]:
    """By id, why the host cannot run some of these nodes of a file as they are."""
    if not target.info.host_runtime:
        return {}
    refusals: dict[int, Reason] = {}
    steps = []
    for node in nodes:
        if node.id in inference.unsupported or node.id in inference.untyped:
            continue
        for step in inference.fragment(node).steps:
            if reason := _unknown_size(step, target):
                refusals.setdefault(node.id, reason)
            elif not isinstance(step.definition, HostOp):
                steps.append((node.id, step))
    verdicts = _host_verdicts([step for _, step in steps], target)
    for (node_id, _), verdict in zip(steps, verdicts, strict=True):
        if not verdict.accepted:
            refusals.setdefault(node_id, _first_reason(verdict))
    return dict(sorted(refusals.items()))


def host_lowerings(schedule: Schedule, target: Target) -> dict[int, Fragment]:
    """By id, a form that the host can run of each node on the CPU that needs and has one."""
    inference = schedule.inference
    on_cpu = (node for node in inference.graph.nodes if schedule.placements[node.id][0] == "cpu")
    refusals = host_refusals(inference, on_cpu, target)

    def why_not(step: Operation[Value], *, native: bool) -> str | None:
        if native:
            return "the host refuses it"
        if problem := obstacle(step) or _unknown_size(step, target):
            return str(problem)
        if isinstance(step.definition, HostOp) or _host_verdicts([step], target)[0].accepted:
            return None
        (on_device,) = target.verdicts(alone(step))
        return None if on_device.accepted else "neither the host nor the device takes it"

    legalizer = Legalizer(why_not, native=True, is_for_a_host=True)
    lowered = {}
    for node_id in refusals:
        fragment = inference.fragment(inference.graph.node(node_id))
        if isinstance(fragment.steps[0].definition, HostOp):
            continue
        patch = legalizer.patch(fragment.nodes, fragment.steps[0])
        if not isinstance(patch, str):
            rewritten = replace(
                fragment, steps=patch.steps, lowerings=(FOR_THE_HOST,), notes=patch.notes
            )
            lowered[node_id] = rewritten
    return lowered


def _host_verdicts(steps: Sequence[Operation[Value]], target: Target) -> Sequence[Verdict]:
    if not steps:
        return []
    return checked.host_verdicts(target.device, side_by_side(list(map(alone, steps))))


def _first_reason(verdict: Verdict) -> Reason:
    return next((reason for reason in verdict.reasons if not is_bar(reason)), verdict.reasons[0])


def _unknown_size(step: Operation[Value], target: Target) -> Reason | None:
    """A chip that needs static shapes has a host that lays out all memory before it runs, unless
    that is ONNX Runtime."""
    if target.info.dynamic_shapes or target.info.file_format == "onnx":
        return None
    for x in (*step.reads, *step.outputs):
        if not is_static(x.shape):
            message = f"the shape of {quoted(x.operand.name)} is not known until it runs"
            if isinstance(step.definition, While):
                message += (
                    ", and fit unrolls only loops of a fixed length, with at most"
                    f" {MOST_OPERATIONS:,} operations in all"
                )
            return Reason("dynamic_shape", message)
    return None
