"""Each fused loop gives what its NumPy kernel does, and is loaded only where that pays."""

import os
import subprocess
import sys
from collections import Counter
from typing import get_args

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import AcceleratorModel, ConfigError, Delegate, Operand, Operation, Session
from delegate.ir.numerics import Rounding
from delegate.kernels import fused
from delegate.kernels.fused import tiled
from delegate.ops.packed import BlockFullyConnected
from delegate.ops.transformer import Attention, LayerNorm, RmsNorm
from delegate.runtime import Program
from delegate.testing import ModelBuilder
from tests.server.samples import tensor
from tests.support.litert import LiteRt, assert_all_close
from tests.support.onnx_graphs import OnnxGraph

pytest.importorskip("numba")
pytestmark = pytest.mark.slow  # the first use after an install compiles them
SEEDS = range(12)


class CountingLoops:
    def __init__(self, loops):
        self._loops, self.calls = loops, Counter()

    def __getattr__(self, name):
        found = getattr(self._loops, name)

        def counted(*arguments):
            self.calls[name] += 1
            return found(*arguments)

        return counted if callable(found) else found


@pytest.fixture
def loops(monkeypatch):
    """Stands in for the loops of a process that has not loaded them yet."""
    from delegate.kernels.fused import loops

    counting = CountingLoops(loops)
    monkeypatch.setattr(fused, "LOADER", fused.LoopLoader())
    monkeypatch.setattr(fused, "_imported", lambda: counting)
    monkeypatch.setattr(tiled, "_beats_blas", lambda: True)
    monkeypatch.setenv(fused.SETTING, "auto")
    return counting


@pytest.fixture
def compare(loops, monkeypatch, profile):
    """Runs a model twice in each way, and asserts equal bits. Gives the loops that were called."""

    def run(model, inputs, rounding="reference"):
        results = {}
        for setting in ("never", "always"):
            monkeypatch.setenv(fused.SETTING, setting)
            device = SimulatedDevice(profile(rounding=rounding))
            with Delegate(device, require_full=True, on_error="raise") as npu:
                session = Session(model, npu)
                results[setting] = [
                    session.run(x) for x in (inputs, [np.asarray(~x) for x in inputs])
                ]
            assert loops.calls.total() == 0 or setting == "always"
        np.testing.assert_equal(results["always"], results["never"])
        called = set(loops.calls)
        loops.calls.clear()
        return called

    return run


def drawn(rng, shape, dtype):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def quantization(rng, dtype, scale):
    zero_point = 0 if dtype == np.int16 else int(drawn(rng, (), dtype))
    return {"scale": scale, "zero_point": zero_point}


def layer(rng, op, dtype, x_shape, filter_shape, **options):
    """Its outputs spread over their range. Some multipliers are powers of 2, which give ties."""
    is_depthwise, builder = op == "DEPTHWISE_CONV_2D", ModelBuilder()
    channels = filter_shape[-1 if is_depthwise else 0]
    usual_sum = 80 * np.sqrt(np.prod(filter_shape) / channels)
    exponents = rng.uniform(-2, 1, channels) - np.log2(usual_sum)
    scales = 2 ** np.where(np.arange(channels) % 3, exponents, exponents.round())
    if dtype == np.uint8:
        scales = float(scales[0])
        weights = builder.constant(drawn(rng, filter_shape, dtype), scale=scales, zero_point=120)
    else:
        axis = 3 if is_depthwise else 0
        stored = rng.integers(-127, 128, filter_shape, np.int8)
        weights = builder.constant(stored, scale=scales, axis=axis)
    step = 2**-12 if dtype == np.int16 else 2**-4
    x = builder.input("x", x_shape, dtype, **quantization(rng, dtype, step))
    bias_type = np.int64 if dtype == np.int16 else np.int32
    bias = builder.constant(rng.integers(-3000, 3000, channels), bias_type, scale=scales * step)
    options["activation"] = str(rng.choice(["NONE", "RELU", "RELU6"]))
    y = builder.op(op, x, weights, bias, **options, **quantization(rng, dtype, step))
    return builder.build(y), [drawn(rng, x_shape, dtype)]


