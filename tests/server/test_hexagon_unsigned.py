"""Unsigned 8-bit and 16-bit ops on Qualcomm's own back end, against our kernels."""

from contextlib import closing

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from accelerator_server.devices import open_device
from delegate import DeviceError
from delegate.device.tolerance import allowed_steps
from tests.support.hexagon import served
from tests.support.hexagon_faults import FAULTY_FORMS
from tests.support.unsigned_ops import accepted, quantized_ops, results, steps_apart

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def device():
    with served("hexagon-v75") as (opened, _):
        yield opened


def steps_from_our_kernels(device, cases):
    pairs = zip(results(device, cases), results(SimulatedDevice(), cases), strict=True)
    return [steps_apart(*pair) for pair in pairs]


def allowed(device, case):
    return allowed_steps(device.info().tolerance, case.model.operands[-1].dtype)


def is_covered_by_the_tolerance(case):
    x, *others = case.model.operands
    if case.op == "SOFTMAX":
        return x.dtype == np.uint16
    return not any(other.dtype == np.uint8 and other.data is not None for other in others)


def test_what_it_takes_is_within_the_tolerance(device):
    cases = list(filter(is_covered_by_the_tolerance, quantized_ops([0])))
    taken = [case for case, takes in zip(cases, accepted(device, cases), strict=True) if takes]
    assert len(taken) > 0.9 * len(cases)
    for case, steps in zip(taken, steps_from_our_kernels(device, taken), strict=True):
        assert steps <= allowed(device, case), case.label
    with closing(open_device("onnxruntime")) as cpu_provider:
        assert max(steps_from_our_kernels(cpu_provider, taken)) <= 1


@pytest.mark.parametrize("form", FAULTY_FORMS)
def test_a_form_is_refused_because_it_goes_wrong_and_its_neighbour_is_not(device, form, mocker):
    faulty, neighbour = FAULTY_FORMS[form](True), FAULTY_FORMS[form](False)
    assert accepted(device, [faulty, neighbour]) == [False, True]
    assert steps_from_our_kernels(device, [neighbour])[0] <= allowed(device, neighbour)
    mocker.patch.object(device, "_unreported_faults", return_value=[])
    if form == "dilated depthwise":
        with pytest.raises(DeviceError, match="cannot run it"):
            results(device, [faulty])
    else:
        assert steps_from_our_kernels(device, [faulty])[0] > 10 * allowed(device, faulty)
