"""NNEF's operations on the device, against Khronos's executor. A graph holds many random cases."""

import itertools
from functools import partial

import nnef
import numpy as np
import pytest

from delegate import ModelError, Session
from delegate.formats.nnef.operations import OPERATIONS
from delegate.testing import assert_delegated
from tests.support.khronos import Text, call, execute, quantized
from tests.support.litert import assert_close

MODES = {"replicate": "edge", "reflect": "reflect", "reflect-even": "symmetric"}


@pytest.fixture
def check(npu, tmp_path):
    """Compares with `wanted`, or with the executor on the same graph or on an equivalent one."""

    def check(g, oracle=None, wanted=None, lowered=()):
        if wanted is None:
            oracle = oracle or g
            wanted = execute(oracle.save(tmp_path / "oracle"), oracle.inputs.values(), lowered)
        with Session(g.save(tmp_path / "ours"), npu) as session:
            assert_delegated(session.plan)
            got = session.run(g.inputs)
        for (name, expression), other in zip(g.outputs.items(), wanted, strict=True):
            assert_close(got[name], other, 2e-5, f"{name} = {expression}")

    return check


def ints(g, low, high, count=None):
    return g.rng.integers(low, high, count, endpoint=True).tolist()


def window(g, rank, least_padding=0):
    """A size, and attributes that are each given or left to their defaults."""
    size = ints(g, 1, 3, rank)
    attributes = {
        "stride": ints(g, 1, 3, rank),
        "dilation": ints(g, 1, 2, rank),
        "padding": [tuple(ints(g, least_padding, k - 1, 2)) for k in size],
    }
    return size, {key: value for key, value in attributes.items() if g.rng.random() < 0.6}


def operand_shapes(g, count):
    full = ints(g, 2, 3, 5)
    return [[n if g.rng.random() < 0.7 else 1 for n in full[: ints(g, 0, 5)]] for _ in range(count)]


def test_all_standard_operations_but_those_on_regions_have_a_recipe():
    undefined = {"max_unpool", "avg_unpool"}  # which the parser itself refuses
    lacking = nnef.StandardOperations - set(OPERATIONS) - undefined
    assert {op for op in lacking if "roi" not in op} == {"external", "variable", "update"}


def test_shapes_line_up_at_their_first_axes(check):
    g = Text()
    zeros = g.input(values=np.zeros((2, 2), np.float32))
    pair = g.input(values=np.float32([1, 2]))
    g.output(call("add", zeros, pair))
    g.output(f"select({pair} > 1.5, {zeros}, {g.input(values=np.full((2, 2, 2), 7, np.float32))})")
    check(g, wanted=[np.float32([[1, 1], [2, 2]]), np.float32([[[7, 7]] * 2, [[0, 0]] * 2])])


@pytest.mark.slow
def test_random_broadcasts_of_two_operands(check):
    g = Text(1)
    for op in 12 * ["add", "sub", "mul", "div", "min", "max", "lt", "gt", "le", "ge", "eq", "ne"]:
        a, b = operand_shapes(g, 2)
        g.output(call(op, g.input(*a), (g.variable if ints(g, 0, 1) else g.input)(*b)))
    for op in 6 * ["and", "or"]:
        g.output(call(op, *(f"{g.input(*shape)} > 0.0" for shape in operand_shapes(g, 2))))
        a, b = (g.input(*shape) for shape in operand_shapes(g, 2))
        g.output(f"abs({a}) ^ {b}")
    check(g)


def test_random_broadcasts_of_three_operands(check):
    """The executor's `select` reads past a short shape, so its `add` broadcasts for it."""
    g, oracle = Text(2), Text(2)
    for text, _ in itertools.product((g, oracle), range(50)):
        operands = [text.input(*shape) for shape in operand_shapes(text, 3)]
        if text is oracle:
            zeros = text.let(f"({' + '.join(operands)}) * 0.0")
            operands = [text.let(f"{x} + {zeros}") for x in operands]
        text.output("select({} > 0.0, {}, {})".format(*operands))
        text.output(call("clamp", *operands))
    check(g, oracle)


