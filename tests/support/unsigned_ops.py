"""Seeded single ops with unsigned activations, quantized from floats as a quantizer would.

Each activation gets the asymmetric range of its own values, and each layer an int32 bias.
"""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from delegate.ir.model import AcceleratorModel, Operation
from delegate.ir.shape_env import ShapeEnv
from delegate.ir.tensors import Operand, Quantization, TensorType
from delegate.ops import OPS
from delegate.planner.linker import side_by_side
from delegate.runtime import Program

ACTIVATIONS = ("uint8", "uint16")
WEIGHTS = ("int8/channel", "int8", "uint8", "int4/channel")
BUILDERS = {}
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
_KEEPING_THE_RANGE = ("MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN", "PAD", "RESIZE_NEAREST_NEIGHBOR")
_OWN_RANGES = {"LOGISTIC": Quantization((2**-16,), (0,)), "TANH": Quantization((2**-15,), (2**15,))}
"""In 16 bits, for even seeds. ONNX Runtime's recipe for QNN gives these."""


@dataclass(frozen=True)
class RealInput:
    values: np.ndarray
    role: str = "varying"
    """Or "constant", "weights", "bias", or "parameter", which is not quantized."""
    dtype: str = ""
    """If it is not the type that its role has."""


@dataclass(frozen=True)
class QuantizedOp:
    label: str
    model: AcceleratorModel
    inputs: list

    @property
    def op(self):
        return self.model.operations[0].op


