"""Forecasts what `fit` would do for a float model, and what would still be in the way.

The device is asked about the quantized model, so the forecast does not depend on what the device
says against the float one.
"""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from delegate.device.protocol import Reason
from delegate.errors import DeviceError, ModelError, UnsupportedError
from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import Operand, TensorType
from delegate.ops.elementwise import Add
from delegate.ops.quantization import Dequantize, Quantize
from delegate.planner import workload
from delegate.planner.placement import Schedule
from delegate.planner.plan import Plan
from delegate.planner.planning import Planning
from delegate.planner.target import Target
from delegate.planner.writing import acceptance
from delegate.planner.writing.acceptance import Answer
from delegate.planner.writing.fittable import Fittable
from delegate.reports.explaining.blockers import rank
from delegate.reports.explaining.causes import Cause, cause_of, real_reasons, refused_op
from delegate.reports.explaining.findings import Blocker, Quantizing
from delegate.reports.explaining.remedies import QUANTIZE, advice_on
from delegate.rules.quantization.schemes import INTEGERS

_WORTH_IT = 0.25
"""The share of the work that quantizing must gain, to be the first advice."""
_INTEGER_LOWERINGS = frozenset({"lookup_table", "softmax"})
"""These stand in for an op that a device lacks, but only on integers."""

NodeReasons = dict[int, list[Reason]]


@dataclass(frozen=True)
class Forecast:
    """What to do about a plan. Nodes are the user's own."""

    quantizing: Quantizing | None
    """If it is set, the reasons and blockers are those that would remain after it."""
    reasons: NodeReasons
    """Of the nodes that stay on the CPU."""
    blockers: tuple[Blocker, ...]


@dataclass(frozen=True)
class _Trial:
    """What the device makes of the model once it is quantized."""

    precision: str
    answer: Answer
    gain: float
    """The share of the work that is on the device thanks to quantizing."""
    gained_nodes: set[int]


def forecast(
    planning: Planning, schedules: Collection[Schedule], plan: Plan, work: Mapping[int, int]
) -> Forecast:
    reasons = {
        node.id: [reason for reason in node.reasons if reason.code != "edge"]
        for node in plan.nodes
        if node.placement != "folded"
    }
    if (target := planning.target) is None:
        return Forecast(None, reasons, ())
    in_float = {node_id for node_id, own in reasons.items() if any(map(_refuses_floats, own))}
    unexplained = {node_id for node_id in in_float if any(map(_is_bare, reasons[node_id]))}
    may_be_worth_it = workload.total(work, in_float) > _WORTH_IT * sum(work.values())
    trial = None
    if may_be_worth_it or unexplained:
        trial = _try_quantizing(planning, target, schedules)
    if trial and may_be_worth_it and _is_worth_it(trial, plan, work):
        return _after_quantizing(planning, plan, trial, sum(work.values()))

    blockers = rank(schedules, planning.signature.graph, target, work)
    if trial:
        need_integers = unexplained & trial.gained_nodes
    elif unexplained and plan.partitions and not _takes_floats(target, schedules):
        need_integers = unexplained  # float nodes that are left in a quantized model
    else:
        need_integers = set()
    return Forecast(None, reasons, tuple(_advising_fit(b, need_integers) for b in blockers))


def _refuses_floats(reason: Reason) -> bool:
    """Whether the reason is against an operation on floats, whatever it says of that."""
    types = reason.context.types if reason.context else ()
    return any(kind.startswith("float") for kind in (*types, str(reason.found)))


def _is_bare(reason: Reason) -> bool:
    """Whether it is a device's, and has no fields that say what the limit is."""
    return bool(refused_op(reason)) and not reason.quantity


def _try_quantizing(
    planning: Planning, target: Target, schedules: Collection[Schedule]
) -> _Trial | None:
    """None if `fit` would not make an integer model of it."""
    try:
        source = Fittable(planning)
        if source.is_quantized:
            return None
        recipe, answer = acceptance.choose(source.graph, target)
        if recipe.precision not in INTEGERS:
            return None
        tensors = (tensor for schedule in schedules for tensor in schedule.inference.tensors)
        has_quantized_weights = any(tensor.is_quantized for tensor in tensors)
        if not has_quantized_weights and _takes_floats(target, schedules):
            in_float = acceptance.ask(source.graph, target)
            return _gain_over_float(recipe.precision, answer, in_float)
    except (UnsupportedError, ModelError, DeviceError):  # fit would say the same
        return None
    nodes = {node_id for step in answer.graph.steps for node_id in step.origins}
    return _Trial(recipe.precision, answer, answer.share, nodes - _left_on_cpu(answer).keys())


