"""Meets an accuracy budget by raising the few operations that cost the most."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from delegate.fitting.measuring import Measurer
from delegate.fitting.tuning import Tuned
from delegate.graph.network import Network, Traced
from delegate.graph.value import Value
from delegate.ir.model import Operation
from delegate.ir.tensors import Operand, TensorType
from delegate.kernels.context import PrepareContext
from delegate.ops.layers import Weighted
from delegate.ops.quantization import Dequantize, Quantize
from delegate.planner.target import Target
from delegate.planner.writing.acceptance import ask
from delegate.progress import tracked
from delegate.rules.litert_operands import keeps_quantization
from delegate.rules.quantization.quantizer import (
    INTEGERS,
    Precision,
    Recipe,
    can_take,
    is_float32,
    quantize,
)
from delegate.rules.quantization.weights import dequantized

_SAMPLES = 12
"""So many held-out samples measure each source of error."""
_OFF_DEVICE = 10
"""How much more work costs on the CPU, with the partitions that it adds."""
_MOST_PRUNED = 12


@dataclass(frozen=True)
class ErrorSource:
    """One source of quantization error, and the operations to widen to remove it."""

    noise: float
    raised: dict[Hashable, Precision]
    cost: float


def raise_precision(
    tuned: Tuned, sources: Sequence[ErrorSource], is_met: Callable[[Network], bool]
) -> Recipe | None:
    """Tries 16 bits on the device first, and float for what that cannot mend.

    None if neither meets the budget.
    """
    network, recipe = tuned.network, tuned.recipe
    mean_work = sum(_work(step) for _, step in network) / max(len(network.fragments), 1)
    ranked = sorted(sources, key=lambda source: -source.noise / (source.cost + mean_work))
    in_float = [replace(each, raised=dict.fromkeys(each.raised, "float32")) for each in ranked]

    def applied(chosen: Sequence[ErrorSource]) -> Recipe:
        raised = dict(recipe.raised)
        for key, precision in (item for source in chosen for item in source.raised.items()):
            raised[key] = "float32" if raised.get(key) == "float32" else precision
        return replace(recipe, raised=raised)

    def suffices(chosen: Sequence[ErrorSource]) -> bool:
        return is_met(quantize(network, applied(chosen)))

    for candidates in (ranked, in_float):
        if not suffices(candidates):
            continue
        mixed = applied(_fewest(candidates, suffices))
        # A model that is all float again is no fit.
        if any(mixed.precision_of(s) in INTEGERS and s.definition.multiplies for _, s in network):
            return mixed
    return None


def _fewest(
    ranked: list[ErrorSource], suffices: Callable[[Sequence[ErrorSource]], bool]
) -> list[ErrorSource]:
    """The shortest start of the list that suffices, less the costly ones that it can do without."""
    fails, passes = 0, len(ranked)
    while passes - fails > 1:
        count = min(2 * fails + 1, (fails + passes) // 2)
        if suffices(ranked[:count]):
            passes = count
        else:
            fails = count
    chosen = ranked[:passes]
    for source in sorted(chosen[:-1], key=lambda each: -each.cost)[:_MOST_PRUNED]:
        rest = [other for other in chosen if other is not source]
        if suffices(rest):
            chosen = rest
    return chosen


def _work(step: Operation[Value]) -> int:
    operands = [x and x.operand for x in step.inputs], [y.operand for y in step.outputs]
    return step.definition.work(PrepareContext(*operands))


def error_sources(
    tuned: Tuned, held_out: Measurer, target: Target, progress: bool
) -> Iterator[ErrorSource]:
    """Each is measured alone, in a network that is otherwise float."""
    network, recipe = tuned.network, tuned.recipe
    steps = {step.outputs[0].key: (nodes, step) for nodes, step in network}
    integer = {key for key, (_, s) in steps.items() if recipe.precision_of(s) in INTEGERS}
    stored = {s.outputs[0].key: s for _, s in quantize(network, recipe)}
    types = {
        x.key: x.type
        for s in stored.values()
        for x in (*s.reads, *s.outputs)
        if x.operand.is_quantized
    }
    not_in_16 = ask(
        quantize(network, replace(recipe, precision="int16", raised={})), target
    ).refused
    not_in_float = ask(network, target).refused
    readers = network.readers()
    writers = {x.key: key for key, (_, step) in steps.items() for x in step.outputs}

    def measured(trial: Network, keys: Sequence[Hashable], may_be_wide: bool) -> ErrorSource:
        is_wide = may_be_wide and all(
            can_take(steps[k][1], "int16") and k not in not_in_16 for k in keys
        )
        cost = sum(
            _work(steps[k][1]) * (_OFF_DEVICE if not is_wide and k in not_in_float else 1)
            for k in keys
        )
        raised = dict.fromkeys(keys, "int16" if is_wide else "float32")
        noise = held_out.measure(trial, _SAMPLES).noise.share
        return ErrorSource(noise, raised, cost)  # type: ignore[arg-type]

    def touching(x: Value) -> list[Hashable]:
        """The operations that write and read a tensor, through those that only move it."""
        keys, tensors = [writers[x.key]] if x.key in writers else [], [x.key]
        for step in (step for key in tensors for step in readers.get(key, ()) if step):
            keys.append(step.outputs[0].key)
            tensors += (
                y.key for y in step.outputs if keeps_quantization(step) and y.key not in tensors
            )
        return [key for key in dict.fromkeys(keys) if key in integer]

    made = [
        x
        for _, s in network
        if not keeps_quantization(s) or s.op == "AVERAGE_POOL_2D"
        for x in s.outputs
    ]
    tensors = [
        x for x in (*network.inputs, *made) if is_float32(x) and x.key in types and touching(x)
    ]
    layers = [
        key for key in steps if key in integer and isinstance(steps[key][1].definition, Weighted)
    ]
    count = len(tensors) + len(layers)
    for number in tracked(range(count), "Finding what costs accuracy", count, progress):
        if number < len(tensors):
            x = tensors[number]
            yield measured(
                _rounded(network, x, types[x.key]), touching(x), recipe.precision != "int16"
            )
        else:
            key = layers[number - len(tensors)]
            weights = steps[key][1].reads[1]
            coarse = Value(weights.key, Operand.constant(dequantized(stored[key].reads[1].operand)))
            yield measured(network.substituted({weights.key: coarse}), [key], False)


def _rounded(network: Network, x: Value, kind: TensorType) -> Network:
    """With one tensor quantized and dequantized again."""
    stored, real = Value(object(), replace(x.operand, type=kind)), Value(object(), x.operand)
    nodes = frozenset([0])
    pair: list[Traced] = [
        (nodes, Operation(Quantize(), (x,), (stored,))),
        (nodes, Operation(Dequantize(), (stored,), (real,))),
    ]
    changed = network.substituted({x.key: real})
    steps = list(pair) if any(y.key == x.key for y in network.inputs) else []
    for (owners, old), (_, new) in zip(network, changed, strict=True):
        steps.append((owners, replace(new, outputs=old.outputs)))
        steps += pair if any(y.key == x.key for y in old.outputs) else []
    return replace(changed, inputs=network.inputs).with_steps(steps)
