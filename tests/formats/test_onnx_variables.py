"""The ops that carry a PyTorch module's state through ONNX."""

import numpy as np
import pytest
from onnx import helper

from delegate import ModelError, Session, UnsupportedError
from delegate.formats.onnx.variables import DOMAIN, make_variables
from tests.support.exported import exported
from tests.support.litert import LiteRt
from tests.support.onnx_models import parse

X = np.float32([1, 2])


def accumulator():
    model = parse(
        """g (float[2] x, float[2] total, float[2] unread) => (float[2] y, float[2] a, float[2] b) {
            a = Add(total, x)
            b = Sub(unread, x)
            y = Neg(a)
        }"""
    )
    make_variables(model, {"total": np.float32([10, 20]), "unread": X})
    return model


def test_a_variable_starts_at_its_first_value_and_is_carried():
    content, wanted = accumulator().SerializeToString(), [[-11, -22], [-12, -24]]
    session, litert = Session(content), LiteRt(exported(content))
    for _ in range(2):
        assert [session.run(X)["y"].tolist() for _ in wanted] == wanted
        session.reset()
    assert [litert.run([X])[0].tolist() for _ in wanted] == wanted
    assert [n.op for n in session.plan.nodes] == ["ReadVariable", "Add", "Neg", "WriteVariable"]


def test_a_later_version_is_refused():
    model = accumulator()
    model.opset_import[-1].CopyFrom(helper.make_opsetid(DOMAIN, 2))
    with pytest.raises(UnsupportedError, match="version 2"):
        Session(model.SerializeToString())


def test_a_first_value_must_be_a_constant():
    model = accumulator()
    model.graph.node[0].input[0] = "x"
    with pytest.raises(ModelError, match=r"ReadVariable.*the first a constant"):
        Session(model.SerializeToString())
