"""Pretrained classifiers keep their answers with no options, and Vela takes them whole."""

import re
import runpy
import sys

import numpy as np
import pytest
import timm
import torch

from delegate import Delegate, Session, fit, load
from delegate.data.feeds import adapted
from tests.support.data import ROOT, data_file
from tests.support.fitting import in_litert
from tests.support.hub import hub_file
from tests.support.imagenet import pictures
from tests.support.vela import compile_all


def agreement(module, content):
    """On 400 pictures. LiteRT's 16-bit kernels are slow, so it confirms only the first."""
    test = pictures("test")["x"]
    with torch.no_grad():
        wanted = torch.cat([module.eval()(x) for x in torch.from_numpy(test[:, 0]).split(20)])
    test = np.moveaxis(test, 2, -1)
    with Session(content) as session:
        feeds = (adapted({"": x}, session.inputs) for x in test)
        got = np.concatenate([y for outputs in session.run_many(feeds) for y in outputs.values()])
    (in_the_runtime,) = in_litert(content)(test[0])
    assert np.corrcoef(in_the_runtime[0], got[0])[0, 1] == pytest.approx(1, abs=1e-9)
    return np.mean(got.argmax(1) == wanted.numpy().argmax(1))


def test_the_readme_fits_mobilenet_v3(tmp_path, monkeypatch):
    hub_file("timm/mobilenetv3_small_100.lamb_in1k", "model.safetensors")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").symlink_to(data_file("data/imagenet/calibration"))
    block = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[0]
    (tmp_path / "block.py").write_text(block)
    names = runpy.run_path("block.py")
    content = (tmp_path / "mobilenet.tflite").read_bytes()
    assert names["fitted"].failures == ()
    assert re.search(r"%: the \w+ of node .* in (blocks|conv_stem|bn1)", str(names["fitted"]))
    assert not compile_all(sys.executable, [content])[0].cpu_ops
    assert agreement(names["module"], content) >= 0.95


@pytest.mark.timeout(600)
def test_deit():
    hub_file("timm/deit_tiny_patch16_224.fb_in1k", "model.safetensors")
    module = timm.create_model("deit_tiny_patch16_224.fb_in1k", pretrained=True)
    model = load(module, example_inputs=torch.zeros(1, 3, 224, 224))
    with Delegate("ethos-u85") as npu:
        fitted = fit(model, npu, pictures("calibration")["x"], channels_last=True)
    assert (fitted.failures, fitted.on_cpu, fitted.compiler[:4]) == ((), (), "Vela")
    assert agreement(module, fitted.content) >= 0.97
