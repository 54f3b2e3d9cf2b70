"""The Ethos-U devices compute with the scales, rounding modes and tables that Vela programs.

Each case builds a model of one op, and says what follows from Vela's command stream for it.
"""

import os
import zlib
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from delegate import Delegate, Session
from tests.ops.cases.layers import last_bits_of_the_matrix_multiplier
from tests.ops.draw import Q8, Q16, Draw
from tests.support.command_streams import compile_streams, rounding_of, scaled
from tests.support.single_ops import single, varying

SEEDS = int(os.environ.get("DELEGATE_SEEDS", "2"))
U55, U85 = "ethos-u55-128", "ethos-u85-256"
SIGNED = ("qint8", "qint16")
STREAM_CASES = {}


def case(ops, kinds, chips=(U55, U85)):
    """Registers a function of a Draw. It gives the output, and a function from the stream to the
    centred results, not yet clamped."""

    def register(build):
        for chip in chips:
            for op in ops.split():
                for kind in kinds:
                    STREAM_CASES[chip, op, kind, build.__name__] = build
        return build

    return register


def every_value(draw, kind, shape=(1, -1, 16, 16)):
    """An input with each value of its type, and those values less the zero point."""
    limits = np.iinfo(kind["dtype"])
    values = np.arange(limits.min, limits.max + 1).reshape(shape)
    return draw.input(values.shape, kind, values), values - kind["zero_point"]


def random_values(draw, kind, shape):
    values = draw.values(shape, kind["dtype"]).astype(np.int64)
    return draw.input(shape, kind, values), values - kind["zero_point"]


def by_output_scale(sums, registers):
    fields = registers["OFM_SCALE"]
    return scaled(sums, fields["scale"], fields["shift"], rounding_of(registers))


def by_input_scale(values, fields):
    assert (fields["round_mode"], fields["dbl_rnd"]) == ("ROUND_MODE_IFM_DOUBLE_SYMMETRIC", 0)
    return scaled(values, fields["scale"], fields["shift"], "double")


@case("LOGISTIC TANH GELU EXP HARD_SWISH LEAKY_RELU", Q8)
@case("ELU LOG RSQRT", ("qint8",))
def table_of_bytes(draw):
    x, _ = every_value(draw, draw.type(reach=4))
    out = draw.type(reach=1 if draw.op in ("LOGISTIC", "TANH") else 4)
    options = {
        "GELU": {"approximate": draw.flag()},
        "LEAKY_RELU": {"alpha": draw.pick(0.1, -0.25, draw.rng.uniform(-2, 2))},
    }.get(draw.op, {})

    def expect(stream):
        return stream.table(out["dtype"], 256).astype(int) - out["zero_point"]

    return draw.emit(x, **out, **options), expect


@case("ELU GELU", ("qint8",))
def table_with_ties(draw):
    """Above zero, every other result is a half step, and its stored value is negative."""
    x, _ = every_value(draw, {"dtype": np.int8, "scale": 2**-3, "zero_point": -100})
    y = draw.emit(x, scale=2**-2, zero_point=-120)
    return y, lambda stream: stream.table(np.int8, 256).astype(int) + 120


@case("EXP LOG RSQRT", Q16)
def interpolated_table(draw):
    x, values = every_value(draw, draw.type(reach=2))

    def expect(stream):
        words = stream.table("<i2", 1024).reshape(512, 2).astype(int)
        base, slope = np.moveaxis(words[(values >> 7) + 256], -1, 0)
        return (base + ((slope * (values & 127) + 64) >> 7)).astype(np.int16)

    return draw.emit(x, **draw.type()), expect


@case("RELU RELU6 RELU_N1_TO_1 ABS QUANTIZE", SIGNED)
def rescaling(draw):
    x, values = every_value(draw, draw.type(reach=2))
    out = draw.type(reach=4)

    def expect(stream):
        (registers,) = stream.passes
        results = by_output_scale(abs(values) if draw.op == "ABS" else values, registers)
        stored = [registers[f"ACTIVATION_{end}"]["clip_boundary"] for end in ("MIN", "MAX")]
        return results.clip(*np.array(stored).astype(np.int16).astype(int) - out["zero_point"])

    return draw.emit(x, **out), expect


@case("MUL", Q8 + Q16)
def product(draw):
    (a, left), (b, right) = (random_values(draw, draw.type(reach=2), [1, 32, 32, 32]) for _ in "ab")
    y = draw.emit(a, b, **draw.type(reach=4))
    return y, lambda stream: by_output_scale(left * right, stream.passes[-1])


@case("LEAKY_RELU", Q16, chips=[U85])
def two_slopes(draw):
    x, values = every_value(draw, draw.type(reach=2))

    def expect(stream):
        (registers,) = stream.passes
        above, below = (by_input_scale(values, registers[f"{n}_SCALE"]) for n in ("IFM", "IFM2"))
        return np.where(values >= 0, above, below)

    return draw.emit(x, alpha=draw.rng.uniform(0.1, 0.9), **draw.type(reach=4)), expect


