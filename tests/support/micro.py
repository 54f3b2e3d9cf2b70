"""TFLite Micro as the oracle."""

from pathlib import Path

import pytest

ARENA_BYTES = 2**25


class Micro:
    """Runs a model on a list of inputs. It raises RuntimeError if a kernel is missing."""

    def __init__(self, model):
        runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
        content = model if isinstance(model, bytes) else Path(model).read_bytes()
        self._interpreter = runtime.Interpreter.from_bytes(content, arena_size=ARENA_BYTES)

    def run(self, inputs, outputs=1):
        for position, x in enumerate(inputs.values() if isinstance(inputs, dict) else inputs):
            self._interpreter.set_input(x, position)
        self._interpreter.invoke()
        return [self._interpreter.get_output(position) for position in range(outputs)]
