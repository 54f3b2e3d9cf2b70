"""Learns from a device's own answers which types to give a network."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from delegate.formats import load_model
from delegate.graph.network import Network
from delegate.ops.layers import Weighted
from delegate.planner import workload
from delegate.planner.placement import Schedule
from delegate.planner.plan import Plan
from delegate.planner.planning import Planning
from delegate.planner.target import Target
from delegate.planner.writing.conversion import ModelConversion
from delegate.planner.writing.fittable import trial_file
from delegate.rules.quantization.quantizer import INTEGERS, Precision, Recipe, quantize

_NEARLY_ALL = 0.98
"""A precision that puts this share of the best one's work on the device is as good."""
_IN_THE_FILE = (
    *("gelu", "hard_swish", "pack", "unpack", "split_v", "squared_difference", "cos", "keep_dims"),
    *("requantize", "leaky_relu", "zero_bias", "ranks", "gather", "clamp"),
)
"""The lowerings that a file can hold, so that the chip's toolchain need not have them."""


@dataclass(frozen=True)
class Answer:
    """What a device makes of a network."""

    network: Network
    plan: Plan
    schedules: Mapping[int, Schedule]
    target: Target
    share: float
    """Of the work, on the device."""
    refused: frozenset[Hashable]
    """The tensors whose writers or conversions are off the device for a reason of their own."""


def with_rewrites(target: Target) -> Target:
    """The target as it is once the lowerings are in the file."""
    listed = target.info.lowerings
    info = replace(target.info, lowerings=listed if listed is None else (*listed, *_IN_THE_FILE))
    return replace(
        target, info=info, options=replace(target.options, exclude=frozenset(), require_full=False)
    )


def ask(network: Network, target: Target) -> Answer:
    """Limits on partitions are left out, so that each refusal shows."""
    free = with_rewrites(target)
    free = replace(
        free,
        info=replace(free.info, prefix_only=False, max_partitions=None),
        options=replace(free.options, max_partitions=None, min_partition_nodes=1),
    )
    planning = Planning(load_model(trial_file(network)), free)
    schedules, steps = planning.schedules(), [step for _, step in network]
    plan, work = planning.report(schedules), workload.work_in_a_run(schedules, 0)
    off = [n for n in plan.nodes if n.placement in workload.OFF_DEVICE and not n.subgraph]
    keys = ((step, step.outputs[0].key) for step in (steps[node.id] for node in off))
    refused = frozenset(
        step.reads[0].key if step.inserted and step.reads else key for step, key in keys
    )
    delegated = sum(
        work[node.id] for node in plan.nodes if node.placement == "device" and node.id in work
    )
    return Answer(network, plan, schedules, free, delegated / (sum(work.values()) or 1), refused)


def choose(network: Network, target: Target, *, calibrated: bool = True) -> tuple[Recipe, Answer]:
    """The first precision, from the smallest, that puts about as much on the device as any."""
    integers: list[Precision] = ["int8", "uint8"]
    floats: list[Precision] = ["dynamic range", "float16"]
    if target.info.signedness == "unsigned":
        integers.reverse()
    if target.info.float_precision == "float16":
        floats.reverse()
    precisions: list[Precision] = [*integers, "int16", *floats, "float32"]
    tried = []
    for precision in (each for each in precisions if calibrated or each not in INTEGERS):
        tried.append(_with_layers_mended(network, target, Recipe(precision, precision != "uint8")))
        if tried[-1][1].share >= _NEARLY_ALL:
            break
    best = max(answer.share for _, answer in tried)
    recipe, answer = next(pair for pair in tried if pair[1].share >= _NEARLY_ALL * best)
    if answer.refused and recipe.precision in INTEGERS:
        return _with_float_islands(network, target, recipe, answer)
    return recipe, answer


def _with_layers_mended(network: Network, target: Target, recipe: Recipe) -> tuple[Recipe, Answer]:
    """Gives one scale to the weights of each layer that the device takes only so."""
    answer = ask(quantize(network, recipe), target)
    layers = answer.refused & {
        s.outputs[0].key for _, s in network if isinstance(s.definition, Weighted)
    }
    if not (layers and recipe.per_channel and recipe.precision not in ("float16", "float32")):
        return recipe, answer
    other = ask(quantize(network, replace(recipe, per_tensor=layers)), target)
    mended = layers - other.refused
    return (replace(recipe, per_tensor=mended), other) if mended else (recipe, answer)


def _with_float_islands(
    network: Network, target: Target, recipe: Recipe, answer: Answer
) -> tuple[Recipe, Answer]:
    """Leaves in float the operations that the device takes only so."""
    raised = answer.refused
    for _ in range(2):
        trial = replace(recipe, raised=dict.fromkeys(raised, "float32"))
        other = ask(quantize(network, trial), target)
        if not (kept := raised - other.refused):
            break
        if kept == raised:
            return (trial, other) if len(other.refused) < len(answer.refused) else (recipe, answer)
        raised = kept
    return recipe, answer


def rewritten(content: bytes, target: Target) -> tuple[bytes, Plan]:
    """A file with the lowerings that the device needs and its toolchain lacks, and what was
    done."""
    planning = Planning(load_model(content), with_rewrites(target))
    schedules = planning.schedules()
    own = {
        index: replace(
            s,
            fragments={
                i: f for i, f in s.fragments.items() if not all(map(target.allows, f.lowerings))
            },
        )
        for index, s in schedules.items()
    }
    if any(schedule.fragments for schedule in own.values()):
        conversion = ModelConversion(planning, own)
        content = b"".join(conversion.pieces(*conversion.whole()))
    return content, planning.report(own)
