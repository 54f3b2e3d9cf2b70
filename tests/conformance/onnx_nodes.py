"""Runs ONNX's node cases through Session.

python -m tests.conformance.onnx_nodes [PATTERN [exported]]
python -m tests.conformance.onnx_nodes --pin    # rewrites onnx_cases.txt
"""

import dataclasses
import re
import sys
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from delegate import Delegate, Session, UnsupportedError
from delegate.ir.tensors import widened
from tests.support.exported import exported
from tests.support.litert import LiteRt
from tests.support.written_onnx import exported_onnx, run_in_order

PINS = Path(__file__).with_name("onnx_cases.txt")
LEFT_OUT = re.compile(
    r"bernoulli|random|training_dropout|logsoftmax_small_log_probability.*expanded"
)
"""Those that draw random numbers, and the expansions that ONNX's own evaluator fails."""


@cache
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        loaded = load_model_tests(kind="node")
    return {c.name: c for c in sorted(loaded, key=lambda c: c.name) if not LEFT_OUT.search(c.name)}


def case_named(name):
    pytest.importorskip("onnx", minversion="1.24")  # older cases expect some wrong values
    return cases().get(name) or pytest.skip("the installed onnx lacks this case")


def pinned():
    """For each case, the forms in which it passes: "plain", "exported", "litert" and "onnx"."""
    return {name: forms for name, *forms in map(str.split, PINS.read_text().splitlines())}


def pin():
    lines = []
    with Delegate("reference") as delegate:
        for name, case in cases().items():
            forms = []
            with suppress(UnsupportedError):
                check(case, delegate)
                forms.append("plain")
            with suppress(UnsupportedError):
                if "_expanded" not in name:
                    check_as_exported(case, None)
                    forms.append("exported")
            with suppress(UnsupportedError):
                if forms[:1] == ["plain"]:
                    check_in_litert(case)
                    forms.append("litert")
            with suppress(UnsupportedError):
                if forms[:1] == ["plain"]:
                    check_in_onnx(case)
                    forms.append("onnx")
            lines.append(" ".join([name, *forms]) + "\n")
    PINS.write_text("".join(lines))


def check(case, delegate):
    """Raises UnsupportedError, or another if it is wrong."""
    with Session(case.model.SerializeToString(), delegate) as session:
        on_cpu = [node for node in session.plan.nodes if node.placement == "cpu"]
        assert not on_cpu, f"on the CPU: {on_cpu[0].reasons}"
        for inputs, expected in case.data_sets:
            _compare_all(session, list(map(_array, inputs)), expected, case)


def check_as_exported(case, delegate):
    """The case as exporters write it: input 0 has unknown dims, and the rest are constants."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, expected = case.data_sets[0]
    if not all(info.type.HasField("tensor_type") for info in model.graph.input):
        raise UnsupportedError("an input is not a tensor")
    for info, value in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(_array(value), info.name))
    for info in model.graph.input[:1]:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            dim.dim_param = f"dim{axis}"
    with Session(model.SerializeToString(), delegate) as session:
        _compare_all(session, list(map(_array, inputs[:1])), expected, case)


def check_in_litert(case):
    """The case as a TFLite file. LiteRT's LOG_SOFTMAX loses a logarithm that is near 0."""
    runtime = LiteRt(exported(case.model.SerializeToString()))
    if re.search("small_log_probability|sce_small_loss", case.name):
        case = dataclasses.replace(case, atol=1e-6)
    for inputs, expected in case.data_sets:
        for got, wanted in zip(runtime.run(list(map(_array, inputs))), expected, strict=True):
            _compare(got, _array(wanted), case)


def check_in_onnx(case):
    """The case as we write it in ONNX. We read it back if ONNX Runtime cannot take its tensors.

    ONNX Runtime loses digits near 0 in a log softmax, a GELU and a Fourier transform.
    """
    content = exported_onnx(case.model.SerializeToString())
    if re.search("small_log_probability|sce_small_loss|geglu_tanh", case.name):
        case = dataclasses.replace(case, atol=1e-6)
    elif re.search("_dft|_stft", case.name):
        case = dataclasses.replace(case, atol=1e-3)
    for inputs, expected in case.data_sets:
        given, wanted = list(map(_array, inputs)), list(map(_array, expected))
        has_small_types = any(widened(x.dtype) != x.dtype for x in given + wanted)
        if has_small_types or case.name == "test_top_k_uint64":
            results = Session(content).run(given).values()
        else:
            results = run_in_order(content, given)
        for got, each in zip(results, wanted, strict=True):
            _compare(got, each, case)


def _compare_all(session, inputs, expected, case):
    outputs = list(session.run(inputs).values())
    for got, wanted in zip(outputs, map(_array, expected), strict=True):
        _compare(got, wanted, case)
    sizes = {}
    for info, array in zip((*session.inputs, *session.outputs), inputs + outputs, strict=True):
        for claim, dim in zip(info.shape, array.shape, strict=True):
            assert dim == (sizes.setdefault(claim, dim) if isinstance(claim, str) else claim)


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def _compare(got, wanted, case):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
        f"{got.dtype}{got.shape} is not {wanted.dtype}{wanted.shape}"
    )
    if got.dtype.name == "bfloat16":  # the tolerance of ONNX's own runner
        np.testing.assert_allclose(got.astype("f"), wanted.astype("f"), 2**-6, case.atol)
        return
    got, wanted = (x.astype(widened(x.dtype)) for x in (got, wanted))
    if got.dtype.kind not in "fc":
        np.testing.assert_array_equal(got, wanted)
        return
    if got.dtype == np.float16:
        with np.errstate(all="ignore"):
            near = np.abs(got.astype(float) - wanted) <= 2 * np.spacing(np.abs(wanted))
        got = np.where(near, wanted, got)
    np.testing.assert_allclose(got, wanted, rtol=case.rtol, atol=case.atol)


def main(pattern="", form=""):
    counts = Counter()
    with Delegate("reference") as delegate:
        for case in cases().values():
            if not re.search(pattern, case.name):
                continue
            try:
                (check_as_exported if form == "exported" else check)(case, delegate)
                counts["passed"] += 1
            except UnsupportedError as error:
                counts["unsupported"] += 1
                print("unsupported", case.name, *str(error).splitlines()[:2][-1:])
            except Exception as error:
                counts["FAILED"] += 1
                place = traceback.extract_tb(error.__traceback__)[-1]
                message = " ".join(str(error).split())[:300]
                print("FAILED", case.name, repr(type(error)), message, place.filename, place.lineno)
    print(dict(counts))
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(pin() if sys.argv[1:] == ["--pin"] else main(*sys.argv[1:]))
