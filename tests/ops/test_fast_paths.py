"""The shortcuts that kernels take only on large tensors, against LiteRT."""

import numpy as np
import pytest

from delegate import Session
from delegate.kernels import packed_weights, pointwise
from delegate.testing import ModelBuilder
from tests.support.data import random_array
from tests.support.litert import LiteRt, assert_all_close


def agrees(model, *inputs):
    assert_all_close(Session(model).run(list(inputs)), LiteRt(model).run(inputs))


@pytest.mark.parametrize("op", ["ADD", "SUB"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_every_pair_is_exact_by_a_weighted_sum_and_by_a_table(op, dtype, mocker):
    search, rng = mocker.spy(pointwise, "_proved_slopes"), np.random.default_rng(0)
    values = np.arange(256).astype(dtype)
    pairs = [np.ascontiguousarray(x) for x in np.meshgrid(values, values)]
    # The first scales are full of ties, which LiteRT rounds away from zero.
    for scales in [(0.5, 0.25, 1), *rng.uniform(0.01, 0.1, (8, 3)).tolist()]:
        builder = ModelBuilder()
        first, second, out = (
            {"scale": scale, "zero_point": int(rng.choice(values))} for scale in scales
        )
        a = builder.input("a", (256, 256), dtype, **first)
        b = builder.input("b", (256, 256), dtype, **second)
        activation = str(rng.choice(["NONE", "RELU6"]))
        agrees(builder.build(builder.op(op, a, b, activation=activation, **out)), *pairs)
    assert {found is None for found in search.spy_return_list} == {True, False}


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("channels", [24, 64, 96, 192])
@pytest.mark.parametrize(("size", "depth", "groups"), [(1, 200, 1), (3, 40, 1), (3, 8, 2)])
def test_a_product_is_cut_into_panels_and_uneven_rows(
    channels, size, depth, groups, direct, mocker
):
    mocker.patch.object(packed_weights, "_small_products_are_direct", return_value=direct)
    rng, builder = np.random.default_rng(0), ModelBuilder()
    x = random_array(rng, (1, 23, 19, depth * groups), np.float32)
    weights = random_array(rng, (channels, size, size, depth), np.float32)
    bias = random_array(rng, channels, np.float32)
    y = builder.op("CONV_2D", builder.input("x", x.shape), weights, bias, padding="SAME")
    agrees(builder.build(y), x)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@pytest.mark.parametrize(("rows", "channels"), [(30_011, 3), (1009, 100), (13, 5000), (3, 70_001)])
def test_each_channel_keeps_its_constants_along_a_long_output(rows, channels, dtype):
    """The rows are prime, so tiles never fill a chunk evenly."""
    rng, builder = np.random.default_rng(0), ModelBuilder()
    x, scales = random_array(rng, (1, rows, 1, 2), dtype), rng.uniform(0.001, 0.005, channels)
    inputs = (
        builder.input("x", x.shape, dtype, scale=1),
        builder.constant(random_array(rng, (channels, 1, 1, 2), np.int8), scale=scales),
        builder.constant(
            rng.integers(-9999, 9999, channels),
            np.int32 if dtype == np.int8 else np.int64,
            scale=scales,
        ),
    )
    agrees(builder.build(builder.op("CONV_2D", *inputs, scale=1)), x)