def _gain_over_float(precision: str, answer: Answer, in_float: Answer) -> _Trial:
    """For a device that takes floats, where two kinds of gain are no reason to quantize.

    One is what `fit`'s rewrites gain in float too. The other is an op that the device lacks in
    any type, and that a lowering replaces once it is on integers.
    """
    stand_ins = {
        node.id
        for node in answer.plan.nodes
        if node.placement == "device" and _INTEGER_LOWERINGS.intersection(node.lowering or ())
    }
    work = answer.work
    stand_in_share = workload.total(work, stand_ins) / (sum(work.values()) or 1)
    gained_nodes = _left_on_cpu(in_float).keys() - _left_on_cpu(answer).keys()
    gained_nodes -= _source_nodes(answer, stand_ins)
    return _Trial(precision, answer, answer.share - stand_in_share - in_float.share, gained_nodes)


def _is_worth_it(trial: _Trial, plan: Plan, work: Mapping[int, int]) -> bool:
    on_device = (node.id for node in plan.nodes if node.placement == "device")
    share_now = workload.total(work, on_device) / sum(work.values())
    return min(trial.gain, trial.answer.share - share_now) >= _WORTH_IT


def _takes_floats(target: Target, schedules: Collection[Schedule]) -> bool:
    """Whether the device computes in float, either in these schedules or when asked to add."""
    models = (partition.model for schedule in schedules for partition in schedule.partitions)
    for model in models:
        for operation in model.operations:
            ends = (*operation.reads[:1], *operation.outputs)
            if all(model.operands[index].dtype.kind == "f" for index in ends):
                return True
    tensor = Operand(TensorType(np.dtype(np.float32), (1, 1, 1, 4)))
    addition = AcceleratorModel((tensor,) * 3, (Operation(Add(), (0, 1), (2,)),), (0, 1), (2,))
    try:
        return target.verdicts(addition)[0].accepted
    except DeviceError:
        return False


def _advising_fit(blocker: Blocker, need_integers: set[int]) -> Blocker:
    """Where the device did not say that the type is the trouble, but takes the nodes quantized."""
    advice = (
        replace(each, action=QUANTIZE)
        if _is_bare(reason) and each.nodes and need_integers.issuperset(each.nodes)
        else each
        for reason, each in zip(blocker.reasons, blocker.advice, strict=True)
    )
    return replace(blocker, advice=tuple(advice))


def _source_nodes(answer: Answer, positions: Collection[int]) -> set[int]:
    """The user's nodes that the operations at these positions came from."""
    steps = answer.graph.steps
    return {node_id for i in positions if i < len(steps) for node_id in steps[i].origins}


def _left_on_cpu(answer: Answer) -> NodeReasons:
    """By the user's node. The conversions that `fit` inserts do not count."""
    steps = answer.graph.steps
    reasons: NodeReasons = {}
    for node in answer.plan.nodes:
        if node.placement not in workload.OFF_DEVICE or node.subgraph:
            continue
        step = steps[node.id]
        if step.inserted and isinstance(step.definition, Quantize | Dequantize):
            continue
        for node_id in step.origins:
            reasons.setdefault(node_id, list(node.reasons))
    return reasons


def _after_quantizing(planning: Planning, plan: Plan, trial: _Trial, whole_work: int) -> Forecast:
    answer = trial.answer
    reasons = _left_on_cpu(answer)
    written = {(node_id, step.op) for step in answer.graph.steps for node_id in step.origins}
    # A GRU that is written as simpler ops is still reported as a GRU that the device lacks.
    for node_id in reasons:
        for reason in plan.nodes[node_id].reasons[:1]:
            if reason.code == "op" and (node_id, refused_op(reason)) not in written:
                reasons[node_id] = [reason]

    work = answer.work
    work_scale = whole_work / (sum(work.values()) or 1)
    distinct: dict[object, Blocker] = {}
    for ranked in rank(answer.schedules.values(), 0, answer.target, work):
        nodes = _source_nodes(answer, ranked.nodes) & reasons.keys()
        blocker = _for_source_nodes(ranked, {i: reasons[i] for i in sorted(nodes)}, work_scale)
        if blocker.advice:
            distinct.setdefault((blocker.nodes, blocker.reasons), blocker)

    name = planning.model.name if Path(planning.model.name).exists() else "MODEL"
    command = shlex.join(["delegate", "fit", name, "--device", plan.device])
    quantizing = Quantizing(
        precision=trial.precision,
        share=answer.share,
        command=f"{command} --calibration DATA -o OUT.tflite",
    )
    return Forecast(quantizing, reasons, tuple(distinct.values()))


def _for_source_nodes(blocker: Blocker, reasons: NodeReasons, work_scale: float) -> Blocker:
    """A blocker of the quantized model, told in terms of the user's nodes and their reasons."""
    examples: dict[Cause, Reason] = {}
    nodes_by_cause: dict[Cause, set[int]] = {}
    for node_id, own in reasons.items():
        for reason in real_reasons(own):
            examples[cause_of(reason)] = reason
            nodes_by_cause.setdefault(cause_of(reason), set()).add(node_id)
    return replace(
        blocker,
        reasons=tuple(examples.values()),
        advice=advice_on(examples.values(), nodes_by_cause),
        nodes=tuple(reasons),
        gained_work=round(blocker.gained_work * work_scale),
        gained_nodes=len(reasons),
    )
