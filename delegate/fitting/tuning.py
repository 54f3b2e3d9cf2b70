"""Tries each refinement of a quantized graph, and keeps those that measure better.

They are equalization, bias correction, compensated rounding, and ranges that are chosen by the
error that they cause. All are judged on held-out samples.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from delegate.fitting.calibration import Calibration
from delegate.fitting.layer_rounding import LayerRounder
from delegate.fitting.measuring import Measurer
from delegate.graph.graph import Graph, Step
from delegate.graph.value import constant
from delegate.ops.layers import Weighted
from delegate.rules.quantization.equalization import Equalized, equalized
from delegate.rules.quantization.expansions import expanded
from delegate.rules.quantization.quantizer import Recipe, quantize
from delegate.rules.quantization.ranges import choose_ranges, with_headroom
from delegate.rules.quantization.rounding import RoundedLayer
from delegate.rules.quantization.schemes import INTEGERS, WIDE
from delegate.rules.quantization.weights import dequantized

_CAUTION = 2.0
"""Clipping errors all have one sign, so they add up where rounding errors cancel."""
_STRENGTH = 0.8
_SWAMPED = 0.1
"""With this much noise the graph is bound for 16 bits, and 8-bit figures say little."""
_AS_GOOD = 1.25
"""Equalized, more steps can stay in 8 bits, which is worth a little noise in 16."""


@dataclass(frozen=True)
class Tuned:
    graph: Graph
    """In float, and equalized if that helped."""
    recipe: Recipe
    steps: tuple[str, ...] = ()
    """The refinements that were kept."""


def tune(
    graph: Graph, recipe: Recipe, calibration: Calibration, held_out: Measurer, progress: bool
) -> tuple[Tuned, LayerRounder]:
    """Also gives what can round its layers again."""
    tuner = _Tuner(graph, calibration, held_out, progress)
    tuned = tuner.with_ranges(Tuned(graph, recipe))
    tuned = tuner.with_equalization(tuned)
    tuned = tuner.with_rounding(tuned)
    if recipe.precision not in WIDE:  # 16 bits have room for the whole range
        tuned = tuner.with_clipping(tuned)
    return tuner.with_headroom(tuned), tuner.rounder


class _Tuner:
    def __init__(
        self, graph: Graph, calibration: Calibration, held_out: Measurer, progress: bool
    ) -> None:
        self._original, self._moments = graph, calibration.moments
        self._held_out, self._progress = held_out, progress
        self._form = Equalized(graph, calibration.statistics, {})
        self.rounder = self._rounder_for(self._form)

    def with_ranges(self, tuned: Tuned, form: Equalized | None = None) -> Tuned:
        graph, seen, _ = form or self._form
        inner = choose_ranges(expanded(graph, tuned.recipe.expansions), seen, None)
        ranges = inner | choose_ranges(graph, seen, None)
        return Tuned(graph, replace(tuned.recipe, ranges=ranges, wide_ranges=ranges), tuned.steps)

    def with_equalization(self, plain: Tuned) -> Tuned:
        per_channel = plain.recipe.per_channel
        form = equalized(plain.graph, self._form.statistics, _STRENGTH, per_channel=per_channel)
        if not form.factors:
            return plain
        even = replace(self.with_ranges(plain, form), steps=(*plain.steps, "equalization"))
        # The weights' mean errors would decide it otherwise, and those are taken off anyway.
        even_rounder = self._rounder_for(form)
        trials = [
            _with_layers(each, rounder.rounded(each.recipe, compensates=False))
            for each, rounder in ((plain, self.rounder), (even, even_rounder))
        ]
        before, after = map(self._noise, trials)
        if min(before, after) > _SWAMPED:
            before, after = (self._noise(_in_16_bits(each)) for each in trials)
            before *= _AS_GOOD
        if after >= before:
            return plain
        self._form, self.rounder = form, even_rounder
        return even

    def with_rounding(self, nearest: Tuned) -> Tuned:
        """Judged with float activations, whose own noise would hide the weights'."""
        best, least = nearest, self._weights_noise(nearest)
        for steps in (("bias correction",), ("bias correction", "compensated rounding")):
            compensates = "compensated rounding" in steps
            layers = self.rounder.rounded(
                nearest.recipe, compensates=compensates, progress=self._progress and compensates
            )
            recipe = replace(nearest.recipe, layers=layers)
            candidate = Tuned(nearest.graph, recipe, (*nearest.steps, *steps))
            if layers and (noise := self._weights_noise(candidate)) < least:
                best, least = candidate, noise
        if not best.recipe.layers:
            return best
        compensates = "compensated rounding" in best.steps
        wide_layers = self.rounder.rounded(_in_16_bits(best).recipe, compensates=compensates)
        return replace(best, recipe=replace(best.recipe, wide_layers=wide_layers))

    def with_clipping(self, whole: Tuned) -> Tuned:
        ranges = {
            **whole.recipe.ranges,
            **choose_ranges(whole.graph, self._form.statistics, _CAUTION),
        }
        clipped = Tuned(
            whole.graph, replace(whole.recipe, ranges=ranges), (*whole.steps, "clipping")
        )
        return clipped if self._noise(clipped) < self._noise(whole) else whole

    def with_headroom(self, tuned: Tuned) -> Tuned:
        """It costs a little on any few samples, and spares fresh ones a rare but large error."""
        ranges = with_headroom(tuned.graph, tuned.recipe.ranges, self._form.statistics)
        return replace(tuned, recipe=replace(tuned.recipe, ranges=ranges))

    def _rounder_for(self, form: Equalized) -> LayerRounder:
        return LayerRounder(self._original, self._moments, form.graph, form.factors)

    def _noise(self, tuned: Tuned) -> float:
        return self._held_out.measure(quantize(tuned.graph, tuned.recipe)).noise.share

    def _weights_noise(self, tuned: Tuned) -> float:
        steps = (with_rounded_weights(step, tuned.recipe) for step in tuned.graph.steps)
        return self._held_out.measure(tuned.graph.with_steps(steps)).noise.share


def _with_layers(tuned: Tuned, layers: Mapping[Hashable, RoundedLayer]) -> Tuned:
    return replace(tuned, recipe=replace(tuned.recipe, layers=layers))


def _in_16_bits(tuned: Tuned) -> Tuned:
    return replace(tuned, recipe=replace(tuned.recipe, precision=tuned.recipe.wide))


def with_rounded_weights(step: Step, recipe: Recipe) -> Step:
    """A layer in float, with the weights and the bias that its integers stand for."""
    if not isinstance(step.definition, Weighted) or recipe.precision_of(step) not in INTEGERS:
        return step
    inputs = [*step.inputs, None][: max(len(step.inputs), 3)]
    rounded = recipe.rounded_layer(step)
    inputs[1] = constant(dequantized(rounded.weights), np.float32)
    if rounded.bias_change.any():
        bias = inputs[2].operand.value if inputs[2] else 0
        inputs[2] = constant(bias + rounded.bias_change, np.float32)
    return replace(step, inputs=tuple(inputs))
