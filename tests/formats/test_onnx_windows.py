"""ONNX's convolutions and pools, beside ONNX Runtime."""

import numpy as np
import pytest

from delegate import ModelError, Session, UnsupportedError
from tests.support.onnx_layers import SEEDS, Layer, floats, ints, maybe_named, pick

each_draw = pytest.mark.parametrize(("rank", "seed"), [(r, s) for r in (1, 2, 3) for s in SEEDS])


def window(rng, rank, *, dilated):
    """ONNX Runtime has no SAME with dilation, and moves a window that is shorter than a stride."""
    size = ints(rng, 1, 4, rank)
    attributes = {"kernel_shape": size, "strides": ints(rng, 1, 3, rank)}
    auto_pad = pick(rng, None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    if auto_pad:
        strides = np.minimum(size, attributes["strides"]).tolist()
        return attributes | {"auto_pad": auto_pad, "strides": strides}
    if dilated and rng.integers(2):
        attributes["dilations"] = ints(rng, 1, 2, rank)
    return attributes | {"pads": rng.integers(0, size * 2).tolist()}


@each_draw
def test_conv(npu, rank, seed):
    rng = np.random.default_rng([rank, seed])
    attributes, (groups, depth, each) = window(rng, rank, dilated=True), ints(rng, 1, 3, 3)
    x = floats(rng, 2, groups * depth, *ints(rng, 7, 10, rank))
    w = floats(rng, groups * each, depth, *attributes["kernel_shape"])
    layer = Layer(
        "Conv",
        [x, w, pick(rng, None, floats(rng, len(w)))],
        attributes | {"group": groups},
        opset=pick(rng, 7, 11, 22),
        fed=pick(rng, (0,), (0, 1, 2)),
        named=maybe_named(rng, x.ndim),
    )
    planar = "DEPTHWISE_CONV_2D" if groups > 1 and depth == 1 else "CONV_2D"
    assert ("CONV_3D" if rank == 3 else planar) in layer.check(npu)


@each_draw
def test_conv_transpose(npu, rank, seed):
    rng = np.random.default_rng([rank, seed])
    attributes, (groups, depth, each) = window(rng, rank, dilated=True), ints(rng, 1, 3, 3)
    x = floats(rng, 2, groups * depth, *ints(rng, 5, 7, rank))
    size, strides = attributes["kernel_shape"], attributes["strides"]
    if rng.integers(2):
        attributes["output_padding"] = rng.integers(0, strides).tolist()
    if rng.integers(4) == 0:
        attributes.pop("pads", None)
        full = (np.array(x.shape[2:]) - 1) * strides + size
        attributes["output_shape"] = (full - ints(rng, 0, 3, rank)).tolist()
    w = floats(rng, groups * depth, each, *size)
    layer = Layer(
        "ConvTranspose",
        [x, w, pick(rng, None, floats(rng, groups * each))],
        attributes | {"group": groups},
        opset=pick(rng, 11, 22) if "auto_pad" in attributes else pick(rng, 7, 22),
        fed=pick(rng, (0,), (0, 1, 2)),
        named=maybe_named(rng, x.ndim),
    )
    assert ("CONV_3D" if rank == 3 else "TRANSPOSE_CONV") in layer.check(npu)


def pool(rng, op, rank, opset, *, ceil_from, dilated_from):
    attributes = window(rng, rank, dilated=opset >= dilated_from)
    if opset >= ceil_from and "auto_pad" not in attributes:
        attributes["ceil_mode"] = pick(rng, 0, 1)
    x = floats(rng, 2, 3, *ints(rng, 7, 10, rank))
    return Layer(op, [x], attributes, opset, named=maybe_named(rng, x.ndim))


@each_draw
def test_max_pool(npu, rank, seed):
    rng = np.random.default_rng([rank, seed])
    layer = pool(rng, "MaxPool", rank, pick(rng, 7, 8, 12, 22), ceil_from=10, dilated_from=10)
    if layer.opset > 7 and rng.integers(2):
        layer.outputs, layer.attributes["storage_order"] = 2, pick(rng, 0, 1)
        layer.inputs[0] = layer.inputs[0].round()  # for ties
    if layer.opset >= 12 and rng.integers(3) == 0:
        layer.inputs[0] = (layer.inputs[0] * 20).astype(np.int8)
    ops = layer.check(npu, tolerance=0)
    assert "MAX_POOL_2D" in ops or ({"dilations", "auto_pad"} & layer.attributes.keys())


@each_draw
def test_average_pool(npu, rank, seed):
    rng = np.random.default_rng([rank, seed])
    layer = pool(rng, "AveragePool", rank, pick(rng, 7, 11, 22), ceil_from=10, dilated_from=19)
    # Where the standard and ONNX Runtime differ, a node case decides.
    if not (layer.attributes.get("ceil_mode") and "dilations" in layer.attributes):
        layer.attributes["count_include_pad"] = pick(rng, 0, 1)
    layer.check(npu)


@each_draw
def test_lp_pool(npu, rank, seed):
    rng = np.random.default_rng([rank, seed])
    layer = pool(rng, "LpPool", rank, pick(rng, 7, 11, 22), ceil_from=18, dilated_from=18)
    layer.attributes["p"] = pick(rng, 1, 2, 3)
    layer.check(npu)


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 4, 5), (1, 2, 3, 4, 5)])
def test_global_pool(npu, op, shape):
    Layer(op, [floats(np.random.default_rng(0), *shape)], named={0: {0: "n", 2: "h"}}).check(npu)


