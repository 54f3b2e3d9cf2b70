"""Quantized ops where LiteRT contradicts the model. The oracle is the arithmetic on real values."""

import numpy as np
import pytest

from delegate import Session
from delegate.testing import ModelBuilder


@pytest.fixture
def run(npu):
    """The first output, which the CPU path and the device must agree on."""

    def run(model, **inputs):
        with Session(model, npu) as session:
            on_device = next(iter(session.run(inputs).values()))
        np.testing.assert_array_equal(next(iter(Session(model).run(inputs).values())), on_device)
        return on_device

    return run


@pytest.mark.parametrize(("dtype", "zero"), [("int8", -7), ("uint8", 100)])
def test_matrix_diag_fills_with_the_zero_point(run, dtype, zero):
    b = ModelBuilder()
    model = b.build(b.op("MATRIX_DIAG", b.input("x", [3], dtype, scale=0.5, zero_point=zero)))
    x = np.array([1, 2, 120], dtype)
    np.testing.assert_array_equal(run(model, x=x), np.diag(x.astype(int) - zero) + zero)


@pytest.mark.parametrize(("dtype", "zero"), [("int8", -7), ("uint8", 100)])
def test_scatter_nd_adds_real_values_to_zeros(run, dtype, zero):
    b = ModelBuilder()
    updates = b.input("x", [5], dtype, scale=0.5, zero_point=zero)
    model = b.build(b.op("SCATTER_ND", [[0], [2], [2], [3], [3]], updates, [5]))
    x = (np.array([5, 10, -3, 120, 120]) + zero).astype(dtype)
    wanted = [zero + 5, zero, zero + 7, np.iinfo(dtype).max, zero]
    np.testing.assert_array_equal(run(model, x=x), wanted)
