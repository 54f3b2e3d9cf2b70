"""Models with recurrent layers and loops, as the usual converters write them."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from delegate.testing import ModelBuilder
from tests.support.onnx_graphs import OnnxGraph

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
DEPTH, SIZE = 6, 16


def uniform(rng, *shape, reach=0.3):
    return rng.uniform(-reach, reach, shape).astype("f")


def layer(g, op, x, depth, *state, ways=1, size=SIZE, **attributes):
    """Gives ONNX's outputs: [frames, ways, batch, size], and then the last state."""
    rng, rows = np.random.default_rng(len(g.nodes)), GATES[op] * size
    weights = [uniform(rng, ways, *shape) for shape in [(rows, depth), (rows, size), (2 * rows,)]]
    attributes |= {"direction": "bidirectional"} if ways == 2 else {}
    outputs = 2 + (op == "LSTM")
    return g.op(op, x, *weights, None, *state, outputs=outputs, hidden_size=size, **attributes)


def classifier(op, frames, *, layers=1, ways=1, batch=1, last=True, size=SIZE, **attributes):
    """Batch first, in the form that PyTorch exports, with a dense layer on one frame or on all."""
    g, depth = OnnxGraph(), DEPTH
    x = g.op("Transpose", g.input("x", [batch, frames, depth]), perm=[1, 0, 2])
    for _ in range(layers):
        y = layer(g, op, x, depth, ways=ways, size=size, **attributes)[0]
        depth = ways * size
        x = g.op("Reshape", g.op("Transpose", y, perm=[0, 2, 1, 3]), [frames, batch, depth])
    x = g.op("Transpose", x, perm=[1, 0, 2])
    x = g.op("Gather", x, np.int64(-1), axis=1) if last else x
    return g.build(g.op("MatMul", x, uniform(np.random.default_rng(0), depth, 8)))


def streaming(op, frames=1):
    """With its state as inputs and outputs."""
    g = OnnxGraph()
    x = g.input("x", [frames, 1, DEPTH])
    state = [g.input(name, [1, 1, SIZE]) for name in "hc"[: 1 + (op == "LSTM")]]
    return g.build(*layer(g, op, x, DEPTH, *state))


def scan(frames):
    """An RNN as an ONNX Scan, whose states are stacked."""
    rng = np.random.default_rng(0)
    nodes = [
        helper.make_node("MatMul", ["frame", "w"], ["fed"]),
        helper.make_node("MatMul", ["h", "r"], ["own"]),
        helper.make_node("Add", ["fed", "own"], ["sums"]),
        helper.make_node("Tanh", ["sums"], ["new"]),
        helper.make_node("Identity", ["new"], ["row"]),
    ]
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        for names in (["h", "frame"], ["new", "row"])
    )
    weights = {"w": uniform(rng, DEPTH, SIZE), "r": uniform(rng, SIZE, SIZE)}
    constants = [numpy_helper.from_array(x, name) for name, x in weights.items()]
    body = helper.make_graph(nodes, "body", inputs, outputs, constants)
    g = OnnxGraph()
    given = np.zeros((1, SIZE), "f"), g.input("x", [frames, 1, DEPTH])
    return g.build(g.op("Scan", *given, outputs=2, body=body, num_scan_inputs=1)[1])


def keras_loop(frames, *, counted=True):
    """An RNN as a TFLite WHILE, which reads a frame by its counter, and writes each state into a
    list by slicing around it. Unless it is `counted`, the data decides when it ends."""
    rng, builder = np.random.default_rng(0), ModelBuilder()
    shapes = {"t": [], "h": [1, SIZE], "list": [frames, 1, SIZE], "x": [frames, 1, DEPTH]}
    types = {name: (shape, "int32" if name == "t" else "float32") for name, shape in shapes.items()}
    condition, body = builder.subgraph(), builder.subgraph()

    t, h, _, _ = (condition.input(name, *kind) for name, kind in types.items())
    going = condition.op("LESS", t, frames, dtype=bool)
    if not counted:
        is_quiet = condition.op("LESS", condition.op("SUM", h, [0, 1]), 4.0, dtype=bool)
        going = condition.op("LOGICAL_AND", going, is_quiet)
    condition.output(going)

    t, h, rows, x = (body.input(name, *kind) for name, kind in types.items())
    fed = body.op("FULLY_CONNECTED", body.op("GATHER", x, t), uniform(rng, SIZE, DEPTH), None)
    own = body.op("FULLY_CONNECTED", h, uniform(rng, SIZE, SIZE), uniform(rng, SIZE))
    h, after = body.op("TANH", body.op("ADD", fed, own)), body.op("ADD", t, 1)
    count = body.op("CONCATENATION", body.op("RESHAPE", t, [1]), [-1, -1])
    start = body.op("CONCATENATION", body.op("RESHAPE", after, [1]), [0, 0])
    earlier = body.op("SLICE", rows, [0, 0, 0], count, shape=[None, 1, SIZE])
    later = body.op("SLICE", rows, start, [-1, -1, -1], shape=[None, 1, SIZE])
    row = body.op("RESHAPE", h, [1, 1, SIZE])
    body.output(after, h, body.op("CONCATENATION", earlier, row, later, shape=shapes["list"]), x)

    first = [0, np.zeros(shapes["h"], "f"), np.zeros(shapes["list"], "f")]
    results = [builder.tensor(*kind) for kind in types.values()]
    inputs = [*first, builder.input("x", shapes["x"])]
    builder.node("WHILE", inputs, results, cond_subgraph_index=1, body_subgraph_index=2)
    return builder.build(builder.op("FULLY_CONNECTED", results[2], uniform(rng, 8, SIZE), None))


def tflite_lstm(frames):
    """With its state in variable tensors."""
    rng, builder = np.random.default_rng(0), ModelBuilder()
    weights = [uniform(rng, SIZE, depth) for depth in (DEPTH, SIZE) for _ in range(4)]
    biases = [uniform(rng, SIZE) for _ in range(4)]
    state = [builder.variable([1, SIZE]) for _ in range(2)]
    x, y = builder.input("x", [1, frames, DEPTH]), builder.tensor([1, frames, SIZE])
    inputs = [x, *weights, *[None] * 3, *biases, None, None, *state, *[None] * 4]
    builder.node("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [y], activation="TANH", cell_clip=10.0)
    return builder.build(y)
