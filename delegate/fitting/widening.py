"""Which steps of a graph can be given more bits, and the cheapest recipes that do so."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import replace

from delegate.fitting import step_costs
from delegate.fitting.corrections import Corrections
from delegate.fitting.error_sources import ErrorSource
from delegate.fitting.frontier import Choices, Conversion, frontier
from delegate.fitting.tuning import Tuned
from delegate.graph.graph import Graph, Step
from delegate.planner.target import Target
from delegate.planner.writing.acceptance import ask
from delegate.rules.litert_operands import only_moves
from delegate.rules.quantization.quantizer import INTEGERS, Precision, Recipe, is_float32, quantize
from delegate.rules.unrolling.unroller import role_of

Wider = Mapping[Hashable, Precision]
"""By the id of a step, the precision that it can be raised to."""

_LARGEST_WIDE_TABLE = 2**16
"""A larger table of embeddings stays in 8 bits, as a layer's weights do."""
_WIDE_SHARE = 2.0**-14
"""Of a tensor's noise in 8 bits, what is left in 16. One of the 8 further bits is headroom."""
_OFF_DEVICE = 10
"""How much more work costs on the CPU, with the partitions that it adds."""


def refused_in_16_bits(graph: Graph, recipe: Recipe, target: Target) -> set[Hashable]:
    wide = replace(recipe, precision="int16", raised={}, layers={})
    refused = set(ask(quantize(graph, wide), target).refused)
    for step in graph.steps:
        parts = (part.id for part in recipe.expansions.get(step.id, ()))
        if wide.precision_of(step) != "int16" or not refused.isdisjoint(parts):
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
        if step.id in fixed or precision not in ("int8", "uint8") or _reads_a_large_table(step):
            continue
        if step.id not in lacks_16_bits:
            wider[step.id] = "int16"
        elif step.id not in lacks_float or (step.id in is_off_anyway and not _is_costly(step)):
            wider[step.id] = "float32"
    return wider


def _reads_a_large_table(step: Step) -> bool:
    constants = (x for x in step.reads if x.is_constant and is_float32(x))
    return only_moves(step) and any(
        x.operand.expected_size > _LARGEST_WIDE_TABLE for x in constants
    )


def _is_costly(step: Step) -> bool:
    return step.definition.multiplies


class Widening:
    """Recipes between `tuned`'s own and the one with all of `wider`.

    A unit is an input, a step, or all the copies of a step in an unrolled loop, which share their
    weights only while they have one precision.
    """

    def __init__(
        self,
        tuned: Tuned,
        wider: Wider,
        noises: Callable[[], Mapping[ErrorSource, float]],
        corrections: Corrections,
    ) -> None:
        """`noises` gives those of the graph in 8 bits."""
        self._graph, self._recipe = tuned.graph, tuned.recipe
        self._wider, self._noises, self._corrections = wider, noises, corrections
        self._is_to_float = set(wider.values()) == {"float32"}
        self._inputs = [x for x in self._graph.input_values if is_float32(x)]

    def widest(self) -> Recipe:
        return self._with({*map(role_of, self._wider), *(("input", x.key) for x in self._inputs)})

    def recipes(self) -> list[Recipe]:
        """From the cheapest to the widest. Each is the most accurate for its cycles."""
        extra_cycles, to_convert = self._prices()
        # Someone has to widen an input's values, so one is wide only if its own noise counts.
        for x in self._inputs:
            extra_cycles["input", x.key] = to_convert * x.operand.expected_size + 2
        already_wide = {
            role_of(step.id)
            for step in self._graph.steps
            if step.id not in self._wider and self._recipe.precision_of(step) not in self._narrow
        }
        choices = Choices(
            extra_cycles, already_wide, list(self._conversions(to_convert)), list(self._removals())
        )
        return list(map(self._with, frontier(choices)))

    @property
    def _narrow(self) -> Collection[str]:
        return INTEGERS if self._is_to_float else ("int8", "uint8")

    def _with(self, units: Collection[Hashable]) -> Recipe:
        raised = {step_id: own for step_id, own in self._wider.items() if role_of(step_id) in units}
        narrow_inputs = frozenset(x.key for x in self._inputs if ("input", x.key) not in units)
        if "int16" not in raised.values():
            narrow_inputs = self._recipe.narrow_inputs
        return replace(
            self._recipe, raised={**self._recipe.raised, **raised}, narrow_inputs=narrow_inputs
        )

    def _prices(self) -> tuple[dict[Hashable, float], float]:
        """What widening each step adds, and what converting one element takes."""
        narrow, wide = (quantize(self._graph, each) for each in (self._recipe, self.widest()))
        if not self._is_to_float:
            before = step_costs.cycles_by_step(narrow, self._corrections)
            after = before and step_costs.cycles_by_step(wide, self._corrections)
            if before and after and (to_convert := step_costs.cycles_to_convert(self._corrections)):
                return self._differences(before, after), to_convert
        after = step_costs.work_by_step(wide)
        if self._is_to_float:
            for step_id in ask(self._graph, self._corrections.target).refused:
                after[step_id] *= _OFF_DEVICE
        return self._differences(step_costs.work_by_step(narrow), after), step_costs.WORK_TO_CONVERT

    def _differences(
        self, before: Counter[Hashable], after: Counter[Hashable]
    ) -> dict[Hashable, float]:
        def whole(costs: Counter[Hashable], step_id: Hashable) -> int:
            parts = self._recipe.expansions.get(step_id, ())
            return costs[step_id] + sum(costs[part.id] for part in parts)

        differences: dict[Hashable, float] = defaultdict(float)
        for step_id in self._wider:
            differences[role_of(step_id)] += whole(after, step_id) - whole(before, step_id)
        return dict(differences)

    def _conversions(self, cycles: float) -> Iterator[Conversion]:
        graph = self._graph
        for x in graph.values:
            if is_float32(x) and not x.is_constant and graph.readers(x):
                writer = graph.writer(x)
                readers = {role_of(step.id) for step in graph.readers(x)}
                unit = role_of(writer.id) if writer else ("input", x.key)
                yield Conversion(unit, readers, cycles * x.operand.expected_size)

    def _removals(self) -> Iterator[tuple[frozenset[Hashable], float]]:
        precisions = {step.id: self._recipe.precision_of(step) for step in self._graph.steps}
        for source, noise in self._noises().items():
            own = {self._wider.get(step_id, precisions[step_id]) for step_id in source.steps}
            if source.needs_float and own != {"float32"}:
                continue
            if not source.needs_float and all(precisions[i] == "int16" for i in source.steps):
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
        is_narrow = not own.isdisjoint(["int8", "uint8"]) or source.inputs & recipe.narrow_inputs
        if is_narrow or (source.needs_float and "int16" in own):
            yield source, noise
        elif "int16" in own:
            yield source, noise * _WIDE_SHARE
