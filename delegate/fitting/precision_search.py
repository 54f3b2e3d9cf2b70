"""Raises the precision of as few steps as it takes to meet a budget, or else the default aim."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from delegate.fitting.aims import Aim
from delegate.fitting.corrections import Corrections
from delegate.fitting.error_sources import ErrorSource
from delegate.fitting.tuning import Tuned
from delegate.fitting.widening import Widening, layers_for_residuals, wider_on_device
from delegate.graph.graph import Graph
from delegate.rules.quantization.quantizer import Recipe, quantize
from delegate.rules.quantization.schemes import INTEGERS, Precision

_WORTH_WIDENING = 1.25
"""The least factor of noise for which a file leaves 8 bits."""


@dataclass(frozen=True)
class PrecisionSearch:
    """Estimates put the candidates in order, and measurements choose among them."""

    tuned: Tuned
    fixed: Collection[Hashable]
    """The ids of the steps whose precision is settled."""
    noises: Callable[[], Mapping[ErrorSource, float]]
    corrections: Corrections

    def for_aim(self, aim: Aim) -> Recipe:
        """No step leaves the device for it."""
        plain = self.tuned.recipe
        narrow = aim.shortfall(self._quantized(plain))
        if narrow.noise <= 1 or not (wider := self._wider):
            return plain
        widening = self._widening(plain, wider)
        best = aim.shortfall(self._quantized(widening.widest()))
        recipes = widening.recipes
        if best.noise > 1 and (with_residuals := self._with_residuals.affordable_recipes()):
            other = aim.shortfall(self._quantized(with_residuals[-1]))
            if other.noise < best.noise:
                best, recipes = other, lambda: with_residuals
        if narrow.noise < _WORTH_WIDENING * best.noise:
            return plain
        allowed = aim.within_reach(best)
        return self._first(recipes(), lambda graph: aim.shortfall(graph).noise <= allowed)

    def on_device(self, is_met: Callable[[Graph], bool]) -> Recipe | None:
        """None if no step can be widened there, or if all together do not meet it."""
        if not self._wider:
            return None
        widening = self._widening(self.tuned.recipe, self._wider)
        if not is_met(self._quantized(widening.widest())):
            widening = self._with_residuals
            widest = widening.widest()
            if not (widest.residuals and is_met(self._quantized(widest))):
                return None
        return self._first(widening.recipes(), is_met)

    def for_budget(self, is_met: Callable[[Graph], bool]) -> Recipe | None:
        """On the device if that can meet it, and else with some steps in float on the CPU."""
        if recipe := self.on_device(is_met):
            return recipe
        plain, widest = self.tuned.recipe, self.widest()
        floats = self._floats_for_budget(widest, is_met)
        if floats is None:
            return None
        with_floats = replace(plain, raised={**plain.raised, **floats})
        wider = {step_id: own for step_id, own in self._wider.items() if step_id not in floats}
        if not wider or is_met(self._quantized(with_floats)):
            return with_floats
        return self._first(self._widening(with_floats, wider).recipes(), is_met)

    def recipes(self) -> list[Recipe]:
        """From the cheapest that raises any step on the device, to the widest."""
        return self._widening(self.tuned.recipe, self._wider).recipes() if self._wider else []

    def widest(self) -> Recipe:
        plain = self.tuned.recipe
        return self._widening(plain, self._wider).widest()

    def _floats_for_budget(
        self, widest: Recipe, is_met: Callable[[Graph], bool]
    ) -> dict[Hashable, Precision] | None:
        steps = self.tuned.graph.steps
        integer = (step.id for step in steps if widest.precision_of(step) in INTEGERS)
        to_float: dict[Hashable, Precision] = {i: "float32" for i in integer if i not in self.fixed}
        if not to_float:
            return None
        widening = self._widening(widest, to_float)
        if not is_met(self._quantized(widening.widest())):
            return None
        recipe = self._first(widening.recipes(), is_met)
        # A model that is all float again is no fit.
        working = [step for step in steps if step.definition.multiplies] or steps
        if not any(recipe.precision_of(step) in INTEGERS for step in working):
            return None
        return {step_id: own for step_id, own in recipe.raised.items() if own == "float32"}

    @cached_property
    def _wider(self) -> Mapping[Hashable, Precision]:
        return wider_on_device(self.tuned, self.corrections.target, self.fixed)

    @cached_property
    def _with_residuals(self) -> Widening:
        layers = layers_for_residuals(self.tuned, self.corrections.target, self._wider)
        return Widening(self.tuned, self._wider, self.noises, self.corrections, layers)

    def _widening(self, recipe: Recipe, wider: Mapping[Hashable, Precision]) -> Widening:
        return Widening(replace(self.tuned, recipe=recipe), wider, self.noises, self.corrections)

    def _first(self, recipes: Sequence[Recipe], is_met: Callable[[Graph], bool]) -> Recipe:
        """The last is known to do."""
        position = bisect_left(recipes[:-1], True, key=lambda each: is_met(self._quantized(each)))
        return recipes[position]

    def _quantized(self, recipe: Recipe) -> Graph:
        return quantize(self.tuned.graph, recipe)
