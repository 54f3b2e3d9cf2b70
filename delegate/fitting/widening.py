"""Which steps of a graph can be given more bits, and the cheapest recipes that do so."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from delegate.fitting import step_costs
from delegate.fitting.corrections import Corrections
from delegate.fitting.error_sources import ErrorSource
from delegate.fitting.frontier import Choices, TensorConversion, frontier
from delegate.fitting.tuning import Tuned
from delegate.graph.graph import Graph, Step
from delegate.planner.target import Target
from delegate.planner.writing.acceptance import ask
from delegate.rules.litert_operands import only_moves
from delegate.rules.quantization.expansions import Expansions, expansions_of
from delegate.rules.quantization.layer_inputs import is_layer
from delegate.rules.quantization.quantizer import Recipe, quantize
from delegate.rules.quantization.schemes import (
    INTEGERS,
    NARROW,
    WIDE,
    Precision,
    is_float32,
)
from delegate.rules.unrolling.unroller import role_of

Wider = Mapping[Hashable, Precision]
"""By the id of a step, the precision that it can be raised to."""

_LARGEST_WIDE_TABLE = 2**16
"""A larger table of embeddings stays in 8 bits, as a layer's weights do."""
_WIDE_SHARE = 2.0**-14
"""Of a tensor's noise in 8 bits, what is left in 16. One of the 8 further bits is headroom."""
_CONVERSIONS_IN_A_SUM = 2
"""A 16-bit sum takes about as long as so many conversions."""
_AFFORDABLE = 0.9
"""Of the cycles that 16 bits throughout add. The rest is for the estimates' error."""
_OFF_DEVICE = 10
"""How much more work costs on the CPU, with the partitions that it adds."""


def expansions_for_16_bits(graph: Graph, recipe: Recipe, target: Target) -> Expansions:
    """Of the steps that the format or the device does not have in 16 bits."""
    expansions = expansions_of(graph.steps)
    wide = replace(recipe, precision=recipe.wide, raised={})
    steps = (step for step in graph.steps if step.id in expansions)
    whole = {step.id for step in steps if wide.precision_of(step) in WIDE}
    if whole:
        whole -= ask(quantize(graph, wide), target).refused
    return {step_id: parts for step_id, parts in expansions.items() if step_id not in whole}


def refused_in_16_bits(graph: Graph, recipe: Recipe, target: Target) -> set[Hashable]:
    wide = replace(recipe, precision=recipe.wide, raised={}, layers={}, wide_layers={})
    refused = set(ask(quantize(graph, wide), target).refused)
    for step in graph.steps:
        parts = (part.id for part in recipe.expansions.get(step.id, ()))
        if wide.precision_of(step) not in WIDE or not refused.isdisjoint(parts):
            refused.add(step.id)
    return refused


def wider_on_device(tuned: Tuned, target: Target, fixed: Collection[Hashable]) -> Wider:
    """16 bits, or else float where that takes no step off the device."""
    graph, recipe = tuned.graph, tuned.recipe
    lacks_16_bits = refused_in_16_bits(graph, recipe, target)
    lacks_float = ask(graph, target).refused
    is_off_anyway = ask(quantize(graph, recipe), target).refused
    wider: dict[Hashable, Precision] = {}
    for step in graph.steps:
        precision = recipe.precision_of(step)
        if step.id in fixed or precision not in NARROW or _reads_a_large_table(step):
            continue
        if step.id not in lacks_16_bits:
            wider[step.id] = recipe.wide
        elif step.id not in lacks_float or (step.id in is_off_anyway and not _is_costly(step)):
            wider[step.id] = "float32"
    return wider


def layers_for_residuals(tuned: Tuned, target: Target, wider: Wider) -> frozenset[Hashable]:
    """Those that can be raised to 16 bits, if the device takes them all with residuals."""
    graph = tuned.graph
    layers = frozenset(s.id for s in graph.steps if is_layer(s) and wider.get(s.id) in WIDE)
    wide = replace(tuned.recipe, raised={**tuned.recipe.raised, **wider})
    before, after = (
        len(ask(quantize(graph, recipe), target).refused)
        for recipe in (wide, replace(wide, residuals=layers))
    )
    return layers if after <= before else frozenset()


def _reads_a_large_table(step: Step) -> bool:
    constants = (x for x in step.reads if x.is_constant and is_float32(x))
    return only_moves(step) and any(
        x.operand.expected_size > _LARGEST_WIDE_TABLE for x in constants
    )


def _is_costly(step: Step) -> bool:
    return step.definition.multiplies


