"""Small models, and a caller of each device call, for the tests of faults."""

import numpy as np

from delegate import AcceleratorModel, Operand, Operation, TensorType
from delegate.ops import OPS
from delegate.testing import ModelBuilder

X = np.array([-1, 0, 2], np.float32)
RELU_OF_X = [0, 0, 2]


def chain(*ops):
    """An accelerator model that applies the ops in turn."""
    operands = (Operand(TensorType(X.dtype, X.shape)),) * (len(ops) + 1)
    operations = tuple(Operation(OPS[op](), (i,), (i + 1,)) for i, op in enumerate(ops))
    return AcceleratorModel(operands, operations, (0,), (len(ops),))


def tflite(*ops):
    builder = ModelBuilder()
    value = builder.input("x", X.shape)
    for op in ops:
        value = builder.op(op, value, name=op.lower() + "_node")
    return builder.build(value)


def make_call(device, name, model, **options):
    """Makes that call once, after a prepare if it needs one."""
    if name == "info":
        return device.info()
    if name == "execute":
        return device.execute(device.prepare(model), [X], **options)
    if name == "release":
        return device.release(device.prepare(model))
    return getattr(device, name)(model, **options)
