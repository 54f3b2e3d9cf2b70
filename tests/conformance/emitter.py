"""Collects the operations of an AcceleratorModel, with the shapes that their shape rules give."""

from dataclasses import replace

import numpy as np

from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Operand
from delegate.ops import OPS
from tests.conformance.vectors import CaseError


def scalar(value, like):
    """A stored value as a constant of the type of `like`, unless it is a tensor already."""
    if isinstance(value, Operand):
        return value
    return Operand.constant(np.array(value, like.dtype), like.quantization)


class Emitter:
    """An op's input is an Operand, None if it is omitted, or integers for an int32 constant."""

    def __init__(self):
        self.declared = []
        """The types of the outputs of the NNAPI operation that is being translated."""
        self._indices = {}
        self._operations = []
        self._env = ShapeEnv()

    def __call__(self, name, *inputs, to=None, **attributes):
        """Adds an op, and gives its output or a list of several. `to` lists their types."""
        op = OPS[name](**attributes)
        inputs = [_operand(value) for value in inputs]
        declared = [Operand(type_) for type_ in to or op.output_types(*inputs)]
        if refusal := op.refusal(inputs, declared):
            raise CaseError(f"refused: {refusal}")
        self._env.enter(len(self._operations), declared)
        # Values that a shape rule traces are dropped, so that the device computes every one.
        outputs = [replace(out, data=None) for out in op.results(self._env, inputs, declared)]
        self._operations.append(Operation(op, self._numbered(inputs), self._numbered(outputs)))
        return outputs[0] if len(outputs) == 1 else outputs

    def result(self, name, *inputs, **attributes):
        """Adds an op whose outputs have the declared types."""
        return self(name, *inputs, to=self.declared, **attributes)

    def model(self, inputs, outputs):
        inputs, outputs = self._numbered(inputs), self._numbered(outputs)
        return AcceleratorModel(tuple(self._indices), tuple(self._operations), inputs, outputs)

    def _numbered(self, operands):
        return tuple(x and self._indices.setdefault(x, len(self._indices)) for x in operands)


def _operand(value):
    if value is None or isinstance(value, Operand):
        return value
    return Operand.constant(np.array(value, np.int32))
