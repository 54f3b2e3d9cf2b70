"""Each op's random models, and ONNX's node cases, after export and in LiteRT."""

import zlib

import numpy as np
import pytest

from delegate import UnsupportedError
from tests.conformance import onnx_nodes
from tests.conformance.onnx_nodes import case_named
from tests.ops.test_cases import CASES, Draw
from tests.support.exported import exported
from tests.support.litert import LiteRt, assert_close

PINNED = onnx_nodes.pinned()


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case.hybrid != "qd8"], ids=str)
def test_a_tflite_op_gives_the_same_bits(case):
    draw = Draw(case.op, case.kind, np.random.default_rng([0, zlib.crc32(case.op.encode())]))
    outputs = case.build(draw)
    model = draw.builder.build(*(outputs if isinstance(outputs, list) else [outputs]))
    before, after = LiteRt(model, case.resolver), LiteRt(exported(model), case.resolver)
    folds = not any(x.size for x in draw.inputs.values()) or case.op.startswith("Convolution2D")
    for _ in range(case.runs):
        for got, wanted in zip(after.run(draw.inputs), before.run(draw.inputs), strict=True):
            assert_close(got, wanted, 1e-5 * folds)


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n, forms in PINNED.items() if "litert" in forms])
def test_an_onnx_case_passes(name):
    onnx_nodes.check_in_litert(case_named(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n, forms in PINNED.items() if "plain" in forms and "litert" not in forms]
)
def test_an_onnx_case_is_refused(name):
    with pytest.raises(UnsupportedError, match="TFLite cannot express"):
        onnx_nodes.check_in_litert(case_named(name))
