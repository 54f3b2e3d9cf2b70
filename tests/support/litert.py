"""LiteRT as the oracle."""

from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

REFERENCE = OpResolverType.BUILTIN_REF
OPTIMIZED = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
XNNPACK = OpResolverType.AUTO


class LiteRt:
    """Runs a model's main graph on a list of inputs, resizing it to them."""

    def __init__(self, model, resolver=REFERENCE):
        content = model if isinstance(model, bytes) else Path(model).read_bytes()
        self.interpreter = Interpreter(
            model_content=content, experimental_op_resolver_type=resolver, num_threads=1
        )
        self._inputs = [d["index"] for d in self.interpreter.get_input_details()]
        self._outputs = [d["index"] for d in self.interpreter.get_output_details()]
        self._shapes = None

    def run(self, inputs):
        inputs = list(inputs.values() if isinstance(inputs, dict) else inputs)
        if (shapes := [x.shape for x in inputs]) != self._shapes:
            for index, shape in zip(self._inputs, shapes, strict=True):
                self.interpreter.resize_tensor_input(index, np.array(shape, np.int32))
            self.interpreter.allocate_tensors()
            self._shapes = shapes
        for index, x in zip(self._inputs, inputs, strict=True):
            self.interpreter.set_tensor(index, x)
        self.interpreter.invoke()
        try:
            return [self.interpreter.get_tensor(index) for index in self._outputs]
        except ValueError:  # it gives no tensor that is empty
            return [self._output(details) for details in self.interpreter.get_output_details()]

    def _output(self, details):
        if 0 in details["shape"]:
            return np.zeros(details["shape"], details["dtype"])
        return self.interpreter.get_tensor(details["index"])

    def is_delegated(self):
        return any(op["op_name"] == "DELEGATE" for op in self.interpreter._get_ops_details())


def assert_close(got, wanted, tolerance=2e-4, what=""):
    """Integers must be equal, and floats within `tolerance` of the wanted peak."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), what
    if wanted.dtype.kind not in "fc":
        np.testing.assert_array_equal(got, wanted, err_msg=what)
        return
    peak = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * peak, err_msg=what)


def assert_all_close(got, wanted, tolerance=2e-4):
    """`got` is what a session returned, and `wanted` a list in the same order."""
    for (name, array), other in zip(got.items(), wanted, strict=True):
        assert_close(array, other, tolerance, name)