def test_functions_of_one_operand(check):
    g = Text()
    x = g.input(2, 3, 4)
    unit = g.input(values=g.rng.uniform(0.1, 0.9, (2, 5)).astype(np.float32))
    for op in (
        *("neg", "abs", "sign", "exp", "sin", "cos", "atan", "sinh", "cosh", "tanh", "asinh"),
        *("floor", "ceil", "round", "sqr", "copy", "sigmoid", "relu", "elu", "selu", "gelu"),
        *("silu", "softplus"),
    ):
        g.output(call(op, x))
    for op in ("log", "log2", "tan", "asin", "acos", "atanh", "sqrt", "rsqrt", "rsqr", "rcp"):
        g.output(call(op, unit))
    halves = g.input(values=np.float32([-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 8388607.5 / 2**20]))
    for expression in (
        *(f"acosh({unit} + 1.0)", f"round({halves})", f"not({x} > 0.0)"),
        *(f"cast<integer>({x} * 3.0)", f"cast<scalar>({x} > 0.0)", f"cast<logical>(relu({x}))"),
        *(call(op, x, alpha=0.3) for op in ("elu", "selu", "leaky_relu")),
        *(call("clamp", f"{x} * 4.0", *pair) for pair in ((0.0, 6.0), (-1.0, 1.0), (0.5, 0.2))),
        call("softabs", x, epsilon=0.1),
        call("prelu", x, g.variable(1, 3)),
        call("batch_normalization", x, g.variable(1, 3), 2.0, g.variable(2), 0.5, epsilon=0.1),
        call("linear_quantize", x, -1.0, 2.0, bits=4),
        call("logarithmic_quantize", x, 3.0, bits=2),
        f"{x} + constant(shape = [2, 3], value = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0])",
        f"{x} * constant(shape = [1, 3], value = [2.5])",
    ):
        g.output(expression)
    check(g)


def test_linear_quantizers(check):
    g, oracle = Text(), Text()
    for text, signed, symmetric in itertools.product((g, oracle), (False, True), (False, True)):
        x, form = text.input(40), {"bits": 3, "signed": signed, "symmetric": symmetric}
        text.output(call("min_max_linear_quantize", x, -1.0, 2.0, **form))
        affine = partial(call, "zero_point_linear_quantize") if text is g else quantized
        text.output(affine(x, 1, 0.2, **form))
    check(g, oracle)


def test_sums_and_copies_of_many(check):
    g = Text()
    a, b = g.input(2, 3), g.input(2, 3)
    g.output(f"add_n([{a}, {b}, {a}])")
    g.output(call("copy_n", b, times=2), 2)
    a, b = g.inputs.values()
    check(g, wanted=[a + b + a, b, b])


@pytest.mark.slow
def test_random_reductions_and_normalizations(check):
    g = Text(3)
    for rank in (1, 2, 3, 4, 5):
        x = g.input(*ints(g, 2, 4, rank))
        axes = g.rng.permutation(rank)[: ints(g, 1, rank)].tolist()
        for op in ("sum_reduce", "mean_reduce", "min_reduce", "max_reduce", "softmax"):
            g.output(call(op, x, axes=axes))
        for op in ("argmin_reduce", "argmax_reduce", "softmax"):
            g.output(call(op, x, axes=axes[:1]))
        for op in ("any_reduce", "all_reduce"):
            g.output(call(op, f"{x} > 0.0", axes=axes))
        g.output(call("sum_reduce", x, axes=axes, normalize=True))
        g.output(call("moments", x, axes=axes), 2, "()")
        for op in ("l1_normalization", "l2_normalization"):
            g.output(call(op, x, axes=axes, bias=0.1, epsilon=1.5))
        for size in (ints(g, 1, 3, rank), [3 if i == axes[0] else 1 for i in range(rank)]):
            g.output(call("local_response_normalization", x, size=size, alpha=0.5, beta=0.75))
            g.output(call("local_mean_normalization", x, size=size))
            for op in ("local_variance_normalization", "local_contrast_normalization"):
                g.output(call(op, x, size=size, bias=0.2, epsilon=0.7))
    check(g, lowered=["softmax"])


def test_a_position_over_several_axes(check):
    g = Text()
    g.output(call("argmax_reduce", g.input(2, 3, 4), axes=[0, 2]))
    (x,) = g.inputs.values()
    check(g, wanted=[np.int32([x[:, i].argmax() for i in range(3)]).reshape(1, 3, 1)])


