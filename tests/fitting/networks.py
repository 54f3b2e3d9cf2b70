"""Small models of each kind that people bring, as ONNX exporters write them."""

import numpy as np

from tests.support.onnx_graphs import OnnxGraph

LOWEST = np.finfo(np.float32).min


class Network(OnnxGraph):
    def __init__(self, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def weights(self, *shape):
        return (self.rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype("f")

    def dense(self, x, inputs, outputs):
        product = self.op("MatMul", x, self.weights(outputs, inputs).T.copy())
        return self.op("Add", product, self.weights(outputs) / 10)

    def conv(self, x, inputs, outputs, size=1, gains=1, **attributes):
        weights = self.weights(outputs, inputs, size, size) * np.reshape(gains, (-1, 1, 1, 1))
        return self.op("Conv", x, weights.astype("f"), pads=[size // 2] * 4, **attributes)

    def norm(self, x, width, gains=1):
        return self.op("LayerNormalization", x, np.ones(width, "f") * np.float32(gains))

    def attention(self, x, masked=lambda scores: scores, tokens=8, width=16):
        """Two heads, from one fused layer."""
        fused = self.op("Reshape", self.dense(x, width, 3 * width), np.int64([1, tokens, 3, 2, -1]))
        fused = self.op("Transpose", fused, perm=[2, 0, 3, 1, 4])
        queries, keys, values = (self.op("Gather", fused, np.int64(i)) for i in range(3))
        scores = self.op("MatMul", queries, self.op("Transpose", keys, perm=[0, 1, 3, 2]))
        shares = self.op("Softmax", masked(self.op("Mul", scores, np.float32(0.35))))
        heads = self.op("Transpose", self.op("MatMul", shares, values), perm=[0, 2, 1, 3])
        return self.dense(self.op("Reshape", heads, np.int64([1, tokens, width])), width, width)

    def encoder_layer(self, x, masked=lambda scores: scores, width=16):
        x = self.op("Add", x, self.attention(self.norm(x, width), masked))
        hidden = self.op("Gelu", self.dense(self.norm(x, width), width, 4 * width))
        return self.op("Add", x, self.dense(hidden, 4 * width, width))


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def pictures(seed, count=40):
    return {"x": normal(seed, count, 1, 3, 8, 8)}


def tokens(seed, count=40):
    return {"x": normal(seed, count, 1, 8, 16)}


def padding_masks(seed, count=40):
    lengths = np.random.default_rng(seed).integers(2, 9, (count, 1, 1))
    return np.arange(8) < lengths


def gated_block(activation):
    """Its channels differ a thousandfold before a gate, as in MobileNetV3 and EfficientNet."""
    g = Network()
    gains = np.geomspace(0.03, 30, 16)
    x = g.conv(g.input("x", [1, 3, 8, 8]), 3, 16, gains=gains)
    x = g.op("Mul", x, g.op("Sigmoid", x)) if activation == "SiLU" else g.op(activation, x)
    x = g.op("Relu", g.conv(x, 1, 16, 3, gains=1 / gains, group=16))
    gate = g.op("HardSigmoid", g.conv(g.op("GlobalAveragePool", x), 16, 16))
    return g.build(g.conv(g.op("Mul", x, gate), 16, 8))


def sentence_encoder():
    """With int64 ids, a mask as PyTorch exports it, and a pooled and normalized result."""
    g = Network()
    ids, mask = (g.input(name, [1, 8], "int64") for name in ("ids", "mask"))
    is_kept = g.op("Reshape", g.op("Cast", mask, to=9), np.int64([1, 1, 1, 8]))
    bias = g.op("Where", is_kept, np.float32(0), LOWEST)
    x = g.encoder_layer(g.op("Gather", normal(1, 5000, 16), ids), lambda s: g.op("Add", s, bias))
    weights = g.op("Cast", g.op("Unsqueeze", mask, np.int64([2])), to=1)
    total, count = (
        g.op("ReduceSum", each, np.int64([1]), keepdims=0)
        for each in (g.op("Mul", g.norm(x, 16), weights), weights)
    )
    mean = g.op("Div", total, g.op("Clip", count, np.float32(1e-9)))
    length = g.op("Clip", g.op("ReduceL2", mean, np.int64([1])), np.float32(1e-12))
    return g.build(g.op("Div", mean, length))


def sentences(seed, count=40):
    ids = np.random.default_rng(seed).integers(5000, size=(count, 1, 8))
    return {"ids": ids, "mask": padding_masks(seed, count).astype(np.int64)}


def detector():
    """Boxes in pixels from bins, joined with scores from 0 to 1."""
    g = Network()
    x = g.conv(g.input("x", [1, 3, 8, 8]), 3, 16, 3)
    x = g.op("Mul", x, g.op("Sigmoid", x))
    bins = g.op("Reshape", g.conv(x, 16, 32), np.int64([1, 4, 8, 64]))
    shares = g.op("Softmax", g.op("Transpose", bins, perm=[0, 2, 1, 3]), axis=1)
    sides = g.op("Conv", shares, np.arange(8, dtype="f").reshape(1, 8, 1, 1))
    centres = np.tile(np.arange(64, dtype="f"), (1, 4, 1))
    boxes = g.op("Add", g.op("Reshape", sides, np.int64([1, 4, 64])), centres)
    scores = g.op("Sigmoid", g.op("Reshape", g.conv(x, 16, 3), np.int64([1, 3, 64])))
    return g.build(g.op("Concat", g.op("Mul", boxes, np.float32(8)), scores, axis=1))


def chain(depth, fragile=None, side=8, width=16, size=1):
    """Layers that mix the channels. One may add an offset that the next takes away."""
    g = Network()
    x = g.input("x", [1, width, side, side])
    for layer in range(depth):
        mixing = np.linalg.qr(normal(layer, width, width))[0].astype("f")
        undoes = layer - 1 == fragile
        weights = np.eye(width, dtype="f") if undoes else mixing
        offset = 400 * ((layer == fragile) - undoes)
        kernel = np.pad(weights[..., None, None], [(0, 0)] * 2 + [(size // 2,) * 2] * 2)
        x = g.op("Conv", x, kernel, np.full(width, offset, "f"), pads=[size // 2] * 4)
    return g.build(x)


def two_branches():
    """They have as many weights, and the second counts a hundred times less."""
    g = Network()
    x = g.input("x", [1, 8, 128])
    loud, quiet = (g.op("Tanh", g.dense(x, 128, 128)) for _ in "ab")
    return g.build(g.op("Add", loud, g.op("Mul", quiet, np.float32(0.01))))
