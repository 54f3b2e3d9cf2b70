"""Vela takes what the lowerings of images emit, and it costs less than what they replace."""

import sys

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, fit
from tests.rules.lowerings.images import Image
from tests.support.onnx_graphs import OnnxGraph
from tests.support.vela import compile_all

SHAPE = (1, 14, 14, 32)
COSTLY = {
    "dilation by phases": lambda image: image.conv(32, (3, 3), dilation=7, padding="SAME"),
    "dilation by taps": lambda image: image.conv(32, (3, 3), dilation=12, padding="SAME"),
    "depthwise dilation": lambda image: image.depthwise(1, (3, 3), dilation=7, padding="SAME"),
    "patches": lambda image: image.conv(32, (4, 4), stride=4, padding="VALID"),
}
OTHERS = {
    "padded stride": lambda image: image.conv(8, (7, 7), stride=4, padding="SAME"),
    "depthwise stride": lambda image: image.depthwise(1, (5, 5), stride=4, padding="SAME"),
    "pool stride": lambda image: image.op("MAX_POOL_2D", size=5, stride=4, padding="SAME"),
    "wide average": lambda image: image.op("AVERAGE_POOL_2D", size=9, stride=1, padding="SAME"),
    "transposed": lambda image: image.transposed(4, (5, 5), (3, 3), "SAME"),
    "by 16": lambda image: image.op("RESIZE_BILINEAR", [224, 224], half_pixel_centers=True),
    "corners": lambda image: image.op("RESIZE_BILINEAR", [28, 56], align_corners=True),
    "any ratio": lambda image: image.op("RESIZE_BILINEAR", [9, 33], half_pixel_centers=True),
    "nearest by 3": lambda image: image.op("RESIZE_NEAREST_NEIGHBOR", [42, 42]),
    "mean of channels": lambda image: image.op("MEAN", [3], keep_dims=True),
    "gather": lambda image: image.op("GATHER", [5, 1, 2], axis=3),
    "reverse": lambda image: image.op("REVERSE_V2", [2]),
    "steps": lambda image: image.op("STRIDED_SLICE", [0] * 4, list(SHAPE), [1, 1, 1, 3]),
    "pixel shuffle": lambda image: image.op("DEPTH_TO_SPACE", block_size=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "int16"])
@pytest.mark.parametrize("chip", ["ethos-u55-128", "ethos-u85-256"])
def test_each_is_whole_and_the_costly_ones_are_faster(chip, kind):
    npu = Delegate(SimulatedDevice(chip))
    forms = COSTLY | OTHERS
    if kind == "int16":
        del forms["pixel shuffle"]  # LiteRT has no kernel
    models = {name: form(Image(kind, SHAPE)) for name, form in forms.items()}
    files = [fit(model, npu).content for model in models.values()]
    after = dict(zip(models, compile_all(sys.executable, files, chip), strict=True))
    assert [name for name, each in after.items() if each is None or each.cpu_ops] == []
    before = compile_all(sys.executable, [models[name] for name in COSTLY], chip)
    gains = {
        name: old.cycles / after[name].cycles for name, old in zip(COSTLY, before, strict=True)
    }
    assert min(gains.values()) > 1.5, gains


def test_a_padded_stem_of_stride_4_stays_on_the_chip(u55):
    """Vela fails on the whole file if it meets the PAD before the convolution."""
    g, rng = OnnxGraph(), np.random.default_rng(0)
    weights = rng.normal(size=(8, 3, 11, 11)).astype("f")
    model = g.build(
        g.op("Conv", g.input("x", [1, 3, 32, 32]), weights, strides=[4, 4], pads=[2] * 4)
    )
    fitted = fit(model, u55, rng.normal(size=(8, 1, 3, 32, 32)).astype("f"))
    assert fitted.passed
    assert not fitted.on_cpu
