"""Single ops that a chip's own toolchain refuses, each beside one that it takes."""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate
from delegate.testing import ModelBuilder

INT8, UINT8 = {"dtype": "int8", "scale": 0.5}, {"dtype": "uint8", "scale": 0.5, "zero_point": 128}
BOOL, INT32, FLOAT = {"dtype": "bool"}, {"dtype": "int32"}, {}


def one(op, kind, *more, shape=(4, 2, 2, 2), outputs=None, **options):
    b = ModelBuilder()
    x = b.input("x", shape, **kind)
    if op == "SPLIT":
        return b.build(*b.node(op, [*more, x], outputs))
    return b.build(b.op(op, x, *(x if each is ... else each for each in more), **options))


def blocks(rank):
    more = [2] * (rank - 2), np.zeros((rank - 2, 2), np.int32)
    return one("BATCH_TO_SPACE_ND", FLOAT, *more, shape=(4, 2, 2, 2)[:rank])


def resize(batch):
    return one("RESIZE_BILINEAR", INT8, [4, 4], shape=(batch, 2, 2, 2))


def slopes(scale):
    b = ModelBuilder()
    given = b.constant([10, 200], "uint8", scale=scale)
    return b.build(b.op("PRELU", b.input("x", [1, 2], **UINT8), given))


PAIRS = {
    "nnapi-1.3": {
        "cast": [one("CAST", kind, dtype="int32") for kind in (BOOL, FLOAT)],
        "gather": [one("GATHER", kind, [0]) for kind in (BOOL, FLOAT)],
        "tile": [one("TILE", kind, [1, 2, 1, 1]) for kind in (BOOL, FLOAT)],
        "slice": [one("SLICE", kind, [0] * 4, [1] * 4) for kind in (BOOL, FLOAT)],
        "neg": [one("NEG", kind) for kind in (INT8, FLOAT)],
        "blocks": [blocks(3), blocks(4)],
        "tanh": [one("TANH", UINT8, scale=s, zero_point=128) for s in (0.01, 1 / 128)],
        "quantize": [one("QUANTIZE", INT8, dtype=t, scale=0.25) for t in ("int16", "int8")],
    },
    "nnapi-1.2": {
        "pack": [one("PACK", FLOAT, ..., shape=(2,)), one("CONCATENATION", FLOAT, ...)],
        "square": [one("SQUARED_DIFFERENCE", kind, ...) for kind in (INT8, FLOAT)],
    },
    "ethos-u55": {
        "split": [one("SPLIT", INT8, axis, outputs=2) for axis in (-4, 0)],
        "slopes": [slopes(0.001), slopes(0.01)],
        "resize": [resize(2), resize(1)],
        "no axes": [one("MEAN", INT8, np.array(a, "int32"), shape=(1, 2, 2, 2)) for a in ([], [1])],
    },
    "ethos-u85": {
        "wide activation": [
            one("ADD", INT32, np.int32([1, 2]), shape=(batch, 2, 2, 2), activation="RELU")
            for batch in (2, 1)
        ],
    },
    "xnnpack": {
        "concatenation": [one("CONCATENATION", FLOAT, *[...] * count) for count in (5, 4)],
        "scales": [one("ADD", INT8, ..., scale=scale) for scale in (1e-4, 0.5)],
        "pool": [one("MAX_POOL_2D", FLOAT, size=size, stride=2) for size in (1, 2)],
    },
}


@pytest.mark.parametrize(("device", "name"), [(d, name) for d in PAIRS for name in PAIRS[d]])
def test_each_side_of_a_limit(device, name):
    npu = Delegate(SimulatedDevice(device))
    refused, taken = (npu.plan(model).nodes[0] for model in PAIRS[device][name])
    assert (refused.placement, taken.placement) == ("cpu", "device")