class RealDraw:
    def __init__(self, rng):
        self.rng = rng

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def int(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def depth(self):
        return self.pick(1, 3, 4, 8, 17, 32, 40)

    def image(self):
        return self.pick(1, 1, 1, 2), self.int(5, 10), self.int(5, 10), self.depth()

    def shape(self, least_rank=1):
        outer = [self.int(1, 5) for _ in range(self.int(least_rank, 4) - 1)]
        return (*outer, self.pick(5, 8, 17, 40, 64))

    def varying(self, shape, role="varying"):
        spread = 2 ** self.rng.uniform(-2, 2)
        return RealInput(self.rng.normal(self.rng.uniform(-1, 1) * spread, spread, shape), role)

    def positive(self, shape):
        return RealInput(self.rng.uniform(0.1, 1, shape) * 2 ** self.rng.uniform(-3, 4))

    def weights(self, shape, axis=0):
        """Channels differ in size, as after folding a batch norm."""
        sizes = 2 ** self.rng.uniform(-3, 0, shape[axis])
        spread = np.expand_dims(sizes, [i for i in range(len(shape)) if i != axis])
        return RealInput(self.rng.normal(0, spread, shape), "weights")

    def bias(self, count):
        return RealInput(self.rng.normal(0, 0.5, count), "bias")

    def window(self):
        stride = self.pick(1, 1, 2)
        return {"stride": (stride, stride), "padding": self.pick("SAME", "VALID")}

    def activation(self):
        return self.pick("NONE", "NONE", "RELU", "RELU6")


def parameter(values):
    return RealInput(np.array(values, np.int32), "parameter")


def builds(names):
    """Registers a function of a RealDraw, which gives the op's attributes and then its inputs."""

    def register(build):
        BUILDERS.update(dict.fromkeys(names.split(), build))
        return build

    return register


def _filter_attributes(draw):
    window = draw.window()
    dilation = draw.pick(1, 1, 2) if window["stride"] == (1, 1) else 1
    return {**window, "dilation": (dilation, dilation), "activation": draw.activation()}


@builds("CONV_2D")
def convolution(draw):
    image, size, count = draw.image(), draw.pick(1, 1, 2, 3, 3), draw.depth()
    weights = draw.weights((count, size, size, image[3]))
    return _filter_attributes(draw), draw.varying(image), weights, draw.bias(count)


@builds("DEPTHWISE_CONV_2D")
def depthwise(draw):
    image, attributes = draw.image(), _filter_attributes(draw)
    size = draw.pick(3, 5) if attributes["dilation"] == (1, 1) else 3
    count = image[3] * draw.pick(1, 1, 1, 2)
    weights = draw.weights((1, size, size, count), axis=3)
    return attributes, draw.varying(image), weights, draw.bias(count)


@builds("TRANSPOSE_CONV")
def transposed(draw):
    batch, height, width, depth = image = draw.image()
    size, count = draw.int(2, 4), draw.depth()
    return (
        {"stride": (2, 2), "padding": "SAME"},
        draw.varying(image),
        draw.weights((count, size, size, depth)),
        draw.bias(count),
        parameter([batch, 2 * height, 2 * width, count]),
    )


@builds("FULLY_CONNECTED")
def dense(draw):
    depth, count = draw.pick(5, 32, 100, 384), draw.depth()
    x = draw.varying((draw.pick(1, 3, 20), depth))
    return {"activation": draw.activation()}, x, draw.weights((count, depth)), draw.bias(count)


@builds("BATCH_MATMUL")
def product(draw):
    batches = draw.pick((), (3,), (1, 3), (2, 2))
    rows, depth, columns = draw.int(1, 20), draw.pick(5, 32, 64, 197), draw.int(2, 20)
    return {}, draw.varying((*batches, rows, depth)), draw.varying((*batches, depth, columns))


@builds("MAX_POOL_2D AVERAGE_POOL_2D")
def pool(draw):
    size = draw.pick(2, 3, 5)
    return {"size": (size, size), **draw.window()}, draw.varying(draw.image())


@builds("MEAN SUM REDUCE_MAX REDUCE_MIN")
def reduction(draw):
    shape = draw.shape(least_rank=2)
    shape, axes = draw.pick((draw.image(), [1, 2]), (shape, [draw.int(0, len(shape) - 1)]))
    return {"keep_dims": draw.pick(False, True)}, draw.varying(shape), parameter(axes)


def _broadcast_to(draw, shape):
    some_ones = tuple(draw.pick(1, dim) for dim in shape)
    return draw.pick(shape, some_ones, (*shape[:-1], 1), shape[-1:], ())


@builds("ADD SUB MUL MAXIMUM MINIMUM SQUARED_DIFFERENCE")
def binary(draw):
    shape = draw.shape()
    other = draw.varying(_broadcast_to(draw, shape), draw.pick("varying", "varying", "constant"))
    return {}, *draw.pick(list, list, reversed)([draw.varying(shape), other])


@builds("DIV")
def quotient(draw):
    shape = draw.shape()
    divisor = draw.positive(_broadcast_to(draw, shape))
    return {}, draw.varying(shape), replace(divisor, role=draw.pick("varying", "constant"))


@builds("RELU RELU6 LOGISTIC TANH HARD_SWISH GELU ELU ABS NEG EXP SQUARE SIN COS ERF QUANTIZE")
@builds("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION")
def unary(draw):
    return {}, draw.varying(draw.shape())


@builds("SQRT RSQRT LOG")
def of_positives(draw):
    return {}, draw.positive(draw.shape())


@builds("LEAKY_RELU")
def leaky(draw):
    return {"alpha": draw.pick(0.01, 0.1, 0.2)}, draw.varying(draw.shape())


@builds("PRELU")
def parametric(draw):
    image = draw.image()
    return {}, draw.varying(image), RealInput(draw.rng.uniform(-0.2, 0.6, image[3]), "constant")


@builds("LAYER_NORM")
def layer_norm(draw):
    shape = draw.shape(least_rank=2)
    scale = RealInput(draw.rng.normal(1, 0.4, shape[-1]), "constant", draw.pick("", "uint8"))
    return {}, draw.varying(shape), scale, draw.bias(shape[-1])


@builds("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
def resize(draw):
    _, height, width, _ = image = draw.image()
    size = draw.pick([2 * height, 2 * width], [draw.int(3, 20), draw.int(3, 20)])
    attributes = draw.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    return attributes, draw.varying(image), parameter(size)


@builds("PAD")
def pad(draw):
    shape = draw.pick(draw.image(), draw.shape())
    margins = [[draw.pick(0, 0, 1, 2), draw.pick(0, 1, 3)] for _ in shape]
    return {}, draw.varying(shape), parameter(margins)


@builds("CONCATENATION")
def concatenation(draw):
    shape = draw.shape()
    return {"axis": draw.int(0, len(shape) - 1)}, draw.varying(shape), draw.varying(shape)


@builds("GATHER")
def gather(draw):
    shape = draw.shape()
    axis = draw.int(0, len(shape) - 1)
    indices = parameter(draw.rng.integers(0, shape[axis], draw.pick((), (3,), (1, 4))))
    return {"axis": axis}, draw.varying(shape), indices


@builds("TRANSPOSE")
def transpose(draw):
    shape = draw.pick(draw.shape(least_rank=2), (1, 7, 3, 2, 8))
    return {}, draw.varying(shape), parameter(draw.rng.permutation(len(shape)))


@builds("SLICE")
def part(draw):
    shape = draw.pick(draw.shape(), (3, 1, 2, 7, 8))
    starts = [draw.int(0, dim - 1) for dim in shape]
    sizes = [draw.int(1, dim - start) for dim, start in zip(shape, starts, strict=True)]
    return {}, draw.varying(shape), parameter(starts), parameter(sizes)


def _asymmetric(values, dtype):
    low, high = min(values.min(), 0), max(values.max(), 0)
    scale = float(np.float32((high - low) / np.iinfo(dtype).max or 1))
    quantization = Quantization((scale,), (round(-low / scale),))
    return TensorType(np.dtype(dtype), values.shape, quantization)


def _weights_type(values, kind, axis):
    if kind == "uint8":
        return _asymmetric(values, kind)
    name, _, per_channel = kind.partition("/")
    peaks = np.abs(np.moveaxis(values, axis, 0)).reshape(values.shape[axis], -1).max(1)
    scales = np.float32(peaks if per_channel else [peaks.max()]) / (7 if name == "int4" else 127)
    quantization = Quantization(
        tuple(scales.tolist()),
        (0,) * len(scales),
        axis if len(scales) > 1 else None,
        source_type="int4" if name == "int4" else "",
    )
    return TensorType(np.dtype(np.int8), values.shape, quantization)


def _bias_type(values, x, weights):
    scales = np.float32(x.quantization.scale) * np.float32(weights.quantization.scales)
    axis = 0 if len(scales) > 1 else None
    quantization = Quantization(tuple(scales.tolist()), (0,) * len(scales), axis)
    return TensorType(np.dtype(np.int32), values.shape, quantization)


def _stored(values, kind):
    if (quantization := kind.quantization) is None:
        return np.asarray(values, kind.dtype)
    shape = [-1 if axis == quantization.axis else 1 for axis in range(values.ndim)]
    scales = np.reshape(quantization.scales, shape)
    steps = np.rint(values / scales) + np.reshape(quantization.zero_points, shape)
    limits = np.iinfo(kind.dtype)
    return np.asarray(steps.clip(limits.min, limits.max), kind.dtype)


def _single(op, inputs, types, result):
    """The model, and its inputs."""
    stored = [_stored(np.asarray(x.values), kind) for x, kind in zip(inputs, types, strict=True)]
    varying = tuple(i for i, x in enumerate(inputs) if x.role == "varying")
    operands = [
        Operand(kind, None if i in varying else stored[i], f"input{i}")
        for i, kind in enumerate(types)
    ]
    out = Operand(result.with_shape(op.infer(ShapeEnv(), *operands)))
    even = replace(op, round_even=True)
    if out.is_quantized and not (op.moves_data or even.refusal(operands, [out])):
        op = even
    operation = Operation(op, tuple(range(len(inputs))), (len(inputs),))
    model = AcceleratorModel((*operands, out), (operation,), varying, operation.outputs)
    return model, [stored[i] for i in varying]


def _real_result(op, inputs):
    if op.name == "QUANTIZE":
        return inputs[0].values
    types = [
        TensorType(np.dtype(np.int32 if x.role == "parameter" else np.float32), np.shape(x.values))
        for x in inputs
    ]
    model, feeds = _single(op, inputs, types, TensorType(np.dtype(np.float32), ()))
    (result,), _ = Program(model).run(feeds, set())
    return result


def quantized_op(name, activations, weights="", seed=0, build=None):
    """None if our ops have no such form. `build` replaces the op's registered builder."""
    rng = np.random.default_rng([seed, zlib.crc32(f"{name} {activations} {weights}".encode())])
    attributes, *inputs = (build or BUILDERS[name])(RealDraw(rng))
    op, types = OPS[name](**attributes), []
    if name == "BATCH_MATMUL":
        inputs[1] = replace(inputs[1], dtype=weights)
    for x in inputs:
        values = np.asarray(x.values)
        if x.role == "parameter":
            types.append(TensorType(values.dtype, values.shape))
        elif x.role == "weights":
            types.append(_weights_type(values, weights, op.channel_axis))
        elif x.role == "bias":
            types.append(_bias_type(values, *types))
        else:
            types.append(_asymmetric(values, x.dtype or activations))
    result = _asymmetric(_real_result(op, inputs), weights if name == "QUANTIZE" else activations)
    if op.moves_data or name in _KEEPING_THE_RANGE:
        result = types[0]
    if activations == "uint16" and name in _OWN_RANGES and seed % 2 == 0:
        result = replace(result, quantization=_OWN_RANGES[name])
    model, feeds = _single(op, inputs, types, result)
    (operation,) = model.operations
    if operation.definition.refusal(*operation.operands(model.operands)):
        return None
    shapes = [list(kind.shape) for kind in types]
    label = f"{name} {activations} {weights} seed {seed} {shapes} {attributes}"
    return QuantizedOp(label, model, feeds)


def quantized_ops(seeds, names=None):
    """Layers come with each type of weights. BATCH_MATMUL and QUANTIZE come in both widths."""
    for name in names or BUILDERS:
        others = ACTIVATIONS if name in ("BATCH_MATMUL", "QUANTIZE") else [""]
        for activations in ACTIVATIONS:
            for other in WEIGHTS if name in _LAYERS else others:
                drawn = (quantized_op(name, activations, other, seed) for seed in seeds)
                yield from filter(None, drawn)


def accepted(device, cases):
    verdicts = device.supported_operations(side_by_side([case.model for case in cases]))
    return [verdict.accepted for verdict in verdicts]


def results(device, cases):
    """From one model that holds them all."""
    handle = device.prepare(side_by_side([case.model for case in cases]))
    try:
        return device.execute(handle, [x for case in cases for x in case.inputs]).outputs
    finally:
        device.release(handle)


def steps_apart(got, wanted):
    return int(np.abs(got.astype(int) - wanted).max())
