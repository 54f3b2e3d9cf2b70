"""Each of ONNX's node cases is either right on the device or refused as unsupported."""

import pytest

import tests.ops.cases  # noqa: F401 (fills CASES)
from delegate import UnsupportedError
from delegate.core.ops import OPS
from tests.conformance import onnx_nodes
from tests.importers.test_onnx_recurrent import GENERAL
from tests.ops.draw import CASES


def run_all(check, delegate, cases):
    """What `check` gives for each case that is supported."""
    passed, failed = {}, {}
    for case in cases:
        try:
            passed[case.name] = check(case, delegate)
        except UnsupportedError:
            continue
        except Exception as error:
            failed[case.name] = repr(error)
    assert failed == {}
    return passed


def test_each_case_passes_on_the_device_or_is_unsupported(npu):
    passed = run_all(onnx_nodes.check, npu, onnx_nodes.cases())
    print(f"{len(passed)} of {len(onnx_nodes.cases())} cases pass")
    assert len(passed) >= 1700
    beside_litert = {name for case in CASES for name in (case.op, *case.emits.split())}
    covered = beside_litert.union(*passed.values(), GENERAL.values())
    assert OPS.keys() - covered == set(), "these ops have no case"


@pytest.mark.thorough
def test_so_does_each_with_unknown_extents_and_constant_operands():
    unexpanded = [case for case in onnx_nodes.cases() if "_expanded" not in case.name]
    assert len(run_all(onnx_nodes.check_as_exported, None, unexpanded)) >= 1200
