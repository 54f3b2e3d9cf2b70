"""Rounds each layer of a calibrated graph, from the moments of its inputs."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from delegate.graph.graph import Graph, Step
from delegate.ir.tensors import Array
from delegate.progress import tracked
from delegate.rules.quantization.layer_inputs import Moments, Unfolding, is_layer, moments_key
from delegate.rules.quantization.quantizer import Recipe
from delegate.rules.quantization.rounding import RoundedLayer, rounded_layer
from delegate.rules.quantization.schemes import INTEGERS
from delegate.rules.quantization.weights import coarsened


class LayerRounder:
    def __init__(
        self,
        calibrated: Graph,
        moments: Mapping[Hashable, Moments],
        graph: Graph,
        factors: Mapping[Hashable, Array],
    ) -> None:
        """`graph` is the calibrated one, with its tensors' channels multiplied by the `factors`."""
        keys = {step.id: moments_key(step) for step in calibrated.steps if is_layer(step)}
        self.weights_of = {step_id: key for step_id, key in keys.items() if key in moments}
        """By the id of each layer, a key that those with the same weights share."""
        self._moments, self._graph, self._factors = moments, graph, factors
        self._known: dict[Hashable, RoundedLayer] = {}

    def layers(self, recipe: Recipe) -> list[Step]:
        steps = (step for step in self._graph.steps if step.id in self.weights_of)
        return [step for step in steps if recipe.precision_of(step) in INTEGERS]

    def rounded(
        self,
        recipe: Recipe,
        *,
        compensates: bool,
        coarseness: Mapping[Hashable, float] | None = None,
        progress: bool = False,
    ) -> dict[Hashable, RoundedLayer]:
        """`coarseness` has the factor by which a layer's steps are larger than 8 bits allow."""
        layers = self.layers(recipe)
        rounded = {}
        for step in tracked(layers, "Rounding weights", len(layers), progress):
            weights_key = self.weights_of[step.id]
            factor = coarseness.get(weights_key, 1) if coarseness else 1
            key = weights_key, recipe.weight_form_of(step), compensates, factor
            if key not in self._known:
                self._known[key] = self._layer(step, recipe, compensates, factor)
            rounded[step.id] = self._known[key]
        return rounded

    def _layer(self, step: Step, recipe: Recipe, compensates: bool, factor: float) -> RoundedLayer:
        unfolding, weights = Unfolding.of(step), step.reads[1].operand.value
        rounded = rounded_layer(
            unfolding,
            weights,
            coarsened(recipe.nearest_weights(step), weights, factor),
            self._moments[self.weights_of[step.id]],
            self._factors.get(step.reads[0].key, np.ones(unfolding.channels)),
            compensates=compensates,
        )
        return replace(rounded, coarseness=factor)
