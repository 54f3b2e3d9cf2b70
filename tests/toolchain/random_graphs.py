"""Seeded float models of 3 to 10 ops, of kinds that a chip takes and kinds that it does not."""

import numpy as np

from tests.support.onnx_graphs import OnnxGraph

CURVES = (
    *("Relu", "Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "LeakyRelu", "Elu", "Selu", "Gelu"),
    *("Softplus", "Softsign", "Mish", "Erf", "Abs", "Neg", "Sin", "Cos", "Atan", "Floor", "Sign"),
)
JOINS = ("Add", "Sub", "Mul", "Max", "Min")


class Drawing:
    """Each method of `STEPS` takes the latest tensor, which is [1, C, H, W], to the next."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.graph = OnnxGraph()
        self.shape = (1, self.pick(3, 4, 8), self.pick(6, 8, 12), self.pick(6, 8, 12))
        self.input_shape = self.shape
        self.x = self.graph.input("x", list(self.shape))
        self.earlier = []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def weights(self, *shape):
        return (self.rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype("f")

    def apply(self, op, *more, shape=None, **attributes):
        self.x = self.graph.op(op, self.x, *more, **attributes)
        self.shape = shape or self.shape

    def convolve(self):
        _, channels, height, width = self.shape
        size, stride, dilation = self.pick(1, 3, 5), self.pick(1, 1, 2, 4), self.pick(1, 1, 2, 9)
        groups = self.pick(1, 1, channels)
        outputs = channels if groups > 1 else self.pick(4, 6, 16)
        self.apply(
            "Conv",
            self.weights(outputs, channels // groups, size, size),
            self.weights(outputs),
            group=groups,
            strides=[stride] * 2,
            dilations=[dilation] * 2,
            pads=[dilation * (size // 2)] * 4,
            shape=(1, outputs, -(-height // stride), -(-width // stride)),
        )

    def spread(self):
        _, channels, height, width = self.shape
        stride = self.pick(1, 2, 3)
        weights = self.weights(channels, 4, stride, stride)
        shape = (1, 4, height * stride, width * stride)
        self.apply("ConvTranspose", weights, strides=[stride] * 2, shape=shape)

    def pool(self):
        _, channels, height, width = self.shape
        size, stride = self.pick(1, 3, 5), self.pick(1, 2, 4)
        self.apply(
            self.pick("MaxPool", "AveragePool"),
            kernel_shape=[size] * 2,
            strides=[stride] * 2,
            pads=[size // 2] * 4,
            shape=(1, channels, -(-height // stride), -(-width // stride)),
        )

    def resize(self):
        _, channels, height, width = self.shape
        factor = self.pick(2, 3, 4)
        shape = (1, channels, height * factor, width * factor)
        mode, centres = self.pick(
            ("nearest", "asymmetric"), ("linear", "half_pixel"), ("linear", "align_corners")
        )
        self.apply(
            "Resize",
            None,
            None,
            np.int64(shape),
            mode=mode,
            nearest_mode="floor",
            coordinate_transformation_mode=centres,
            shape=shape,
        )

    def bend(self):
        self.apply(self.pick(*CURVES))

    def bend_a_positive(self):
        self.apply("Sigmoid")
        op = self.pick("Sqrt", "Log", "Exp", "Reciprocal", "Pow", "Pow")
        self.apply(op, *([np.float32(self.pick(2, 3, 0.5, 1.7))] if op == "Pow" else []))

    def clip(self):
        self.apply("Clip", *np.float32(self.pick((-1, 1), (0, 6), (0, 1), (-0.3, 2))))

    def join(self):
        alike = [x for x, shape in self.earlier if shape == self.shape]
        per_channel = self.weights(1, self.shape[1], 1, 1) + 1
        self.apply(self.pick(*JOINS), self.pick(*alike, per_channel))

    def divide(self):
        self.apply("Div", self.graph.op("Add", self.graph.op("Abs", self.x), np.float32(1)))

    def select(self):
        is_above = self.graph.op("Greater", self.x, np.float32(0))
        self.x = self.graph.op("Where", is_above, self.x, self.graph.op("Tanh", self.x))

    def slope(self):
        self.apply("PRelu", self.weights(self.shape[1], 1, 1) / 4)

    def normalize(self):
        op = self.pick("Softmax", "LogSoftmax", "LpNormalization", "LayerNormalization")
        if op == "LayerNormalization":
            self.apply(op, np.ones(self.shape[-1], "f"))
        else:
            self.apply(op, axis=self.pick(1, 3))

    def reduce(self):
        axes = self.pick([1], [2], [3], [2, 3])
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        op = self.pick("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2")
        self.apply(op, np.int64(axes), shape=shape)

    def multiply(self):
        columns = self.pick(4, 10)
        self.apply(
            "MatMul", self.weights(self.shape[-1], columns), shape=(*self.shape[:3], columns)
        )

    def attend(self):
        keys = self.graph.op("Transpose", self.x, perm=[0, 1, 3, 2])
        self.apply("MatMul", keys, shape=(*self.shape[:3], self.shape[2]))

    def transpose(self):
        order = [0, *(1 + self.rng.permutation(3)).tolist()]
        self.apply("Transpose", perm=order, shape=tuple(self.shape[axis] for axis in order))

    def pad(self):
        _, channels, height, width = self.shape
        mode = self.pick("constant", "reflect", "edge") if min(height, width) > 1 else "constant"
        shape = (1, channels, height + 2, width + 2)
        self.apply("Pad", np.int64([0, 0, 1, 1] * 2), mode=mode, shape=shape)

    def rearrange(self):
        axis = self.pick(1, 2, 3)
        size = self.shape[axis]
        op = self.pick("Slice", "Concat", "Tile", "Gather", "CumSum")
        sizes = {"Slice": -(-size // 2), "Concat": 2 * size, "Tile": 2 * size, "Gather": 3}
        shape = (*self.shape[:axis], sizes.get(op, size), *self.shape[axis + 1 :])
        if op == "Slice":
            self.apply(op, *np.int64([[0], [size], [axis], [2]]), shape=shape)
        elif op == "Concat":
            self.apply(op, self.graph.op("Tanh", self.x), axis=axis, shape=shape)
        elif op == "Tile":
            self.apply(op, np.int64([1 + (each == axis) for each in range(4)]), shape=shape)
        elif op == "Gather":
            self.apply(op, self.rng.integers(size, size=3), axis=axis, shape=shape)
        else:
            self.apply(op, np.int64(axis))


STEPS = (
    *[Drawing.convolve] * 4,
    *[Drawing.bend] * 4,
    *[Drawing.join, Drawing.rearrange, Drawing.pool] * 2,
    *(Drawing.spread, Drawing.resize, Drawing.bend_a_positive, Drawing.clip, Drawing.divide),
    *(Drawing.select, Drawing.slope, Drawing.normalize, Drawing.reduce, Drawing.multiply),
    *(Drawing.attend, Drawing.transpose, Drawing.pad),
)
GROWING = (Drawing.spread, Drawing.resize, Drawing.attend)


def draw(seed):
    """A model, and samples for it."""
    drawing = Drawing(seed)
    count = drawing.rng.integers(3, 9)  # a step has up to three ops
    while len(drawing.graph.nodes) < count:
        step = drawing.pick(*STEPS)
        if step not in GROWING or np.prod(drawing.shape) < 2000:
            drawing.earlier.append((drawing.x, drawing.shape))
            step(drawing)
    samples = drawing.rng.normal(size=(20, *drawing.input_shape)).astype("f")
    return drawing.graph.build(drawing.x), samples
