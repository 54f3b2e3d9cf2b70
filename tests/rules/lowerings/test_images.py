"""The lowerings of convolutions, resizes, pools and copies, against LiteRT on random shapes."""

import os

import numpy as np
import pytest

from delegate import Delegate
from delegate.device.protocol import LOWERINGS
from tests.planner.devices import Picky
from tests.rules.lowerings.checks import WithTraits, ops, run, steps_apart
from tests.rules.lowerings.images import KINDS, Image
from tests.support.litert import LiteRt

SEEDS = range(int(os.environ.get("DELEGATE_SEEDS", 6)))
PADDINGS = ("SAME", "VALID")
every_kind = pytest.mark.parametrize("kind", KINDS)


def assert_exact(model, device, inputs, lowering):
    """Equal to LiteRT, but for the order in which floats are added."""
    plan, (got,) = run(model, device, inputs)
    assert (plan.nodes[0].lowering, plan.nodes[0].exact) == (lowering, True)
    (wanted,) = LiteRt(model).run(inputs)
    slack = 1e-5 * np.abs(wanted).max() if wanted.dtype.kind == "f" else 0
    np.testing.assert_allclose(got, wanted, rtol=0, atol=slack, strict=True)
    return plan


def pair(rng, least, most):
    return tuple(rng.integers(least, most + 1, 2).tolist())


def refusing(refuses):
    return WithTraits(refuses, lowerings=tuple(LOWERINGS))


def without(op):
    return refusing(lambda model, operation: operation.op == op)


def having(**plain):
    """A device that takes an op only if any of these attributes that it has are so."""

    def refuses(model, operation):
        given = operation.definition.attributes()
        return any(given.get(name, value) != value for name, value in plain.items())

    return refusing(refuses)


def windows(kind, *, most_dilation):
    """Images, each with a window that fits it."""
    for seed in SEEDS:
        rng = np.random.default_rng([seed, KINDS.index(kind)])
        size, padding = pair(rng, 1, 4), PADDINGS[seed % 2]
        dilation = pair(rng, min(most_dilation, 2), most_dilation)
        sizes = np.array(pair(rng, 1, 20))
        if padding == "VALID":
            sizes += np.subtract(size, 1) * dilation
        sizes += np.where(
            np.mod(size, 2), 0, np.floor_divide(dilation, 2)
        )  # some tap reads a pixel
        image = Image(kind, (rng.integers(1, 3), *sizes.tolist(), 3), seed)
        yield image, size, {"padding": padding, "dilation": dilation}


@every_kind
@pytest.mark.parametrize("layer", [Image.conv, Image.depthwise])
def test_dilation(kind, layer):
    for image, size, options in windows(kind, most_dilation=7):
        stride = pair(image.rng, 1, 3) if image.rng.random() < 0.3 else 1
        model = layer(image, 2, size, stride=stride, activation="RELU", **options)
        assert_exact(model, having(dilation=(1, 1)), [image.data], ("dilation",))


def test_taps_that_see_only_padding_are_dropped():
    image = Image("int8", (1, 7, 7, 4))
    model = image.conv(3, (3, 3), dilation=12, padding="SAME")
    plan = assert_exact(model, having(dilation=(1, 1)), [image.data], ("dilation",))
    assert ops(plan) == ["CONV_2D"]


@every_kind
def test_a_dilation_near_the_size_of_the_image_stacks_the_taps(kind):
    image = Image(kind, (1, 7, 8, 4))
    model = image.conv(3, (3, 3), dilation=6, padding="SAME")
    device = having(dilation=(1, 1))
    assert_exact(model, device, [image.data], ("dilation",))
    last = device.queries[-1]
    (conv,) = (each for each in last.operations if each.op == "CONV_2D")
    assert last.operands[conv.inputs[1]].shape == (3, 1, 1, 36)