@pytest.mark.parametrize("rounding", get_args(Rounding))
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_a_depthwise_convolution(compare, dtype, rounding):
    called = set()
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        size, stride, dilation = (rng.integers(1, most, 2).tolist() for most in (6, 4, 3))
        padding = str(rng.choice(["SAME", "VALID"]))
        sizes = rng.integers(1, [24, 70]) + (np.array(size) - 1) * dilation * (padding == "VALID")
        batch, depth = rng.integers([1, 2], [3, 70]).tolist()
        shapes = (batch, *sizes, depth), (1, *size, depth)
        options = {"stride": stride, "dilation": dilation, "padding": padding}
        model, inputs = layer(rng, "DEPTHWISE_CONV_2D", dtype, *shapes, **options)
        called |= compare(model, inputs, rounding)
    assert {"depthwise", "depthwise_in_tiles"} <= called


@pytest.mark.parametrize("rounding", get_args(Rounding))
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_the_rescale_after_a_product(compare, dtype, rounding):
    called = set()
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        rows, depth, channels = int(2 ** rng.uniform(0, 11)), *rng.integers(1, 40, 2).tolist()
        if seed % 3:
            shapes = "CONV_2D", dtype, (1, rows, 2, depth), (channels, 1, 1, depth)
        else:
            shapes = "FULLY_CONNECTED", dtype, (rows, depth), (channels, depth)
        called |= compare(*layer(rng, *shapes), rounding)
    assert "rescale" in called
    assert "rescale_in_float32" in called or dtype == np.int16


@pytest.mark.parametrize("rounding", get_args(Rounding))
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_layer_s_products_in_tiles(compare, dtype, rounding, monkeypatch):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        monkeypatch.setattr(tiled, "_BLOCK", int(2 ** rng.uniform(0, 16)))
        size, stride, dilation = (rng.integers(1, most, 2).tolist() for most in (5, 4, 3))
        padding = str(rng.choice(["SAME", "VALID"]))
        sizes = rng.integers(7, 24, 2) + (np.array(size) - 1) * dilation * (padding == "VALID")
        batch, depth, channels = rng.integers([1, 1, 16], [3, 20, 70]).tolist()
        shapes = (batch, *sizes, depth), (channels, *size, depth)
        options = {"stride": stride, "dilation": dilation, "padding": padding}
        convolution = layer(rng, "CONV_2D", dtype, *shapes, **options)
        dense = layer(rng, "FULLY_CONNECTED", dtype, (6 + seed * 11, depth), (channels, depth))
        assert "tiled_product" in compare(*convolution, rounding) & compare(*dense, rounding)


def test_blas_keeps_the_products_if_it_may_use_several_threads(mocker):
    blas = mocker.patch.object(tiled, "_blas").return_value
    for threads in (1, 2):
        blas.info.return_value = [{"architecture": "Haswell", "num_threads": threads}]
        assert tiled._beats_blas() == (threads == 1)


