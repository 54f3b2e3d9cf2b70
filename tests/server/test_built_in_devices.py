"""The built-in devices: what sets each apart, agreement with Vela, and results on public models."""

import re
from collections import Counter

import numpy as np
import pytest

from accelerator_server import SimulatedDevice
from accelerator_server.profiles.profile import load_profile
from delegate import Delegate, ModelError, Session, UnsupportedError
from delegate.testing import ModelBuilder
from tests.support.data import ROOT, tflite_path
from tests.support.models import distinct_devices
from tests.support.placements import check, is_exact, left_on_the_cpu, on_the_cpu
from tests.support.single_ops import bias, constant, single
from tests.support.vela import vela_figures


def on(device):
    return Delegate(SimulatedDevice(device), on_error="raise")


def emitted(plan):
    return [operation.op for partition in plan.partitions for operation in partition.operations]


@pytest.mark.parametrize(
    ("device", "ops"),
    [
        ("xnnpack", ["DYNAMIC_QUANTIZE", "FULLY_CONNECTED"]),
        ("nnapi-1.3", ["DEQUANTIZE", "FULLY_CONNECTED"]),
        ("gpu-fp16", ["DEQUANTIZE", "FULLY_CONNECTED"]),
        ("ethos-u55", []),
    ],
)
def test_a_float_layer_with_int8_weights(device, ops):
    builder = ModelBuilder()
    weights = builder.constant(np.ones((2, 4)), "int8", scale=0.5)
    y = builder.op("FULLY_CONNECTED", builder.input("x", [1, 4]), weights, [0.0, 1.0])
    assert emitted(on(device).plan(builder.build(y))) == ops


def test_only_the_older_nnapi_needs_unsigned_activations():
    model = single("CONV_2D", [1, 4, 4, 2], constant([2, 1, 1, 2]), bias(2))
    (old,), (new,) = (on(f"nnapi-{v}").plan(model).partitions for v in ("1.2", "1.3"))
    assert (len(old.conversions), len(new.conversions)) == (2, 0)


def test_the_edge_tpu_cuts_once():
    builder = ModelBuilder()
    x = builder.op("RELU", builder.input("x", [1, 4], "int8", scale=0.5))
    plan = on("edgetpu").plan(builder.build(builder.op("RELU", builder.op("ABS", x))))
    assert [node.placement for node in plan.nodes] == ["device", "cpu", "cpu"]


@pytest.mark.parametrize(
    ("op", "scale", "zero_point", "as_op"),
    [
        ("LOGISTIC", 1 / 256, -128, {"LOGISTIC"}),
        ("TANH", 1 / 128, 0, {"TANH"}),
        ("SOFTMAX", 1 / 256, -128, {"TABLE"}),
        ("SQRT", 0.02, 0, set()),
    ],
)
def test_the_ethos_u55_makes_the_tables_that_vela_does(op, scale, zero_point, as_op):
    ops = emitted(on("ethos-u55").plan(single(op, [1, 8], scale=scale, zero_point=zero_point)))
    assert {"TABLE", op}.intersection(ops) == as_op


@pytest.mark.parametrize(
    ("op", "compiler"), [("ethos-u", "by Vela"), ("edgetpu-custom-op", "for the Edge TPU")]
)
def test_a_compiled_file_is_refused_with_a_request_for_the_original(op, compiler):
    builder = ModelBuilder()
    outputs = builder.custom(op, [builder.input("x", [1])], [builder.tensor([1])])
    with pytest.raises((ModelError, UnsupportedError), match=f"{compiler}.*original"):
        Session(builder.build(*outputs))


def test_the_manual_has_every_device_and_its_profiles_load(tmp_path):
    page = (ROOT / "docs" / "devices.md").read_text()
    assert [name for name in distinct_devices() if f"| `{name}` |" not in page] == []
    examples = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert examples
    for example in examples:
        (tmp_path / "example.toml").write_text(example)
        load_profile(tmp_path / "example.toml")


@pytest.mark.slow
def test_the_ethos_u55_leaves_the_ops_on_the_cpu_that_vela_does():
    npu, figures = on("ethos-u55"), vela_figures()
    ours = {name: left_on_the_cpu(npu.plan(tflite_path(name))) for name in figures}
    assert len(ours) >= 21
    assert ours == {name: Counter(vela["cpu_ops"]) for name, vela in figures.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "whole", "split"),
    [
        ("mlperf_kws_int8", "edgetpu ethos-u55 hexagon nnapi-1.2 nnapi-1.3 reference", "xnnpack"),
        ("derived_resnet_int16x8", "ethos-u55 reference", "hexagon"),
        (
            "tflm_mnist_lstm_int8",
            "edgetpu ethos-u55 reference",
            "hexagon nnapi-1.2 nnapi-1.3 xnnpack",
        ),
        ("mlperf_resnet_float", "gpu-fp16 nnapi-1.2 nnapi-1.3 reference xnnpack", "hexagon"),
    ],
)
def test_a_public_model_on_every_device(name, whole, split):
    """`python -m benchmarks.devices` does this for all of them."""
    inputs, wanted = on_the_cpu(name)
    for device in distinct_devices():
        plan = check(name, on(device), inputs, wanted)
        expected = {"device", "cpu"} if device in split.split() else {"cpu"}
        if re.sub("ethos-u.5", "ethos-u55", device) in whole.split():
            expected = {"device"}
        assert {node.placement for node in plan.nodes} == expected, device
        if plan.rounding == "ethos-u":  # test_ethos_u_results.py holds these to TFLite Micro
            assert all(node.exact for node in plan.nodes), device
        else:
            assert is_exact(plan) or device in ("gpu-fp16", "hexagon"), device
