"""Models built in PyTorch match PyTorch with every node delegated. `make test-all` runs these."""

import inspect
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session, fit, reports


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        whole = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
        self.backbone, self.head = whole.backbone, whole.head

    def forward(self, x):
        return tuple(self.head(list(self.backbone(x).values())).values())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 16, 3, padding=1)
        self.norm, self.up, self.out = (
            nn.GroupNorm(4, 16),
            nn.ConvTranspose2d(16, 8, 2, 2),
            nn.Conv2d(16, 2, 1),
        )

    def forward(self, x):
        skip = self.down(x).relu()
        deep = self.up(self.norm(self.middle(nn.functional.max_pool2d(skip, 2))).relu())
        return nn.functional.interpolate(
            self.out(torch.cat([skip, deep], 1)), scale_factor=2.0, mode="bilinear"
        )


class Hidden(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids).last_hidden_state


SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "vocab_size": 99,
}
IMAGE, TOKENS = torch.randn(1, 3, 64, 64), torch.arange(7)[None]
MODELS = {
    **{
        name: (partial(timm.create_model, name), IMAGE)
        for name in (
            "mobilenetv3_small_100",
            "efficientnet_b0",
            "convnext_atto",
            "resnet18",
            "regnety_002",
        )
    },
    "vit": (partial(timm.create_model, "vit_tiny_patch16_224", img_size=64, depth=2), IMAGE),
    "shufflenet": (torchvision.models.shufflenet_v2_x0_5, IMAGE),
    "ssdlite": (Detector, torch.randn(1, 3, 96, 96)),
    "unet": (UNet, IMAGE),
    "gru": (partial(nn.GRU, 8, 16, 2, batch_first=True, bidirectional=True), torch.randn(2, 5, 8)),
    "llama": (
        lambda: Hidden(
            transformers.LlamaModel(
                transformers.LlamaConfig(**SMALL, num_key_value_heads=2, use_cache=False)
            )
        ),
        TOKENS,
    ),
    "bert": (lambda: Hidden(transformers.BertModel(transformers.BertConfig(**SMALL))), TOKENS),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_module_matches_pytorch_on_the_device(npu, name):
    torch.manual_seed(0)
    make, x = MODELS[name]
    module = make()
    session = Session(module, npu, example_inputs=x)
    assert module.training
    wanted = module.eval()(x)
    for got, y in zip(
        session.run(x.numpy()).values(),
        wanted if isinstance(wanted, tuple) else [wanted],
        strict=True,
    ):
        np.testing.assert_allclose(got, y.detach(), 0, 1e-4 * y.abs().max().item())


class Wave(nn.Module):
    def forward(self, x):
        return torch.sin(x)


def test_a_planted_op_is_found_by_module_and_line_also_after_a_fit():
    module = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.Sequential(nn.ReLU(), Wave()), nn.Conv2d(4, 2, 1)
    ).eval()
    npu, program = Delegate(SimulatedDevice("ethos-u55")), torch.export.export(module, (IMAGE,))
    place = f"in 1.1 at test_architectures.py:{inspect.getsourcelines(Wave.forward)[1] + 1}"
    fitted = fit(program, npu, torch.randn(8, 3, 64, 64).numpy())
    for model in (program, fitted.content):
        assert place in str(reports.explain(model, npu))
