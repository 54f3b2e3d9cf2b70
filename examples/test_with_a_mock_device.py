"""Tests of what a device is sent, with a mock that wraps the simulated one.

Run with pytest. The `mocker` fixture needs: pip install pytest-mock
"""

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Device, Reason, Session, Verdict
from delegate.testing import ModelBuilder


@pytest.fixture
def float_conv_with_uint8_weights():
    builder = ModelBuilder()
    image = builder.input("image", [1, 4, 4, 1])
    weights = builder.constant(np.full((3, 2, 2, 1), 129, np.uint8), scale=0.5, zero_point=127)
    return builder.build(builder.op("CONV_2D", image, weights, [1.0, 2.0, 3.0], name="conv"))


@pytest.fixture
def device(mocker):
    return mocker.Mock(spec=Device, wraps=SimulatedDevice("reference"))


def test_the_weights_are_dequantized_on_the_device(float_conv_with_uint8_weights, device):
    Session(float_conv_with_uint8_weights, Delegate(device, hybrid="dequantize"))

    built = device.prepare.call_args.args[0]
    assert [operation.op for operation in built.operations] == ["DEQUANTIZE", "CONV_2D"]


def test_refusing_the_dequantize_keeps_the_node_on_the_cpu(float_conv_with_uint8_weights, device):
    refusal = Verdict([Reason("op", "not on this chip")])
    device.supported_operations.side_effect = lambda model, **options: [
        refusal if operation.op == "DEQUANTIZE" else Verdict() for operation in model.operations
    ]

    session = Session(float_conv_with_uint8_weights, Delegate(device, hybrid="dequantize"))

    (node,) = session.plan.nodes
    assert node.placement == "cpu"
    assert "DEQUANTIZE" in node.reasons[0].message
    device.prepare.assert_not_called()
