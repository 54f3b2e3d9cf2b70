"""ONNX's resizing, sampling and box suppression, beside ONNX Runtime."""

import numpy as np
import pytest

from delegate import InputError, ModelError, Session, UnsupportedError
from tests.support.onnx_layers import SEEDS, Layer, floats, ints, maybe_named, pick

each_seed = pytest.mark.parametrize("seed", SEEDS)
COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
NOTHING = np.zeros(0, np.float32)


def scales_for(rng):
    return np.float32([1, 1, *rng.choice([0.5, 0.6, 0.75, 1, 1.3, 1.5, 2, 2, 3], 2)])


@each_seed
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("opset", [11, 13, 19])
def test_resize(npu, opset, mode, seed):
    rng = np.random.default_rng([opset, len(mode), seed])
    x = floats(rng, 2, 3, *ints(rng, 4, 9, 2))
    own = {11: ["tf_half_pixel_for_nn"] * (mode == "nearest"), 19: ["half_pixel_symmetric"]}
    coordinates = pick(rng, *COORDINATES, "tf_crop_and_resize", *own.get(opset, []))
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates}
    roi, scales, sizes = NOTHING, scales_for(rng), None
    if rng.integers(2) or coordinates == "tf_crop_and_resize":
        scales, sizes = NOTHING if opset == 11 else None, np.array([2, 3, *ints(rng, 1, 14, 2)])
    if coordinates == "tf_crop_and_resize":
        roi = np.float32([0, 0, *rng.uniform(-0.2, 0.4, 2), 1, 1, *rng.uniform(0.6, 1.2, 2)])
        sizes[2:] += sizes[2:] == x.shape[2:]  # ONNX Runtime would not crop
        attributes["extrapolation_value"] = 7.0
    if mode == "nearest":
        attributes["nearest_mode"] = pick(rng, *ROUNDINGS)
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": pick(rng, -0.5, -0.75), "exclude_outside": pick(rng, 0, 1)}
    fed = pick(rng, (0,), (0,), (0, 2, 3))
    inputs = [x, roi, scales, sizes]
    Layer("Resize", inputs, attributes, opset, fed=fed, named=maybe_named(rng, 4)).check(npu)


@each_seed
def test_resize_with_axes_aspect_and_antialias(npu, seed):
    rng = np.random.default_rng(seed)
    attributes = {
        "mode": pick(rng, "linear", "cubic"),
        "antialias": 1,
        "exclude_outside": pick(rng, 0, 1),
        "axes": pick(rng, [2, 3], [3, 2]),
        "keep_aspect_ratio_policy": pick(rng, "stretch", "not_larger", "not_smaller"),
    }
    inputs = [floats(rng, 2, 3, *ints(rng, 9, 16, 2)), None, None, np.array(ints(rng, 3, 8, 2))]
    Layer("Resize", inputs, attributes, 18, named=maybe_named(rng, 4)).check(npu)


@each_seed
@pytest.mark.parametrize(("op", "opset"), [("Upsample", 7), ("Upsample", 9), ("Resize", 10)])
def test_the_old_ways_to_resize(npu, op, opset, seed):
    rng = np.random.default_rng([opset, seed])
    x, scales = floats(rng, 2, 3, *ints(rng, 4, 9, 2)), scales_for(rng)
    scales = scales if op == "Resize" else np.maximum(scales, 1)
    layer = Layer(op, [x, scales], {"mode": pick(rng, "nearest", "linear")}, opset)
    if opset == 7:
        layer.attributes["scales"] = layer.inputs.pop().tolist()
    layer.named = maybe_named(rng, 4)
    layer.check(npu)


