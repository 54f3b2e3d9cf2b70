"""Fourier transforms. The windows are expanded by their definitions."""

import numpy as np

from delegate.builder.builder import Emit, Tensor
from delegate.errors import OpError, UnsupportedError
from delegate.formats.onnx.registry import converts
from delegate.formats.onnx.tensors import element_type
from delegate.ops import creation, indexing
from delegate.ops.signal import Dft, MelWeights


@converts("DFT")
def dft_17(
    emit: Emit,
    x: Tensor,
    length: Tensor | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    return dft(emit, x, length, emit.ints(axis), inverse=inverse, onesided=onesided)


@converts("DFT", since=20)
def dft(
    emit: Emit,
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    return emit(Dft(inverse=bool(inverse), onesided=bool(onesided)), x, axis or -2, length)


@converts("STFT")
def stft(
    emit: Emit,
    signal: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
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


def _scalar(emit: Emit, x: Tensor) -> Tensor:
    return emit.cast(emit.reshape(x, ()), np.int32)


@converts("MelWeightMatrix")
def mel_weight_matrix(emit: Emit, *inputs: Tensor, output_datatype: int = 1) -> Tensor:
    return emit.cast(emit(MelWeights(), *inputs), element_type(output_datatype))
