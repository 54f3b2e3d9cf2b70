"""Forecasts what `fit` would do for a float model, and what would still be in the way."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from delegate.device.protocol import Reason
from delegate.errors import ModelError, UnsupportedError
from delegate.planner import workload
from delegate.planner.plan import Plan
from delegate.planner.planning import Planning
from delegate.planner.writing import acceptance
from delegate.planner.writing.fittable import Fittable
from delegate.reports.explaining.blockers import rank
from delegate.reports.explaining.causes import Cause, cause_of, real_reasons
from delegate.reports.explaining.findings import Blocker, Quantizing
from delegate.reports.explaining.remedies import advice_on
from delegate.rules.quantization.quantizer import INTEGERS

_WORTH_IT = 0.25
"""The share of the work that quantizing must gain, to be the first advice."""


@dataclass(frozen=True)
class Forecast:
    """Nodes are the user's own."""

    quantizing: Quantizing
    reasons: dict[int, list[Reason]]
    """Of the nodes that would stay on the CPU."""
    blockers: tuple[Blocker, ...]


def forecast(planning: Planning, plan: Plan, work: Mapping[int, int]) -> Forecast | None:
    target, whole = planning.target, sum(work.values())
    in_float = (n.id for n in plan.nodes if any(map(_is_about_floats, n.reasons)))
    if not target or workload.total(work, in_float) <= _WORTH_IT * whole:
        return None
    try:
        if (source := Fittable(planning)).is_quantized:
            return None
        recipe, answer = acceptance.choose(source.network, target)
    except (UnsupportedError, ModelError):  # fit would say the same
        return None
    now = workload.total(work, (n.id for n in plan.nodes if n.placement == "device")) / whole
    if recipe.precision not in INTEGERS or answer.share < now + _WORTH_IT:
        return None

    steps = list(answer.network)
    own_work = workload.work_in_a_run(answer.schedules, 0)
    reasons: dict[int, list[Reason]] = {}
    for node in answer.plan.nodes:
        if node.placement in workload.OFF_DEVICE and not node.subgraph:
            nodes, step = steps[node.id]
            if step.op not in ("QUANTIZE", "DEQUANTIZE") or not step.inserted:
                for node_id in nodes:
                    reasons.setdefault(node_id, list(node.reasons))
    written = {(node_id, step.op) for nodes, step in steps for node_id in nodes}
    for node_id in reasons:  # a GRU is told by its own name, and not by the ops that spell it
        for reason in plan.nodes[node_id].reasons[:1]:
            if reason.code == "op" and (node_id, reason.message.rpartition(" ")[2]) not in written:
                reasons[node_id] = [reason]

    def in_source_terms(blocker: Blocker) -> Blocker:
        owners = {i for n in blocker.nodes if n < len(steps) for i in steps[n][0]} & reasons.keys()
        causes: dict[Cause, Reason] = {}
        holders: dict[Cause, set[int]] = {}
        for node_id in sorted(owners):
            for reason in real_reasons(reasons[node_id]):
                causes[cause_of(reason)] = reason
                holders.setdefault(cause_of(reason), set()).add(node_id)
        return replace(
            blocker,
            reasons=tuple(causes.values()),
            advice=advice_on(causes.values(), holders),
            nodes=tuple(sorted(owners)),
            gained_work=round(blocker.gained_work * whole / (sum(own_work.values()) or 1)),
            gained_nodes=len(owners),
        )

    ranked = map(in_source_terms, rank(answer.schedules.values(), 0, answer.target, own_work))
    distinct: dict[object, Blocker] = {}
    for blocker in (each for each in ranked if each.advice):
        distinct.setdefault((blocker.nodes, blocker.reasons), blocker)
    name = planning.model.name if Path(planning.model.name).exists() else "MODEL"
    words = [
        "delegate",
        "fit",
        name,
        "--device",
        plan.device,
        "--calibration",
        "DATA",
        "-o",
        "OUT.tflite",
    ]
    return Forecast(
        Quantizing(precision=recipe.precision, share=answer.share, command=shlex.join(words)),
        reasons,
        tuple(distinct.values()),
    )


def _is_about_floats(reason: Reason) -> bool:
    return reason.code != "fusion" and ("float32" in reason.message or "float16" in reason.message)