@pytest.mark.slow
def test_random_movement(check):
    g = Text(4)
    for rank in 2 * (1, 2, 3, 4, 5):
        shape, axis = ints(g, 3, 4, rank), ints(g, 0, rank - 1)
        x, y = g.input(*shape), g.input(*shape)
        g.output(call("transpose", x, axes=g.rng.permutation(axis + 1).tolist()))
        g.output(call("reshape", x, shape=[0, -1], axis_start=axis))
        g.output(call("reshape", x, shape=[1, -1, 1], axis_start=axis, axis_count=1))
        g.output(call("squeeze", g.output(call("unsqueeze", x, axes=[0, axis + 1])), axes=[0]))
        g.output(call("stack", f"[{x}, {y}]", axis=axis))
        g.output(call("unstack", x, axis=axis), shape[axis])
        joined = g.output(call("concat", f"[{x}, {y}, {x}]", axis=axis))
        g.output(call("split", joined, axis=axis, ratios=[2, 1]), 2)
        g.output(call("tile", x, repeats=ints(g, 1, 2, rank)))
        indices = g.variable(values=np.int32(ints(g, 0, 2, (2, 2))), kind="integer")
        g.output(call("gather", x, indices, axis=axis))
        for begin, end, stride in ((1, 0, 1), (-2, 99, 1), (0, -1, 2), (-1, 0, -1), (2, -99, -1)):
            g.output(call("slice", x, axes=[axis], begin=[begin], end=[end], stride=[stride]))
        for border in ("constant", *MODES):
            padding = [tuple(ints(g, -1, 2, 2)) for _ in shape]
            g.output(call("pad", x, padding=padding, border=border, value=0.5 * axis))
    check(g)


def test_matrix_products(check):
    g = Text(5)
    for batch, flip_a, flip_b, kind in itertools.product(
        ([], [2], [2, 3]), (False, True), (False, True), (g.input, g.variable)
    ):
        a = g.input(*batch, *((4, 3) if flip_a else (3, 4)))
        b = kind(*batch, *((5, 4) if flip_b else (4, 5)))
        g.output(call("matmul", a, b, transposeA=flip_a, transposeB=flip_b))
    for bias in ([], [0.5], [g.variable(1, 5)], [g.input(1, 5)]):
        g.output(call("linear", g.input(5, 4), g.variable(5, 4), *bias))
    check(g)


