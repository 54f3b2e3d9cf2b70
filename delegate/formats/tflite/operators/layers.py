"""Converters for layers with weights, matrix products, pooling and resizing."""

import struct
from typing import Any

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.tflite.registry import builtin, converts
from delegate.formats.tflite.schema import schema
from delegate.formats.tflite.source import Source
from delegate.ir import dims
from delegate.ir.shape_env import ShapeEnv
from delegate.kernels.windows import Padding
from delegate.ops import Op, convolutions, layers, matmul, pooling, resize

# MediaPipe stores a C structure: the padding as the runtime numbers it, then two strides.
_MEDIAPIPE_OPTIONS = struct.Struct("<3i")
_MEDIAPIPE_PADDINGS: dict[int, Padding] = {1: "SAME", 2: "VALID"}


def _sums(source: Source) -> dict[str, Any]:
    x = source.input(0)
    is_int16 = x is not None and x.type.kind == "qint16"
    return {"narrow_sums": is_int16 and source.options.quantizedBiasType == schema.TensorType.INT32}


def _transpose_conv(source: Source) -> dict[str, Any]:
    if len(source.inputs) not in (3, 4):
        raise ModelError(f"it takes 3 or 4 inputs, but has {len(source.inputs)}")
    shape, weights, x = source.inputs[:3]
    bias = source.inputs[3] if len(source.inputs) == 4 else None
    source.inputs = [x, weights, bias, shape]
    return _sums(source)


@converts("Convolution2DTransposeBias")
def _transpose_conv_with_bias(source: Source) -> Op:
    if len(source.options) < _MEDIAPIPE_OPTIONS.size:
        raise ModelError(
            f"its options have {len(source.options)} bytes, not {_MEDIAPIPE_OPTIONS.size}"
        )
    padding, across, down = _MEDIAPIPE_OPTIONS.unpack_from(source.options)
    if padding not in _MEDIAPIPE_PADDINGS:
        raise ModelError(f"{padding} is not a kind of padding")
    if len(source.inputs) != 3:
        raise ModelError(f"it takes 3 inputs, but has {len(source.inputs)}")
    op = convolutions.TransposeConv(stride=(down, across), padding=_MEDIAPIPE_PADDINGS[padding])
    # Of the output shapes that suit the input, the file may declare one that is not the usual.
    x, weights, declared = source.input(0), source.input(1), source.output().shape
    known = x and len(declared) == 4 and dims.is_static((*x.shape, *declared))
    if known and x and weights and op.infer(ShapeEnv(), x, weights) != declared:
        source.inputs.append(source.constant(dims.static(declared)))
    return op


def _fully_connected(source: Source) -> dict[str, Any]:
    if source.options.quantSpec is not None and len(source.options.quantSpec):
        raise UnsupportedError("the option quant_spec is not supported")
    shuffled = (
        source.options.weightsFormat == schema.FullyConnectedOptionsWeightsFormat.SHUFFLED4x16INT8
    )
    if shuffled:
        del source.outputs[1:]  # a workspace for LiteRT's kernel
    elif source.options.weightsFormat:
        raise UnsupportedError(
            f"the weights' format {source.options.weightsFormat} is not supported"
        )
    return {"shuffled": shuffled}


builtin(layers.Conv2D, "Conv2DOptions", _sums)
# The depth multiplier is left out: files disagree with their own shapes, which LiteRT follows.
builtin(layers.DepthwiseConv2D, "DepthwiseConv2DOptions")
builtin(layers.FullyConnected, "FullyConnectedOptions", _fully_connected)
builtin(convolutions.Conv3D, "Conv3DOptions")
builtin(convolutions.TransposeConv, "TransposeConvOptions", _transpose_conv)
builtin(matmul.BatchMatMul, "BatchMatMulOptions")
builtin(pooling.AveragePool2D, "Pool2DOptions")
builtin(pooling.L2Pool2D, "Pool2DOptions")
builtin(pooling.MaxPool2D, "Pool2DOptions")
builtin(resize.ResizeBilinear, "ResizeBilinearOptions")
builtin(resize.ResizeNearestNeighbor, "ResizeNearestNeighborOptions")
