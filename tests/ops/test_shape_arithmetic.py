"""Shapes that a graph computes from other shapes stay symbolic, proven, and right."""

import numpy as np
import pytest

from delegate import Session
from delegate.testing import ModelBuilder
from tests.support.litert import LiteRt, assert_all_close


def by_gather(b, shape, axis):
    return b.op("GATHER", shape, [axis])


def by_scalar_gather(b, shape, axis):
    return b.op("EXPAND_DIMS", b.op("GATHER", shape, axis), 0)


def by_slice(b, shape, axis):
    return b.op("SLICE", shape, [axis], [1])


def by_strided_slice(b, shape, axis):
    return b.op("PACK", b.op("STRIDED_SLICE", shape, [axis], [axis + 1], [1], shrink_axis_mask=1))


def by_unpack(b, shape, axis):
    return b.op("PACK", b.node("UNPACK", [shape], 3)[axis])


def by_split(b, shape, axis):
    return b.node("SPLIT", [0, shape], 3)[axis]


def by_reversal(b, shape, axis):
    return b.op("SLICE", b.op("REVERSE_V2", shape, [0]), [2 - axis], [1])


def join(b, *parts):
    return b.op("CONCATENATION", *parts)


# Each takes x of shape [n, m, 4] and the lists [n] and [m], and has the shape beside it.
USES = {
    "reshape": (lambda b, x, n, m: b.op("RESHAPE", x, join(b, m, [2], [-1], n)), "m 2 2 n"),
    "fill": (lambda b, x, n, m: b.op("FILL", join(b, m, [3], n), 1.5), "m 3 n"),
    "tile": (lambda b, x, n, m: b.op("TILE", [[1.0, 2.0]], join(b, m, [3])), "m 6"),
    "broadcast": (lambda b, x, n, m: b.op("BROADCAST_TO", x, join(b, m, n, m, [4])), "m n m 4"),
    "range": (lambda b, x, n, m: b.op("RANGE", 0, b.op("SQUEEZE", m), 1), "m"),
    "slice": (lambda b, x, n, m: b.op("SLICE", x, [0, 0, 1], join(b, n, [-1], [2])), "n m 2"),
    "one_hot": (lambda b, x, n, m: b.op("ONE_HOT", [0, 2], n, 1.0, 0.0, axis=-1), "2 n"),
    "broadcast_args": (
        lambda b, x, n, m: b.op(
            "FILL", b.op("BROADCAST_ARGS", join(b, n, [1]), join(b, [3], [1], m)), 2.0
        ),
        "3 n m",
    ),
    "pad_then_slice": (
        lambda b, x, n, m: b.op(
            "SLICE",
            b.op("PAD", x, b.op("RESHAPE", join(b, m, [0, 0, 0, 1, 1]), [3, 2])),
            join(b, m, [0, 0]),
            [-1, -1, -1],
        ),
        "n m 6",
    ),
    "split": (
        lambda b, x, n, m: b.node("SPLIT_V", [b.op("TILE", x, [2, 1, 1]), join(b, n, [-1]), 0], 2)[
            1
        ],
        "n m 4",
    ),
    "rank": (
        lambda b, x, n, m: b.op(
            "TRANSPOSE", x, b.op("REVERSE_V2", b.op("RANGE", 0, b.op("RANK", x), 1), [0])
        ),
        "4 m n",
    ),
}


def check(npu, read, use, claim):
    b = ModelBuilder()
    x = b.input("x", [None, None, 4])
    shape = b.op("SHAPE", x, out_type="int32")
    model = b.build(use(b, x, read(b, shape, 0), read(b, shape, 1)))
    litert, rng = LiteRt(model), np.random.default_rng(0)
    with Session(model, npu) as session:
        names = dict(zip("nm", session.inputs[0].shape, strict=False))
        assert session.outputs[0].shape == tuple(names.get(d) or int(d) for d in claim.split())
        assert len(session.plan.partitions) == 1
        for sizes in [(2, 3), (5, 1), (2, 3), (3, 2)]:
            values = rng.standard_normal((*sizes, 4)).astype(np.float32)
            assert_all_close(session.run(values), litert.run([values]), 0)


@pytest.mark.parametrize(
    "read",
    [by_gather, by_scalar_gather, by_slice, by_strided_slice, by_unpack, by_split, by_reversal],
)
def test_each_way_of_reading_a_dim_is_followed(npu, read):
    check(npu, read, *USES["reshape"])


@pytest.mark.parametrize("use", USES)
def test_each_use_of_a_dim_is_followed(npu, use):
    check(npu, by_gather, *USES[use])


def test_a_window_that_moves_keeps_static_shapes(npu):
    b = ModelBuilder()
    x, start = b.input("x", [6, 5]), b.input("start", [2], "int32")
    window = b.op("SLICE", x, start, [2, 3])
    model = b.build(window, b.op("DYNAMIC_UPDATE_SLICE", x, b.op("REVERSE_V2", window, [0]), start))
    values, litert = np.arange(30, dtype=np.float32).reshape(6, 5), LiteRt(model)
    with Session(model, npu) as session:
        assert [info.shape for info in session.outputs] == [(2, 3), (6, 5)]
        for place in [(0, 0), (4, 2), (4, 2), (1, 1)]:
            inputs = [values := values + 1, np.array(place, np.int32)]
            assert_all_close(session.run(inputs), litert.run(inputs), 0)


@pytest.mark.parametrize(("declared", "fed"), [([3], (1, 1, 3)), ([None, 3], (2, 1, 3))])
def test_the_declared_rank_decides_whether_an_unknown_dim_is_squeezed(npu, declared, fed):
    b = ModelBuilder()
    model = b.build(b.op("SQUEEZE", b.input("x", [None, 1, 3]), shape=declared))
    values = np.random.default_rng(0).standard_normal(fed).astype(np.float32)
    with Session(model, npu) as session:
        assert_all_close(session.run(values), LiteRt(model).run([values]), 0)