def test_every_sum_where_float32_misses_some(loops, monkeypatch):
    monkeypatch.setenv(fused.SETTING, "always")
    rng, channels, sums = np.random.default_rng(0), 48, np.arange(-127_000, 127_000)
    many, ones = np.divmod(sums, 127)
    x = np.stack([ones, *((many + part) // 8 for part in range(8))], -1).astype(np.int8)
    scales = 2 ** np.where(np.arange(channels) % 6, -3, rng.uniform(-10, -7, channels))
    builder = ModelBuilder()
    inputs = (
        builder.input("x", [1, 500, 508, 9], np.int8, scale=1),
        builder.constant(np.tile(np.int8([1, *[127] * 8]), (channels, 1, 1, 1)), scale=scales),
        builder.constant(rng.integers(-20_000, 20_000, channels), np.int32, scale=scales),
    )
    model = builder.build(builder.op("CONV_2D", *inputs, scale=1, zero_point=3))
    x = x.reshape(inputs[0].shape)
    assert_all_close(Session(model).run(x), LiteRt(model).run([x]))
    assert loops.calls["replace_sums"]


@pytest.mark.parametrize("rounding", get_args(Rounding))
@pytest.mark.parametrize("op", ["ADD", "SUB", "MUL"])
def test_every_pair_of_bytes(compare, op, rounding):
    called = set()
    for seed in range(4):
        rng, builder = np.random.default_rng(seed), ModelBuilder()
        dtype = (np.int8, np.uint8)[seed % 2]
        values = np.arange(256).astype(dtype)
        pairs = [np.repeat(values, 256).reshape(256, 256), np.tile(values, (256, 1))]
        pairs[1] = values if seed == 3 else pairs[1]
        scales = (0.5, 0.25, 1) if seed == 0 else rng.uniform(0.01, 0.1, 3).tolist()
        first, second, out = (quantization(rng, dtype, scale) for scale in scales)
        a = builder.input("a", pairs[0].shape, dtype, **first)
        b = builder.input("b", pairs[1].shape, dtype, **second)
        called |= compare(builder.build(builder.op(op, a, b, **out)), pairs, rounding)
    assert called == ({"look_up_pairs"} if op == "MUL" else {"add", "look_up_pairs"})


BROADCASTS = [
    ((3000,), (3000,)),
    ((40, 30), (30,)),
    ((40, 1), (40, 30)),
    ((9, 1), (1, 7)),
    ((5,), ()),
]


@pytest.mark.parametrize("rounding", get_args(Rounding))
@pytest.mark.parametrize("op", ["ADD", "SUB", "MUL"])
def test_pairs_of_16_bits_and_few_pairs_of_bytes(compare, op, rounding):
    called = set()
    for seed, shapes in enumerate(BROADCASTS * 3):
        rng, builder = np.random.default_rng(seed), ModelBuilder()
        dtype = np.int16 if seed < 12 else np.int8
        exponents = rng.uniform(-14, -8, 3) - [0, 0, seed % 4 * 6 - 3]
        scales = 2 ** (exponents.round() if seed % 3 == 0 else exponents)
        first, second, out = (quantization(rng, dtype, scale) for scale in scales.tolist())
        a = builder.input("a", shapes[0], dtype, **first)
        b = builder.input("b", shapes[1], dtype, **second)
        activation = str(rng.choice(["NONE", "RELU"]))
        model = builder.build(builder.op(op, a, b, activation=activation, **out))
        inputs = [np.asarray(drawn(rng, shape, dtype) >> seed % 8) for shape in shapes]
        called |= compare(model, inputs, rounding)
    assert "combine_in_fixed_point" in called


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul"])
@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
def test_pairs_that_round_to_even(compare, op, dtype):
    for seed, shapes in enumerate(BROADCASTS * 2):
        rng, graph = np.random.default_rng(seed), OnnxGraph()
        exponents = rng.uniform([-14, -14, -12], [-11, -11, -9])
        scales = np.float32(2 ** (exponents.round() if seed % 2 else exponents))
        first, second, out = ((scale, drawn(rng, (), dtype)) for scale in scales)
        a = graph.op("DequantizeLinear", graph.input("a", shapes[0], dtype), *first)
        b = graph.op("DequantizeLinear", graph.input("b", shapes[1], dtype), *second)
        model = graph.build(graph.op("QuantizeLinear", graph.op(op, a, b), *out))
        inputs = [np.asarray(drawn(rng, shape, dtype)) for shape in shapes]
        assert compare(model, inputs) == {"combine_to_even"}


def test_gelu_of_floats_has_the_same_bits(loops, monkeypatch):
    odd = np.float32([0, np.inf, -np.inf, np.nan, 1e-40, 3e38, -3e38])
    x = np.concatenate([odd, np.random.default_rng(0).normal(0, 6, 70_000).astype("f")])
    builder = ModelBuilder()
    model = builder.build(builder.op("GELU", builder.op("NEG", builder.input("x", x.shape))))
    wanted = Session(model).run(x)
    monkeypatch.setenv(fused.SETTING, "always")
    np.testing.assert_equal(Session(model).run(x), wanted)
    assert set(loops.calls) == {"gelu_exponents", "gelu_from_exponentials"}


def floats_both_ways(op, inputs, shape, monkeypatch):
    operands = (*(tensor(*x.shape) for x in inputs), tensor(*shape))
    given, out = tuple(range(len(inputs))), (len(inputs),)
    model = AcceleratorModel(operands, (Operation(op, given, out),), given, out)
    results = []
    for setting in ("never", "always"):
        monkeypatch.setenv(fused.SETTING, setting)
        results += Program(model).run(inputs)[0]
    return results


@pytest.mark.parametrize("kind", [LayerNorm, RmsNorm])
def test_a_norm_has_the_same_bits(loops, monkeypatch, kind):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        shape, axis = tuple(rng.integers(1, 40, 3).tolist()), -1 - seed % 2
        inputs = [rng.normal(1, 3, each).astype("f") for each in (shape, *[shape[axis:]] * 2)]
        np.testing.assert_equal(*floats_both_ways(kind(axis=axis), inputs, shape, monkeypatch))
    assert loops.calls == {"scale_rows": len(SEEDS)}


def test_attention_has_the_same_bits(loops, monkeypatch):
    """With masks of -inf, a row that is all masked, and a NaN."""
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        rows, length = rng.integers(2, 70, 2).tolist()
        masks = [(length,), (rows, length), (2, 1, 1, length), (1, 3, rows, length)]
        shapes = (2, 3, rows, 8), (2, 3, length, 8), (2, 3, length, 5), masks[seed % 4]
        inputs = [rng.normal(-1, 2, each).astype("f") for each in shapes]
        inputs[3][inputs[3] < (9 if seed == 5 else -2)] = -np.inf
        inputs[0][0, 0, 0, 0] = -np.nan if seed % 2 else np.nan
        results = floats_both_ways(Attention(scale=0.3), inputs, (2, 3, rows, 5), monkeypatch)
        np.testing.assert_equal(*results)
    assert loops.calls == {"mask_and_shift": len(SEEDS)}


@pytest.mark.parametrize("rounding", get_args(Rounding))
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_every_entry_of_a_table(compare, dtype, rounding):
    rng, builder = np.random.default_rng(0), ModelBuilder()
    x = np.arange(2**16).astype(dtype)
    step = 2**-12 if dtype == np.int16 else 0.03
    given = builder.input("x", x.shape, dtype, **quantization(rng, dtype, step))
    out = {"scale": 1 / (1 + np.ptp(x.astype(int)) // 2), "zero_point": 128 * (dtype == np.uint8)}
    assert compare(builder.build(builder.op("TANH", given, **out)), [x], rounding) == {"look_up"}


def packed_product(rng, element, rows, has_points, dtype="float32"):
    bits, outputs, depth = int(element[-1]), 600, 512
    block_size = int(rng.choice([32, 64, 512]))
    blocks = outputs, depth // block_size
    constants = [
        drawn(rng, (outputs, depth * bits // 8), np.uint8),
        rng.uniform(0.5, 1, blocks).astype(dtype),
        rng.integers(0, 2**bits, blocks, np.uint8),
        rng.normal(size=outputs).astype(dtype),
    ]
    op = BlockFullyConnected(
        element=element, depth=depth, block_size=block_size, offset=int(rng.choice([0, 2, 8]))
    )
    edges = tensor(rows, depth, dtype=dtype), tensor(rows, outputs, dtype=dtype)
    operation = Operation(op, (0, 2, 3, 4 if has_points else None, 5), (1,))
    model = AcceleratorModel((*edges, *map(Operand.constant, constants)), (operation,), (0,), (1,))
    x = rng.normal(size=(rows, depth)).astype(dtype)
    real = op.real(*constants[:2], constants[2] if has_points else None).astype(float)
    return model, x, x @ real.T + constants[3]


@pytest.mark.parametrize("has_points", [False, True])
@pytest.mark.parametrize("element", ["uint4", "int4", "uint2", "int2"])
def test_a_product_with_packed_weights(loops, element, has_points):
    for seed, rows in enumerate([1, 1, 3, 40]):
        model, x, wanted = packed_product(np.random.default_rng(seed), element, rows, has_points)
        (got,), _ = Program(model).run([x])
        np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())
    assert loops.calls == {"packed_product": 5}


def test_packed_weights_beside_float16_stay_with_numpy(loops):
    model, x, wanted = packed_product(np.random.default_rng(0), "int4", 1, False, "float16")
    (got,), _ = Program(model).run([x])
    np.testing.assert_allclose(got, wanted, atol=2e-3 * np.abs(wanted).max())
    assert not loops.calls


def small_layer():
    return layer(np.random.default_rng(0), "FULLY_CONNECTED", np.int8, (4, 8), (8, 8))


def test_a_session_changes_to_the_loops_once_its_kernels_have_run_for_long(loops, monkeypatch):
    model, inputs = small_layer()
    session = Session(model)
    first = session.run(inputs)
    monkeypatch.setattr(fused, "_SECONDS_TO_REPAY", 0)
    for _ in range(2):  # while a child compiles them
        session.run(inputs)
    fused.LOADER._compiling.join()
    session.run(inputs)
    assert not loops.calls
    np.testing.assert_equal(session.run(inputs), first)
    assert loops.calls


@pytest.mark.parametrize("is_served", [False, True])
def test_no_run_loads_them_while_others_have_short_timeouts(
    loops, monkeypatch, accelerator, is_served
):
    model, inputs = small_layer()
    monkeypatch.setattr(fused, "_SECONDS_TO_REPAY", 0)
    with Delegate(accelerator.address, execute_timeout=5) as hasty:
        if is_served:
            Session(model, hasty).run(inputs)
        else:
            Session(model).run(inputs, timeout=5)
    Session(model).run(inputs)
    assert fused.LOADER._compiling is None


def test_sustained_speed_loads_them_in_the_client_too(loops, address):
    model, inputs = small_layer()
    with Delegate(address, preference="sustained_speed", exclude="FULLY_CONNECTED") as npu:
        Session(model, npu).run(inputs)
    assert loops.calls


def test_sustained_speed_loads_them_at_once(loops):
    model, inputs = small_layer()
    with Delegate(SimulatedDevice(), preference="sustained_speed") as npu:
        Session(model, npu).run(inputs)
    assert loops.calls


def test_a_setting_that_is_not_known_is_named(loops, monkeypatch):
    monkeypatch.setenv(fused.SETTING, "yes")
    model, inputs = small_layer()
    with pytest.raises(ConfigError, match="DELEGATE_FUSED_LOOPS is auto, always or never"):
        Session(model).run(inputs)


@pytest.mark.parametrize(("setting", "is_imported"), [("", False), ("always", True)])
def test_a_short_command_does_not_import_numba(tmp_path, setting, is_imported):
    """Neither in the client nor in its server. Without Numba, it runs all the same."""
    (tmp_path / "m.tflite").write_bytes(small_layer()[0])
    (tmp_path / "numba.py").write_text("open('imported', 'w').close()\nraise ImportError")
    env = os.environ | {fused.SETTING: setting}
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-m", "delegate", "run", "m.tflite", "--require-full"]
    subprocess.run(command, cwd=tmp_path, env=env, check=True, capture_output=True)
    assert (tmp_path / "imported").exists() == is_imported
