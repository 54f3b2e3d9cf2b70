"""Who writes and reads each tensor of a model, and which tensors a compiler never stores."""

import math
from collections.abc import Sequence
from dataclasses import replace

from accelerator_server.cost.engines import whole
from accelerator_server.cost.figures import CostFigures
from delegate.ir.model import AcceleratorModel
from delegate.ir.tensors import Operand
from delegate.kernels.context import PrepareContext
from delegate.ops import Op
from delegate.ops.activations import Rectifier
from delegate.ops.elementwise import Arithmetic, Elementwise
from delegate.ops.layers import Weighted
from delegate.ops.pooling import Pool
from delegate.ops.primitives import Table
from delegate.ops.unary import Unary

_SLICES = frozenset({"SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK"})


class Dataflow:
    def __init__(self, chip: CostFigures, model: AcceleratorModel) -> None:
        self._chip = chip
        # Operands are told apart by identity here, and a model may list one object twice.
        operands = [replace(operand) for operand in model.operands]
        self.inputs = [operands[index] for index in model.inputs]
        self.outputs = [operands[index] for index in model.outputs]
        self.edges = {*self.inputs, *self.outputs}
        self.varying = set(self.inputs)
        self.operations = [
            (operation.definition, PrepareContext(*operation.operands(operands)))
            for operation in model.operations
        ]
        self._writers: dict[Operand, Op] = {}
        self._readers: dict[Operand, list[Op]] = {}
        self.unpadded = set(self.edges)
        """The tensors that are read in another shape than they are written in, or by the host."""
        for op, prep in self.operations:
            reads = list(filter(None, prep.inputs))
            for operand in reads:
                self._readers.setdefault(operand, []).append(op)
            self._writers.update(dict.fromkeys(prep.outputs, op))
            if not self.varying.isdisjoint(reads):
                self.varying.update(prep.outputs)
            self.unpadded.update(_reshaped(op, reads, prep.outputs))
            # Such as the sums of a softmax, one for each row.
            self.unpadded.update(
                y for y in prep.outputs if y.dtype.itemsize == 4 and image(y)[-1] == 1
            )

    def stored_bytes(self, operand: Operand) -> int:
        *outer, depth = image(operand)
        if operand in self.varying and operand not in self.unpadded:
            depth = whole(depth, self._chip.channel_group)
        return math.prod(outer) * depth * operand.dtype.itemsize

    def is_fused_activation(self, op: Op, x: Operand) -> bool:
        return (
            self._chip.fuses_activations
            and isinstance(op, Rectifier | Unary | Table)
            and isinstance(self._writers.get(x), Weighted | Pool | Arithmetic)
            and len(self._readers[x]) == 1
            and x not in self.edges
        )

    def is_chained(self, reads: Sequence[Operand]) -> bool:
        """Whether an input comes straight from a layer that nothing else reads."""
        return any(
            isinstance(self._writers.get(x), Weighted | Pool) and len(self._readers[x]) == 1
            for x in reads
        )

    def is_fused_padding(self, op: Op, x: Operand, out: Operand) -> bool:
        return (
            self._chip.fuses_padding
            and op.op_name == "PAD"
            and out not in self.edges
            and image(x)[-1] == image(out)[-1]
            and all(map(_pads_itself, self._readers.get(out, ())))
        )

    def is_written_in_place(self, op: Op, x: Operand) -> bool:
        """Whether an input of a concatenation is written straight to its place in the result."""
        return (
            self._chip.free_slices
            and op.op_name == "CONCATENATION"
            and isinstance(self._writers.get(x), Weighted | Pool | Elementwise | Table)
            and len(self._readers[x]) == 1
            and x not in self.edges
        )

    def is_free_slice(self, op: Op) -> bool:
        return self._chip.free_slices and op.op_name in _SLICES


def image(operand: Operand) -> tuple[int, int, int, int]:
    """A shape as images, height, width and channels."""
    *outer, height, width, depth = (1, 1, 1, *operand.expected_shape)
    return math.prod(outer), height, width, depth


def _pads_itself(op: Op) -> bool:
    """Whether the op can read a border of zeros that is not stored."""
    windowed = op.op_name in ("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D")
    return windowed and op.attributes()["padding"] == "VALID"


def _reshaped(op: Op, reads: Sequence[Operand], outputs: Sequence[Operand]) -> Sequence[Operand]:
    """Those of its tensors whose channels it takes for something else."""
    if op.op_name == "FULLY_CONNECTED":
        return () if reads[0].expected_shape[-1:] == reads[1].expected_shape[-1:] else reads[:1]
    is_view = op.storage == "view" and reads and image(reads[0])[2:] != image(outputs[0])[2:]
    return (reads[0], outputs[0]) if is_view or op.op_name == "TRANSPOSE" else ()
