"""With `cache_dir`, a second start reuses the verdicts and what the device has prepared."""

from dataclasses import replace

import numpy as np
import pytest

from accelerator_server import SimulatedDevice, serve
from delegate import Delegate, Session
from delegate.cache_folder import CacheFolder
from delegate.kernels import requantize
from delegate.testing import ModelBuilder
from tests.support.litert import LiteRt, assert_all_close

IMAGE = np.random.default_rng(0).integers(-128, 128, (1, 32, 32, 4), np.int8)


def convolution(seed=0):
    rng, builder = np.random.default_rng(seed), ModelBuilder()
    scales = rng.uniform(1e-3, 2e-3, 8)
    inputs = (
        builder.input("x", IMAGE.shape, np.int8, scale=1),
        builder.constant(rng.integers(-127, 128, (8, 3, 3, 4), np.int8), scale=scales),
        builder.constant(rng.integers(-500, 500, 8), np.int32, scale=scales),
    )
    return builder.build(builder.op("CONV_2D", *inputs, scale=1))


@pytest.fixture
def start(tmp_path, mocker):
    """Starts a new server and runs a model on it. Gives whether it was queried, and searched."""
    query = mocker.spy(SimulatedDevice, "supported_operations")
    search = mocker.spy(requantize.FixedPoint, "_tune")

    def run(model, device=None, **options):
        query.reset_mock()
        search.reset_mock()
        options |= {"cache_dir": tmp_path, "require_full": True, "on_error": "raise"}
        with (
            serve(device or SimulatedDevice()) as served,
            Delegate(served.address, **options) as npu,
        ):
            assert_all_close(Session(model, npu).run(IMAGE), LiteRt(model).run([IMAGE]))
        return query.called, search.called

    return run


def test_it_neither_asks_nor_searches_again(start):
    assert [start(convolution()) for _ in "ab"] == [(True, True), (False, False)]


class Newer(SimulatedDevice):
    def info(self):
        return replace(super().info(), version="another")


def test_other_weights_options_and_versions_get_entries_of_their_own(start):
    start(convolution())
    assert start(convolution(seed=1)) == (True, True)
    assert start(convolution(), preference="low_power") == (True, True)
    assert start(convolution(), Newer()) == (True, True)
    assert start(convolution()) == (False, False)


@pytest.mark.parametrize("damage", [lambda x: x[:40], lambda x: x[:-20] + x[-16:], bytes.upper])
def test_a_damaged_entry_is_rebuilt(start, tmp_path, damage):
    start(convolution())
    for entry in tmp_path.glob("*.json"):
        entry.write_bytes(damage(entry.read_bytes()))
    assert [start(convolution()) for _ in "ab"] == [(True, True), (False, False)]


def test_an_entry_that_the_device_refuses_is_rebuilt(start, tmp_path):
    start(convolution())
    folder = CacheFolder(tmp_path)
    (key,) = (entry.stem for entry in tmp_path.glob("*.json") if folder.read(entry.stem, bytes))
    folder.write(key, b"from some other build")
    assert [start(convolution()) for _ in "ab"] == [(False, True), (False, False)]