@case("GREATER", SIGNED, chips=[U85])
def comparison(draw):
    kinds = [draw.type(reach=0.2) for _ in "ab"]
    (a, left), (b, right) = (random_values(draw, kind, [1, 16, 16, 16]) for kind in kinds)

    def expect(stream):
        registers = stream.passes[0]
        first = by_input_scale(left, registers["IFM_SCALE"])
        return first > by_input_scale(right, registers["IFM2_SCALE"])

    return draw.emit(a, b), expect


@case("SUM", SIGNED)
def total(draw):
    x, values = random_values(draw, draw.type(reach=1) | {"zero_point": 0}, [1, 16, 16, 4])
    y = draw.emit(x, [3], **draw.type(reach=8))
    return y, lambda stream: by_output_scale(values.sum(3), stream.passes[-1])


@case("CONCATENATION", Q8 + Q16)
def joining(draw):
    """The output's scale is 4 times the input's, which makes ties."""
    kind = draw.type()
    x, values = every_value(draw, kind)

    def expect(stream):
        return np.concatenate([by_output_scale(values, stream.passes[-1])] * 2, 3)

    return draw.emit(x, x, axis=3, **kind | {"scale": 4 * kind["scale"]}), expect


@case("BATCH_MATMUL", ("qint8",))
@case("BATCH_MATMUL", Q16, chips=[U85])
def matrix_product(draw):
    (a, left), (b, right) = (random_values(draw, draw.type(reach=1), [1, 32, 32]) for _ in "ab")
    y = draw.emit(a, b, **draw.type(reach=16))
    return y, lambda stream: by_output_scale(left @ right, stream.passes[-1])


@case("BATCH_MATMUL", ("qint8",))
def last_bits_of_a_matrix_product(draw):
    y = last_bits_of_the_matrix_multiplier(draw)
    (left,) = draw.inputs.values()
    sums = 127 * left[:, :-1].sum(1, np.int64) + left[:, -1]
    return y, lambda stream: by_output_scale(sums, stream.passes[-1])


def _layer(draw, *, per_channel, steps_per_sum, bias_type=np.int32):
    """Each of 8 channels has one weight of 1, and a bias that puts its sums around a half step."""
    channels = 8
    kind = draw.type()
    is_dense = draw.op == "FULLY_CONNECTED"
    x, values = every_value(draw, kind, (-1, 1) if is_dense else (1, -1, 16, 1))
    scales = np.float32(draw.rng.uniform(0.01, 0.02, channels if per_channel else 1))
    units = np.broadcast_to(kind["scale"] * scales.astype(float), channels)
    out = kind | {"scale": float(np.float32(units[0] / steps_per_sum)), "zero_point": 0}
    biases = np.rint((50.5 + np.arange(channels)) * out["scale"] / units).astype(int)
    axis = 3 if draw.op == "DEPTHWISE_CONV_2D" else 0
    shape = np.roll([channels, 1] if is_dense else [channels, 1, 1, 1], axis)
    weights = draw.builder.constant(
        np.ones(shape),
        np.uint8 if draw.kind == "quint8" else np.int8,
        scale=scales.tolist() if per_channel else float(scales[0]),
        zero_point=0,
        **({"axis": axis} if per_channel else {}),
    )
    bias = draw.builder.constant(biases, bias_type, scale=units[0])
    inputs = [x, weights, bias]
    if draw.op == "TRANSPOSE_CONV":
        inputs = [[*values.shape[:3], channels], weights, x, bias]

    def expect(stream):
        rounding = rounding_of(stream.passes[-1])
        return scaled(values + biases, *stream.channel_scales(channels), rounding)

    return draw.emit(*inputs, **out), expect


LAYERS = "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED"


@case(LAYERS, Q8 + Q16, chips=[U55])
def layer(draw):
    return _layer(draw, per_channel=False, steps_per_sum=draw.rng.uniform(0.1, 0.25))


@case(LAYERS, Q16, chips=[U55])
def layer_with_wide_sums(draw):
    steps = draw.rng.uniform(0.1, 0.9)
    return _layer(draw, per_channel=draw.flag(), steps_per_sum=steps, bias_type=np.int64)


@case(LAYERS, Q8, chips=[U55])
def last_bits_of_one_scale(draw):
    return _layer(draw, per_channel=False, steps_per_sum=2**-23 * draw.rng.uniform(1, 2))


@case(LAYERS, ("qint8",), chips=[U55])
def last_bits_of_a_scale_per_channel(draw):
    return _layer(draw, per_channel=True, steps_per_sum=2**-23 * draw.rng.uniform(1, 2))


