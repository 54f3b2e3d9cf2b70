"""The Ethos-U devices give TFLite Micro's results, wherever Vela programs the same arithmetic."""

import zlib

import numpy as np
import pytest

import tests.ops.cases  # noqa: F401 (fills CASES)
from accelerator_server import SimulatedDevice
from delegate import Delegate, Session, reports
from tests.ops.cases.lstm import Form, integer_lstm_of
from tests.ops.draw import CASES, Draw
from tests.support.data import random_inputs, tflite_path
from tests.support.litert import assert_all_close
from tests.support.micro import Micro
from tests.support.placements import left_on_the_cpu
from tests.support.single_ops import bias, constant, single

CHIPS = ("ethos-u55", "ethos-u85")
SAME_ARITHMETIC = (
    "CONV_2D-qint8-convolution",
    "CONV_2D-qint16-convolution",
    "DEPTHWISE_CONV_2D-qint8-convolution",
    "TRANSPOSE_CONV-qint8-transposed",
    "FULLY_CONNECTED-qint8-dense",
    "ADD-qint8-large_enough_for_a_table",
    "SUB-qint8-large_enough_for_a_table",
    "ADD-qint16-scales_that_are_powers_of_two",
    "SUB-qint16-scales_that_are_powers_of_two",
    "AVERAGE_POOL_2D-qint8-pool",
    "AVERAGE_POOL_2D-qint16-pool",
    "MEAN-qint8-rescaled",
    "SOFTMAX-qint8-softmax",
    "SOFTMAX-qint16-softmax_by_tables",
    "LOGISTIC-qint16-squashing",
    "TANH-qint16-squashing",
)
VARIABLES = {"CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"}
PUBLIC_MODELS = {
    "derived_resnet_int16x8": set(),
    "derived_vww_int16x8": set(),
    "microwakeword_okay_nabu_int8": VARIABLES,
    "mlperf_ad_int8": set(),
    "mlperf_kws_int8": set(),
    "mlperf_resnet_int8": set(),
    "mlperf_streaming_wakeword_int8": set(),
    "mlperf_vww_int8": set(),
    "mobilenet_v2_224_int8": set(),
    "tflm_dtln_int8": set(),
    "tflm_hello_world_int8": set(),
    "tflm_keyword_scrambled_svdf": {"SVDF", "QUANTIZE", "SOFTMAX"},
    "tflm_micro_speech_int8": set(),
    "tflm_mnist_lstm_int8": set(),
    "tflm_person_detect_int8": set(),
    "tflm_seanet_conv_int16x8": set(),
}
"""The quantized models that TFLite Micro runs, and the ops that may stay on the host."""


@pytest.fixture(scope="module", params=CHIPS)
def chip(request):
    with Delegate(SimulatedDevice(request.param), on_error="raise") as delegate:
        yield delegate


def assert_as_on_micro(model, chip, inputs, runs=1):
    """Gives the last results."""
    micro = Micro(model)
    with Session(model, chip) as session:
        assert not left_on_the_cpu(session.plan)
        for _ in range(runs):
            results = session.run(inputs)
            assert_all_close(results, micro.run(inputs))
    return results


@pytest.mark.parametrize("name", SAME_ARITHMETIC)
def test_an_op_gives_the_bits_of_tflite_micro(name, chip):
    (case,) = [case for case in CASES if str(case) == name]
    compared = 0
    for seed in range(40):
        draw = Draw(case.op, case.kind, np.random.default_rng([seed, zlib.crc32(case.op.encode())]))
        model = draw.builder.build(case.build(draw))
        if not left_on_the_cpu(chip.plan(model)):
            assert_as_on_micro(model, chip, draw.inputs)
            compared += 1
        if compared == 3:
            break
    assert compared == 3


def test_a_dense_layer_rounds_twice_where_litert_rounds_once(chip):
    model = single("FULLY_CONNECTED", [256, 1], constant([1, 1]), bias(1), scale=0.0017)
    inputs = {"x": np.arange(-128, 128, dtype=np.int8).reshape(256, 1)}
    (twice,) = assert_as_on_micro(model, chip, inputs).values()
    (once,) = Session(model).run(inputs).values()
    assert abs(twice.astype(int) - once).max() == 1


@pytest.mark.parametrize("op", ["LOGISTIC", "TANH"])
def test_a_16_bit_curve_that_is_too_steep_for_a_table_of_ours_is_taken(op, chip):
    model = single(op, [2**16], dtype="int16", scale=2**-15)
    assert_as_on_micro(model, chip, {"x": np.arange(-(2**15), 2**15, dtype=np.int16)})


def lstm(seed):
    draw = Draw("UNIDIRECTIONAL_SEQUENCE_LSTM", "qint8", np.random.default_rng(seed))
    form = Form(cells=48, outputs=48, cifg=False, peepholes=False, projection=False)
    return draw.builder.build(integer_lstm_of(draw, form, plain=True)), draw.inputs


def test_an_lstm_gives_the_bits_of_tflite_micro(chip):
    for seed in range(6):
        model, inputs = lstm(seed)
        assert_as_on_micro(model, chip, inputs, runs=3)


def test_compare_allows_an_lstm_the_steps_that_the_chips_arithmetic_costs(chip):
    path = tflite_path("tflm_dtln_int8")
    rng = np.random.default_rng(0)
    samples = [random_inputs(Session(path), rng) for _ in range(4)]
    comparison = reports.compare(path, chip, samples)
    assert comparison.nodes[0].own_error.steps > 1
    assert comparison.first_divergence is None


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC_MODELS)
def test_a_public_model_gives_the_bits_of_tflite_micro(name, chip):
    micro = Micro(tflite_path(name))
    rng = np.random.default_rng(0)
    with Session(tflite_path(name), chip) as session:
        assert left_on_the_cpu(session.plan).keys() <= PUBLIC_MODELS[name]
        assert session.plan.partitions
        for _ in range(3):
            inputs = random_inputs(session, rng)
            assert_all_close(session.run(inputs), micro.run(inputs, len(session.outputs)))
