"""The forms of ONNX Runtime's attention ops: each gives what ONNX Runtime gives, or is refused."""

import numpy as np
import pytest

from delegate import DelegateError, Session
from tests.support.onnx_graphs import OnnxGraph, run_onnxruntime
from tests.support.onnx_models import agrees, floats

DEPTH, HEADS, GROUPS = 16, 4, 2
RUNTIME = {"domain": "com.microsoft"}


def one_node(op, operands, outputs=1, constants=(), **attributes):
    """A model and its inputs: all the operands but those at the positions `constants`."""
    g, feeds, given = OnnxGraph(), {}, []
    for position, x in enumerate(operands):
        if x is None or position in constants:
            given.append(x)
        else:
            feeds[f"x{position}"] = np.asarray(x)
            given.append(g.input(f"x{position}", x.shape, x.dtype))
    results = g.op(op, *given, outputs=outputs, **RUNTIME, **attributes)
    return g.build(*([results] if outputs == 1 else results)), feeds


def assert_as_in_onnx_runtime(npu, model, feeds):
    with Session(model, npu) as session:
        found = session.run(feeds).values()
    for got, wanted in zip(found, run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-4, strict=True)


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def floats(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def bias(self, batch, length, total):
        shape = self.one_of(1, batch), self.one_of(1, HEADS), length, total
        return self.one_of(None, self.floats(*shape))


@pytest.mark.parametrize("past", [0, 2])
@pytest.mark.parametrize(("queries", "keys"), [(1, 4), (2, 4), (3, 5), (3, 3), (3, 2), (3, 1)])
def test_unidirectional_attention_of_unequal_lengths(npu, queries, keys, past):
    draw, width = Draw(0), HEADS * DEPTH
    operands = [draw.floats(2, length, width) for length in (queries, keys, keys)]
    if past:
        operands += [None, None, None, *draw.floats(2, 2, HEADS, past, DEPTH)]
    model, feeds = one_node("MultiHeadAttention", operands, 3, num_heads=HEADS, unidirectional=1)
    assert_as_in_onnx_runtime(npu, model, feeds)


@pytest.mark.parametrize("seed", range(20))
def test_random_multi_head_attention(npu, seed):
    draw, width = Draw(seed), HEADS * DEPTH
    batch, length, keys, past = (draw.one_of(*each) for each in ((1, 2), (1, 3), (1, 3, 4), (0, 2)))
    total = past + keys
    mask = np.int32(draw.rng.integers(0, 2, draw.one_of((batch, total), (batch, length, total))))
    mask[..., 0] = 1
    operands = [
        *(draw.floats(batch, each, width) for each in (length, keys, keys)),
        draw.one_of(None, draw.floats(3 * width)),
        draw.one_of(None, mask, draw.rng.integers(1, total + 1, batch, np.int32)),
        draw.bias(batch, length, total),
        *(draw.floats(2, batch, HEADS, past, DEPTH) if past else ()),
    ]
    attributes = {
        "num_heads": HEADS,
        "unidirectional": draw.one_of(0, 1),
        "scale": draw.one_of(0.0, 0.3),
        "mask_filter_value": draw.one_of(-1e4, -2.0),
    }
    assert_as_in_onnx_runtime(npu, *one_node("MultiHeadAttention", operands, 3, **attributes))


def grouped(draw, length, ends, buffer=None, positions=None, bias=None, **attributes):
    """`ends` has each sequence's length with the new tokens, and `buffer` is the past's length."""
    batch = len(ends)
    pasts = [None, None] if buffer is None else draw.floats(2, batch, GROUPS, buffer, DEPTH)
    operands = [
        *(draw.floats(batch, length, count * DEPTH) for count in (HEADS, GROUPS, GROUPS)),
        *pasts,
        np.int32(ends) - 1,
        np.int32(max(ends)),
        *draw.floats(2, 12, DEPTH // 2),
        positions,
        bias,
    ]
    counts = {"num_heads": HEADS, "kv_num_heads": GROUPS}
    return one_node("GroupQueryAttention", operands, 3, do_rotary=1, **counts, **attributes)


@pytest.mark.parametrize("buffer", [None, 0, 6])
def test_a_prompt_with_positions_of_its_own(npu, buffer):
    positions = np.int64([[2, 7, 3], [5, 0, 1]])
    assert_as_in_onnx_runtime(npu, *grouped(Draw(0), 3, [3, 3], buffer, positions))


@pytest.mark.parametrize("constants", [(), (6,)], ids=["total fed", "total constant"])
@pytest.mark.parametrize(("length", "ends"), [(3, [3, 2]), (1, [4, 2]), (2, [5]), (1, [6, 6])])
def test_a_past_with_room_to_spare_keeps_its_length(npu, length, ends, constants):
    assert_as_in_onnx_runtime(npu, *grouped(Draw(0), length, ends, 6, constants=constants))


@pytest.mark.parametrize("seed", range(30))
def test_random_grouped_attention(npu, seed):
    draw = Draw(seed)
    length, past = draw.one_of(1, 2, 4), draw.one_of(0, 3)
    total = past + length
    ends = [total]
    if not past or length == 1:  # else ONNX Runtime takes one sequence only
        ends.append(draw.rng.integers(1, total + 1))
    model, feeds = grouped(
        draw,
        length,
        ends,
        buffer=draw.one_of(past or None, past, total, total + 2),
        positions=draw.one_of(None, draw.rng.integers(0, 6, (len(ends), length))),
        bias=draw.bias(len(ends), length, total),
        constants=draw.one_of((), (6,)),
        rotary_interleaved=draw.one_of(0, 1),
        local_window_size=draw.one_of(-1, 1, 2),
        scale=draw.one_of(0.0, 0.3),
    )
    assert_as_in_onnx_runtime(npu, model, feeds)


def test_a_decoder_whose_total_is_the_length_of_its_mask(npu):
    g = OnnxGraph()
    packed = g.input("qkv", [1, "length", (HEADS + 2 * GROUPS) * DEPTH])
    pasts = [g.input(name, [1, GROUPS, "past", DEPTH]) for name in ("k", "v")]
    mask = g.input("mask", [1, "total"], "int32")
    last = g.op("Sub", g.op("ReduceSum", mask, np.int64([1]), keepdims=0), np.int32(1))
    total = g.op("Cast", g.op("Gather", g.op("Shape", mask), np.int64(1)), to=6)
    counts = {"num_heads": HEADS, "kv_num_heads": GROUPS, "outputs": 3}
    results = g.op(
        "GroupQueryAttention", packed, None, None, *pasts, last, total, **counts, **RUNTIME
    )

    def step(length, buffer, total):
        k, v = floats(2, 1, GROUPS, buffer, DEPTH)
        qkv = floats(1, length, (HEADS + 2 * GROUPS) * DEPTH)
        return {"qkv": qkv, "k": k, "v": v, "mask": np.ones((1, total), np.int32)}

    session = agrees(g.build(*results), npu, step(3, 0, 3), step(1, 3, 4), step(1, 8, 5))
    assert session.outputs[1].shape[2].startswith("max(")


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "words"),
    [
        (
            "RotaryEmbedding",
            [floats(1, 3, 32), np.int64([[0, 1, 2]]), *floats(2, 9, 8)],
            {"num_heads": 2, "rotary_embedding_dim": 8},
            "width of the cache and half of rotary_embedding_dim",
        ),
        (
            "RotaryEmbedding",
            [floats(1, 3, 32), np.int64([[4]]), *floats(2, 9, 8)],
            {},
            "numbers of positions and tokens",
        ),
        (
            "MultiHeadAttention",
            [*floats(3, 1, 2, 8), None, None, None, *floats(2, 1, 2, 3, 4)],
            {"num_heads": 2},
            "a past needs the present outputs",
        ),
        (
            "GroupQueryAttention",
            [*floats(3, 1, 2, 16), None, None, np.int32([1]), np.int32(2)],
            {"num_heads": 1, "kv_num_heads": 1, "outputs": 3, "local_window_size": 0},
            "hides every key",
        ),
        (
            "GroupQueryAttention",
            [*floats(3, 1, 2, 16), None, None, np.int32([1]), np.int32(2)],
            {"num_heads": 1, "kv_num_heads": 1, "outputs": 3, "do_rotary": 1},
            "needs cos_cache",
        ),
    ],
)
def test_a_form_without_a_sound_meaning_is_refused(op, operands, attributes, words):
    model, _ = one_node(op, operands, **attributes)
    with pytest.raises(DelegateError, match=f"{op}.*{words}"):
        Session(model)