@dataclass(frozen=True)
class Drawn:
    model: bytes
    inputs: dict
    expect: object


def drawn(key, seed):
    _, op, kind, _ = key
    draw = Draw(op, kind, np.random.default_rng([seed, zlib.crc32(op.encode())]))
    y, expect = STREAM_CASES[key](draw)
    return Drawn(draw.builder.build(y), draw.inputs, expect)


@pytest.fixture(scope="module")
def devices():
    with (
        Delegate(SimulatedDevice(U55), require_full=True) as u55,
        Delegate(SimulatedDevice(U85), require_full=True) as u85,
    ):
        yield {U55: u55, U85: u85}


def group_of(key):
    """Cases are compiled together. Those with int8 on the Ethos-U55 are the quick ones."""
    chip, _, kind, _ = key
    return chip, (chip, kind) == (U55, "qint8")


@pytest.fixture(scope="module")
def compiled():
    """Gives a group's models and their streams, by case and seed."""

    @cache
    def compile_group(chip, is_quick):
        keys = [key for key in STREAM_CASES if group_of(key) == (chip, is_quick)]
        cases = {(key, seed): drawn(key, seed) for key in keys for seed in range(SEEDS)}
        streams = compile_streams({name: each.model for name, each in cases.items()}, chip)
        return {name: (cases[name], streams[name]) for name in cases}

    return compile_group


def as_parameter(key):
    _, is_quick = group_of(key)
    return pytest.param(key, id="-".join(key), marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("key", [as_parameter(key) for key in STREAM_CASES])
def test_the_device_follows_the_stream(key, compiled, devices):
    for seed in range(SEEDS):
        each, stream = compiled(*group_of(key))[key, seed]
        with Session(each.model, devices[key[0]]) as session:
            (got,) = session.run(each.inputs).values()
            (info,) = session.outputs
        wanted = each.expect(stream).reshape(got.shape)
        if got.dtype != bool:
            limits = np.iinfo(got.dtype)
            stored = wanted.astype(np.int64) + info.quantization.zero_point
            wanted = stored.clip(limits.min, limits.max)
        np.testing.assert_array_equal(got, wanted, f"seed {seed}")


ACTIVATIONS = (
    *("LOGISTIC", "TANH", "GELU", "ELU", "EXP", "LOG", "SQRT", "RSQRT", "HARD_SWISH", "SOFTMAX"),
    *("LEAKY_RELU", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"),
)


@pytest.mark.parametrize("chip", [U55, pytest.param(U85, marks=pytest.mark.slow)])
def test_a_16_bit_activation_is_taken_if_vela_takes_it(chip):
    shape = [1, 4, 4, 8]
    models = {op: single(op, shape, dtype="int16") for op in ACTIVATIONS}
    models["PRELU"] = single("PRELU", shape, varying([8], "int16"), dtype="int16")
    streams = compile_streams(models, chip)
    with Delegate(SimulatedDevice(chip)) as npu:
        ours = {op for op, model in models.items() if npu.plan(model).partitions}
    assert ours == {op for op, stream in streams.items() if stream and stream.passes}
    assert models.keys() - ours == {"GELU", "ELU", "SQRT", "HARD_SWISH"}


@pytest.mark.slow
def test_a_quantized_division_is_refused_since_vela_drops_its_scales():
    model = single("DIV", [1, 4, 4, 8], varying([8], scale=0.03), scale=0.07)
    (registers,) = compile_streams({"DIV": model}, U85)["DIV"].passes
    scales = [registers[f"{name}_SCALE"] for name in ("IFM", "IFM2", "OFM")]
    assert [(each["scale"], each["shift"]) for each in scales] == [(1, 0)] * 3
    with Delegate(SimulatedDevice(U85)) as npu:
        (node,) = npu.plan(model).nodes
    assert node.placement == "cpu"
    assert "Vela would divide the stored integers" in str(node.reasons[0])


def integers(values, dtype="int32"):
    return lambda builder: builder.constant(np.array(values), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("chip", [U55, U85])
def test_pads_and_resizes_are_taken_if_vela_takes_them(chip):
    resize = partial(single, "RESIZE_NEAREST_NEIGHBOR")
    models = {
        "wide amounts": single("PAD", [1, 4, 4, 8], integers([[0, 0], *[[1, 1]] * 3], "int64")),
        "one row": resize([1, 6, 6, 1], integers([1, 4]), align_corners=True),
        "one column": resize([1, 6, 6, 1], integers([4, 1]), align_corners=True),
        "batch": resize([3, 4, 4, 8], integers([8, 8])),
    }
    streams = compile_streams(models, chip)
    with Delegate(SimulatedDevice(chip)) as npu:
        ours = {name for name, model in models.items() if npu.plan(model).partitions}
    assert ours == {name for name, stream in streams.items() if stream and stream.passes}
    assert "wide amounts" in ours
