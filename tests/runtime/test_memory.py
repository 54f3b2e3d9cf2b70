"""Layouts keep live blocks apart, and stay near the lower bound."""

import itertools
import random

import pytest

from delegate.runtime.memory import lay_out, lower_bound


def assert_apart(layout, sizes, lifetimes, alignment):
    for offset, room, size in zip(layout.offsets, layout.rooms, sizes, strict=True):
        assert offset % alignment == 0
        assert size <= room <= layout.size - offset
    for a, b in itertools.combinations(range(len(sizes)), 2):
        if max(lifetimes[a][0], lifetimes[b][0]) <= min(lifetimes[a][1], lifetimes[b][1]):
            ends = [layout.offsets[block] + layout.rooms[block] for block in (a, b)]
            assert min(ends) <= max(layout.offsets[a], layout.offsets[b])


@pytest.mark.parametrize(
    ("blocks", "steps", "longest", "rounds"),
    [(0, 1, 1, 1), (5, 4, 3, 200), (40, 30, 8, 50), (700, 20, 60, 1)],  # the last is too crowded
)
def test_live_blocks_never_overlap(blocks, steps, longest, rounds):
    rng = random.Random(blocks)
    for _ in range(rounds):
        sizes = [rng.choice([0, 1, 64, rng.randrange(1000)]) for _ in range(blocks)]
        firsts = [rng.randrange(steps) for _ in sizes]
        lifetimes = [(first, first + rng.randrange(longest)) for first in firsts]
        alignment = rng.choice([1, 64])
        layout = lay_out(sizes, lifetimes, alignment)
        assert_apart(layout, sizes, lifetimes, alignment)
        live = (
            sum(size for size, (a, b) in zip(sizes, lifetimes, strict=True) if a <= step <= b)
            for step in range(steps + longest)
        )
        assert max(live) == lower_bound(sizes, lifetimes) <= layout.size


def test_a_chain_needs_no_more_than_its_largest_neighbours():
    rng = random.Random(0)
    for _ in range(200):
        sizes = [rng.randrange(1, 100) for _ in range(12)]
        layout = lay_out(sizes, [(step, step + 1) for step in range(12)])
        assert layout.size == max(map(sum, itertools.pairwise(sizes)))


def test_thousands_of_parallel_branches_still_reuse_memory():
    lifetimes = [(0, 1)] * 3000 + [(2, 3)] * 3000
    layout = lay_out([8] * 6000, lifetimes)
    assert layout.size == 24000
    assert len(set(layout.offsets[:3000])) == len(set(layout.offsets[3000:])) == 3000
