"""Recurrent ops where LiteRT is no direct oracle: its faults, empty tensors and bad operands."""

from dataclasses import replace

import numpy as np
import pytest

from delegate import DelegateError, Session
from delegate.errors import OpError
from delegate.ir.tensors import Operand, Quantization
from delegate.ops.lstm import Lstm, SequenceLstm
from delegate.ops.recurrent import Rnn, SequenceRnn, Svdf
from delegate.runtime import evaluate
from delegate.testing import ModelBuilder
from tests.support.litert import LiteRt, assert_all_close, assert_close

LSTM_SHAPES = [(2, 5, 3), *[(4, 3)] * 4, *[(4, 4)] * 4, *[(4,)] * 7, (4, 4), (4,), (2, 4), (2, 4)]
RNN_SHAPES = [(2, 5, 3), (4, 3), (4, 4), (4,), (2, 4)]
SVDF_SHAPES = [(2, 3), (4, 3), (4, 5), (4,), (2, 20)]


def arrays(shapes, low=-0.5):
    rng = np.random.default_rng(0)
    return [shape and rng.uniform(low, 0.5, shape).astype(np.float32) for shape in shapes]


def changed(values, changes):
    return [changes.get(i, value) for i, value in enumerate(values)]


def deepened(x, depth):
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, depth - x.shape[-1])])


def run(op, values):
    inputs = [None if x is None else Operand.constant(x) for x in values]
    return evaluate(op, inputs, [Operand(kind) for kind in op.output_types(*inputs)])


def lstm_model(values, **options):
    builder = ModelBuilder()
    x, state = builder.input("x", values[0].shape), [builder.variable([2, 4]) for _ in range(2)]
    out = builder.tensor([2, 5, 4])
    builder.node("UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *values[1:18], *state], [out], **options)
    return builder.build(out)


def test_no_activation_is_the_identity():
    positive = arrays(LSTM_SHAPES, low=0)
    x, *_ = positive
    wanted = LiteRt(lstm_model(positive, activation="RELU")).run([x])
    assert_all_close(Session(lstm_model(positive, activation="NONE")).run(x), wanted)


@pytest.mark.parametrize("weighted", [False, True])
def test_an_auxiliary_input_may_be_shallower_or_batch_major(weighted):
    extra = 2 if weighted else 3
    x, auxiliary, *weights = arrays(
        [(2, 5, 3), (2, 5, extra), *RNN_SHAPES[1:4] * 2, *[(4, extra) if weighted else None] * 2]
    )

    def model(outer, time_major, depth):
        builder = ModelBuilder()
        inputs = [builder.input("x", [*outer, 3]), *weights[:3], builder.variable([2, 4])]
        inputs += [*weights[3:6], builder.variable([2, 4])]
        inputs += [builder.input("auxiliary", [*outer, depth])]
        inputs += [deepened(w, depth) if weighted else None for w in weights[6:]]
        out = builder.tensor([*outer, 8])
        options = {"activation": "TANH", "merge_outputs": True, "time_major": time_major}
        return builder.build(*builder.node("BIDIRECTIONAL_SEQUENCE_RNN", inputs, [out], **options))

    by_time = [deepened(values.swapaxes(0, 1), 3) for values in (x, auxiliary)]
    (wanted,) = LiteRt(model([5, 2], True, 3)).run(by_time)
    got = Session(model([2, 5], False, extra)).run([x, auxiliary])
    assert_all_close(got, [wanted.swapaxes(0, 1)])


def test_shifting_after_a_step_gives_the_same_stream():
    values = arrays(SVDF_SHAPES)
    before = after = np.zeros((2, 20), np.float32)
    for x in arrays([(2, 3)] * 7):
        wanted, before = run(Svdf(), changed(values, {0: x, 4: before}))
        got, after = run(Svdf(shift_after=True), changed(values, {0: x, 4: after}))
        assert_close(got, wanted, 0)
        assert_close(after.reshape(8, 5), deepened(before.reshape(8, 5)[:, 1:], 5), 0)


def integer_lstm(outputs=4, cell_scale=2.0**-11, intermediates=5, weight_zero_point=0):
    """With peepholes and a projection. Outputs past the second have weights of 0."""
    builder, rng = ModelBuilder(), np.random.default_rng(0)

    def weights(shape, kept, dtype=np.int8):
        most = np.iinfo(dtype).max
        values = np.zeros(shape, dtype)
        values[tuple(map(slice, kept))] = rng.integers(-most, most, kept)
        return builder.constant(values, scale=1 / most, zero_point=weight_zero_point)

    inputs = [builder.input("x", [2, 3], np.int8, scale=0.02)]
    inputs += [weights([4, 3], [4, 3]) for _ in range(4)]
    inputs += [weights([4, outputs], [4, 2]) for _ in range(4)]
    inputs += [weights([4], [4], np.int16) for _ in range(3)]
    inputs += [*[np.zeros(4, np.int32)] * 4, weights([outputs, 4], [2, 4]), None]
    inputs += [builder.variable([2, outputs], np.int8, scale=0.005)]
    inputs += [builder.variable([2, 4], np.int16, scale=cell_scale), *[None] * 4]
    out = builder.tensor([2, outputs], np.int8, scale=0.005)
    steps = [builder.tensor([0], np.int8, scale=0.008)._index for _ in range(intermediates)]
    builder.node("LSTM", inputs, [out], activation="TANH")
    builder._graph.operators[-1].intermediates = steps
    return builder.build(out)


def test_integer_peepholes_reach_every_cell_under_a_narrower_projection():
    session, padded = Session(integer_lstm(outputs=2)), LiteRt(integer_lstm(outputs=4))
    for x in np.random.default_rng(1).integers(-128, 128, (5, 2, 3), np.int8):
        assert_all_close(session.run(x), [padded.run([x])[0][:, :2]])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: integer_lstm(cell_scale=0.0007), "must be a power of two"),
        (lambda: integer_lstm(cell_scale=2.0**-8), "must be a power of two"),
        (lambda: integer_lstm(intermediates=12), "needs the 5 intermediate tensors"),
        (lambda: integer_lstm(weight_zero_point=3), "zero point of 0"),
    ],
)
def test_an_integer_lstm_with_no_kernel_is_refused(model, message):
    with pytest.raises(DelegateError, match=message):
        Session(model())


