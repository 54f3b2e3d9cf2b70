"""Nodes know their module and their line, and keep them through an export."""

import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, ModelError, Session, reports
from delegate.graph.scopes import module_of
from tests.support.exported import exported
from tests.support.onnx_graphs import OnnxGraph

TRACE = """File "/home/x/net.py", line 88, in forward
    return self.act(x)
  File "/lib/site-packages/torch/nn/modules/activation.py", line 7, in forward"""


def model():
    g = OnnxGraph()
    y = g.op("Cos", g.op("Sin", g.input("x", [4])))
    for node, module in zip(g.nodes, ("blocks.3.act", "head"), strict=True):
        node.metadata_props.add(
            key="pkg.torch.onnx.name_scopes", value=str(["", "blocks", module, "n"])
        )
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=TRACE)
    return g.build(y)


@pytest.mark.parametrize("form", [bytes, exported])
def test_explain_names_the_module_and_the_line(profile, form):
    found = reports.explain(form(model()), Delegate(SimulatedDevice(profile(without=["SIN"]))))
    node = found.to_dict()["nodes"][0]
    assert (node["module"], node["source"]) == ("blocks.3.act", "net.py:88")
    assert "(node 0) in blocks.3.act at net.py:88" in found.text(by_module=True)
    assert [(m.module, m.off_device) for m in found.modules()] == [
        ("blocks.3.act", (0,)),
        ("head", ()),
    ]


@pytest.mark.parametrize("pattern", ["blocks", "blocks.*.act", "*.ACT", "blocks/3"])
def test_exclude_takes_a_module(pattern):
    plan = Delegate(SimulatedDevice(), exclude=pattern).plan(model())
    assert [node.placement for node in plan.nodes] == ["cpu", "device"]


def test_a_module_that_is_not_there_is_told():
    with pytest.warns(UserWarning, match='no module "blocks.4.act"; did you mean "blocks.3.act"'):
        Delegate(SimulatedDevice(), exclude="blocks.4.act").plan(model())


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("/layer1/layer1.0/conv1/Conv", "layer1.0.conv1"),
        ("net/a/Relu6;net/b/Conv2D", "net/a"),
        ("/Add", None),
        ("add", None),
    ],
)
def test_a_name_tells_its_scope(name, module):
    assert module_of(name) == module


@pytest.mark.parametrize("suffix", [".pt", ".pth", ".pt2"])
def test_a_pickle_is_never_opened(tmp_path, suffix):
    (path := tmp_path / f"m{suffix}").write_bytes(b"PK\x03\x04")
    with pytest.raises(ModelError, match=r"torch\.onnx\.export"):
        Session(path)
