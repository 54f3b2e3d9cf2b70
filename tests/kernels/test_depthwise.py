"""A depthwise convolution equals LiteRT's wherever its bands of rows begin and end."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session
from delegate.kernels import depthwise
from delegate.testing import ModelBuilder
from tests.support.litert import LiteRt, assert_all_close


@pytest.mark.parametrize("seed", range(40))
def test_any_bands(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(depthwise, "_BAND", int(2 ** rng.uniform(0, 15)))
    size, stride, dilation = (rng.integers(1, most, 2).tolist() for most in (6, 4, 4))
    padding = str(rng.choice(["SAME", "VALID"]))
    sizes = rng.integers(1, [40, 12]) + (np.array(size) - 1) * dilation * (padding == "VALID")
    batch, channels, repeat = rng.integers([1, 2, 1], [6, 6, 3]).tolist()
    x = rng.integers(-128, 128, [batch, *sizes, channels], np.int8)
    builder = ModelBuilder()
    inputs = (
        builder.input("x", x.shape, np.int8, scale=1, zero_point=5),
        builder.constant(rng.integers(-127, 128, [1, *size, channels * repeat], np.int8), scale=1),
        builder.constant(np.zeros(channels * repeat, np.int32), scale=1),
    )
    options = {"stride": stride, "dilation": dilation, "padding": padding, "scale": 200}
    model = builder.build(builder.op("DEPTHWISE_CONV_2D", *inputs, **options))

    with Delegate(SimulatedDevice(), require_full=True, on_error="raise") as npu:
        session = Session(model, npu)
        for values in (x, ~x):  # the second finds what the first has left in the scratch
            assert_all_close(session.run(values), LiteRt(model).run([values]))
