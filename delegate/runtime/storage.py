"""Decides which operands of a model share a block of memory, and how long each block lives."""

from collections.abc import Sequence
from dataclasses import dataclass

from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.tensors import Operand
from delegate.runtime.memory import Lifetime, lay_out, lower_bound


@dataclass(frozen=True)
class Storage:
    """The block of each operand that is not a constant, and each block's lifetime.

    Inputs are written at step 0, operation i runs at step i + 1, and outputs are read after the
    last. Sharing is decided on symbolic shapes, so it holds for every shape that the model takes.
    """

    block_of: dict[int, int]
    lifetimes: list[Lifetime]


@dataclass(frozen=True)
class Footprint:
    """What a model needs of a device's memory, in declared types, at its planned shapes."""

    working_bytes: int
    constant_bytes: int
    least_working_bytes: int
    """The largest sum of blocks that are live together."""


def assign_storage(model: AcceleratorModel) -> Storage:
    last_use = {i: step for step, op in enumerate(model.operations, 1) for i in op.reads}
    last_use.update(dict.fromkeys(model.outputs, len(model.operations) + 1))
    block_of = {index: block for block, index in enumerate(model.inputs)}
    lifetimes = [(0, last_use.get(index, 0)) for index in model.inputs]
    for step, operation in enumerate(model.operations, 1):
        for index in operation.outputs:
            last = last_use.get(index, step)
            donors = (block_of[i] for i in _donors(operation, model.operands) if i in block_of)
            is_view = operation.definition.storage == "view"
            block = next((b for b in donors if is_view or lifetimes[b][1] == step), None)
            if block is None:
                block_of[index] = len(lifetimes)
                lifetimes.append((step, last))
            else:
                block_of[index] = block
                lifetimes[block] = (lifetimes[block][0], max(lifetimes[block][1], last))
    return Storage(block_of, lifetimes)


def footprint(model: AcceleratorModel) -> Footprint:
    storage = assign_storage(model)
    sizes = [0] * len(storage.lifetimes)
    for index, block in storage.block_of.items():
        operand = model.operands[index]
        sizes[block] = max(sizes[block], operand.expected_size * operand.dtype.itemsize)
    return Footprint(
        lay_out(sizes, storage.lifetimes).size,
        sum(operand.data.nbytes for operand in model.operands if operand.data is not None),
        lower_bound(sizes, storage.lifetimes),
    )


def _donors(operation: Operation[int], operands: Sequence[Operand]) -> list[int]:
    """The inputs whose memory the operation's one output could use."""
    if operation.definition.storage == "own":
        return []
    out = operands[operation.outputs[0]].type
    if operation.definition.storage == "view":
        source = operation.reads[0]
        return [source] if operands[source].type.quantization == out.quantization else []
    types = ((i, operands[i].type) for i in operation.reads)
    return [i for i, given in types if given.shape == out.shape and given.kind == out.kind]