def test_the_basic_lstm_kernel_is_refused():
    builder = ModelBuilder()
    x, state = builder.input("x", [2, 3]), [builder.variable([2, 4]) for _ in range(2)]
    outputs = [builder.tensor([2, depth]) for depth in (4, 4, 7, 16)]
    inputs = [x, state[0], *arrays([(16, 7), (16,)]), state[1]]
    builder.node("LSTM", inputs, outputs, kernel_type="BASIC", activation="TANH")
    with pytest.raises(DelegateError, match="only the FULL kernel"):
        Session(builder.build(outputs[0]))


@pytest.mark.parametrize(
    ("op", "shapes"), [(SequenceLstm(), LSTM_SHAPES), (SequenceRnn(), RNN_SHAPES)]
)
def test_no_steps_leave_the_state_as_it_was(op, shapes):
    values = arrays([(2, 0, 3), *shapes[1:]])
    out, *state = run(op, values)
    assert out.shape == (2, 0, 4)
    np.testing.assert_array_equal(state, values[-len(state) :])


def test_an_empty_batch_gives_empty_results():
    results = run(SequenceRnn(), arrays(changed(RNN_SHAPES, {0: (0, 5, 3), 4: (0, 4)})))
    assert [x.shape for x in results] == [(0, 5, 4), (0, 4)]


@pytest.mark.parametrize(
    ("op", "shapes"),
    [(SequenceLstm(), LSTM_SHAPES), (SequenceRnn(), RNN_SHAPES), (Svdf(), SVDF_SHAPES)],
)
def test_float16_is_float32_rounded_once(op, shapes):
    halves = [x.astype(np.float16) for x in arrays(shapes)]
    singles = run(op, [x.astype(np.float32) for x in halves])
    for got, wanted in zip(run(op, halves), singles, strict=True):
        assert_close(got, wanted.astype(np.float16), 0)


def test_uint8_weights_with_a_zero_point_are_taken_as_they_are_meant():
    values = arrays(RNN_SHAPES)
    stored = np.arange(0, 240, 20, np.uint8).reshape(4, 3)
    inputs = changed(
        map(Operand.constant, values), {1: Operand.constant(stored, Quantization((0.01,), (120,)))}
    )
    got, _ = evaluate(SequenceRnn(), inputs, [replace(inputs[0], data=None)] * 2)
    wanted, _ = run(SequenceRnn(), changed(values, {1: (stored.astype(np.float32) - 120) * 0.01}))
    assert_close(got, wanted, 1e-6)


@pytest.mark.parametrize(
    ("op", "shapes", "changes", "message"),
    [
        (Lstm(), LSTM_SHAPES, {}, "the input must have rank 2"),
        (SequenceLstm(cell_clip=-1.0), LSTM_SHAPES, {}, "clips must be 0 or more"),
        (SequenceLstm(), LSTM_SHAPES, {1: None}, "lacks the input gate's weights"),
        (SequenceLstm(), LSTM_SHAPES, {12: None}, "lacks the input gate's bias"),
        (SequenceLstm(), LSTM_SHAPES, {3: (4, 2)}, "the cell gate's weights"),
        (SequenceLstm(), LSTM_SHAPES, {4: (0, 3)}, "at least one row"),
        (SequenceLstm(), LSTM_SHAPES, {6: (4, 4, 1)}, "the forget gate's recurrent weights"),
        (SequenceLstm(), LSTM_SHAPES, {10: None}, "only some of its gates have peephole"),
        (SequenceLstm(), [*LSTM_SHAPES, (4,)], {}, "only some of its gates have normalization"),
        (SequenceLstm(), LSTM_SHAPES, {16: None}, "no projection weights"),
        (SequenceLstm(), LSTM_SHAPES, {17: (1,)}, "the projection bias"),
        (SequenceLstm(), LSTM_SHAPES, {19: (1, 4)}, "the size of the state"),
        (SequenceRnn(time_major=True), RNN_SHAPES, {}, "the size of the state"),
        (Rnn(), RNN_SHAPES, {0: (2, 3), 2: (4,)}, "the recurrent weights"),
        (Svdf(rank=0), SVDF_SHAPES, {}, "a rank of 0 does not divide 4 filters"),
        (Svdf(rank=3), SVDF_SHAPES, {}, "a rank of 3 does not divide 4 filters"),
        (Svdf(rank=2), SVDF_SHAPES, {}, "the bias"),
        (Svdf(), SVDF_SHAPES, {2: (4, 0), 4: (2, 0)}, "at least one step"),
    ],
)
def test_bad_operands_are_named(op, shapes, changes, message):
    with pytest.raises(OpError, match=message):
        run(op, arrays(changed(shapes, changes)))
