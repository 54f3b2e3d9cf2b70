"""Products, convolutions, pools and resampling. Images and filters come in ONNX's layout."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate.errors import UnsupportedError
from delegate.formats.onnx.writing.emitter import DraftTensor, Emitter
from delegate.formats.onnx.writing.forms.registry import writes
from delegate.formats.slides import Slide
from delegate.graph.value import Value
from delegate.ir import dims
from delegate.ir.dims import Shape
from delegate.ir.tensors import Quantization
from delegate.kernels.windows import Padding
from delegate.ops.base import Op
from delegate.ops.blocks import DepthToSpace
from delegate.ops.convolutions import Conv3D, TransposeConv
from delegate.ops.layers import Convolution, FullyConnected
from delegate.ops.normalization import LocalResponseNormalization
from delegate.ops.pooling import Pool
from delegate.ops.resize import Resize
from delegate.ops.sampling import GridSample, Resample, RoiAlign
from delegate.rules.lowerings.hybrid import is_hybrid


def _check_operands(op: Op, x: Value, weights: Value) -> None:
    if is_hybrid(op, [x.operand, weights.operand]):
        raise UnsupportedError(f"ONNX has no {op.name} of floats by quantized weights")
    if weights.operand.is_quantized and not x.operand.is_quantized:
        raise UnsupportedError(f"ONNX has no {op.name} with a scale for each row of its input")


def _bias(onnx: Emitter, x: Value, weights: Value, bias: Value | None) -> DraftTensor | None:
    """An integer bias has the scale of the products, whatever its own tensor says."""
    if bias is None:
        return None
    if bias.rank != 1:
        flat = bias.need("a bias that is not a list").ravel()
        stored = onnx.constant(flat, bias.dtype, bias.operand.name)
    else:
        stored = onnx.stored(bias)
    if not x.operand.is_quantized:
        return stored
    by_channel = weights.operand.quantization
    scales = np.float32(x.operand.quantization.scale) * np.array(by_channel.scales, np.float32)
    if stored.dtype == np.int64:
        if stored.data is None or (stored.data != stored.data.astype(np.int32)).any():
            return onnx("Mul", onnx.cast(stored, np.float32), onnx.constant(scales, np.float32))
        stored = onnx.constant(stored.data, np.int32, stored.hint)
    axis = None if by_channel.axis is None else 0
    return onnx.dequantized(stored, Quantization(tuple(scales.tolist()), (0,) * len(scales), axis))


@writes("FULLY_CONNECTED")
def dense(
    onnx: Emitter, op: FullyConnected, x: Value, weights: Value, bias: Value | None = None, *_: Any
) -> DraftTensor:
    _check_operands(op, x, weights)
    if op.shuffled:
        raise UnsupportedError("ONNX has no shuffled weights")
    if x.rank != 2 or not (op.keep_dims or x.shape[1] == weights.shape[1]):
        raise UnsupportedError("ONNX's Gemm needs rows as deep as its weights")
    return onnx("Gemm", x, weights, _bias(onnx, x, weights, bias), transB=1)


@writes("BATCH_MATMUL")
def product(onnx: Emitter, op: Op, a: Value, b: Value, *_: Value) -> DraftTensor:
    _check_operands(op, a, b)
    if onnx.out.dtype == np.int32 and a.dtype != np.int32:
        raise UnsupportedError("ONNX's MatMul cannot give the unscaled sums of quantized tensors")
    return onnx("MatMul", a, b)


def _window(
    image: Shape,
    size: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    padding: Padding,
) -> dict[str, Any]:
    """The attributes that place a window. The padding is explicit wherever it is known."""
    window: dict[str, Any] = {"kernel_shape": list(size), "strides": list(stride)}
    if max(dilation) > 1:
        window["dilations"] = list(dilation)
    if not isinstance(padding, str):
        return window | {"pads": [*padding[::2], *padding[1::2]]}
    slides = list(map(Slide, size, stride, dilation))
    if padding == "SAME":
        slides = [slide.same(dim) for slide, dim in zip(slides, image[2:], strict=True)]
    pads = [slide.before for slide in slides] + [slide.after for slide in slides]
    if dims.is_static(pads):
        return window | {"pads": pads}
    if max(dilation) > 1 or any(1 < slide.span < slide.stride for slide in slides):
        raise UnsupportedError("ONNX's runtimes cannot pad an unknown dim for this window")
    return window | {"auto_pad": "SAME_UPPER"}


@writes("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D")
def convolve(
    onnx: Emitter,
    op: Convolution | Conv3D,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *_: Any,
) -> DraftTensor:
    _check_operands(op, x, weights)
    if not dims.is_static(weights.shape):
        raise UnsupportedError("ONNX's Conv needs a filter of a known shape")
    depth, *size = dims.static(weights.shape[1:])
    if isinstance(channels := x.shape[1], int):
        groups = channels // depth
    elif op.name == "DEPTHWISE_CONV_2D":
        raise UnsupportedError("ONNX's Conv needs a known number of groups")
    else:
        groups = 1
    window = _window(x.shape, size, op.stride, op.dilation, op.padding)
    return onnx("Conv", x, weights, _bias(onnx, x, weights, bias), group=groups, **window)


@writes("TRANSPOSE_CONV")
def convolve_transposed(
    onnx: Emitter, op: TransposeConv, x: Value, weights: Value, bias: Value | None = None, *_: Any
) -> DraftTensor:
    _check_operands(op, x, weights)
    depth, _outputs, *size = dims.static(weights.shape)
    before, after, added = [], [], []
    for axis, slide in enumerate(map(Slide, size, op.stride, op.dilation)):
        old, new = x.shape[2 + axis], onnx.out.shape[2 + axis]
        excess = slide.spread(old) - new
        if not isinstance(excess, int):
            raise UnsupportedError("ONNX's ConvTranspose needs a padding that is known")
        if isinstance(op.padding, str):
            first = max(excess, 0) // 2 if op.padding == "SAME" else 0
        else:
            first = op.padding[2 * axis]
        before.append(first)
        after.append(max(excess - first, 0))
        added.append(max(first - excess, 0))
    groups = x.shape[1] // depth if isinstance(x.shape[1], int) else 1
    return onnx(
        "ConvTranspose",
        x,
        weights if groups == 1 else _by_group(onnx, weights, groups),
        _bias(onnx, x, weights, bias),
        group=groups,
        kernel_shape=size,
        strides=list(op.stride),
        dilations=list(op.dilation),
        pads=before + after,
        output_padding=added,
    )


def _by_group(onnx: Emitter, weights: Value, groups: int) -> DraftTensor:
    """ONNX stacks the groups along the inputs, where we stack them along the outputs."""
    quantization = weights.type.quantization
    if quantization and quantization.axis is not None:
        raise UnsupportedError("ONNX's ConvTranspose in groups has no scale for each channel")
    stacked = np.concatenate(np.split(weights.need("a filter in groups"), groups, axis=1))
    stored = onnx.constant(stacked, weights.dtype, weights.operand.name)
    return onnx.dequantized(stored, quantization) if quantization else stored


@writes("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def pool(onnx: Emitter, op: Pool, x: Value) -> DraftTensor:
    window = _window(x.shape, op.size, op.stride, (1, 1), op.padding)
    if any(pad >= size for pad, size in zip(window.get("pads", ()), op.size * 2, strict=False)):
        raise UnsupportedError("ONNX's pools need a padding that is smaller than the window")
    if op.name == "L2_POOL_2D":
        return onnx("Sqrt", onnx("AveragePool", onnx("Mul", x, x), **window))
    return onnx("MaxPool" if op.name == "MAX_POOL_2D" else "AveragePool", x, **window)


@writes("LOCAL_RESPONSE_NORMALIZATION")
def response(onnx: Emitter, op: LocalResponseNormalization, x: Value) -> DraftTensor:
    if x.rank != 4 or min(op.alpha, op.beta) <= 0:
        raise UnsupportedError("ONNX's LRN needs an image, and a positive alpha and beta")
    size = 2 * op.radius + 1
    factors = {"alpha": float(op.alpha * size), "beta": float(op.beta), "bias": float(op.bias)}
    return onnx.several("LRN", [x], [None], size=size, **factors)[0]


@writes("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def blocks(onnx: Emitter, op: DepthToSpace, x: Value) -> DraftTensor:
    if not (x.operand.is_quantized or x.dtype.kind == "f"):
        raise UnsupportedError(f"ONNX Runtime has no {op.name} of {x.dtype}")
    name = "DepthToSpace" if op.name == "DEPTH_TO_SPACE" else "SpaceToDepth"
    return onnx(name, x, blocksize=op.block_size)


@writes("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(onnx: Emitter, op: Resize, x: Value, size: Value) -> DraftTensor:
    is_nearest = op.name == "RESIZE_NEAREST_NEIGHBOR"
    if is_nearest and not _is_whole_multiple(op, x, onnx.out):
        return _nearest_pixels(onnx, op, x, size)
    if not (is_nearest or x.operand.is_quantized or x.dtype.kind == "f"):
        raise UnsupportedError(f"ONNX's runtimes disagree on how to interpolate {x.dtype}")
    if dims.is_static(onnx.out.shape):
        sizes = onnx.shape(onnx.out)
    else:
        kept = onnx("Shape", onnx.stored(x), gives=np.int64, end=2)
        sizes = onnx("Concat", kept, onnx.ints(size), axis=0)
    if is_nearest:
        how = {"mode": "nearest", "nearest_mode": "floor"}
        coordinates = "asymmetric"
    else:
        how = {"mode": "linear"}
        coordinates = "half_pixel" if op.half_pixel_centers else "asymmetric"
        coordinates = "align_corners" if op.align_corners else coordinates
    how["coordinate_transformation_mode"] = coordinates
    return onnx.several("Resize", [x, None, None, sizes], [None], **how)[0]


def _is_whole_multiple(op: Resize, x: Value, out: Value) -> bool:
    """Then each pixel is repeated, wherever the pixels' centres are."""
    pairs = zip(x.shape[2:], out.shape[2:], strict=True)
    repeats = all(isinstance(new // old, int) and new // old * old == new for old, new in pairs)
    return repeats and not op.align_corners


def _nearest_pixels(onnx: Emitter, op: Resize, x: Value, size: Value) -> DraftTensor:
    """Gathers, since ONNX's Resize may round a position that lies between two pixels otherwise."""
    y = onnx.real(x)
    for axis in (2, 3):
        old, new = x.shape[axis], onnx.out.shape[axis]
        if isinstance(old, int) and isinstance(new, int):
            indices = onnx.ints(op.grid.nearest(old, new))
        else:
            lengths = ((onnx.shape(x), axis), (onnx.ints(size), axis - 2))
            indices = _nearest(onnx, op, *(onnx("Gather", s, onnx.ints(i)) for s, i in lengths))
        y = onnx("Gather", y if axis == 2 else onnx.rounded(y), indices, axis=axis)
    return y


def _nearest(onnx: Emitter, op: Resize, old: DraftTensor, new: DraftTensor) -> DraftTensor:
    """Our kernel's arithmetic, for dims that are known only in the run."""
    if op.align_corners:
        raise UnsupportedError("ONNX cannot align the corners of nearest pixels at unknown dims")
    places = onnx.cast(onnx("Range", onnx.ints(0), new, onnx.ints(1)), np.float32)
    if op.half_pixel_centers:
        places = onnx("Add", places, onnx.constant(0.5, np.float32))
    ratio = onnx("Div", onnx.cast(old, np.float32), onnx.cast(new, np.float32))
    indices = onnx.cast(onnx("Mul", places, ratio), np.int64)
    return onnx("Min", indices, onnx("Sub", old, onnx.ints(1)))


@writes("RESAMPLE")
def resample(
    onnx: Emitter,
    op: Resample,
    x: Value,
    scales: Value | None = None,
    sizes: Value | None = None,
    region: Value | None = None,
) -> DraftTensor:
    return onnx(
        "Resize",
        x,
        region,
        scales,
        sizes and onnx.ints(sizes),
        axes=[axis % x.rank for axis in op.axes],
        mode=op.mode,
        coordinate_transformation_mode=op.coordinates,
        nearest_mode=_rounding(op, x, onnx.out, scales),
        keep_aspect_ratio_policy=op.aspect,
        antialias=int(op.antialias),
        exclude_outside=int(op.exclude_outside),
        cubic_coeff_a=float(op.cubic_coefficient),
        extrapolation_value=float(op.outside_value),
    )


def _rounding(op: Resample, x: Value, out: Value, scales: Value | None) -> str:
    """The oldest opsets round down when they enlarge, and up when they shrink."""
    if op.rounding != "towards_input":
        return op.rounding
    growth = [new - old for old, new in zip(x.shape, out.shape, strict=True)]
    if scales and scales.data is not None:
        growth = np.sign(scales.data - 1).astype(int).tolist()
    if all(map(dims.never_negative, growth)):
        return "floor"
    if all(dims.never_negative(-each) for each in growth):
        return "ceil"
    raise UnsupportedError("ONNX's Resize cannot round by whether each axis grows")


@writes("GRID_SAMPLE")
def grid_sample(onnx: Emitter, op: GridSample, x: Value, grid: Value) -> DraftTensor:
    corners = int(op.align_corners)
    return onnx("GridSample", x, grid, mode=op.mode, padding_mode=op.padding, align_corners=corners)


@writes("ROI_ALIGN")
def align_regions(
    onnx: Emitter, op: RoiAlign, x: Value, regions: Value, images: Value
) -> DraftTensor:
    return onnx(
        "RoiAlign",
        x,
        regions,
        onnx.ints(images),
        mode=op.mode,
        output_height=op.size[0],
        output_width=op.size[1],
        sampling_ratio=op.samples,
        spatial_scale=float(op.scale),
        coordinate_transformation_mode="half_pixel" if op.half_pixel else "output_half_pixel",
    )
