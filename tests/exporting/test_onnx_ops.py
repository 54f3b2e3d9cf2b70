"""Each op's random models, and ONNX's node cases, after export to ONNX and in ONNX Runtime."""

import math
import zlib

import numpy as np
import pytest

from delegate import UnsupportedError
from delegate.formats.onnx.writing.forms import FORMS
from delegate.ops import OPS
from tests.conformance import onnx_nodes
from tests.ops.test_cases import CASES, Draw
from tests.support.litert import LiteRt, assert_close
from tests.support.rewrites import with_float_weights, with_unknown_dims
from tests.support.written_onnx import exported_onnx, run_in_order

names = str.split
PINNED = onnx_nodes.pinned()
REWRITTEN = names(
    "ATTENTION BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND BLOCK_DEQUANTIZE BLOCK_FULLY_CONNECTED EXPM1"
    " LOG1P RANK STABLEHLO_COMPOSITE TABLE UNIDIRECTIONAL_SEQUENCE_LSTM"
    " UNIDIRECTIONAL_SEQUENCE_RNN COMPLEX_ABS REAL IMAG RFFT2D"
)
"""Ops with no form of their own, which rules or folding turn into others where they can."""
NO_FORM = names(
    "ATAN2 BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN COUNT_LEADING_ZEROS CUMPROD"
    " DYNAMIC_QUANTIZE LEFT_SHIFT LSTM MATRIX_DIAG MATRIX_SET_DIAG MEL_WEIGHTS"
    " NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 RANDOM_STANDARD_NORMAL RANDOM_UNIFORM"
    " RESCALE RNN SATURATING_SUM SEGMENT_SUM SPARSE_TO_DENSE SVDF UNIQUE"
)
WITH_STATE = names(
    "ASSIGN_VARIABLE BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN CALL_ONCE LSTM"
    " READ_VARIABLE RNN SVDF UNIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN VAR_HANDLE"
)
REFUSED = {
    **dict.fromkeys(NO_FORM, "ONNX has no"),
    **dict.fromkeys(WITH_STATE, "no state between runs"),
    **dict.fromkeys(["COMPLEX_ABS", "REAL", "IMAG", "RFFT2D"], "ONNX has no"),
    **{("RIGHT_SHIFT", kind): "signed integers" for kind in ("int8", "int16", "int32")},
    **{("RESIZE_BILINEAR", kind): "how to interpolate" for kind in ("int8", "uint8")},
    ("MUL", "complex64"): "complex64",
}
"""By op, or by op and kind, what every case is refused with."""
REFUSED_IN_SOME_FORMS = {
    "BITCAST": "cannot read the bytes",
    "BROADCAST_ARGS": "unknown rank",
    "CAST": "complex64",
    "DEPTH_TO_SPACE": "ONNX Runtime has no",
    "DEPTHWISE_CONV_2D": "known number of groups|pad an unknown dim",
    "FULLY_CONNECTED": "shuffled",
    "MAX_POOL_2D": "pad an unknown dim",
    "MIRROR_PAD": "symmetric padding of an unknown dim",
    "QUANTIZE": "to int32",
    "SPACE_TO_DEPTH": "ONNX Runtime has no",
    "STRIDED_SLICE": "ends from its starts",
    "TFLite_Detection_PostProcess": "only for one image",
}
UNDEFINED_IN_ONNX = {
    ("CAST", "cast_out_of_range"),
    ("MEAN", "of_a_scalar_or_of_nothing"),
    ("REDUCE_MIN", "of_a_scalar_or_of_nothing"),
}
"""A float that no integer can hold, and the mean or the least of no floats."""
INTERPOLATED_IN_16_BITS = {
    "EXP": np.exp,
    "GELU": np.vectorize(lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2),
    "LOG": lambda x: np.log(np.maximum(x, 0)),
    "RSQRT": lambda x: 1 / np.sqrt(np.maximum(x, 0)),
    "TANH": np.tanh,
}
"""LiteRT's own tables for these are many steps from the function, which is the oracle instead."""


def test_every_op_has_a_form_or_is_recorded_as_having_none():
    assert OPS.keys() - FORMS.keys() == {*REWRITTEN, *NO_FORM}
    assert FORMS.keys() <= OPS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case.hybrid != "qd8"], ids=str)
def test_a_tflite_op_is_within_a_step_or_refused(case):
    for seed in range(2):
        draw = Draw(case.op, case.kind, np.random.default_rng([seed, zlib.crc32(case.op.encode())]))
        outputs = case.build(draw)
        model = draw.builder.build(*(outputs if isinstance(outputs, list) else [outputs]))
        source = with_unknown_dims(model, draw.rng) if seed else model
        if reason := REFUSED.get(case.op) or REFUSED.get((case.op, case.kind)):
            with pytest.raises(UnsupportedError, match=reason):
                exported_onnx(source)
            continue
        try:
            content = exported_onnx(source)
        except UnsupportedError as error:
            with pytest.raises(UnsupportedError, match=REFUSED_IN_SOME_FORMS[case.op]):
                raise error from None
            continue
        results = run_in_order(content, draw.inputs.values())
        if (case.op, case.build.__name__) not in UNDEFINED_IN_ONNX:
            for got, wanted in zip(results, expected(case, model, draw.inputs), strict=True):
                compare(case, got, wanted)


def expected(case, model, inputs):
    if case.hybrid == "dequantize":
        return LiteRt(with_float_weights(model)).run(inputs)
    litert = LiteRt(model, case.resolver)
    if case.kind != "qint16" or case.op not in INTERPOLATED_IN_16_BITS:
        return litert.run(inputs)
    (x,) = inputs.values()
    before = litert.interpreter.get_input_details()[0]["quantization"][0]
    after = litert.interpreter.get_output_details()[0]["quantization"][0]
    with np.errstate(divide="ignore"):
        steps = INTERPOLATED_IN_16_BITS[case.op](x * before) / after
    return [np.rint(steps).clip(-(2**15), 2**15 - 1).astype(np.int16)]


def compare(case, got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if got.dtype.kind == "f":
        assert_close(got, wanted, max(case.tolerance, 1e-5))
    elif (case.op, case.kind) == ("RESIZE_BILINEAR", "qint16"):  # LiteRT's positions have 10 bits
        np.testing.assert_allclose(got, wanted, atol=2**15 / 100)
    elif case.kind.startswith("q") and got.dtype.kind in "iu" and got.dtype.itemsize <= 2:
        np.testing.assert_allclose(got.astype(int), wanted.astype(int), atol=1)
    elif case.kind.startswith("q") and got.dtype == bool:  # LiteRT rounds before it compares
        assert np.count_nonzero(got != wanted) <= got.size / 1000
    else:
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n, forms in PINNED.items() if "onnx" in forms and "_expanded" not in n]
)
def test_an_onnx_case_survives_a_round_trip(name):
    """The expansions take most of the time and repeat the same ops, so only `--pin` runs them."""
    onnx_nodes.check_in_onnx(onnx_nodes.case_named(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n, forms in PINNED.items() if "plain" in forms and "onnx" not in forms]
)
def test_an_onnx_case_is_refused(name):
    with pytest.raises(UnsupportedError, match="ONNX cannot express"):
        onnx_nodes.check_in_onnx(onnx_nodes.case_named(name))
