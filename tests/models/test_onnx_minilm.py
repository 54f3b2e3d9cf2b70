"""A sentence encoder from the Hugging Face Hub, as its exporter wrote it."""

import runpy

import numpy as np
import pytest

from tests.support.data import ROOT
from tests.support.hub import hub_file
from tests.support.onnx_models import agrees

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def model():
    hub_file(REPOSITORY, "tokenizer.json")
    return hub_file(REPOSITORY, "onnx/model.onnx")


@pytest.mark.slow
def test_one_session_agrees_with_onnx_runtime_at_three_shapes(model, npu):
    rng = np.random.default_rng(0)
    feeds = [
        {
            "input_ids": rng.integers(30522, size=(batch, length)),
            "attention_mask": (np.arange(length) <= rng.integers(length, size=(batch, 1))) * 1,
            "token_type_ids": rng.integers(2, size=(batch, length)),
        }
        for batch, length in [(1, 7), (4, 33), (2, 128)]
    ]
    session = agrees(model, npu, *feeds)
    assert {info.shape for info in session.inputs} == {("batch_size", "sequence_length")}
    assert session.outputs[0].shape == ("batch_size", "sequence_length", 384)
    assert {node.placement for node in session.plan.nodes} == {"device", "folded"}
    assert len(session.plan.partitions) == 1


@pytest.mark.slow
def test_the_example_pairs_sentences_by_meaning(model, capsys):
    names = runpy.run_path(str(ROOT / "examples" / "embed_sentences.py"), run_name="__main__")
    nearest = [line.split("  ->  ")[1] for line in capsys.readouterr().out.splitlines()[2:]]
    assert nearest == [names["SENTENCES"][other] for other in (2, 3, 0, 1)]
