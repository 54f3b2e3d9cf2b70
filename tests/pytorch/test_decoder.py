"""A 4-bit language model decodes through gRPC as it does in ONNX Runtime."""

import json
import subprocess
import sys

import pytest

from tests.pytorch.decoder import write


@pytest.mark.timeout(1200)
def test_smollm2_gives_the_same_tokens_with_its_cache_on_the_server(tmp_path):
    write(path := tmp_path / "decoder.onnx")
    command = [sys.executable, "-m", "tests.pytorch.decoding", path]  # to measure its own memory
    same, prepares, memory, (second, last), _ = json.loads(
        subprocess.check_output(command)
    ).values()
    assert (same, prepares) == (True, 1)
    assert max(memory) <= 3
    assert last <= second + 256  # larger numbers take more bytes to write
