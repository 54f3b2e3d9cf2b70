"""What keeps a lowering of a quantized op within one step of the CPU path."""

from collections.abc import Callable

import numpy as np

from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ops.quantization import Quantize


def quantized(emit: Builder, real: Value) -> Value:
    """The source's output, from its real value."""
    return emit(Quantize(round_even=emit.source.round_even), real, like=emit.outputs[0].type)


def within_one_step(emit: Builder, x: Value, chain: Callable[[Value], Value]) -> Value | None:
    """Emits a chain of elementwise ops on x, unless for some x it is 2 steps from the source."""
    limits = np.iinfo(x.dtype)
    every = emit.constant(np.arange(limits.min, limits.max + 1), x.dtype, x.type.quantization)
    wanted = emit(emit.source, every, like=emit.outputs[0].type)
    got = chain(every)
    if np.abs(got.need("it").astype(np.int32) - wanted.need("it")).max() > 1:
        return None
    emit.inexact(f"up to 1 step off, measured on all {every.shape[0]:,} inputs")
    return chain(x)
