"""Finds the sets of steps to widen that remove the most noise for their cycles.

At a given price of noise in cycles, the best set is a minimum cut: a step pays for being wide, a
tensor for each conversion, and a source of error unless all its steps are wide. As the price rises,
the sets only grow.
"""

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

from delegate.fitting.min_cut import SINK, SOURCE, FlowNetwork

_PRICE_STEP = 1.5
_MOST_PRICES = 60
_NEGLIGIBLE = 1e-7
"""Of all the noise that could be removed."""


@dataclass(frozen=True)
class TensorConversion:
    """Of one tensor. It is paid for once if any reader differs from the writer."""

    writer: Hashable
    readers: Collection[Hashable]
    cycles: float


@dataclass(frozen=True)
class Choices:
    """Steps, inputs and residuals are units. One that cannot be widened is wide or narrow."""

    extra_cycles: Mapping[Hashable, float]
    """For each that can be."""
    already_wide: Collection[Hashable]
    conversions: Collection[TensorConversion]
    noises: Collection[tuple[frozenset[Hashable], float]]
    """Each with the units that remove it."""

    def cycles_of(self, units: Collection[Hashable]) -> float:
        """What widening those adds, with the conversions."""
        wide = {*units, *self.already_wide}
        cycles = sum(max(self.extra_cycles[unit], 0) for unit in units)
        for each in self.conversions:
            if any((reader in wide) != (each.writer in wide) for reader in each.readers):
                cycles += each.cycles
        return cycles

    def removable(self) -> list[tuple[frozenset[Hashable], float]]:
        open_units = ((units.difference(self.already_wide), noise) for units, noise in self.noises)
        return [
            (own, n) for own, n in open_units if own and n > 0 and own <= self.extra_cycles.keys()
        ]


def frontier(choices: Choices) -> list[frozenset[Hashable]]:
    """Ever larger sets of units, of which the last has them all."""
    removable = choices.removable()
    total = sum(noise for _, noise in removable)
    sets: list[frozenset[Hashable]] = []
    if total:
        prices = [
            max(sum(choices.extra_cycles[unit] for unit in units), 1) / noise
            for units, noise in removable
            if noise > _NEGLIGIBLE * total
        ]
        lowest, highest = min(prices) / 4, 16 * max(prices)
        count = min(math.ceil(math.log(highest / lowest, _PRICE_STEP)), _MOST_PRICES)
        for number in range(count + 1):
            price = lowest * (highest / lowest) ** (number / count)
            sets.append(_best_at(price, choices, removable))
    sets.append(frozenset(choices.extra_cycles))
    return [units for units in dict.fromkeys(sets) if units]


def _best_at(
    price: float, choices: Choices, removable: Collection[tuple[frozenset[Hashable], float]]
) -> frozenset[Hashable]:
    """The source's side of the cut is wide. Whole numbers keep the flows exact."""
    network = FlowNetwork()

    def node(unit: Hashable) -> Hashable:
        if unit in choices.extra_cycles:
            return unit
        return SOURCE if unit in choices.already_wide else SINK

    for unit, cycles in choices.extra_cycles.items():
        network.add(unit, SINK, max(round(cycles), 1))
    for units, noise in removable:
        removed = object()
        network.add(SOURCE, removed, round(price * noise))
        for unit in units:
            network.add(removed, unit, math.inf)
    for conversion in choices.conversions:
        writer = node(conversion.writer)
        narrowed, widened = object(), object()
        network.add(writer, narrowed, round(conversion.cycles))
        network.add(widened, writer, round(conversion.cycles))
        for reader in map(node, conversion.readers):
            network.add(narrowed, reader, math.inf)
            network.add(reader, widened, math.inf)
    return frozenset(network.source_side() & choices.extra_cycles.keys())
