"""Chooses how many levels each layer's weights keep, for a compiler that compresses them.

Each bit that a layer loses saves about the same flash, and time if the layer waits for its
weights, and makes four times the noise. So each layer is cut until its next bit would cost as much
noise for its saving as any other's. With few levels left, most weights are 0.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from delegate.fitting.candidates import Basis
from delegate.fitting.corrections import Corrections
from delegate.fitting.step_costs import cycles_by_step
from delegate.rules.quantization.quantizer import Recipe, quantize

MOST_BITS = 6
"""That a layer can lose."""
_STEPS_IN_A_BIT = 16
_PROBED_BITS = 3
_LEAST_NOISE_SHARE = 1e-3
"""Of what a layer would have by its size. A few samples can miss a layer's error altogether."""
_OFFSETS = np.linspace(-MOST_BITS, 40, 4096)


class WeightLevels:
    """Layers with the same weights count as one."""

    def __init__(
        self,
        basis: Basis,
        corrections: Corrections,
        *,
        flash_bytes: float | None,
        cycles: float | None,
    ) -> None:
        """A saving counts as its share of the flash or the cycles that are allowed."""
        self._basis, self._corrections = basis, corrections
        sizes = sizes_of_weights(basis)
        savings = {key: size / 8 / (flash_bytes or math.inf) for key, size in sizes.items()}
        if cycles:
            for key, saved in self._cycles_for_a_bit().items():
                savings[key] += saved / cycles
        self._savings = {key: saving for key, saving in savings.items() if saving > 0}
        self._noises = noises_of_weights(basis)

    @property
    def saving_for_a_bit(self) -> float:
        return sum(self._savings.values())

    def coarseness(self, bits: float) -> dict[Hashable, float]:
        """For a saving as large as if all the layers lost so many bits."""
        if not (bits and self._savings):
            return {}
        savings = np.array(list(self._savings.values()))
        noises = np.array([self._noises[key] for key in self._savings])
        lead = np.log2(savings / noises) / 2

        def lost(offset: float) -> np.ndarray:
            return np.asarray((lead - lead.max() + offset).clip(0, MOST_BITS))

        position = bisect_left(
            _OFFSETS[:-1], bits, key=lambda o: np.average(lost(o), weights=savings)
        )
        steps = np.rint(lost(_OFFSETS[position]) * _STEPS_IN_A_BIT)
        return dict(zip(self._savings, (2 ** (steps / _STEPS_IN_A_BIT)).tolist(), strict=True))

    def applied(self, recipe: Recipe, bits: float) -> Recipe:
        if not (coarseness := self.coarseness(bits)):
            return recipe
        rounder = self._basis.rounder
        layers = rounder.rounded(self._basis.tuned.recipe, compensates=True, coarseness=coarseness)
        cut = {i: layers[i] for i in layers if coarseness.get(rounder.weights_of[i], 1) > 1}
        return replace(
            recipe, layers={**recipe.layers, **cut}, wide_layers={**recipe.wide_layers, **cut}
        )

    def _cycles_for_a_bit(self) -> dict[Hashable, float]:
        tuned, rounder = self._basis.tuned, self._basis.rounder
        coarse = with_probed_levels(self._basis)
        before, after = (
            cycles_by_step(quantize(tuned.graph, recipe), self._corrections)
            for recipe in (tuned.recipe, coarse)
        )
        saved: dict[Hashable, float] = defaultdict(float)
        if before and after:
            for step_id in coarse.layers:
                gain = max(before[step_id] - after[step_id], 0)
                saved[rounder.weights_of[step_id]] += gain / _PROBED_BITS
        return saved


def with_probed_levels(basis: Basis) -> Recipe:
    """With all layers cut alike, to see what that saves."""
    recipe, rounder = basis.tuned.recipe, basis.rounder
    coarseness = dict.fromkeys(rounder.weights_of.values(), 2.0**_PROBED_BITS)
    layers = rounder.rounded(recipe, compensates=False, coarseness=coarseness)
    return replace(recipe, layers=layers, wide_layers={})


def sizes_of_weights(basis: Basis) -> dict[Hashable, int]:
    """By the key that the layers with those weights share."""
    weights_of, layers = basis.rounder.weights_of, basis.rounder.layers(basis.tuned.recipe)
    return {weights_of[step.id]: step.reads[1].operand.expected_size for step in layers}


def noises_of_weights(basis: Basis) -> dict[Hashable, float]:
    """What each layer's weights put on the outputs in 8 bits, by the same keys."""
    sizes = sizes_of_weights(basis)
    noises = dict.fromkeys(sizes, 0.0)
    for source, noise in basis.noises.items():
        for step_id in source.steps if source.needs_float else ():
            if (key := basis.rounder.weights_of.get(step_id)) in noises:
                noises[key] += noise
    least = _LEAST_NOISE_SHARE * (sum(noises.values()) or 1) / (sum(sizes.values()) or 1)
    return {key: max(noise, least * sizes[key]) for key, noise in noises.items()}
