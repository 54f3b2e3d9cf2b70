"""Random ops. Each run draws the same numbers: by the node's seed, or else by its id."""

from collections.abc import Sequence
from typing import Any

from delegate.formats.onnx.registry import converts
from delegate.formats.onnx.tensors import element_type
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ir.dims import Dim
from delegate.ops.randomness import Random, RandomStandardNormal, RandomUniform


def _drawn(emit: Builder, op: type[Random], shape: Sequence[Dim], seed: float | None) -> Value:
    own = int(seed) % 2**32 if seed is not None else 48271 * (min(emit.nodes) + 1)
    return emit(op(seed=own), list(shape))


@converts("RandomUniform")
def uniform(
    emit: Builder,
    *,
    shape: Sequence[Dim],
    dtype: int = 1,
    low: float = 0,
    high: float = 1,
    seed: float | None = None,
) -> Value:
    return emit.cast(
        _drawn(emit, RandomUniform, shape, seed) * (high - low) + low, element_type(dtype)
    )


@converts("RandomNormal")
def normal(
    emit: Builder,
    *,
    shape: Sequence[Dim],
    dtype: int = 1,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Value:
    return emit.cast(
        _drawn(emit, RandomStandardNormal, shape, seed) * scale + mean, element_type(dtype)
    )


@converts("RandomUniformLike")
def uniform_like(emit: Builder, x: Value, *, dtype: int | None = None, **others: Any) -> Value:
    return emit.cast(
        uniform(emit, shape=x.shape, **others), element_type(dtype) if dtype else x.dtype
    )


@converts("RandomNormalLike")
def normal_like(emit: Builder, x: Value, *, dtype: int | None = None, **others: Any) -> Value:
    return emit.cast(
        normal(emit, shape=x.shape, **others), element_type(dtype) if dtype else x.dtype
    )
