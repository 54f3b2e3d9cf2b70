"""Cases for RNN and SVDF, and what they share with those for LSTM."""

import numpy as np

from tests.ops.draw import FLOAT, case

RNNS = "RNN UNIDIRECTIONAL_SEQUENCE_RNN"


def real_weights(draw, shape):
    """Small enough that the state does not grow from step to step."""
    reach = 1.5 / np.sqrt(shape[-1])
    return draw.constant(shape, "float32", draw.rng.uniform(-reach, reach, shape))


def quantized_weights(draw, shape, dtype=np.int8, reach=None):
    most = np.iinfo(dtype).max
    scale = draw.scale(0.7, 1.5) * (reach or 1 / np.sqrt(shape[-1])) / most
    return draw.builder.constant(draw.values(shape, dtype).clip(-most), scale=scale)


def weights_labelled_uint8(draw, shape):
    stored = draw.values(shape, np.int8).clip(-127).view(np.uint8)
    return draw.builder.constant(stored, scale=draw.scale(0.002, 0.004))


def hybrid_weights(draw):
    return draw.pick(quantized_weights, quantized_weights, weights_labelled_uint8)


def steps_and_batch(draw, layouts=(False, True)):
    """The input's shape but for its depth, the batch, and the options that say which is which."""
    steps, batch = draw.int(1, 5), draw.int(1, 3)
    if "SEQUENCE" not in draw.op:
        return [batch], batch, {}
    time_major = draw.pick(*layouts)
    return [steps, batch] if time_major else [batch, steps], batch, {"time_major": time_major}


def both_ways(draw, inputs, outer, widths, merge, **options):
    outputs = [draw.builder.tensor([*outer, n]) for n in ([sum(widths)] if merge else widths)]
    return draw.builder.node(draw.op, inputs, outputs, merge_outputs=merge, **options)


def _activation(draw):
    return draw.pick("TANH", "TANH", "SIGN_BIT", draw.activation(), draw.activation())


def _layer(draw, weights, batch, depth, units):
    matrices = [weights(draw, [units, depth]), weights(draw, [units, units])]
    return [*matrices, draw.constant([units]), draw.state([batch, units])]


def _rnn(draw, weights, **options):
    outer, batch, layout = steps_and_batch(draw)
    depth, units = draw.pair(1, 20)
    inputs = [draw.input([*outer, depth]), *_layer(draw, weights, batch, depth, units)]
    out = draw.builder.tensor([*outer, units])
    return draw.builder.node(
        draw.op, inputs, [out], activation=_activation(draw), **layout, **options
    )


@case(RNNS, FLOAT, runs=3)
def rnn(draw):
    return _rnn(draw, real_weights)


@case(RNNS, FLOAT, runs=3, hybrid="dequantize")
def hybrid_rnn(draw):
    return _rnn(draw, hybrid_weights(draw), asymmetric_quantize_inputs=draw.flag())


@case("UNIDIRECTIONAL_SEQUENCE_RNN", FLOAT, runs=2)
def long_enough_for_blocks(draw):
    steps = draw.int(300, 600)
    inputs = [draw.input([16, steps, 3]), *_layer(draw, real_weights, 16, 3, 64)]
    out = draw.builder.tensor([16, steps, 64])
    return draw.builder.node(draw.op, inputs, [out], activation="TANH")


def _bidirectional_rnn(draw, weights, layouts, **options):
    outer, batch, layout = steps_and_batch(draw, layouts)
    depth, widths = draw.int(1, 12), draw.pair(1, 12)
    inputs = [draw.input([*outer, depth])]
    for units in widths:
        inputs += _layer(draw, weights, batch, depth, units)
    # LiteRT misreads an auxiliary input of another depth, and ignores a batch-major parallel one.
    match draw.pick("alone", "cross", "parallel" if layout["time_major"] else "cross"):
        case "alone":
            inputs += [None] * 3
        case "parallel":
            inputs += [draw.input([*outer, depth]), None, None]
        case "cross":
            inputs += [draw.input([*outer, depth]), *(weights(draw, [n, depth]) for n in widths)]
    options |= {"activation": _activation(draw), **layout}
    return both_ways(draw, inputs, outer, widths, draw.flag(), **options)


@case("BIDIRECTIONAL_SEQUENCE_RNN", FLOAT, runs=3)
def bidirectional_rnn(draw):
    return _bidirectional_rnn(draw, real_weights, (False, True))


@case("BIDIRECTIONAL_SEQUENCE_RNN", FLOAT, runs=3, hybrid="dequantize")
def hybrid_bidirectional_rnn(draw):
    # Time-major, LiteRT runs the whole sequence once for each of its steps, or crashes.
    return _bidirectional_rnn(
        draw, hybrid_weights(draw), (False,), asymmetric_quantize_inputs=draw.flag()
    )


def _svdf(draw, weights, **options):
    batch, rank = draw.pair(1, 3)
    depth, units, memory = draw.int(1, 30), draw.int(1, 9), draw.int(1, 5)
    inputs = [
        draw.input([batch, depth]),
        weights(draw, [units * rank, depth]),
        weights(draw, [units * rank, memory]),
        draw.constant([units]) if draw.flag() else None,
        draw.state([batch, units * rank * memory]),
    ]
    out = draw.builder.tensor([batch, units])
    return draw.builder.node(
        draw.op, inputs, [out], rank=rank, activation=_activation(draw), **options
    )


@case("SVDF", FLOAT, runs=6)
def svdf(draw):
    return _svdf(draw, real_weights)


@case("SVDF", FLOAT, runs=6, hybrid="dequantize")
def hybrid_svdf(draw):
    return _svdf(draw, hybrid_weights(draw), asymmetric_quantize_inputs=draw.flag())


@case("SVDF", ("qint8",), runs=6)
def integer_svdf(draw):
    batch, rank = draw.pair(1, 3)
    depth, units, memory = draw.pick(draw.int(1, 30), 2000), draw.int(1, 20), draw.int(1, 5)
    most = 2000  # larger weights would overflow LiteRT's 32-bit sums
    time = draw.rng.integers(-most, most, [units * rank, memory], np.int16)
    bias = draw.rng.integers(-(2**23), 2**23, units, np.int32)
    inputs = [
        draw.input([batch, depth], draw.type(reach=2)),
        quantized_weights(draw, [units * rank, depth]),
        draw.builder.constant(time, scale=draw.scale(2e-4, 6e-4)),
        bias if draw.flag() else None,
        draw.state([batch, units * rank * memory], draw.type("qint16", reach=3)),
    ]
    # LiteRT demands RELU, and leaves it to the output's range.
    out = draw.builder.tensor([batch, units], **draw.type(reach=4) | {"zero_point": -128})
    return draw.builder.node(draw.op, inputs, [out], rank=rank, activation="RELU")
