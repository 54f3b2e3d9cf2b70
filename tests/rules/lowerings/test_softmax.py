"""Quantized SOFTMAX as integer primitives and tables, on a device that lacks it."""

from collections import Counter

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session
from delegate.testing import ModelBuilder
from tests.planner.devices import emitted, placements
from tests.support.data import random_array
from tests.support.litert import LiteRt

OUTPUTS = {
    "int8": {"scale": 1 / 256, "zero_point": -128},
    "uint8": {"scale": 1 / 256, "zero_point": 0},
    "int16": {"scale": 2**-15, "zero_point": 0},
}
WIDENED = {"dtype": "int16", "scale": 2**-16, "zero_point": -32768}
ONCE = {"REDUCE_MAX": 1, "SATURATING_SUM": 1, "COUNT_LEADING_ZEROS": 1}
BYTE_PASSES = ONCE | {"TABLE": 1, "RESCALE": 10, "SUB": 6, "ADD": 4, "LEFT_SHIFT": 5}
INT16_PASSES = ONCE | {"TABLE": 2, "RESCALE": 9, "SUB": 3, "ADD": 2, "LEFT_SHIFT": 2, "MUL": 1}


@pytest.fixture
def lacking(profile):
    """Integers of at most 32 bits, rank 4 at most, and no SOFTMAX."""
    dtypes = ["int8", "uint8", "int16", "int32"]
    path = profile(without=["SOFTMAX", "DIV"], dtypes=dtypes, max_rank=4)
    with Delegate(SimulatedDevice(path), require_full=True) as delegate:
        yield delegate


def softmax(shape, dtype, scale, zero_point=0, beta=1.0, out=None):
    b = ModelBuilder()
    x = b.input("x", shape, dtype, scale=scale, zero_point=zero_point)
    return b.build(b.op("SOFTMAX", x, beta=beta, name="y", **(out or OUTPUTS[dtype])))


def is_marked(plan):
    node = plan.nodes[-1]
    assert node.lowering == ("softmax",)
    assert node.exact or "can saturate" in node.note
    return not node.exact


@pytest.mark.parametrize(
    ("dtype", "passes"), [("int8", BYTE_PASSES), ("uint8", BYTE_PASSES), ("int16", INT16_PASSES)]
)
def test_every_pass_comes_from_the_softmax(lacking, dtype, passes):
    b = ModelBuilder()
    x = b.op("RELU", b.input("x", [1, 2, 3, 10], dtype, scale=0.01))
    plan = Session(b.build(b.op("SOFTMAX", x, beta=1.0, **OUTPUTS[dtype])), lacking).plan
    ((relu, *rest),) = emitted(plan)
    assert relu == ("RELU", 0)
    assert Counter(rest) == {(op, 1): count for op, count in passes.items()}
    assert not is_marked(plan)


@pytest.mark.parametrize(
    ("dtype", "out"), [("int8", None), ("uint8", None), ("int16", None), ("int8", WIDENED)]
)
def test_it_equals_litert_for_any_scale_beta_and_depth(lacking, dtype, out):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    for depth in (1, 2, 3, 10, 64, 255, 256, 500) * 2:
        scale, beta = 2 ** rng.uniform(-4, 10) / 2**limits.bits, 2 ** rng.uniform(-3, 3)
        zero_point = 0 if dtype == "int16" else int(rng.integers(limits.min, limits.max))
        model = softmax([40, depth], dtype, scale, zero_point, beta, out)
        x = random_array(rng, (40, depth), np.dtype(dtype))
        x[0], x[1], x[1, 0] = limits.max, limits.min, limits.max
        got = Session(model, lacking).run([x])["y"]
        np.testing.assert_array_equal(got, LiteRt(model).run([x])[0], strict=True)


@pytest.mark.parametrize("dtype", OUTPUTS)
def test_one_plan_serves_every_batch(lacking, dtype):
    rng = np.random.default_rng(0)
    model = softmax([None, 3, 12], dtype, 20 / np.iinfo(dtype).max)
    session, litert = Session(model, lacking), LiteRt(model)
    assert not is_marked(session.plan)
    for batch in (1, 7, 2):
        x = random_array(rng, (batch, 3, 12), np.dtype(dtype))
        np.testing.assert_array_equal(session.run([x])["y"], litert.run([x])[0])
    assert session.run([x[:0]])["y"].shape == (0, 3, 12)


@pytest.mark.parametrize("depth", [4095, 4096, 8193, 70_000])
def test_bytes_stay_exact_where_a_total_passes_int32(lacking, depth):
    """LiteRT's own total overflows on the flat row, so it is the oracle for the peaked one only."""
    model, x = softmax([2, depth], "int8", 0.05), np.full((2, depth), -128, np.int8)
    x[0, :3] = 127, 120, 90
    session = Session(model, lacking)
    peaked, flat = session.run([x])["y"]
    np.testing.assert_array_equal(peaked, LiteRt(model).run([x[:1]])[0][0])
    assert (flat == -128).all()
    assert not is_marked(session.plan)


@pytest.mark.parametrize(
    ("dtype", "out", "deepest"), [("int16", None, 65_538), ("int8", WIDENED, 4095)]
)
def test_int16_results_are_marked_if_a_total_could_pass_int32(lacking, dtype, out, deepest):
    model, x = softmax([1, deepest], dtype, 0.01, out=out), np.zeros((1, deepest), dtype)
    session = Session(model, lacking)
    np.testing.assert_array_equal(session.run([x])["y"], Session(model).run([x])["y"])
    assert not is_marked(session.plan)
    for depth in (deepest + 1, None):
        assert is_marked(Session(softmax([1, depth], dtype, 0.01, out=out), lacking).plan)


@pytest.mark.parametrize(
    ("dtype", "scale", "beta", "zero_point"),
    [
        ("int8", 1e-9, 1.0, -128),
        ("int8", 1e6, 50.0, -128),
        ("int8", 0.1, 0.0, -128),
        ("int8", 0.1, 1.0, 5),
        ("int16", 1e-15, 1.0, 0),
        ("int16", 1e6, 50.0, 0),
    ],
)
def test_it_equals_the_cpu_where_litert_has_no_answer(lacking, dtype, scale, beta, zero_point):
    model = softmax([9, 7], dtype, scale, 0, beta, OUTPUTS[dtype] | {"zero_point": zero_point})
    x = random_array(np.random.default_rng(0), (9, 7), np.dtype(dtype))
    got = Session(model, lacking).run([x])["y"]
    np.testing.assert_array_equal(got, Session(model).run([x])["y"])


def test_float_is_left_on_the_cpu(profile):
    b = ModelBuilder()
    model = b.build(b.op("SOFTMAX", b.input("x", [2, 5]), beta=1.0))
    with Delegate(SimulatedDevice(profile(without=["SOFTMAX"]))) as delegate:
        assert placements(Session(model, delegate).plan) == ["cpu"]


def test_the_int16_multiplier_is_worked_out_in_float64(lacking):
    """In float32, two draws in five move a rounding for one of these gaps."""
    rng, gaps = np.random.default_rng(0), np.arange(-32768, 32768)
    x = np.stack([gaps, np.full_like(gaps, 32767)], 1).astype(np.int16)
    for _ in range(8):
        model = softmax(x.shape, "int16", 2 ** rng.uniform(-14, -10), 0, rng.uniform(0.5, 2))
        (wanted,) = LiteRt(model).run([x])
        for session in (Session(model), Session(model, lacking)):
            np.testing.assert_array_equal(session.run([x])["y"], wanted)
