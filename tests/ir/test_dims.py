"""The algebra of dims agrees with plain ints, and proves only what is true."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from delegate.errors import OpError
from delegate.ir import dims
from delegate.ir.shape_env import ShapeEnv, broadcast_shapes

A, B, C = map(dims.symbol, "abc")
SYMBOLS = {"a": A, "b": B, "c": C}
ON_INTS = {dims.minimum: min, dims.maximum: max}
FUNCTIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, *ON_INTS]

trees = st.recursive(
    st.sampled_from("abc") | st.integers(-3, 9),
    lambda inner: (
        st.tuples(st.sampled_from(FUNCTIONS), inner, inner)
        | st.tuples(st.just(operator.floordiv), inner, st.integers(1, 8))
    ),
    max_leaves=7,
)


def evaluate(tree, leaves, functions):
    if not isinstance(tree, tuple):
        return leaves.get(tree, tree)
    function, *parts = tree
    return functions.get(function, function)(*(evaluate(p, leaves, functions) for p in parts))


@settings(max_examples=300)
@given(trees)
def test_an_expression_has_the_value_that_ints_give(tree):
    for numbers in [(0, 1, 2), (1, 0, 0), (7, 7, 3), (5, 12, 31), (64, 3, 9), (2**70, 11, 2**40)]:
        values = dict(zip("abc", numbers, strict=True))
        try:
            wanted = evaluate(tree, values, ON_INTS)
        except ZeroDivisionError:
            continue
        dim = evaluate(tree, SYMBOLS, {})
        assert dims.substitute(dim, values) == wanted
        assert dims.substitute(dims.substitute(dim, {"b": values["b"]}), values) == wanted
        assert wanted >= 0 or not dims.never_negative(dim)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (A + 3 - A, 3),
        ((A + B) * (A - B), A * A - B * B),
        (8 * A * 64 // 512, A),
        (A * B * 6 // (2 * B), 3 * A),
        (((A + 1) // 2 + 1) // 2, (A + 3) // 4),
        (dims.maximum(A + 1, 1), A + 1),
        (dims.broadcast(dims.broadcast(A, B), 1, A), dims.broadcast(B, A)),
        (dims.broadcast(A, 5), 5),
    ],
)
def test_equal_dims_have_one_form(left, right):
    assert (left, hash(left), str(left)) == (right, hash(right), str(right))


def test_two_unknowns_are_never_taken_as_equal():
    assert len({A, B, dims.broadcast(A, B), A // 2 * 2, 1, -1}) == 6


def test_repeated_squaring_stays_short_and_keeps_equal_dims_equal():
    first, second, other = A + B, B + A, A + C
    for _ in range(40):
        first, second, other = first * first + 1, second * second + 1, other * other + 1
    assert first == second != other
    assert len(str(first)) <= 200


def test_facts_solve_later_unknowns_in_terms_of_earlier_ones():
    env = ShapeEnv("abc")
    env.same(C, B + 3, "dims")
    env.same(2 * A, B, "dims")
    assert env.solved == {"b": 2 * A, "c": 2 * A + 3}
    with pytest.raises(OpError, match="dims must be equal"):
        env.same(B, C, "dims")
    with pytest.raises(OpError, match="a would have to be -1"):
        env.same(C, 1, "dims")


def test_a_dim_that_depends_on_data_proves_nothing_about_the_inputs():
    env = ShapeEnv("a")
    first, second = env.unknown(), env.unknown()
    env.same(A, first, "dims")
    assert first != second
    assert env.solved == {}


def test_shapes_broadcast_from_the_right():
    assert broadcast_shapes((A, 1, 0), (B, 1)) == (A, B, 0)
    with pytest.raises(OpError, match=r"\[a, 2\] and \[3\] do not broadcast"):
        broadcast_shapes((A, 2), (3,))
