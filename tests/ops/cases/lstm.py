"""Cases for the LSTM ops."""

from dataclasses import dataclass, replace

import numpy as np

from tests.ops.cases.recurrent import (
    both_ways,
    hybrid_weights,
    quantized_weights,
    real_weights,
    steps_and_batch,
)
from tests.ops.draw import FLOAT, case

LSTMS = "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM"


@dataclass(frozen=True)
class Form:
    cells: int
    outputs: int
    cifg: bool
    peepholes: bool
    projection: bool

    @staticmethod
    def drawn(draw):
        cells, projection = draw.int(4, 20), draw.flag()
        # LiteRT overruns a buffer if there are more outputs than cells.
        outputs = draw.int(2, cells) if projection else cells
        return Form(cells, outputs, draw.flag(), draw.flag(), projection)

    def per_gate(self, make, count=4):
        return [None if self.cifg else make(), *(make() for _ in range(count - 1))]

    def weights(self, draw, depth, matrix, peephole, bias, recurrent=None):
        """One direction's 17 inputs. Each function takes the draw and a shape."""
        return [
            *self.per_gate(lambda: matrix(draw, [self.cells, depth])),
            *self.per_gate(lambda: (recurrent or matrix)(draw, [self.cells, self.outputs])),
            *self.per_gate(lambda: peephole(draw, [self.cells]) if self.peepholes else None, 3),
            *self.per_gate(lambda: bias(draw, [self.cells])),
            matrix(draw, [self.outputs, self.cells]) if self.projection else None,
            bias(draw, [self.outputs]) if self.projection and draw.flag() else None,
        ]

    def state(self, draw, batch):
        return [draw.state([batch, self.outputs]), draw.state([batch, self.cells])]


def _clips(draw):
    return {"cell_clip": draw.pick(0.0, 0.7, 10.0), "proj_clip": draw.pick(0.0, 0.3)}


def _activation(draw):
    """Not NONE, with which LiteRT reads buffers that it has not written."""
    return draw.pick("TANH", "TANH", "TANH", "RELU", "RELU6", "RELU_N1_TO_1")


def _lstm(draw, form, weights, recurrent=None, **options):
    outer, batch, layout = steps_and_batch(draw)
    depth = draw.int(1, 20)
    inputs = [
        draw.input([*outer, depth]),
        *form.weights(draw, depth, weights, weights, real_weights, recurrent),
        *form.state(draw, batch),
    ]
    if draw.flag():
        inputs += form.per_gate(lambda: draw.constant([form.cells], values=_gains(draw, form)))
    elif draw.flag():
        inputs += [None] * 4
    out = draw.builder.tensor([*outer, form.outputs])
    options |= {"activation": _activation(draw), **layout, **_clips(draw)}
    return draw.builder.node(draw.op, inputs, [out], **options)


def _gains(draw, form):
    return draw.rng.uniform(0.2, 1, form.cells)


@case(LSTMS, FLOAT, runs=3)
def lstm(draw):
    return _lstm(draw, Form.drawn(draw), real_weights)


@case(LSTMS, FLOAT, runs=3, hybrid="dequantize")
def hybrid_lstm(draw):
    weights = hybrid_weights(draw)
    return _lstm(draw, Form.drawn(draw), weights, asymmetric_quantize_inputs=draw.flag())


def _diagonal(draw, weights):
    def recurrent(draw, shape):
        return real_weights(draw, shape[:1]) if draw.int(0, 3) else weights(draw, shape)

    form = Form.drawn(draw)
    form = replace(form, outputs=form.cells)
    return _lstm(draw, form, weights, recurrent, diagonal_recurrent_tensors=True)


@case("UNIDIRECTIONAL_SEQUENCE_LSTM", FLOAT, runs=3)
def diagonal(draw):
    return _diagonal(draw, real_weights)


@case("UNIDIRECTIONAL_SEQUENCE_LSTM", FLOAT, runs=3, hybrid="dequantize")
def hybrid_diagonal(draw):
    return _diagonal(draw, quantized_weights)


def _int16_weights(draw, shape):
    return quantized_weights(draw, shape, np.int16, reach=1)


@case(LSTMS, ("qint8",), runs=3)
def integer_lstm(draw):
    form = Form.drawn(draw)
    if form.peepholes:  # otherwise LiteRT pairs cells with the wrong weights
        form = replace(form, outputs=form.cells)
    return integer_lstm_of(draw, form)


def integer_lstm_of(draw, form, *, plain=False):
    """A plain one is never normalized."""
    outer, batch, layout = steps_and_batch(draw)
    depth, reach = draw.pick(draw.int(1, 40), draw.int(1, 40), 1500), draw.pick(1, 4, 16)

    def bias(draw, shape):
        return draw.rng.integers(-5000, 5000, shape, np.int32)

    # LiteRT's kernel means the model only if the output and the hidden value are quantized as the
    # state is or, under a projection, if the zero points are 0.
    centred = {"zero_point": 0} if form.projection else {}
    state = draw.type(reach=1) | centred
    inputs = [
        draw.input([*outer, depth], draw.type(reach=reach)),
        *form.weights(draw, depth, quantized_weights, _int16_weights, bias),
        draw.state([batch, form.outputs], state),
        draw.state([batch, form.cells], {"dtype": np.int16, "scale": 2.0 ** draw.int(-15, -9)}),
    ]
    normalized = draw.flag() and not plain
    inputs += form.per_gate(lambda: _int16_weights(draw, [form.cells]) if normalized else None)
    out = draw.builder.tensor([*outer, form.outputs], **state)
    kinds = [draw.type("qint16", reach=4 * reach) for _ in range(4)]
    kinds.append(draw.type(reach=1) | centred if form.projection else state)
    intermediates = [draw.builder.tensor([0], **kind)._index for kind in kinds]
    draw.builder.node(draw.op, inputs, [out], activation="TANH", **layout, **_clips(draw))
    draw.builder._graph.operators[-1].intermediates = intermediates
    return out


def _bidirectional(draw, weights, **options):
    outer, batch, layout = steps_and_batch(draw)
    depth, forward = draw.int(1, 12), Form.drawn(draw)
    # LiteRT refuses directions that differ in size or in having an input gate.
    forms = [forward, replace(forward, peepholes=draw.flag())]
    inputs = [draw.input([*outer, depth])]
    for form in forms:
        inputs += form.weights(draw, depth, weights, weights, real_weights)
    for form in forms:
        inputs += form.state(draw, batch)
    linking = draw.pick("alone", "parallel", "cross")
    inputs.append(None if linking == "alone" else draw.input([*outer, depth]))
    for form in forms:
        shape = [form.cells, depth]
        inputs += form.per_gate(lambda s=shape: weights(draw, s) if linking == "cross" else None)
    options |= {"activation": _activation(draw), **layout, **_clips(draw)}
    # Merging a batch-major batch, LiteRT overruns its state.
    merge = (layout["time_major"] or batch == 1) and draw.flag()
    return both_ways(draw, inputs, outer, [form.outputs for form in forms], merge, **options)


@case("BIDIRECTIONAL_SEQUENCE_LSTM", FLOAT, runs=3)
def bidirectional_lstm(draw):
    return _bidirectional(draw, real_weights)


@case("BIDIRECTIONAL_SEQUENCE_LSTM", FLOAT, runs=3, hybrid="dequantize")
def hybrid_bidirectional_lstm(draw):
    return _bidirectional(draw, hybrid_weights(draw), asymmetric_quantize_inputs=draw.flag())
