"""Seeded random inputs, for running a model when its user gives none."""

import numpy as np

from delegate.ir.tensors import Array, Operand
from delegate.planner.planning import Planning
from delegate.planner.shaping import at_stored_shapes


def random_inputs(planning: Planning, seed: int) -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    tensors = at_stored_shapes(planning.inferences[planning.signature.graph]).tensors
    return {name: random_array(tensors[i], rng) for name, i in planning.signature.inputs.items()}


def random_array(tensor: Operand, rng: np.random.Generator) -> Array:
    """Floats are normal, narrow integers uniform. Wide ones may be indices, so they are 0 or 1."""
    dtype, shape = tensor.dtype, tensor.expected_shape
    if dtype.kind in "fc":
        return np.asarray(rng.standard_normal(shape, np.float32), dtype)
    narrow = dtype.kind in "iu" and dtype.itemsize <= 2
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if narrow else (0, 1)
    return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
