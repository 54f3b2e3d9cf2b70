"""What LiteRT cannot check of the ops that move elements: empty tensors, and bad operands."""

import numpy as np
import pytest

from delegate import DelegateError, Session
from delegate.ir.tensors import Operand
from delegate.ops.shapes import Rank
from delegate.runtime import evaluate
from delegate.testing import ModelBuilder

X = np.arange(12, dtype=np.float32).reshape(3, 4)
IMAGE = X.reshape(1, 3, 2, 2)
NONE = np.zeros((0, 4), np.float32)
ONE, ZERO = np.float32(1), np.float32(0)


def run(npu, op, inputs, ranks, dtype=np.float32, **options):
    """Runs one op whose operands all arrive at run time, so that no check can come earlier."""
    arrays = [x if isinstance(x, np.ndarray | np.generic) else np.int32(x) for x in inputs]
    b = ModelBuilder()
    tensors = [b.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(arrays)]
    outputs = b.node(op, tensors, [b.tensor([None] * rank, dtype) for rank in ranks], **options)
    with Session(b.build(*outputs), npu) as session:
        return list(session.run([np.asarray(x) for x in arrays]).values())


def no_indices(*shape):
    return np.zeros(shape, np.int32)


@pytest.mark.parametrize(
    ("op", "inputs", "wanted"),
    [
        ("PAD", [NONE, [[1, 1], [0, 1]]], [np.zeros((2, 5))]),
        ("PADV2", [NONE, [[1, 0], [0, 0]], ONE], [np.ones((1, 4))]),
        ("MIRROR_PAD", [NONE, [[0, 0], [1, 2]]], [np.zeros((0, 7))]),
        ("TRANSPOSE", [NONE, [1, 0]], [NONE.T]),
        ("TILE", [NONE, [2, 2]], [np.zeros((0, 8))]),
        ("SLICE", [X, [3, 0], [-1, 4]], [NONE]),
        ("SPLIT_V", [X, [0, -1], 0], [NONE, X]),
        ("GATHER", [X, no_indices(0)], [NONE]),
        ("GATHER_ND", [X, no_indices(2, 0)], [np.stack([X, X])]),
        ("SCATTER_ND", [no_indices(0, 1), NONE, [2, 4]], [np.zeros((2, 4))]),
        ("SPARSE_TO_DENSE", [no_indices(0, 2), [1, 2], NONE[:, 0], ONE], [np.ones((1, 2))]),
        ("DYNAMIC_UPDATE_SLICE", [X, NONE, [1, 0]], [X]),
        ("SPACE_TO_BATCH_ND", [NONE.reshape(1, 0, 4), [2], [[1, 1]]], [np.zeros((2, 1, 4))]),
        ("ONE_HOT", [[1, 2], 0, ONE, ZERO], [np.zeros((2, 0))]),
        ("RANGE", [ONE, ONE, ONE], [np.zeros(0)]),
        ("WHERE", [X < 0], [np.zeros((0, 2))]),
        ("REVERSE_V2", [IMAGE, [3, 1]], [IMAGE[:, ::-1, :, ::-1]]),
    ],
)
def test_edge_of_the_domain(npu, op, inputs, wanted):
    dtype = np.int64 if op == "WHERE" else np.float32
    options = {"axis": -1} if op == "ONE_HOT" else {}
    results = run(npu, op, inputs, [x.ndim for x in wanted], dtype, **options)
    for got, expected in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(got, expected.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("op", "inputs", "ranks", "options", "message"),
    [
        ("TRANSPOSE", [X, [0, -2]], [2], {}, "one axis twice"),
        ("TRANSPOSE", [X, [0, 1, 2]], [2], {}, "length of the permutation"),
        ("EXPAND_DIMS", [X, 3], [3], {}, "axis 3 does not exist"),
        ("EXPAND_DIMS", [X, [0, 1]], [3], {}, "must be one value"),
        ("SQUEEZE", [X], [1], {"squeeze_dims": [0]}, "dim of axis 0"),
        ("PAD", [X, [[0, 0], [-1, 0]]], [2], {}, "must not be negative"),
        ("PAD", [X, [[0, 2**30], [0, 2**30]]], [2], {}, "above the limit"),
        ("MIRROR_PAD", [X, [[3, 0], [0, 0]]], [2], {}, "too short to mirror 3"),
        ("SLICE", [X, [2, 0], [2, 4]], [2], {}, "2 elements from index 2 do not fit"),
        ("SLICE", [X, [-1, 0], [1, 4]], [2], {}, "must not be negative"),
        ("SLICE", [X, [4, 0], [-1, 4]], [2], {}, "from index 4 do not fit"),
        ("SPLIT", [0, X], [2, 2], {}, "multiple of 2"),
        ("SPLIT", [1, X], [2, 2], {"num_splits": 2**30}, "but has 2 outputs"),
        ("SPLIT_V", [X, [1, 1], 0], [2, 2], {}, "sum of the sizes"),
        ("SPLIT_V", [X, [-1, -1], 0], [2, 2], {}, "must not be negative"),
        ("UNPACK", [X], [1, 1], {}, "number of outputs"),
        ("GATHER", [X, [0, 3]], [2], {}, "index 3 is outside a dim of 3"),
        ("GATHER", [X, [-1]], [2], {}, "index -1 is outside"),
        ("GATHER", [X, [0, 1, 4]], [1], {"axis": 1, "batch_dims": 1}, "index 4 is outside"),
        ("GATHER", [X, [0]], [2], {"batch_dims": 1}, "batch_dims 1 does not suit"),
        ("GATHER_ND", [X, [[0, 4]]], [1], {}, "index 4 is outside a dim of 4"),
        ("EMBEDDING_LOOKUP", [[3], X], [2], {}, "index 3 is outside"),
        ("SCATTER_ND", [[[0], [1], [5]], X, [5, 4]], [2], {}, "index 5 is outside"),
        ("SCATTER_ND", [[[0], [1]], X, [5, 4]], [2], {}, "shape of the updates"),
        ("SPARSE_TO_DENSE", [[2], [2], ONE, ZERO], [1], {}, "index 2 is outside"),
        ("ONE_HOT", [[0], -1, ONE, ZERO], [2], {}, "negative dim"),
        ("DEPTH_TO_SPACE", [IMAGE], [4], {"block_size": 2}, "multiple of 4"),
        ("SPACE_TO_DEPTH", [IMAGE], [4], {"block_size": 0}, "at least 1"),
        ("SPACE_TO_BATCH_ND", [IMAGE, [2], [[0, 0]]], [4], {}, "multiple of 2"),
        ("BATCH_TO_SPACE_ND", [IMAGE, [0], [[0, 0]]], [4], {}, "below 1"),
        ("BATCH_TO_SPACE_ND", [IMAGE, [1], [[2, 2]]], [4], {}, "negative dim"),
        ("TILE", [X, [2**20, 2**20]], [2], {}, "above the limit"),
        ("REVERSE_V2", [X, [2]], [2], {}, "axis 2 does not exist"),
        ("REVERSE_SEQUENCE", [X, [0, 5, 1]], [2], {"seq_dim": 1}, "from 0 to 4, but is 5"),
        ("BROADCAST_TO", [X, [6, 4]], [2], {}, "does not broadcast"),
        ("FILL", [[2, -1], ONE], [2], {}, "must not be negative"),
        ("RANGE", [ZERO, ONE, ZERO], [1], {}, "step is 0"),
        ("RANGE", [ONE, ZERO, ONE], [1], {}, "do not lead"),
        ("RANGE", [ZERO, np.float32("inf"), ONE], [1], {}, "has no end"),
        ("RANGE", [ZERO, np.float32(1e30), ONE], [1], {}, "above the limit"),
        ("DYNAMIC_UPDATE_SLICE", [X, X.T.copy(), [0, 0]], [2], {}, "do not fit"),
        ("MATRIX_SET_DIAG", [X, X[0]], [2], {}, "new diagonal"),
    ],
)
def test_bad_operands_get_a_clear_error(op, inputs, ranks, options, message):
    with pytest.raises(DelegateError, match=message):
        run(None, op, inputs, ranks, **options)


def test_rank_has_a_kernel_for_clients_that_do_not_fold_it():
    (rank,) = evaluate(Rank(), [Operand.constant(IMAGE)], [Operand.constant(no_indices())])
    np.testing.assert_array_equal(rank, np.int32(4), strict=True)


def test_an_unsigned_table_with_a_zero_point_is_dequantized_with_it(npu):
    b = ModelBuilder()
    table = b.constant([[0, 200], [130, 255]], "uint8", scale=0.5, zero_point=128)
    rows = b.op("EMBEDDING_LOOKUP", b.input("ids", [2], "int32"), table, dtype="float32")
    with Session(b.build(rows), npu) as session:
        (got,) = session.run(np.int32([1, 0])).values()
    assert got.tolist() == [[1, 63.5], [-64, 36]]
