"""Fitted files keep opening whole, whichever release wrote them. The samples never change."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from delegate import ModelError, Session, evaluate
from tests.support.onnx_graphs import OnnxGraph

SAMPLES = Path(__file__).parent / "samples"


def original():
    """Each sample is this, fitted with channels last on images at a mean of 100 and std of 50."""
    g, weights = OnnxGraph(), np.arange(-3, 3, dtype="f").reshape(2, 3, 1, 1) / 4
    return g.build(g.op("Conv", g.input("x", [1, 3, 4, 5]), weights, name="mix"))


@pytest.mark.parametrize("name", ["op-map-v1-pixel-scaling-v1", "channels-last-v1"])
def test_a_stored_file_keeps_its_nodes_its_scaling_and_its_layout(name, tmp_path):
    path = SAMPLES / f"{name}.tflite"
    (node,) = Session(path).plan.nodes
    assert [(each.op, each.name) for each in node.originals] == [("Conv", "mix")]
    pixels = np.random.default_rng(1).integers(0, 256, (4, 5, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    found = evaluate(path, data=tmp_path, against=original(), metric=lambda y, _: y["t0_0"].sum())
    wanted = (((pixels - 100.0) / 50) @ (np.arange(-3, 3).reshape(2, 3).T / 4)).sum()
    assert found.against.metric == pytest.approx(wanted, abs=1e-3)
    assert found.against.sqnr > 35


def test_a_layout_from_a_later_release_is_not_guessed_at():
    content = (SAMPLES / "channels-last-v1.tflite").read_bytes()
    later = content.replace(b'"format_version":1,"inputs"', b'"format_version":2,"inputs"')
    with pytest.raises(ModelError, match="channels last' is damaged, or too new"):
        Session(later)