@pytest.mark.slow
def test_random_convolutions(check):
    g = Text(6)
    for op, rank, groups, _ in itertools.product(
        ("conv", "deconv"), (1, 2, 3), (0, 1, 2), range(4)
    ):
        size, attributes = window(g, rank, -1 if op == "conv" else 0)
        x = g.input(2, 4, *ints(g, 7, 8, rank))
        if op == "conv":
            filters, channels = (8, 4 // (groups or 4)), 8
        else:
            filters, channels = (4, 1 + bool(groups)), 2 * groups or 4
        bias = [[], [0.25], [g.variable(1, channels)]][ints(g, 0, 2)]
        g.output(call(op, x, g.variable(*filters, *size), *bias, groups=groups, **attributes))
    x, plane, point = g.input(1, 4, 5, 6), g.variable(4, 1, 3, 2), g.variable(4, 4, 1, 1)
    for op in ("separable_conv", "separable_deconv"):
        g.output(call(op, x, plane, point, g.variable(1, 4), stride=[2, 1]))
    for padding, sizes in (([], [13, 17]), ([(0, 0), (1, 0)], [17, 17])):
        shaped = {"stride": [3, 3], "padding": padding, "output_shape": [1, 4, *sizes]}
        g.output(call("deconv", x, plane, groups=0, **shaped))
    check(g)


@pytest.mark.slow
def test_random_pools(check):
    g = Text(7)
    for rank, border, _ in itertools.product((1, 2, 3, 4, 5), ("constant", "ignore"), range(2)):
        size, attributes = window(g, rank)
        x = g.input(*ints(g, 5, 6, rank))
        for op in ("max_pool", "avg_pool", "rms_pool", "box"):
            g.output(call(op, x, size=size, border=border, **attributes))
        if rank < 4:
            g.output(call("debox", x, size=size, **attributes))
    for op, border, (before, after) in itertools.product(
        ("max_pool", "avg_pool"), ("constant", "ignore"), 3 * [(2, 0), (1, 1)]
    ):
        size, attributes = window(g, 2)
        still = {"size": 1, "stride": 1, "dilation": 1, "padding": (0, 0)}
        full = {
            key: [still[key]] * before + value + [still[key]] * after
            for key, value in {"size": size, **attributes}.items()
        }
        g.output(call(op, g.input(5, 5, 6, 7), border=border, **full))
    check(g)


def test_a_normalized_debox(check):
    """The executor divides this operation's input, once it has been read."""
    g = Text()
    x = g.input(values=np.float32([3, 6, 9]))
    for border in ("constant", "ignore"):
        g.output(call("debox", x, size=[3], border=border, normalize=True))
    check(g, wanted=[np.float32([3, 6, 5]), np.float32([4.5, 6, 7.5])])


def test_the_default_border_lets_zeros_into_pools(check):
    g = Text()
    x = g.input(values=np.float32([[[-3, -6, -9]]]))
    for op, border in itertools.product(("max_pool", "avg_pool"), ({}, {"border": "ignore"})):
        g.output(call(op, x, size=[1, 1, 3], **border))
    wanted = [[0, -3, 0], [-3, -3, -6], [-3, -6, -5], [-4.5, -6, -7.5]]
    check(g, wanted=[np.float32([[row]]) for row in wanted])


def test_windows_over_the_other_borders(check):
    """The executor has these borders only in `pad`."""
    g, oracle = Text(8), Text(8)
    margins, none = [(2, 1), (0, 2)], [(0, 0)] * 2
    for text, border in itertools.product((g, oracle), MODES):
        x, weights = text.input(1, 2, 5, 6), text.variable(3, 2, 3, 3)
        if text is oracle:
            x = text.let(call("pad", x, padding=none + margins, border=border))
        border, padding = (border, margins) if text is g else ("constant", none)
        text.output(call("conv", x, weights, border=border, padding=padding))
        for op in ("max_pool", "avg_pool", "box"):
            text.output(call(op, x, size=[1, 1, 3, 2], border=border, padding=none + padding))
    check(g, oracle)


def test_resampling(check):
    g, oracle = Text(9), Text(9)
    for text, shape in itertools.product((g, oracle), ([6], [6, 12], [6, 6, 6])):
        x, factor = text.input(2, 3, *shape), [3, 2, 1][: len(shape)]
        for op in ("nearest_upsample", "nearest_downsample", "area_downsample"):
            text.output(call(op, x, factor=factor))
        for method, border in itertools.product(
            ("symmetric", "asymmetric") * (len(shape) < 3), ("replicate", "constant")
        ):
            twice = [2] * len(shape)
            text.output(call("multilinear_upsample", x, factor=twice, method=method, border=border))
        if len(shape) == 1:  # such upsampling is a deconv, whose border extends the input
            taps = "constant(shape = [3, 1, 4], value = [0.25, 0.75, 0.75, 0.25] * 3)"
            text.output(
                call("deconv", x, taps, stride=[2], groups=0, border="replicate")
                if text is g
                else call("multilinear_upsample", x, factor=[2])
            )
    check(g, oracle)


def test_upsampling_that_the_executor_lacks(check):
    g = Text()
    x, steps = g.input(1, 1, 4), np.arange(12)
    row, wanted = g.inputs[x].ravel(), []
    places = {"aligned": steps * 3 / 11, "asymmetric": steps / 3, "symmetric": (steps - 1) / 3}
    for method, border in itertools.product(places, MODES):
        g.output(call("multilinear_upsample", x, factor=[3], method=method, border=border))
        line = np.interp(places[method], np.arange(-1, 5), np.pad(row, 1, MODES[border]))
        wanted.append(np.float32([[line]]))
    check(g, wanted=wanted)


def test_pooling_by_index(check):
    g = Text(10)
    x = g.input(2, 5, 6)
    attributes = {"size": [1, 2, 3], "stride": [1, 2, 2], "border": "ignore"}
    top, index = g.output(call("max_pool_with_index", x, **attributes), 2, "()")
    g.output(call("argmax_pool", x, **attributes))
    g.output(call("sample", x, index, **attributes))
    g.output(call("desample", top, index, output_shape=[2, 5, 6], **attributes))
    padded = np.pad(g.inputs[x], [(0, 0), (0, 1), (0, 1)], constant_values=-np.inf)
    cells = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (1, 2))[:, ::2, ::2]
    cells = cells.reshape(2, 3, 3, 6)
    tops, places, back = cells.max(-1), cells.argmax(-1).astype(np.int32), np.zeros((2, 5, 6), "f")
    for (n, i, j), place in np.ndenumerate(places):
        back[n, 2 * i + place // 3, 2 * j + place % 3] += tops[n, i, j]
    check(g, wanted=[tops, places, places, tops, back])


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("add({0}, constant(shape = [4], value = [1.0]))", "trailing 1s"),
        ("softmax({0}, axes = [-1])", "from 0 to 2"),
        ("max_pool({0}, size = [2, 2])", "size must have 3 entries"),
        ("avg_pool({0}, size = [1, 1, 2], border = 'wrap')", "'wrap' is not one of"),
        ("conv({0}, {0}, stride = [0])", "stride must be positive"),
        ("conv({0}, {0}, groups = 2)", "channels"),
        ("reshape({0}, shape = [5, -1])", "reshape"),
        ("nearest_upsample({0}, factor = [2000000000])", "past 32 bits"),
        ("tile({0}, repeats = [9999, 9999, 9999])", "above the limit"),
    ],
)
def test_a_malformed_operation_is_named(tmp_path, expression, message):
    g = Text()
    name = g.output(expression.format(g.input(2, 3, 4)))
    with pytest.raises(ModelError, match=f'"{name}".*{message}'):
        Session(g.save(tmp_path))
