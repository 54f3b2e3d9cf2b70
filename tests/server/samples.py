"""Small models and waiting, for the tests around the process boundary."""

import time

import numpy as np

from delegate import AcceleratorModel, Operand, Operation, TensorType
from delegate.ops import OPS
from delegate.testing import ModelBuilder

X = np.array([-3, -1, 0.5, 2], np.float32)


def tensor(*shape, dtype="float32"):
    return Operand(TensorType(np.dtype(dtype), shape))


def unary(op, operand):
    return AcceleratorModel((operand, operand), (Operation(op, (0,), (1,)),), (0,), (1,))


def add_then_relu(addend=None):
    """Operands: 0 the input, 1 the addend, 2 the sum, 3 the output."""
    addend = np.ones(4, np.float32) if addend is None else addend
    like = tensor(*addend.shape)
    operations = (Operation(OPS["ADD"](), (0, 1), (2,)), Operation(OPS["RELU"](), (2,), (3,)))
    return AcceleratorModel((like, Operand.constant(addend), like, like), operations, (0,), (3,))


def relu_file(shape=(4,), name="y"):
    builder = ModelBuilder()
    return builder.build(builder.op("RELU", builder.input("x", shape), name=name))


def eventually(condition):
    """Whether the condition comes true. The bound only keeps a failure from hanging."""
    for _ in range(2000):
        if condition():
            return True
        time.sleep(0.01)
    return False
