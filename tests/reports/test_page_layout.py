"""The page's layout, on graphs of every build."""

import random
from itertools import pairwise

import pytest

from delegate.reports.html import layout
from delegate.reports.html.layout import lay_out


def check(boxes, edges):
    found = lay_out(boxes, edges)
    assert sorted(found.places) == sorted(boxes)
    ordered = sorted(found.places.values(), key=lambda place: place[::-1])
    assert all(a[1] < b[1] or b[0] - a[0] > 0.999 for a, b in pairwise(ordered))
    assert ordered[-1][1] == found.rows - 1
    for (a, b), bends in found.routes.items():
        assert [row for _, row in bends] == list(range(found.places[a][1] + 1, found.places[b][1]))
        assert found.places[a][1] < found.places[b][1]
    return found


@pytest.mark.parametrize("seed", range(20))
def test_boxes_never_overlap_and_edges_lead_down(seed):
    rng = random.Random(seed)
    boxes = rng.sample(range(1000), rng.randint(1, 60))
    pairs = ((rng.choice(boxes[:i]), box) for i, box in enumerate(boxes) if i for _ in range(2))
    edges = list({pair: None for pair in pairs if rng.random() < 0.6})
    assert set(check(boxes, edges).routes) == set(edges)


def test_bends_are_told_from_boxes_when_there_are_several_components():
    edges = [(0, 4), (2, 7), (2, 3), (1, 7), (3, 6), (3, 5)]
    assert set(check(range(8), edges).routes) == set(edges)


def test_a_deep_graph_is_laid_out_in_slabs():
    boxes = range(3 * layout.SLAB)
    found = check(boxes, list(pairwise(boxes)))
    assert [found.places[box] for box in boxes] == [(0, row) for row in boxes]
    assert len(found.routes) == len(boxes) - 3


def test_bends_are_bounded_when_every_node_reads_the_first():
    boxes = range(2000)
    chain = list(pairwise(boxes))
    skips = [(a, a + gap) for a in boxes[:-50] for gap in (20, 50)] + [(0, b) for b in boxes[51:]]
    found = check(boxes, chain + skips)
    assert set(chain) < set(found.routes)
    assert sum(map(len, found.routes.values())) <= layout._MOST_BENDS