class Widening:
    """Recipes between `tuned`'s own and the one with all of `wider`.

    A unit is an input, a step, or a layer's residual. The copies of a step in an unrolled loop are
    one unit, as they share their weights only while they have one precision.
    """

    def __init__(
        self,
        tuned: Tuned,
        wider: Wider,
        noises: Callable[[], Mapping[ErrorSource, float]],
        corrections: Corrections,
        residuals: Collection[Hashable] = (),
    ) -> None:
        """`noises` gives those of the graph in 8 bits. The layers in `residuals` may get one."""
        self._residuals = residuals
        self._graph, self._recipe = tuned.graph, tuned.recipe
        self._wider, self._noises, self._corrections = wider, noises, corrections
        self._is_to_float = set(wider.values()) == {"float32"}
        self._inputs = [x for x in self._graph.input_values if is_float32(x)]

    def widest(self) -> Recipe:
        return self._with({*self._wide_units, *(("residual", role_of(i)) for i in self._residuals)})

    def recipes(self) -> list[Recipe]:
        """From the cheapest to the widest. Each is the most accurate for its cycles."""
        return list(map(self._with, frontier(self._choices)))

    def affordable_recipes(self) -> list[Recipe]:
        """Those that take fewer cycles than the widest without residuals."""
        choices = self._choices
        most = _AFFORDABLE * choices.cycles_of(self._wide_units)
        return [self._with(each) for each in frontier(choices) if choices.cycles_of(each) <= most]

    @property
    def _wide_units(self) -> set[Hashable]:
        return {*map(role_of, self._wider), *(("input", x.key) for x in self._inputs)}

    @cached_property
    def _choices(self) -> Choices:
        narrow, wide, to_convert = self._prices()
        extra_cycles: dict[Hashable, float] = defaultdict(float)
        for step in self._graph.steps:
            if step.id in self._wider:
                added = self._whole(wide, step.id) - self._whole(narrow, step.id)
                extra_cycles[role_of(step.id)] += added
            if step.id in self._residuals:
                to_add = _CONVERSIONS_IN_A_SUM * to_convert * step.outputs[0].operand.expected_size
                extra_cycles["residual", role_of(step.id)] += wide[step.id] + to_add
        # Someone has to widen an input's values, so one is wide only if its own noise counts.
        for x in self._inputs:
            extra_cycles["input", x.key] = to_convert * x.operand.expected_size + 2
        already_wide = {
            role_of(step.id)
            for step in self._graph.steps
            if step.id not in self._wider and self._recipe.precision_of(step) not in self._narrow
        }
        conversions = list(self._conversions(to_convert))
        return Choices(dict(extra_cycles), already_wide, conversions, list(self._removals()))

    @property
    def _narrow(self) -> Collection[str]:
        return INTEGERS if self._is_to_float else NARROW

    def _with(self, units: Collection[Hashable]) -> Recipe:
        raised = {step_id: own for step_id, own in self._wider.items() if role_of(step_id) in units}
        narrow_inputs = frozenset(x.key for x in self._inputs if ("input", x.key) not in units)
        if self._recipe.wide not in raised.values():
            narrow_inputs = self._recipe.narrow_inputs
        residuals = {i for i in self._residuals if ("residual", role_of(i)) in units}
        return replace(
            self._recipe,
            raised={**self._recipe.raised, **raised},
            residuals=self._recipe.residuals | residuals,
            narrow_inputs=narrow_inputs,
        )

    def _prices(self) -> tuple[Counter[Hashable], Counter[Hashable], float]:
        """What each step takes as it is and when wide, and what converting one element takes."""
        recipes = self._recipe, self._with(self._wide_units)
        narrow, wide = (quantize(self._graph, each) for each in recipes)
        if not self._is_to_float:
            before = step_costs.cycles_by_step(narrow, self._corrections)
            after = before and step_costs.cycles_by_step(wide, self._corrections)
            if before and after and (to_convert := step_costs.cycles_to_convert(self._corrections)):
                return before, after, to_convert
        after = step_costs.work_by_step(wide)
        if self._is_to_float:
            for step_id in ask(self._graph, self._corrections.target).refused:
                after[step_id] *= _OFF_DEVICE
        return step_costs.work_by_step(narrow), after, step_costs.WORK_TO_CONVERT

    def _whole(self, costs: Counter[Hashable], step_id: Hashable) -> int:
        parts = self._recipe.expansions.get(step_id, ())
        return costs[step_id] + sum(costs[part.id] for part in parts)

    def _conversions(self, cycles: float) -> Iterator[TensorConversion]:
        graph = self._graph
        for x in graph.values:
            if is_float32(x) and not x.is_constant and graph.readers(x):
                writer = graph.writer(x)
                readers = {role_of(step.id) for step in graph.readers(x)}
                unit = role_of(writer.id) if writer else ("input", x.key)
                yield TensorConversion(unit, readers, cycles * x.operand.expected_size)

    def _removals(self) -> Iterator[tuple[frozenset[Hashable], float]]:
        precisions = {step.id: self._recipe.precision_of(step) for step in self._graph.steps}
        for source, noise in self._noises().items():
            own = {self._wider.get(step_id, precisions[step_id]) for step_id in source.steps}
            if source.needs_float and source.steps & self._recipe.residuals:
                continue
            if source.needs_float and own != {"float32"}:
                (layer,) = source.steps
                if layer in self._residuals:
                    yield frozenset([role_of(layer), ("residual", role_of(layer))]), noise
                continue
            if not source.needs_float and all(precisions[i] in WIDE for i in source.steps):
                noise *= _WIDE_SHARE
            inputs = (("input", key) for key in source.inputs)
            yield frozenset([*map(role_of, source.steps), *inputs]), noise


def remaining_noises(
    tuned: Tuned, noises: Mapping[ErrorSource, float]
) -> Iterator[tuple[ErrorSource, float]]:
    """What is left of each in `tuned`'s recipe."""
    recipe = tuned.recipe
    precisions = {step.id: recipe.precision_of(step) for step in tuned.graph.steps}
    for source, noise in noises.items():
        own = {precisions[step_id] for step_id in source.steps}
        is_narrow = not own.isdisjoint(NARROW) or source.inputs & recipe.narrow_inputs
        has_narrow_weights = source.needs_float and not source.steps & recipe.residuals
        is_wide = not own.isdisjoint(WIDE)
        if is_narrow or (has_narrow_weights and is_wide):
            yield source, noise
        elif is_wide:
            yield source, noise * _WIDE_SHARE
