"""The `hexagon` profile, alone and against Qualcomm's own back end."""

from collections import Counter

import numpy as np
import pytest
from onnxruntime.quantization import QuantType

from accelerator_server import SimulatedDevice
from delegate import Delegate
from delegate.testing import assert_delegated
from tests.formats.test_onnx_uint16 import GRAPHS, case
from tests.support.forecasts import node_forecasts, operation_forecasts
from tests.support.hexagon import served
from tests.support.hexagon_faults import FAULTY_FORMS
from tests.support.single_ops import bias, constant, single
from tests.support.unsigned_ops import accepted, quantized_ops

WIDTHS = [QuantType.QUInt8, QuantType.QUInt16]


@pytest.fixture(scope="module")
def hexagon():
    return SimulatedDevice("hexagon")


@pytest.fixture(scope="module")
def real():
    with served("hexagon-v75") as (device, _):
        yield device


@pytest.mark.parametrize("activations", WIDTHS)
def test_it_takes_a_file_of_onnx_runtime_s_recipe(hexagon, activations):
    model, _ = case("block", activations=activations)
    assert_delegated(Delegate(hexagon).plan(model))


def test_it_refuses_signed_16_bit_products(hexagon):
    factors = constant([2, 1, 1, 2]), bias(2, dtype="int64")
    model = single("CONV_2D", [1, 4, 4, 2], *factors, dtype=np.int16)
    (node,) = Delegate(hexagon).plan(model).nodes
    assert node.placement == "cpu"
    assert "use unsigned 16-bit activations" in node.reasons[0].message


@pytest.mark.parametrize("form", FAULTY_FORMS)
def test_it_refuses_what_the_back_end_gets_wrong(hexagon, form):
    faulty, neighbour = accepted(hexagon, [FAULTY_FORMS[form](True), FAULTY_FORMS[form](False)])
    assert not faulty
    assert neighbour or form == "gather to rank 5"


def test_it_has_the_back_end_s_traits_and_no_cycles(hexagon, real):
    ours, theirs = hexagon.info(), real.info()
    for trait in ("file_format", "signedness", "signedness16", "float_precision"):
        assert getattr(ours, trait) == getattr(theirs, trait)
    assert ours.timing is None


def test_it_foresees_the_verdicts_on_seeded_ops(hexagon, real):
    cases = [*quantized_ops([1]), *quantized_ops(range(2, 8), ["LAYER_NORM"])]
    forecasts = list(operation_forecasts(real, hexagon, cases))
    tally = Counter(forecast.kind for forecast in forecasts)
    assert [str(forecast) for forecast in forecasts if forecast.kind == "false yes"] == []
    assert tally["false no"] <= 0.03 * len(forecasts)
    assert tally["both refuse"] >= 2


@pytest.mark.slow
@pytest.mark.parametrize("activations", WIDTHS)
def test_it_places_the_recipe_s_files_as_the_back_end_does(hexagon, real, activations):
    models = ((name, case(name, "uint8", activations=activations)[0]) for name in GRAPHS)
    forecasts = list(node_forecasts(real, hexagon, models))
    assert [str(forecast) for forecast in forecasts if forecast.kind.startswith("false")] == []
    assert sum(forecast.taken for forecast in forecasts) > 0.9 * len(forecasts)
