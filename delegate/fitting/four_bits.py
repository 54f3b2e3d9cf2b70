"""Chooses the layers that get 4-bit weights, for a compiler that compresses none."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache

from delegate.fitting.candidates import Basis
from delegate.fitting.levels import noises_of_weights, sizes_of_weights
from delegate.planner.target import Target
from delegate.planner.writing.acceptance import ask
from delegate.rules.quantization.quantizer import Recipe, quantize
from delegate.rules.quantization.schemes import WIDE

_BITS_SAVED = 4
_COARSENESS = 127 / 7


class FourBitLayers:
    """They are taken in order of their noise for each weight. Layers with the same weights count
    as one."""

    def __init__(self, basis: Basis, target: Target, flash_bytes: float) -> None:
        self._basis, self._target = basis, target
        self._taken_in = cache(self._ask_about)
        self._sizes = sizes_of_weights(basis)
        self._flash_bytes = flash_bytes

    @property
    def saving_for_a_bit(self) -> float:
        weights_of = self._basis.rounder.weights_of
        taken = {weights_of[i] for i in self._taken_in(self._basis.tuned.recipe.precision)}
        return sum(self._sizes[key] for key in taken) / 8 / self._flash_bytes

    def applied(self, recipe: Recipe, bits: float) -> Recipe:
        """For a saving as large as if all the layers lost so many bits, or else the largest."""
        rounder, plain = self._basis.rounder, self._basis.tuned.recipe
        layers: dict[Hashable, list[Hashable]] = {}
        for step in rounder.layers(recipe):
            precision = recipe.wide if recipe.precision_of(step) in WIDE else plain.precision
            if step.id in self._taken_in(precision):
                layers.setdefault(rounder.weights_of[step.id], []).append(step.id)
        noises = noises_of_weights(self._basis)
        to_save = bits * sum(self._sizes[key] for key in layers)
        chosen: set[Hashable] = set()
        for key in sorted(layers, key=lambda key: noises[key] / self._sizes[key]):
            if to_save > 0:
                chosen.update(layers[key])
                to_save -= _BITS_SAVED * self._sizes[key]
        recipe = recipe.with_weights(frozenset(chosen), "int4")
        rounded = rounder.rounded(recipe, compensates=True)
        cut = {i: replace(rounded[i], coarseness=_COARSENESS) for i in chosen}
        return replace(
            recipe, layers={**recipe.layers, **cut}, wide_layers={**recipe.wide_layers, **cut}
        )

    def _ask_about(self, precision: str) -> frozenset[Hashable]:
        """The ids of the layers that the device takes in 4 bits beside such activations."""
        tuned = self._basis.tuned
        layers = self._basis.rounder.layers(tuned.recipe)
        recipe = tuned.recipe.with_weights(frozenset(step.id for step in layers), "int4")
        if precision in WIDE:
            recipe = replace(recipe, precision=recipe.wide)
        had_more = (step for step in layers if tuned.recipe.weight_type_of(step) != "int4")
        possible = frozenset(s.id for s in had_more if recipe.weight_type_of(s) == "int4")
        return possible and possible - ask(quantize(tuned.graph, recipe), self._target).refused
