"""A five-method device that behaves like a back end with a whole-graph compiler."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from accelerator_server import serve
from delegate import Delegate, DeviceError, DeviceInfo, Execution, Reason, Verdict
from delegate.runtime import Program
from delegate.testing import ModelBuilder

CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")


class WholeGraph:
    """Each query and prepare is a compile, and is listed in `compiles`. It checks nothing.

    Args:
        lacks: The ops that it refuses.
        query_fails_on, prepare_fails_on: The ops that crash that call.
        blames: Whether a crash names the first such operation.
        errors: By op, what is added to each element of its result.
        capture: "ignores", "works", or an exception to raise.
        most_outputs: It compiles no model with more.
    """

    def __init__(
        self,
        *,
        lacks=(),
        query_fails_on=(),
        prepare_fails_on=(),
        blames=True,
        errors=None,
        capture="ignores",
        most_outputs=None,
        **traits,
    ):
        self.lacks = lacks
        self.query_fails_on = query_fails_on
        self.prepare_fails_on = prepare_fails_on
        self.blames = blames
        self.errors = errors or {}
        self.capture = capture
        self.most_outputs = most_outputs
        self.traits = traits
        self.compiles = []
        self.loaded = []
        self.runs = 0

    def info(self):
        return DeviceInfo("whole-graph", **self.traits)

    def supported_operations(self, model, **options):
        self._compile("query", model, self.query_fails_on)
        return [
            Verdict([Reason("op", f"no {op.op}")] if op.op in self.lacks else [], permanent=True)
            for op in model.operations
        ]

    def prepare(self, model, **options):
        self._compile("prepare", model, self.prepare_fails_on)
        if self.most_outputs and len(model.outputs) > self.most_outputs:
            raise DeviceError("BAD_DATA", "too many outputs")
        self.loaded.append(model)
        return model

    def execute(self, model, inputs, capture=(), **options):
        if capture and isinstance(self.capture, Exception):
            raise self.capture
        self.runs += 1
        values = {index: operand.data for index, operand in enumerate(model.operands)}
        values.update(zip(model.inputs, inputs, strict=True))
        for operation in model.operations:
            reads = tuple({i: None for i in operation.reads if model.operands[i].data is None})
            alone = replace(model, operations=(operation,), inputs=reads, outputs=operation.outputs)
            results, _ = Program(alone).run([values[index] for index in reads])
            for index, result in zip(operation.outputs, results, strict=True):
                values[index] = shifted(result, self.errors.get(operation.op, 0))
        captured = {index: values[index] for index in capture if self.capture == "works"}
        return Execution([values[index] for index in model.outputs], captured=captured)

    def release(self, model):
        self.loaded.remove(model)

    @property
    def calls(self):
        return [call for call, _ in self.compiles]

    def _compile(self, call, model, fatal_ops):
        self.compiles.append((call, model))
        for position, operation in enumerate(model.operations):
            if operation.op in fatal_ops:
                blamed = [position] if self.blames else []
                raise DeviceError("OP_FAILED", "the compiler crashed", operations=blamed)


def shifted(array, error):
    if array.dtype.kind == "f":
        return array + array.dtype.type(error)
    limits = np.iinfo(array.dtype)
    return np.clip(array.astype(np.int64) + int(error), limits.min, limits.max).astype(array.dtype)


@contextmanager
def reached(device, how, **options):
    """A Delegate for the device, "in process" or over "grpc"."""
    if how == "grpc":
        with serve(device) as server, Delegate(server.address, **options) as npu:
            yield npu
    else:
        with Delegate(device, **options) as npu:
            yield npu


def convolutional(dtype="int8"):
    """CONV_2D, RELU, CONV_2D, ADD, MAX_POOL_2D, DEPTHWISE_CONV_2D, MUL. Errors grow through it."""
    rng = np.random.default_rng(0)
    b = ModelBuilder()
    unit = 1 / 256 if dtype == "int16" else 1

    def convolve(op, x, shape, scale):
        weights = b.constant(rng.integers(-100, 100, shape), "int8", scale=0.01)
        return b.op(op, x, weights, None, scale=scale * unit)

    x = b.input("x", [1, 6, 6, 4], dtype, scale=0.05 * unit)
    first = b.op("RELU", convolve("CONV_2D", x, (4, 3, 3, 4), 0.3))
    second = convolve("CONV_2D", first, (4, 1, 1, 4), 0.3)
    total = b.op("ADD", first, second, scale=0.4 * unit)
    pooled = b.op("MAX_POOL_2D", total, filter_width=2, filter_height=2)
    last = convolve("DEPTHWISE_CONV_2D", pooled, (1, 1, 1, 4), 0.3)
    return b.build(b.op("MUL", last, last, scale=5 * unit))
