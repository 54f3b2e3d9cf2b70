"""ONNX's RNN, GRU and LSTM, beside ONNX Runtime."""

import numpy as np
import pytest

from delegate import InputError, Session, UnsupportedError
from tests.support.onnx_layers import SEEDS, Layer, floats, ints, pick

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ACTIVATIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
ORDINARY = {
    "RNN": "UNIDIRECTIONAL_SEQUENCE_RNN",
    "GRU": "GRU",
    "LSTM": "UNIDIRECTIONAL_SEQUENCE_LSTM",
}
GENERAL = {"RNN": "GENERAL_RNN", "GRU": "GRU", "LSTM": "GENERAL_LSTM"}
each_draw = pytest.mark.parametrize(("op", "seed"), [(op, seed) for op in GATES for seed in SEEDS])


def drawn(rng, op):
    direction = pick(rng, "forward", "reverse", "bidirectional")
    ways, (steps, batch, depth, size) = 1 + (direction == "bidirectional"), ints(rng, 1, 4, 4)
    rows = GATES[op] * size
    inputs = [floats(rng, steps, batch, depth), floats(rng, ways, rows, depth)]
    inputs += [
        floats(rng, ways, rows, size) / 2,
        pick(rng, None, floats(rng, ways, 2 * rows)),
        None,
    ]
    states = 1 + (op == "LSTM")
    inputs += [pick(rng, None, floats(rng, ways, batch, size)) for _ in range(states)]
    attributes = {"direction": direction, "hidden_size": size}
    if op == "LSTM":
        inputs.append(pick(rng, None, floats(rng, ways, 3 * size)))
    if op == "GRU":
        attributes["linear_before_reset"] = pick(rng, 0, 1)
    named = {0: {0: "steps", 1: "batch"}, 4: {0: "batch"}, 5: {1: "batch"}, 6: {1: "batch"}}
    fed = pick(rng, (0, *range(4, 5 + states)), range(len(inputs)))
    return Layer(
        op, inputs, attributes, pick(rng, 7, 14, 22), 1 + states, fed, pick(rng, {}, named)
    )


@each_draw
def test_ordinary_layers(npu, op, seed):
    assert ORDINARY[op] in drawn(np.random.default_rng(seed), op).check(npu)


@each_draw
def test_lengths_and_clips(npu, op, seed):
    rng = np.random.default_rng(seed)
    layer = drawn(rng, op)
    steps, batch, _ = layer.inputs[0].shape
    layer.inputs[4] = np.int32(ints(rng, 0, steps, batch))
    layer.attributes |= pick(rng, {}, {"clip": 0.6})
    if op == "LSTM":
        layer.attributes["input_forget"] = pick(rng, 0, 1)
    assert GENERAL[op] in layer.check(npu)


@each_draw
def test_activations(npu, op, seed):
    rng = np.random.default_rng(seed)
    layer = drawn(rng, op)
    with_both, with_alpha = (
        ["Affine", "ScaledTanh", "HardSigmoid"],
        ["LeakyRelu", "ThresholdedRelu", "Elu"],
    )
    plain = ["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"]
    ways = len(layer.inputs[1])
    names = rng.choice(with_both + with_alpha + plain, ways * ACTIVATIONS[op]).tolist()
    names = (
        names[:1] * ways if op == "RNN" else names
    )  # ONNX Runtime's RNN deals alphas by position
    layer.attributes["activations"] = names
    for key, takers in (
        ("activation_alpha", with_both + with_alpha),
        ("activation_beta", with_both),
    ):
        count = len(names) if op == "RNN" else sum(name in takers for name in names)
        if count:
            layer.attributes[key] = rng.uniform(0.2, 0.8, count).tolist()
    layer.inputs[0] = layer.inputs[0][:2]  # later, ONNX Runtime's Softplus can overflow
    layer.check(npu, tolerance=1e-3)


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("seed", range(3))
def test_batch_first(npu, op, seed):
    """ONNX Runtime lacks this layout, so it is given the other."""
    layer = drawn(np.random.default_rng(seed), op)
    layer.opset, layer.named = 14, {}
    expected = [np.moveaxis(y, -2, 0) for y in layer.expected()]
    for position, x in enumerate(layer.inputs):
        if position in (0, 5, 6) and x is not None:
            layer.inputs[position] = x.swapaxes(0, 1)
    layer.attributes["layout"] = 1
    layer.check(npu, expected)


def test_an_unknown_activation_is_unsupported(npu):
    layer = drawn(np.random.default_rng(0), "RNN")
    layer.attributes["activations"] = ["Swish"] * len(layer.inputs[1])
    with pytest.raises(UnsupportedError, match="swish"):
        Session(layer.model(), npu)


def test_a_length_past_the_end_is_explained(npu):
    layer = drawn(np.random.default_rng(0), "GRU")
    layer.inputs[4] = np.full(layer.inputs[0].shape[1], 9, np.int32)
    with Session(layer.model(), npu) as session, pytest.raises(InputError, match="length"):
        session.run(layer.feeds)
