"""PyTorch's recurrent layers are fitted whole to an Ethos-U."""

import numpy as np
import pytest
import torch
from torch import nn

from accelerator_server import SimulatedDevice
from delegate import Delegate, fit
from tests.support.fitting import decibels, in_litert

CALIBRATION, FRESH = np.random.default_rng(0).standard_normal((2, 15, 1, 11, 6), np.float32)


class LastFrame(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.layers = kind(6, 16, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, frames):
        return self.layers(frames)[0][:, -1]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_stacked_layers_in_both_directions(kind):
    module = LastFrame(kind)
    npu = Delegate(SimulatedDevice("ethos-u55"))
    fitted = fit(module, npu, CALIBRATION, example_inputs=FRESH[0])
    assert (fitted.failures, fitted.on_cpu) == ((), ())
    run = in_litert(fitted.content)
    wanted = [module(torch.from_numpy(x)).detach().numpy() for x in FRESH]
    assert decibels(np.array([run(x)[0] for x in FRESH]), wanted) > 20
