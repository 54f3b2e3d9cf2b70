"""Each of ONNX's node cases does what onnx_cases.txt says: it is right, or refused."""

from contextlib import suppress

import pytest

import tests.ops.cases  # noqa: F401 (fills CASES)
from delegate import UnsupportedError
from delegate.ops import OPS
from tests.conformance.onnx_nodes import case_named, cases, check, check_as_exported, pinned
from tests.formats.test_onnx_recurrent import GENERAL
from tests.ops.draw import CASES
from tests.rules.test_patterns import CASES as PATTERNS

pytestmark = pytest.mark.slow
PINNED = pinned()


def passing(form):
    return [name for name, forms in PINNED.items() if form in forms]


@pytest.mark.parametrize("name", passing("plain"))
def test_a_case_passes_on_the_device(npu, name):
    check(case_named(name), npu)


@pytest.mark.parametrize("name", passing("exported"))
def test_a_case_passes_with_unknown_dims_and_constant_operands(name):
    check_as_exported(case_named(name), None)


@pytest.mark.parametrize("name", [name for name, forms in PINNED.items() if "plain" not in forms])
def test_a_case_is_refused(npu, name):
    with pytest.raises(UnsupportedError):
        check(case_named(name), npu)


def test_a_case_of_another_onnx_release_is_right_or_refused(npu):
    assert len(cases().keys() & PINNED.keys()) > len(PINNED) / 2
    for name in cases().keys() - PINNED.keys():
        with suppress(UnsupportedError):
            check(case_named(name), npu)


def test_every_op_has_a_case(npu):
    beside_litert = {name for case in CASES for name in (case.op, *case.emits.split())}
    lacking = OPS.keys() - beside_litert - set(GENERAL.values()) - {op for op, _ in PATTERNS}
    # test_onnx_runtime_ops.py holds these to ONNX Runtime, and to the statistics of a draw.
    lacking -= {
        "BLOCK_DEQUANTIZE",
        "BLOCK_FULLY_CONNECTED",
        "RANDOM_UNIFORM",
        "RANDOM_STANDARD_NORMAL",
    }
    for name in passing("plain"):
        if lacking and "_expanded" not in name:
            plan = npu.plan(case_named(name).model.SerializeToString())
            lacking -= {o.op for partition in plan.partitions for o in partition.operations}
    assert lacking == set()