def test_a_dilated_sequence_is_only_reshaped():
    image = Image("int8", (1, 1, 64, 4))
    model = image.conv(3, (1, 3), dilation=(1, 8), padding="VALID")
    plan = assert_exact(model, having(dilation=(1, 1)), [image.data], ("dilation",))
    assert set(ops(plan)) == {"RESHAPE", "CONV_2D"}


@every_kind
@pytest.mark.parametrize("op", ["conv", "depthwise", "MAX_POOL_2D", "AVERAGE_POOL_2D"])
def test_strides(kind, op):
    for image, size, options in windows(kind, most_dilation=1):
        stride = (int(image.rng.integers(1, 6)), int(image.rng.integers(2, 6)))
        if op.islower():
            model = getattr(image, op)(2, size, stride=stride, **options)
        else:
            model = image.op(op, size=size, stride=stride, padding=options["padding"])
        assert_exact(model, having(stride=(1, 1)), [image.data], ("strides",))


@every_kind
def test_transposed_convolution(kind):
    for seed in SEEDS:
        rng = np.random.default_rng([seed, KINDS.index(kind)])
        image = Image(kind, (rng.integers(1, 3), *pair(rng, 1, 5), 3), seed)
        model = image.transposed(2, pair(rng, 1, 8), pair(rng, 1, 5), PADDINGS[seed % 2])
        assert_exact(model, without("TRANSPOSE_CONV"), [image.data], ("transposed_conv",))


GRIDS = [{}, {"half_pixel_centers": True}, {"align_corners": True}]


def resizes(kind):
    """Images, each with a new size and a grid: whole factors, and any other ratio."""
    for seed in SEEDS:
        rng = np.random.default_rng([seed, KINDS.index(kind)])
        old = pair(rng, 1, 9)
        new = np.multiply(old, pair(rng, 2, 16)) if seed % 2 else pair(rng, 2, 90)
        yield Image(kind, (rng.integers(1, 3), *old, 2), seed), np.int32(new), GRIDS[seed % 3]


@every_kind
def test_nearest_resize(kind):
    for image, size, grid in resizes(kind):
        model = image.op("RESIZE_NEAREST_NEIGHBOR", size, **grid)
        assert_exact(model, without("RESIZE_NEAREST_NEIGHBOR"), [image.data], ("resize",))


@pytest.mark.parametrize(
    ("kind", "most_steps"), [("float32", 1e-5), ("int8", 2), ("uint8", 2), ("int16", 2**16 / 200)]
)
def test_bilinear_resize_follows_the_float_op(kind, most_steps):
    """On noise, a weight's error counts in full: at worst 1/254 of the range, for each axis."""
    for image, size, grid in resizes(kind):
        model = image.op("RESIZE_BILINEAR", size, **grid)
        plan, (got,) = run(model, without("RESIZE_BILINEAR"), [image.data])
        assert (plan.nodes[0].lowering, plan.nodes[0].exact) == (("resize",), kind == "float32")
        in_float = Image("float32", image.shape).op("RESIZE_BILINEAR", size, **grid)
        (wanted,) = LiteRt(in_float).run([image.data.astype("f")])
        assert np.abs(got - wanted).max() <= most_steps


@pytest.mark.parametrize("kind", ["int8", "int16"])
@pytest.mark.parametrize(
    ("size", "grid"), [((80, 64), GRIDS[1]), ((15, 12), GRIDS[0]), ((80, 50), GRIDS[2])]
)
def test_small_fractions_are_exact_in_8_bit_weights(kind, size, grid):
    image = Image(kind, (1, 5, 4, 3))
    model = image.op("RESIZE_BILINEAR", size, **grid)
    _, (got,) = run(model, without("RESIZE_BILINEAR"), [image.data])
    in_float = Image("float32", image.shape).op("RESIZE_BILINEAR", size, **grid)
    (wanted,) = LiteRt(in_float).run([image.data.astype("f")])
    assert np.abs(got - wanted).max() <= (2 if kind == "int16" else 1.05)


