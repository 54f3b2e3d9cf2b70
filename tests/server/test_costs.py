"""The rough cost model: its arithmetic and its figures."""

import itertools
import json

import numpy as np
import pytest

import tests.ops.cases  # noqa: F401 (fills CASES)
from accelerator_server import SimulatedDevice
from accelerator_server.cost import rough
from accelerator_server.cost.figures import CostFigures
from accelerator_server.profiles.profile import load_profile
from delegate import ConfigError, Delegate
from delegate.reports import check, estimate
from delegate.testing import ModelBuilder
from tests.ops.draw import CASES, Draw
from tests.support.rewrites import with_constants_as_inputs, with_unknown_dims

IDEAL = {"clock_hz": 1e6, "macs_per_cycle": 64}
TEXTS = ("basis", "host")
FIGURES = [key for key in CostFigures.__struct_fields__ if key not in TEXTS]


@pytest.fixture
def chip(tmp_path):
    numbers = itertools.count()

    def make(extends="reference", **figures):
        path = tmp_path / f"chip{next(numbers)}.toml"
        shown = {k: json.dumps(v) if k in TEXTS else str(v).lower() for k, v in figures.items()}
        lines = [f"{key} = {value}" for key, value in shown.items()]
        path.write_text("\n".join([f'extends = "{extends}"', "[cost]", *lines]))
        return Delegate(SimulatedDevice(path))

    return make


def convolve(builder, x, outputs, size=1, spread=127, **options):
    shape = (outputs, size, size, x.shape[-1])
    values = np.random.default_rng(0).integers(-spread, spread, shape, endpoint=True)
    weights = builder.constant(values, "int8", scale=0.01)
    bias = builder.constant(np.zeros(outputs), "int32", scale=0.001)
    return builder.op("CONV_2D", x, weights, bias, scale=0.1, **options)


def conv(side=16, inputs=32, outputs=32, **options):
    builder = ModelBuilder()
    x = builder.input("x", [1, side, side, inputs], "int8", scale=0.1)
    return builder.build(convolve(builder, x, outputs, **options))


def test_an_ideal_chip_takes_the_larger_of_compute_and_memory(chip):
    macs, maps, constants = 16 * 16 * 32 * 32, 2 * 16 * 16 * 32, 32 * 32 + 32 * 4
    for figures, cycles, bound in (
        ({}, macs / 64, "compute"),
        ({"sram_bytes_per_cycle": 8, "flash_bytes_per_cycle": 1}, macs / 64, "compute"),
        ({"sram_bytes_per_cycle": 2}, maps / 2, "memory"),
        ({"flash_bytes_per_cycle": 0.125}, constants * 8, "memory"),
    ):
        (node,) = estimate(conv(), chip(**IDEAL, **figures)).nodes
        assert (node.estimated_cycles, node.bound) == (cycles, bound)
        assert (node.macs, node.memory_bytes) == (macs, maps + constants)


def test_launch_and_transfer_cross_the_wire(tmp_path):
    path = tmp_path / "bus.toml"
    path.write_text(
        'extends = "reference"\n[cost]\nclock_hz = 1000\nmacs_per_cycle = 64\n'
        "launch_cycles = 500\ntransfer_bytes_per_cycle = 4\n"
    )
    with Delegate(path) as npu:
        result = estimate(conv(), npu)
    assert result.estimated_cycles == 500 + 16384 // 4 + 4096
    assert result.estimated_seconds == result.estimated_cycles / 1000


def test_the_clock_changes_time_and_not_cycles(chip):
    usual, slow = (estimate(conv(), chip(clock_hz=hz, macs_per_cycle=64)) for hz in (5e8, 1e8))
    assert slow.estimated_cycles == usual.estimated_cycles
    assert slow.estimated_seconds == pytest.approx(5 * usual.estimated_seconds)


def test_it_says_that_it_is_rough_and_still_checks_a_budget_for_your_own_chip(chip):
    npu = chip(**IDEAL)
    result = estimate(conv(), npu)
    assert result.compiler is None
    assert "These figures are rough" in str(result)
    assert check(conv(), npu, max_cycles=result.total_cycles).passed


def test_elements_have_a_rate_of_their_own(chip):
    builder = ModelBuilder()
    model = builder.build(builder.op("NEG", builder.input("x", [640])))
    assert estimate(model, chip(**IDEAL)).estimated_cycles == 10
    assert estimate(model, chip(**IDEAL, elements_per_cycle=2)).estimated_cycles == 320


def test_sram_is_the_live_tensors_and_a_cache_spills_to_where_the_constants_are(chip):
    maps = 2 * 16 * 16 * 32
    plain = estimate(conv(), chip(**IDEAL), sram=maps - 1)
    assert (plain.min_sram_bytes, plain.unfit_nodes) == (maps, (0,))
    cached = chip(**IDEAL, flash_bytes_per_cycle=1, sram_cache_bytes=maps)
    roomy, tight = estimate(conv(), cached), estimate(conv(), cached, sram=maps - 1)
    assert (tight.sram_is_cache, tight.unfit_nodes) == (True, ())
    assert (roomy.estimated_cycles, tight.estimated_cycles) == (4096, maps + 32 * 32 + 32 * 4)


def test_an_operation_on_constants_alone_is_free(chip):
    builder = ModelBuilder()
    weights = builder.constant(np.ones((64, 64)), "int8", scale=0.5)
    model = builder.build(builder.op("FULLY_CONNECTED", builder.input("x", [1, 64]), weights, None))
    npu = chip(**IDEAL)
    assert npu.plan(model).partitions[0].operations[0].op == "DEQUANTIZE"
    assert estimate(model, npu).estimated_cycles == 64


@pytest.mark.parametrize("key", FIGURES)
def test_a_bad_figure_is_named(chip, key):
    for value in ("nan", "inf", -1, 1e300):
        with pytest.raises(ConfigError, match=key):
            chip(**{**IDEAL, key: value})


@pytest.mark.parametrize("key", ["clock_hz", "macs_per_cycle"])
def test_clock_and_macs_are_needed(chip, key):
    with pytest.raises(ConfigError, match=key):
        chip(**{key: 0})
    with pytest.raises(ConfigError, match=key):
        chip(**{k: v for k, v in IDEAL.items() if k != key})


@pytest.mark.slow
@pytest.mark.parametrize("key", FIGURES)
def test_any_figure_that_loads_gives_an_estimate(chip, key):
    results = []
    for value in (0, 1e-6, 1, 2**24, 1e9, True):
        try:
            npu = chip("ethos-u55", **{key: value})
        except ConfigError:
            continue
        results.append(estimate(conv(5, 3, 9, size=3), npu).estimated_cycles)
    assert min(results) > 0


@pytest.mark.slow
def test_every_op_has_a_cost(chip):
    ethos = load_profile("ethos-u55").cost
    figures = {k: v for k in ethos.__struct_fields__ if (v := getattr(ethos, k)) is not None}
    npu, rng = chip(**figures), np.random.default_rng(0)
    for case in {(case.op, case.kind[0]): case for case in CASES}.values():
        draw = Draw(case.op, case.kind, rng)
        outputs = case.build(draw)
        model = draw.builder.build(*(outputs if isinstance(outputs, list) else [outputs]))
        for form in (model, with_unknown_dims(model, rng), with_constants_as_inputs(model)[0]):
            assert estimate(form, npu).estimated_cycles is not None, case


def test_a_profile_without_figures_computes_none(mocker):
    costs = mocker.spy(rough, "costs")
    result = estimate(conv(), Delegate(SimulatedDevice("reference")))
    assert result.estimated_cycles is None
    costs.assert_not_called()
