"""Rows for layers with weights, matrix products, pooling and resizing."""

import struct

from delegate.errors import ModelError, UnsupportedError
from delegate.formats.tflite.schema import schema
from delegate.formats.tflite.source import Row, Source
from delegate.ir import dims
from delegate.ir.shape_env import ShapeEnv
from delegate.kernels.windows import Padding
from delegate.ops import Op, convolutions, layers, matmul, pooling, resize

# MediaPipe stores a C structure: the padding as the runtime numbers it, then two strides.
_MEDIAPIPE_OPTIONS = struct.Struct("<3i")
_MEDIAPIPE_PADDINGS: dict[int, Padding] = {1: "SAME", 2: "VALID"}


def _has_narrow_sums(s: Source) -> bool:
    x = s.input(0)
    is_int16 = x is not None and x.type.kind == "qint16"
    return is_int16 and s.options.quantizedBiasType == schema.TensorType.INT32


def _conv_2d(s: Source) -> Op:
    return layers.Conv2D(
        stride=s.stride,
        dilation=s.dilation,
        padding=s.padding,
        activation=s.activation,
        narrow_sums=_has_narrow_sums(s),
    )


def _depthwise_conv_2d(s: Source) -> Op:
    # The depth multiplier is left out: files disagree with their own shapes, which LiteRT follows.
    return layers.DepthwiseConv2D(
        stride=s.stride, dilation=s.dilation, padding=s.padding, activation=s.activation
    )


def _conv_3d(s: Source) -> Op:
    return convolutions.Conv3D(
        stride=(s.options.strideD, *s.stride),
        dilation=(s.options.dilationDFactor, *s.dilation),
        padding="SAME" if s.padding == "SAME" else "VALID",
        activation=s.activation,
    )


def _transpose_conv(s: Source) -> Op:
    if len(s.inputs) not in (3, 4):
        raise ModelError(f"it takes 3 or 4 inputs, but has {len(s.inputs)}")
    shape, weights, x, bias = (*s.inputs, None)[:4]
    s.inputs = [x, weights, bias, shape]
    return convolutions.TransposeConv(
        stride=s.stride, padding=s.padding, activation=s.activation, narrow_sums=_has_narrow_sums(s)
    )


def _transpose_conv_with_bias(s: Source) -> Op:
    if len(s.options) < _MEDIAPIPE_OPTIONS.size:
        raise ModelError(f"its options have {len(s.options)} bytes, not {_MEDIAPIPE_OPTIONS.size}")
    padding, across, down = _MEDIAPIPE_OPTIONS.unpack_from(s.options)
    if padding not in _MEDIAPIPE_PADDINGS:
        raise ModelError(f"{padding} is not a kind of padding")
    if len(s.inputs) != 3:
        raise ModelError(f"it takes 3 inputs, but has {len(s.inputs)}")
    op = convolutions.TransposeConv(stride=(down, across), padding=_MEDIAPIPE_PADDINGS[padding])
    # Of the output shapes that suit the input, the file may declare one that is not the usual.
    x, weights, declared = s.input(0), s.input(1), s.output().shape
    known = x and len(declared) == 4 and dims.is_static((*x.shape, *declared))
    if known and x and weights and op.infer(ShapeEnv(), x, weights) != declared:
        s.inputs.append(s.constant(dims.static(declared)))
    return op


def _resize(op: type[resize.Resize], options: str) -> Row:
    return Row(
        options,
        lambda s: op(
            align_corners=s.options.alignCorners, half_pixel_centers=s.options.halfPixelCenters
        ),
    )


def _pool(op: type[pooling.Pool]) -> Row:
    def convert(s: Source) -> Op:
        size = (s.options.filterHeight, s.options.filterWidth)
        return op(size=size, stride=s.stride, padding=s.padding, activation=s.activation)

    return Row("Pool2DOptions", convert)


def _batch_matmul(s: Source) -> Op:
    return matmul.BatchMatMul(
        transpose_a=s.options.adjX,
        transpose_b=s.options.adjY,
        asymmetric_inputs=s.options.asymmetricQuantizeInputs,
    )


def _fully_connected(s: Source) -> Op:
    if s.options.quantSpec is not None and len(s.options.quantSpec):
        raise UnsupportedError("the option quant_spec is not supported")
    shuffled = s.options.weightsFormat == schema.FullyConnectedOptionsWeightsFormat.SHUFFLED4x16INT8
    if shuffled:
        del s.outputs[1:]  # a workspace for LiteRT's kernel
    elif s.options.weightsFormat:
        raise UnsupportedError(f"the weights' format {s.options.weightsFormat} is not supported")
    return layers.FullyConnected(
        activation=s.activation,
        keep_dims=s.options.keepNumDims,
        shuffled=shuffled,
        asymmetric_inputs=s.options.asymmetricQuantizeInputs,
    )


ROWS = {
    "AVERAGE_POOL_2D": _pool(pooling.AveragePool2D),
    "BATCH_MATMUL": Row("BatchMatMulOptions", _batch_matmul),
    "CONV_2D": Row("Conv2DOptions", _conv_2d),
    "CONV_3D": Row("Conv3DOptions", _conv_3d),
    "Convolution2DTransposeBias": Row(None, _transpose_conv_with_bias, custom=True),
    "DEPTHWISE_CONV_2D": Row("DepthwiseConv2DOptions", _depthwise_conv_2d),
    "FULLY_CONNECTED": Row("FullyConnectedOptions", _fully_connected),
    "L2_POOL_2D": _pool(pooling.L2Pool2D),
    "MAX_POOL_2D": _pool(pooling.MaxPool2D),
    "RESIZE_BILINEAR": _resize(resize.ResizeBilinear, "ResizeBilinearOptions"),
    "RESIZE_NEAREST_NEIGHBOR": _resize(
        resize.ResizeNearestNeighbor, "ResizeNearestNeighborOptions"
    ),
    "TRANSPOSE_CONV": Row("TransposeConvOptions", _transpose_conv),
}