@pytest.mark.parametrize("named", [{}, {0: {0: "n", 1: "a", 2: "b", 3: "c"}}])
@pytest.mark.parametrize("scales", [[1, 1, 2, 2], [1, 3, 2, 1]])
@pytest.mark.parametrize(
    ("mode", "coordinates", "rounding", "op"),
    [
        ("nearest", "asymmetric", "floor", "RESIZE_NEAREST_NEIGHBOR"),
        ("nearest", "half_pixel", "round_prefer_floor", "RESIZE_NEAREST_NEIGHBOR"),
        ("nearest", "asymmetric", "ceil", "RESAMPLE"),
        *[("linear", coordinates, "floor", "RESIZE_BILINEAR") for coordinates in COORDINATES],
    ],
)
def test_common_resizes_are_the_ordinary_ops(npu, mode, coordinates, rounding, op, scales, named):
    inputs = [floats(np.random.default_rng(0), 1, 3, 4, 5), None, np.float32(scales)]
    attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    assert op in Layer("Resize", inputs, attributes | {"mode": mode}, named=named).check(npu)


@pytest.mark.parametrize(
    ("scales", "attributes", "error", "message"),
    [
        ([1, 1, 0, 1], {}, ModelError, "must be positive"),
        ([1, 1, np.nan, 1], {}, ModelError, "must be positive"),
        ([2, 2], {}, ModelError, "scales or sizes"),
        ([2, 2], {"axes": [3, -1]}, ModelError, "twice"),
        ([1, 1, 2, 2], {"mode": "area"}, UnsupportedError, "area"),
    ],
)
def test_a_bad_resize_is_explained(npu, scales, attributes, error, message):
    layer = Layer("Resize", [np.ones((1, 1, 2, 2), "f"), None, np.float32(scales)], attributes)
    with pytest.raises(error, match=message):
        Session(layer.model(), npu)


@each_seed
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(npu, padding, seed):
    rng = np.random.default_rng([len(padding), seed])
    opset, rank, mode = pick(
        rng,
        *[(16, 2, mode) for mode in ("bilinear", "nearest", "bicubic")],
        *[(20, 2, "cubic"), (20, 3, "linear"), (20, 3, "nearest")],
    )
    inputs = [floats(rng, 2, 3, *ints(rng, 2, 6, rank)), floats(rng, 2, *[4] * rank, rank)]
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": pick(rng, 0, 1)}
    Layer("GridSample", inputs, attributes, opset, fed=(0, 1)).check(npu)


def regions(rng, images):
    corners = rng.uniform(-2, 9, (len(images), 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.2, 9, corners.shape)]).astype("f")
    return [floats(rng, 2, 3, 8, 10), boxes, np.array(images)]


@each_seed
def test_roi_align(npu, seed):
    rng = np.random.default_rng(seed)
    attributes = {
        "mode": pick(rng, "avg", "max"),
        "output_height": 3,
        "output_width": 2,
        "sampling_ratio": pick(rng, 0, 1, 2),
        "spatial_scale": pick(rng, 0.5, 1.0),
    }
    inputs, opset = regions(rng, [1, 0, 1]), pick(rng, 10, 16)
    named = {1: {0: "regions"}, 2: {0: "regions"}}
    Layer("RoiAlign", inputs, attributes, opset, fed=(0, 1, 2), named=named).check(npu)


def test_a_region_of_a_missing_image_is_explained(npu):
    layer = Layer("RoiAlign", regions(np.random.default_rng(0), [2]), fed=(0, 1, 2))
    with (
        Session(layer.model(), npu) as session,
        pytest.raises(InputError, match="not in the batch"),
    ):
        session.run(layer.feeds)


@each_seed
def test_non_max_suppression(npu, seed):
    rng = np.random.default_rng(seed)
    inputs = [
        rng.uniform(0.1, 1, (2, 20, 4)).astype("f"),
        floats(rng, 2, 3, 20),
        np.array([pick(rng, 0, 3, 50, 2**63 - 1)]),
        np.float32([pick(rng, 0, 0.3)]),
        pick(rng, None, np.float32([0.5]), np.float32([9])),
    ]
    attributes, opset = {"center_point_box": pick(rng, 0, 1)}, pick(rng, 10, 11)
    Layer("NonMaxSuppression", inputs, attributes, opset, fed=(0, 1)).check(npu)