@pytest.mark.parametrize(("kind", "most_steps"), [("int8", 1), ("int16", 1)])
def test_average_pool(kind, most_steps):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        image = Image(kind, (1, *pair(rng, 12, 20), 3), seed)
        window = {"size": pair(rng, 1, 12), "stride": pair(rng, 1, 4)}
        model = image.op("AVERAGE_POOL_2D", padding=PADDINGS[seed % 2], activation="RELU", **window)
        plan, (got,) = run(model, without("AVERAGE_POOL_2D"), [image.data])
        assert (plan.nodes[0].lowering, plan.nodes[0].exact) == (("average_pool",), False)
        assert steps_apart(got, LiteRt(model).run([image.data])[0]) <= most_steps


@every_kind
@pytest.mark.parametrize("axes", [[3], [-1, 2, 1], [0], [1]])
def test_mean_over_other_axes(kind, axes):
    def refuses(model, operation):
        return operation.op == "MEAN" and model.operands[operation.inputs[1]].value.tolist() != [2]

    image = Image(kind, (2, 3, 4, 5))
    model = image.op("MEAN", axes, keep_dims=len(axes) == 1)
    assert_exact(model, refusing(refuses), [image.data], ("mean_axes",))


@pytest.mark.parametrize("kind", ["int8", "uint8", "int16"])
def test_padding_with_a_value(kind):
    zero_point = Image(kind, [1]).quantization["zero_point"]
    for stored, clamp in [
        (np.iinfo(kind).min, ["MINIMUM"]),
        (zero_point, []),
        (zero_point + 9, ["MAXIMUM"]),
    ]:
        image = Image(kind, (1, 4, 5, 3))
        model = image.pad_with([[0, 0], [1, 2], [1, 0], [0, 0]], stored)
        plan = assert_exact(model, without("PADV2"), [image.data], ("pad_value",))
        assert ops(plan) == ["PAD", *clamp]


COPIES = [
    ("GATHER", [[0, 0, 1, 2, 3, 3]], {"axis": 1}),
    ("GATHER", [[[7, 1], [2, 3]]], {"axis": -1}),
    ("REVERSE_V2", [[2]], {}),
    ("TILE", [[2, 1, 70, 3]], {}),
    ("BROADCAST_TO", [[2, 3, 4, 6, 8]], {}),
    ("DEPTH_TO_SPACE", [], {"block_size": 2}),
    ("SPACE_TO_DEPTH", [], {"block_size": 2}),
]


@pytest.mark.parametrize("kind", ["float32", "int8"])
@pytest.mark.parametrize(("op", "more", "options"), COPIES)
def test_copies(kind, op, more, options):
    image = Image(kind, (1, 4, 6, 8))
    assert_exact(image.op(op, *more, **options), without(op), [image.data], ("copies",))


@pytest.mark.parametrize(
    ("begin", "end", "steps"),
    [
        ([0, 1, 0, 1], [1, 4, 6, 8], [1, 2, 1, 3]),
        ([0, 0, -1, 0], [1, 3, 0, 7], [1, 1, -2, 2]),
    ],
)
def test_a_slice_with_steps(begin, end, steps):
    def refuses(model, operation):
        is_slice = operation.op == "STRIDED_SLICE"
        return is_slice and (model.operands[operation.inputs[3]].value != 1).any()

    image = Image("int8", (1, 4, 6, 8))
    model = image.op("STRIDED_SLICE", begin, end, steps)
    assert_exact(model, refusing(refuses), [image.data], ("copies",))


def test_a_gather_of_many_scattered_indices_stays_whole():
    model = Image("int8", (200, 2)).op("GATHER", list(range(0, 200, 2)))
    assert Delegate(without("GATHER")).plan(model).nodes[0].placement == "cpu"


def test_a_device_that_lists_no_lowerings_is_offered_none_of_these():
    model = Image("int8", (1, 4, 4, 8)).op("DEPTH_TO_SPACE", block_size=2)
    device = Picky(lambda model, operation: operation.op == "DEPTH_TO_SPACE")
    assert Delegate(device).plan(model).nodes[0].placement == "cpu"