def test_max_unpool_with_dynamic_dims(npu):
    x = floats(np.random.default_rng(0), 2, 3, 6, 8)
    attributes = {"kernel_shape": [2, 2], "strides": [2, 2]}
    pooled = Layer("MaxPool", [x], attributes, outputs=2).expected()
    names = {0: "n", 2: "h", 3: "w"}
    Layer("MaxUnpool", pooled, attributes, fed=(0, 1), named={0: names, 1: names}).check(npu)


@pytest.mark.parametrize(
    ("dim", "attributes", "padding"),
    [
        (8, {}, "VALID"),
        (8, {"pads": [1, 1, 1, 1]}, "SAME"),
        (7, {"pads": [1, 1, 1, 1], "strides": [2, 2]}, "SAME"),
        (8, {"pads": [0, 0, 1, 1], "strides": [2, 2]}, "SAME"),
        (7, {"pads": [0, 0, 1, 1], "strides": [2, 2]}, "VALID"),
        (8, {"pads": [1, 1, 1, 1], "strides": [2, 2]}, (1, 1, 1, 1)),
    ],
)
def test_padding_is_named_where_it_amounts_to_that(dim, attributes, padding):
    rng = np.random.default_rng(0)
    layer = Layer("Conv", [floats(rng, 1, 2, dim, dim), floats(rng, 3, 2, 3, 3)], attributes)
    assert [op.padding for op in layer.emitted() if op.name == "CONV_2D"] == [padding]


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ({"group": 0}, ModelError, "0 groups"),
        ({"group": 3}, ModelError, "channels"),
        ({"strides": [0, 1]}, ModelError, "stride must be positive"),
        ({"strides": [1]}, ModelError, "for 2 axes"),
        ({"pads": [-1, 0, 0, 0]}, ModelError, "negative"),
        ({"kernel_shape": [2, 2]}, ModelError, "kernel_shape"),
        ({"auto_pad": "SIDEWAYS"}, UnsupportedError, "SIDEWAYS"),
    ],
)
def test_a_bad_convolution_is_explained(npu, attributes, error, message):
    rng = np.random.default_rng(0)
    layer = Layer("Conv", [floats(rng, 1, 2, 5, 5), floats(rng, 3, 2, 3, 3)], attributes)
    with pytest.raises(error, match=message):
        Session(layer.model(), npu)


@pytest.mark.parametrize(
    "attributes",
    [
        {"dilations": [50_000, 1]},
        {"dilations": [700, 700], "strides": [300, 300], "pads": [1, 2, 3, 4]},
    ],
)
def test_conv_transpose_does_no_work_in_the_gaps_of_a_dilation(npu, attributes):
    rng = np.random.default_rng(0)
    layer = Layer("ConvTranspose", [floats(rng, 1, 2, 3, 3), floats(rng, 2, 1, 2, 2)], attributes)
    assert "TRANSPOSE_CONV" in layer.check(npu)
