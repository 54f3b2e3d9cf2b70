"""Fourier transforms. The windows are expanded by their definitions."""

import numpy as np

from delegate.errors import OpError, UnsupportedError
from delegate.formats.onnx.registry import converts
from delegate.formats.onnx.tensors import element_type
from delegate.graph.builder import Builder
from delegate.graph.value import Value
from delegate.ops import creation, indexing
from delegate.ops.signal import Dft, MelWeights


@converts("DFT")
def dft_17(
    emit: Builder,
    x: Value,
    length: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    return dft(emit, x, length, emit.ints(axis), inverse=inverse, onesided=onesided)


@converts("DFT", since=20)
def dft(
    emit: Builder,
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    return emit(Dft(inverse=bool(inverse), onesided=bool(onesided)), x, axis or -2, length)


@converts("STFT")
def stft(
    emit: Builder,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    if signal.rank != 3 or (window and window.rank != 1):
        raise OpError(f"it takes a signal of rank 3 and a window of rank 1, not {signal.type}")
    if window:
        size = emit.ints(window.shape[0])
        if length and length.values:
            emit.env.same(length.values[0], window.shape[0], "the lengths of frame and window")
    elif length:
        size = _scalar(emit, length)
    else:
        raise UnsupportedError("it needs a window or a frame length")
    cells = emit(creation.Range(), 0, size, 1)
    starts = emit(creation.Range(), 0, emit.ints(signal.shape[1] + 1) - size, _scalar(emit, step))
    frames = emit(indexing.Gather(axis=1), signal, emit.unsqueeze(starts, [1]) + cells)
    if window:
        frames = frames * emit.unsqueeze(window, [1])
    return dft(emit, frames, onesided=onesided)


def _scalar(emit: Builder, x: Value) -> Value:
    return emit.cast(emit.reshape(x, ()), np.int32)


@converts("MelWeightMatrix")
def mel_weight_matrix(emit: Builder, *inputs: Value, output_datatype: int = 1) -> Value:
    return emit.cast(emit(MelWeights(), *inputs), element_type(output_datatype))
