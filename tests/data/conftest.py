"""A folder of samples, and a model that is right about each. A wrong label lowers its top-1."""

from pathlib import Path

import numpy as np
import pytest

from delegate import evaluate
from delegate.testing import ModelBuilder


class Samples:
    """The model gives its input as its scores, and each sample is one-hot."""

    def save(self, path, index, classes=3):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.eye(classes, dtype=np.float32)[index])

    def top1(self, classes=3, **texts):
        """`labels` and `truth` are the texts of those files."""
        builder = ModelBuilder()
        model = builder.build(builder.op("RELU", builder.input("x", [1, classes])))
        for option, text in texts.items():
            Path(f"{option}.csv").write_bytes(text.encode())
        files = {option: f"{option}.csv" for option in texts}
        return evaluate(model, data="set", **files).results[0].top1


@pytest.fixture
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Samples()
