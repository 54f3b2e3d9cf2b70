"""Finds the public models and inputs, which are not part of the repository.

python -m tests.support.data    # downloads them
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
DOWNLOADS = ROOT / "test-data"
DATA = Path(
    os.environ.get(
        "DELEGATE_TEST_DATA", DOWNLOADS if DOWNLOADS.exists() else ROOT.parent / "shared"
    )
).absolute()
FILES = json.loads(Path(__file__).with_suffix(".json").read_text())
"""Each file's licence, and either its URL and hash or how it was made from a public file."""


def lacking(what):
    """Skips the test, or fails it where everything is meant to be there, as in CI."""
    stop = pytest.fail if os.environ.get("DELEGATE_REQUIRE_TEST_DATA") else pytest.skip
    stop(what)


def data_file(name):
    """The path of a file or folder of the test data, without which the test is skipped."""
    if not (DATA / name).exists():
        made = any(entry["file"] == name and "made" in entry for entry in FILES)
        lacking(f"{name} " + ("has no public copy" if made else "is missing; run `make data`"))
    return DATA / name


def model_file(name):
    return data_file(f"models/{name}")


def tflite_path(name):
    return model_file(f"tflite/{name}.tflite")


def manifest():
    """Each TFLite model's entry, by name."""
    return {Path(e["file"]).stem: e for e in FILES if e["file"].startswith("models/tflite/")}


def download(entries, folder):
    """Fetches each file that has a URL, unless it is there and has the right hash."""
    import pooch

    for entry in entries:
        if "url" in entry:
            path = folder / entry["file"]
            pooch.retrieve(entry["url"], f"sha256:{entry['sha256']}", path.name, path.parent)


def random_array(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    if dtype.kind == "b":
        return rng.integers(0, 2, shape).astype(bool)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize <= 2 else (0, 9)
    return rng.integers(low, high, shape, dtype, endpoint=True)


def random_inputs(session, rng, dim=1):
    """An input for each of the session's, with `dim` for whatever is unknown."""
    return {
        info.name: random_array(
            rng, [dim if isinstance(d, str) else d for d in info.shape], info.dtype
        )
        for info in session.inputs
    }


if __name__ == "__main__":
    download(FILES, Path(os.environ.get("DELEGATE_TEST_DATA", DOWNLOADS)))
